"""Settings of segmentation adaptation and its tools. The defaults are the paper's, where they fit any data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from beit_adapt.checks import Count, Existing, File, ModelName, Output, Positive, Share, Weight, Whole
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import MIN_HRDA_SIDE, Size
from beit_adapt.settings import InferenceSettings
from beit_adapt.training.settings import BackboneRunSettings, TrainSettings

PAPER_CROP = 512
MIN_CROP = 32


@dataclass(kw_only=True)
class HeadSettings:
    """The segmentation head."""

    decoder: Literal["daformer", "light"] = "daformer"
    """light is for ViTs, and reads the last block alone."""
    channels: Count = 256
    """Width of the head."""
    inference: Literal["whole", "sliding"] | None = None
    """How the finished model sees an image. Default: windows of the crop's size, but whole for a MiT without HRDA."""


@dataclass(kw_only=True)
class RareClassSettings:
    """Draws source crops of rare classes more often."""

    enabled: bool = True
    """Off, every source image is drawn once an epoch."""
    temperature: Positive = 0.01
    """Lower favours rare classes more."""


@dataclass(kw_only=True)
class AugmentSettings:
    """Changes of colour and geometry."""

    jitter: Share = 0.2
    """Strength of the colour jitter on mixed images."""
    jitter_chance: Share = 0.8
    """Share of micro-batches that get jitter."""
    blur_chance: Share = 0.5
    """Share of micro-batches that get blur."""
    source_jitter: Share = 0.0
    """Strength of a jitter of brightness, contrast and saturation on source images. The papers use none."""
    zoom: Positive = 1.0
    """Images are scaled by a random factor between 1/zoom and zoom before cropping. The papers use 1."""
    mirror: bool = True
    """Half of the crops are mirrored. Switch it off where left and right tell classes apart."""


@dataclass(kw_only=True)
class TeacherSettings:
    """The teacher and its pseudo-labels."""

    start: Share = 0.0
    """Share of the steps that train on the source alone, before the teacher starts. The papers use 0."""
    momentum: Share = 0.999
    """Largest momentum of the teacher's average."""
    threshold: Share = 0.968
    """Pseudo-labels are weighted by the share of pixels that are at least this confident."""
    per_pixel: bool = False
    """Instead, count the confident pixels in full and the others not at all. The papers do not."""
    margins: tuple[Whole, Whole] = (0, 0)
    """Rows at the top and bottom of a crop whose pseudo-labels are ignored, counted on a crop 512 high."""
    image_margins: tuple[Whole, Whole, Whole] = (0, 0, 0)
    """The same for pixels at the top, the bottom and each side of the whole resized image, before cropping."""


@dataclass(kw_only=True)
class CrossAttentionSettings:
    """The terms that --method cdac adds."""

    t2s: bool = True
    """Source keys and values under the mixed image's queries."""
    s2t: bool = True
    """The mixed image's keys and values under source queries."""
    attention_weight: Weight | None = None
    """Weight of the attention loss. Default: keys / 256, which is the paper's 1 for a MiT at crop 512."""
    stop_query_gradient: bool = True
    """Swapped queries get no gradient."""
    weighting: Literal["paper", "released"] = "paper"
    """Which cross stream gets the pseudo-label weight: s2t as in Eq. 4, or t2s as in the authors' code."""


@dataclass(kw_only=True)
class MaskedConsistencySettings:
    """MIC: the student must give the pseudo-labels from a target image that is mostly hidden."""

    enabled: bool = False
    """Adds one more pass to each step."""
    share: Share = 0.7
    """Share of the cells that are hidden."""
    masking: Literal["pixels", "tokens", "blocks"] = "pixels"
    """tokens swaps in a ViT's mask token. blocks does so too, in BEiT's rectangles."""
    cell: Count | None = None
    """Side of a cell, in pixels. Default: 32 for pixels and one token otherwise; twice that with HRDA."""
    colour: bool = True
    """Jitter and blur the target images first."""
    with_source: bool = False
    """Source images take the place of the first half of the target images."""
    weight: Weight = 1.0
    """Weight of the loss."""


@dataclass(kw_only=True)
class FeatureDistanceSettings:
    """Keeps features of objects near the starting backbone's."""

    weight: Weight = 0.005
    """Weight of the distance."""
    classes: list[str] = field(default_factory=list)
    """Names of the classes that it covers. With none, it is off."""


@dataclass(kw_only=True)
class AdaptationSettings(BackboneRunSettings):
    source: Existing
    """Labelled images: GTA5, SYNTHIA, Cityscapes, ACDC, or images/ beside labels/."""
    target: Existing | None = None
    """Images to adapt to. Their labels are never read for training."""
    val: Existing | None = None
    """Labelled images to evaluate on. Default: the target's validation split, if it has one."""
    classes: File | None = None
    """The class file for your own masks. Default: classes.txt in the source folder or beside it."""
    ignore_label: Whole | None = None
    """A mask value to ignore, besides 255."""
    method: Literal["source_only", "daformer", "cdac"] = "cdac"
    """cdac is daformer with cross-domain attention. source_only has no teacher, MIC or feature distance."""
    backbone: ModelName = "nvidia/mit-b5"
    """The model to start from."""
    hrda: bool = False
    """Fuse a half-size context view of the crop with a full-size detail view. Doubles the benchmarks' sizes."""
    crop: Count | tuple[Count, Count] | None = None
    """One side, or [height, width]. Default: 512, or 1024 with HRDA."""
    source_size: Count | tuple[Count, Count] | None = None
    """Shorter side, or [height, width], before cropping. Default: the benchmark's size, or each image's own."""
    target_size: Count | None = None
    """Shorter side of target images, in training and in prediction. Default: the benchmark's, or the source's."""
    perturbation: Literal["none", "random", "uniform"] = "none"
    """Table 5's disturbances of the student's attention, for --method daformer."""
    class_balance: Share = 0.0
    """Weights each source pixel by its class's share of the source to the minus this power. The papers use 0."""
    head: HeadSettings = field(default_factory=HeadSettings)
    rare_classes: RareClassSettings = field(default_factory=RareClassSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    teacher: TeacherSettings = field(default_factory=TeacherSettings)
    cdac: CrossAttentionSettings = field(default_factory=CrossAttentionSettings)
    mic: MaskedConsistencySettings = field(default_factory=MaskedConsistencySettings)
    feature_distance: FeatureDistanceSettings = field(default_factory=FeatureDistanceSettings)
    train: TrainSettings = field(
        default_factory=lambda: TrainSettings(
            steps=40_000,
            batch_size=2,
            micro_batch_size=2,
            lr=6e-5,
            warmup=1500 / 40_000,
            schedule="linear",
            head_lr_scale=10.0,
            weight_decay=0.01,
        )
    )

    @property
    def crop_size(self) -> Size:
        crop = self.crop or (2 * PAPER_CROP if self.hrda else PAPER_CROP)
        return (crop, crop) if isinstance(crop, int) else crop

    def check(self) -> None:
        super().check()
        if self.target is None and self.method != "source_only":
            raise UserError(f"--method {self.method} needs --target, a folder of images to adapt to.")
        if min(self.crop_size) < MIN_CROP:
            raise UserError(f"--crop: each side must be at least {MIN_CROP}, not {self.crop}.")
        if self.hrda and any(side < MIN_HRDA_SIDE or side % 32 for side in self.crop_size):
            raise UserError(f"--crop: HRDA needs multiples of 32 from {MIN_HRDA_SIDE} up, not {self.crop}.")
        if self.perturbation != "none" and self.method != "daformer":
            raise UserError(f"--perturbation {self.perturbation} goes with --method daformer, not {self.method}.")
        if sum(self.teacher.margins) >= PAPER_CROP:
            raise UserError(f"--teacher.margins: {list(self.teacher.margins)} leaves none of the {PAPER_CROP} rows.")
        if self.train.epochs is not None:
            raise UserError("--train.epochs: adaptation draws crops at random, so its length is --train.steps.")


@dataclass(kw_only=True)
class EvaluateSettings(InferenceSettings):
    data: Existing
    split: str = "val"
    """The split, where the set has several."""
    classes: File | None = None
    """The class file for your own masks. Default: classes.txt in the folder or beside it, or else the training's."""
    ignore_label: Whole | None = None
    """A mask value to ignore, besides 255."""


@dataclass(kw_only=True)
class SubmitSettings(InferenceSettings):
    data: Existing
    split: str = "test"
    """The split of Cityscapes or ACDC."""


@dataclass(kw_only=True)
class InspectSettings:
    data: Existing
    out: Output = Path("inspection")
    """Folder for inspection.html and overview.png."""
    split: str = "train"
    """The split, where the set has several."""
    classes: File | None = None
    """The class file for your own masks. Default: classes.txt in the folder or beside it."""
    ignore_label: Whole | None = None
    """A mask value to ignore, besides 255."""


@dataclass(kw_only=True)
class SummarySettings:
    runs: list[Existing]
    out: Output | None = None
    """Folder for summary.json."""


@dataclass(kw_only=True)
class AttentionFigureSettings:
    models: list[ModelName]
    source: File
    """A source image."""
    target: File
    """A target image."""
    out: Output
    """Folder for attention.png."""
    source_pixel: tuple[Whole, Whole] | None = None
    """The query in the source image, as [x, y]. Default: the centre."""
    target_pixel: tuple[Whole, Whole] | None = None
    """The query in the target image, as [x, y]. Default: the centre."""
    block: int = -1
    """Which block's attention, from 0. Negative numbers count from the last."""
