"""Settings of the commands that belong to no single stage."""

from dataclasses import dataclass
from typing import Literal

from beit_adapt.checks import Count, Existing, ModelName, Output, Precision, ResultsFolder, Whole
from beit_adapt.errors import UserError


@dataclass(kw_only=True)
class DemoSettings:
    out: Output
    """Folder for the drawn data, the runs and the picture."""
    seed: Whole = 0
    """Seeds the drawing and every run."""


@dataclass(kw_only=True)
class ShardSettings:
    images: Existing
    out: Output
    """A new or empty folder for the shards. The same command again continues a stopped one."""
    shorter_side: Count | None = None
    """Shrink larger images to this, so that they load faster. Default: each file is stored as it is."""
    samples_per_shard: Count = 1250
    """1,250 cuts ImageNet into 1,025 shards."""
    seed: Whole = 0
    """Seeds the shuffle."""


@dataclass(kw_only=True)
class DeviceSettings:
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it, fp16 on a V100, and fp32 elsewhere."""
    workers: Whole | None = None
    """Loader processes. Default: a GPU's cores but one, or a quarter of a CPU's; at most 8."""


@dataclass(kw_only=True)
class InferenceSettings(DeviceSettings):
    model: ModelName
    out: ResultsFolder
    """Folder for the results."""
    size: Count | None = None
    """Shorter side at which a segmenter sees each image. Default: as in its training."""
    inference: Literal["whole", "sliding"] | None = None
    """Whole images, or half-overlapping windows of the crop's size. Default: as the model folder says."""


@dataclass(kw_only=True)
class PredictSettings(InferenceSettings):
    images: Existing
    overlays: bool = True
    """Also write each mask in colour over its image, under overlays/."""
    batch_size: Count = 32
    """Images that a classifier takes at once."""


@dataclass(kw_only=True)
class CompareSettings:
    runs: list[Existing]
    out: Output
    """Folder for comparison.html."""


@dataclass(kw_only=True)
class ExportSettings:
    model: ModelName
    out: Output
    """A new or empty folder."""
    format: Literal["onnx", "timm", "transformers"] = "onnx"
    """An ONNX file, or the model folder of one of these libraries."""
    size: tuple[Count, Count] | None = None
    """Fixes an ONNX model's input to [height, width]. Default: any size, or the crop's for HRDA."""

    def check(self) -> None:
        if self.size is not None and self.format != "onnx":
            raise UserError(f"--size goes with --format onnx, not {self.format}.")
