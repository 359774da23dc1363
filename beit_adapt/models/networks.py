"""A backbone with a head. Every network takes plain RGB images and knows its own normalisation and classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beit_adapt.models.architectures import (
    MIN_HRDA_SIDE,
    ClassHeadConfig,
    ModelConfig,
    SegmentHeadConfig,
    Size,
    TokenHeadConfig,
    ViTConfig,
)
from beit_adapt.models.backbone import SELF_ATTENTION, Features, SelfAttention
from beit_adapt.models.decoders import DAFormerHead, LightHead, Pyramid, fuse_scales
from beit_adapt.models.mit import MiT
from beit_adapt.models.resizing import resize
from beit_adapt.models.vit import ViT, init_layer
from beit_adapt.models.windows import Box, cover, overlap_mean, size_of


def as_float(images: Tensor) -> Tensor:
    """RGB in [0, 1], from uint8 or from floats that are in that range already."""
    return images / 255 if images.dtype == torch.uint8 else images


class Network(nn.Module):
    """A backbone alone. Returns its four feature maps."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, drop_path: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.class_names = config.class_names
        shape = config.architecture
        self.backbone = ViT(shape, drop_path) if isinstance(shape, ViTConfig) else MiT(shape, drop_path)
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalize(self, images: Tensor) -> Tensor:
        return ((as_float(images) - self.mean) / self.std).to(self.mean.dtype)

    def forward(self, images: Tensor) -> list[Tensor] | Tensor:
        return self.backbone(self.normalize(images)).levels


class MaskedModel(Network):
    """Predicts the visual token of masked patches."""

    def __init__(self, config: ModelConfig, drop_path: float = 0.0) -> None:
        super().__init__(config, drop_path)
        assert isinstance(config.head, TokenHeadConfig)
        self.lm_head = nn.Linear(self.backbone.level_widths[-1], config.head.vocab_size)
        init_layer(self.lm_head)

    def forward(self, images: Tensor, positions: Tensor | None = None) -> Tensor:
        """Logits (batch, masked, vocabulary) at the patch indices `positions`; without them, at all patches."""
        if positions is None:
            return self.lm_head(self.backbone(self.normalize(images)).levels[-1].flatten(2).mT)
        assert isinstance(self.backbone, ViT)
        patches = math.prod(side // self.backbone.config.patch_size for side in images.shape[-2:])
        masked = positions.new_zeros(len(images), patches, dtype=torch.bool).scatter_(1, positions, True)
        wanted = positions + self.backbone.prefix
        return self.lm_head(self.backbone(self.normalize(images), masked=masked, wanted=wanted).tokens)


class Classifier(Network):
    def __init__(self, config: ModelConfig, drop_path: float = 0.0) -> None:
        super().__init__(config, drop_path)
        assert isinstance(config.head, ClassHeadConfig) and isinstance(config.architecture, ViTConfig)
        self.head_config = config.head
        width, self.prefix = config.architecture.width, 1 + config.architecture.registers
        averages = config.head.pooling == "mean"
        self.fc_norm = nn.LayerNorm(width, eps=config.architecture.norm_eps) if averages else nn.Identity()
        self.head = nn.Linear(width, len(config.class_names) + config.head.unknown_class)
        init_layer(self.head)
        self.head.weight.data *= 0.001

    def embed(self, normalized: Tensor) -> Tensor:
        """The (batch, width) features that the linear head reads."""
        if self.head_config.pooling == "token":
            class_token = normalized.new_zeros(normalized.shape[0], 1, dtype=torch.int64)
            return self.backbone(normalized, wanted=class_token).tokens[:, 0]
        if isinstance(self.backbone.norm, nn.Identity):
            return self.fc_norm(self.backbone(normalized, wanted="mean").tokens[:, 0])
        return self.fc_norm(self.backbone(normalized).tokens[:, self.prefix :].mean(1))

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, classes), followed by the unknown class's if the model has one."""
        return self.head(self.embed(self.normalize(images)))


class Segmenter(Network):
    def __init__(self, config: ModelConfig, drop_path: float = 0.0) -> None:
        super().__init__(config, drop_path)
        assert isinstance(config.head, SegmentHeadConfig)
        self.head_config = config.head
        shape, light = config.architecture, config.head.decoder == "light"
        self.stride = shape.stride // 4 if isinstance(shape, ViTConfig) else 4  # of the head's logits
        self.pyramid = Pyramid(shape.width) if isinstance(shape, ViTConfig) and not light else nn.Identity()
        self.head = self.new_head()

    def new_head(self, branches: bool = True) -> nn.Module:
        widths, channels, classes = self.backbone.level_widths, self.head_config.channels, len(self.class_names)
        if self.head_config.decoder == "light":
            return LightHead(widths[-1], channels, classes)
        return DAFormerHead(widths, channels, classes, branches)

    def fit(self, images: Tensor) -> Tensor:
        """Normalise, and resize to a size that the backbone covers without dropping pixels.

        With patch 14, each 16 pixels become one patch, so a crop has the same tokens and strides as with patch 16.
        """
        normalized = self.normalize(images)
        if isinstance(self.backbone, MiT):
            return resize(normalized, [max(32, side) for side in size_of(images)])
        patch, stride = self.backbone.config.patch_size, self.backbone.config.stride
        return resize(normalized, [(side + stride - 1) // stride * patch for side in size_of(images)])

    def encode(self, images: Tensor, rule: SelfAttention = SELF_ATTENTION, keep_projections: bool = False) -> Features:
        return self.backbone(self.fit(images), rule, keep_projections)

    def decode(self, levels: list[Tensor]) -> Tensor:
        """Logits at a quarter of the image's size."""
        return self.head(self.pyramid(levels))

    def context(self, images: Tensor) -> Tensor:
        """The view in which the backbone sees the images whole."""
        return images

    def coarse_logits(self, images: Tensor, context_levels: list[Tensor]) -> Tensor:
        return self.decode(context_levels)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, classes, height, width) at the images' own size."""
        logits = self.coarse_logits(images, self.encode(self.context(images)).levels)
        return F.interpolate(logits.float(), size_of(images), mode="bilinear")


class HRDASegmenter(Segmenter):
    """Hoyer et al. 2022: the image at half size gives context, and windows at full size give detail."""

    def __init__(self, config: ModelConfig, drop_path: float = 0.0) -> None:
        super().__init__(config, drop_path)
        self.scale_attention = self.new_head(branches=False)
        self.detail_size = config.image_size[0] // 2, config.image_size[1] // 2

    def _aligned_size(self, images: Tensor) -> Size:
        """Sides whose halves hold whole tokens, so that the logits of all views lie on one grid."""
        step = 8 * self.stride
        height, width = (max(MIN_HRDA_SIDE, math.ceil(side / step) * step) for side in size_of(images))
        return height, width

    def context(self, images: Tensor) -> Tensor:
        return resize(as_float(images), [side // 2 for side in self._aligned_size(images)])

    def fuse(self, context_levels: list[Tensor], detail: Tensor, box: Box) -> Tensor:
        """`detail` holds the logits of `box`. Outside it, the context stands alone."""
        levels = self.pyramid(context_levels)
        context, attention = self.head(levels).float(), self.scale_attention(levels).float().sigmoid()
        return fuse_scales(context, attention, detail, box.at_stride(self.stride))

    def coarse_logits(self, images: Tensor, context_levels: list[Tensor]) -> Tensor:
        size = self._aligned_size(images)
        images, whole, boxes = resize(as_float(images), size), Box(0, 0, *size), cover(size, self.detail_size)
        details = self.decode(self.encode(torch.cat([box.cut(images) for box in boxes])).levels)
        parts = zip((box.at_stride(self.stride) for box in boxes), details.unflatten(0, (len(boxes), -1)), strict=True)
        return self.fuse(context_levels, overlap_mean(parts, whole.at_stride(self.stride)[2:]), whole)


def build_network(config: ModelConfig, drop_path: float = 0.0) -> Network:
    if isinstance(config.head, SegmentHeadConfig):
        return (HRDASegmenter if config.head.hrda else Segmenter)(config, drop_path)
    return {"backbone": Network, "masked_model": MaskedModel, "classifier": Classifier}[config.kind](config, drop_path)
