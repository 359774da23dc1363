"""What a model folder's config.json says, and the architectures that have names. Free of torch."""

from dataclasses import dataclass, replace
from typing import Literal

Size = tuple[int, int]
"""Height, then width."""

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MIN_HRDA_SIDE = 64  # half of it is the least that a MiT takes


@dataclass(frozen=True)
class ViTConfig:
    """BEiT by default; plain ViT and DINOv2 differ in their positions, layer scale and registers."""

    width: int
    depth: int
    heads: int
    mlp_width: int
    patch_size: int = 16
    grid: Size = (14, 14)
    """The patch grid that positions are stored for. Other grids resize them on the fly."""
    absolute_positions: bool = False
    relative_positions: Literal["none", "shared", "per_block"] = "shared"
    layer_scale: float | None = 0.1
    registers: int = 0
    mask_token: bool = False
    final_norm: bool = True
    norm_eps: float = 1e-6
    family: Literal["vit"] = "vit"

    @property
    def stride(self) -> int:
        """The image pixels that a segmenter gives each token: the power of two at or above the patch size."""
        return 1 << (self.patch_size - 1).bit_length()

    @property
    def outline(self) -> str:
        return f"a ViT of {self.depth} blocks and width {self.width}"


@dataclass(frozen=True)
class MiTConfig:
    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 320, 512)
    heads: tuple[int, ...] = (1, 2, 5, 8)
    reductions: tuple[int, ...] = (8, 4, 2, 1)
    mlp_ratio: int = 4
    family: Literal["mit"] = "mit"

    @property
    def outline(self) -> str:
        return f"a MiT of depths {self.depths} and widths {self.widths}"


@dataclass(frozen=True)
class TokenHeadConfig:
    vocab_size: int
    tokenizer: str | None = None
    """A checksum of the one whose tokens it predicts. None stands for OpenAI's, as in published checkpoints."""
    kind: Literal["masked_model"] = "masked_model"


@dataclass(frozen=True)
class ClassHeadConfig:
    pooling: Literal["mean", "token"] = "mean"
    unknown_class: bool = False
    """One more logit, after the named classes."""
    crop_ratio: float | None = 0.875
    """None where the whole image is stretched to the model's size."""
    kind: Literal["classifier"] = "classifier"


@dataclass(frozen=True)
class SegmentHeadConfig:
    decoder: Literal["daformer", "light"] = "daformer"
    channels: int = 256
    hrda: bool = False
    """Fuses a half-size context view with full-size detail views."""
    shorter_side: int | None = None
    """The scale of the target images in training. None keeps each image's own size."""
    inference: Literal["whole", "sliding"] = "whole"
    mask_values: tuple[tuple[int, int], ...] = ()
    """(value, class) pairs that the training masks were read with, if they were not plain class numbers."""
    class_file_checksum: str = ""
    """Of the class file that lay with the source and of the one that overruled it, with a space between."""
    unseen_classes: tuple[str, ...] = ()
    """Classes that no training mask held."""
    kind: Literal["segmenter"] = "segmenter"


BackboneConfig = ViTConfig | MiTConfig
HeadConfig = TokenHeadConfig | ClassHeadConfig | SegmentHeadConfig


@dataclass(frozen=True)
class ModelConfig:
    architecture: BackboneConfig
    image_size: Size
    head: HeadConfig | None = None
    class_names: tuple[str, ...] = ()
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def kind(self) -> str:
        return self.head.kind if self.head else "backbone"


_BEIT_B = ViTConfig(width=768, depth=12, heads=12, mlp_width=3072)
_BEIT_L = ViTConfig(width=1024, depth=24, heads=16, mlp_width=4096, layer_scale=1e-5)
_DINOV2_B = replace(
    _BEIT_B, patch_size=14, grid=(37, 37), absolute_positions=True, relative_positions="none", layer_scale=1.0
)

ARCHITECTURES: dict[str, BackboneConfig] = {
    "beit_tiny": ViTConfig(width=96, depth=4, heads=3, mlp_width=384, patch_size=8, grid=(8, 8), layer_scale=1.0),
    "beit_b": _BEIT_B,
    "beit_l": _BEIT_L,
    "vit_b": replace(_BEIT_B, absolute_positions=True, relative_positions="none", layer_scale=None),
    "dinov2_s": replace(_DINOV2_B, width=384, heads=6, mlp_width=1536),
    "dinov2_b": _DINOV2_B,
    "dinov2_l": replace(_DINOV2_B, width=1024, depth=24, heads=16, mlp_width=4096),
    "mit_b0": MiTConfig(depths=(2, 2, 2, 2), widths=(32, 64, 160, 256)),
    "mit_b1": MiTConfig(depths=(2, 2, 2, 2)),
    "mit_b2": MiTConfig(depths=(3, 4, 6, 3)),
    "mit_b3": MiTConfig(depths=(3, 4, 18, 3)),
    "mit_b4": MiTConfig(depths=(3, 8, 27, 3)),
    "mit_b5": MiTConfig(depths=(3, 6, 40, 3)),
}
