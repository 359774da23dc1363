"""A backbone with a head. Every network takes plain RGB images and knows its own normalisation and classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beit_adapt.models.architectures import (
    ClassHeadConfig,
    ModelConfig,
    SegmentHeadConfig,
    TokenHeadConfig,
    ViTConfig,
)
from beit_adapt.models.backbone import SELF_ATTENTION, Features, SelfAttention
from beit_adapt.models.decoders import DAFormerHead, LightHead, Pyramid, resize
from beit_adapt.models.mit import MiT
from beit_adapt.models.vit import ViT, init_layer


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
        return (as_float(images) - self.mean) / self.std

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
        tokens = self.backbone(self.normalize(images), masked=masked).tokens[:, -patches:]
        return self.lm_head(tokens.take_along_dim(positions[..., None], dim=1))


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
        tokens = self.backbone(normalized).tokens
        return self.fc_norm(tokens[:, self.prefix :].mean(1) if self.head_config.pooling == "mean" else tokens[:, 0])

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, classes), followed by the unknown class's if the model has one."""
        return self.head(self.embed(self.normalize(images)))


class Segmenter(Network):
    def __init__(self, config: ModelConfig, drop_path: float = 0.0) -> None:
        super().__init__(config, drop_path)
        assert isinstance(config.head, SegmentHeadConfig)
        self.head_config = config.head
        widths, channels, classes = self.backbone.level_widths, config.head.channels, len(config.class_names)
        light = config.head.decoder == "light"
        self.pyramid = Pyramid(widths[-1]) if isinstance(self.backbone, ViT) and not light else nn.Identity()
        self.head = LightHead(widths[-1], channels, classes) if light else DAFormerHead(widths, channels, classes)

    def fit(self, images: Tensor) -> Tensor:
        """Normalise, and resize to a size that the backbone covers without dropping pixels.

        With patch 14, each 16 pixels become one patch, so a crop has the same tokens and strides as with patch 16.
        """
        normalized = self.normalize(images)
        if isinstance(self.backbone, MiT):
            return resize(normalized, [max(32, side) for side in images.shape[-2:]])
        patch, stride = self.backbone.config.patch_size, self.backbone.config.stride
        return resize(normalized, [math.ceil(side / stride) * patch for side in images.shape[-2:]])

    def encode(self, images: Tensor, rule: SelfAttention = SELF_ATTENTION, keep_projections: bool = False) -> Features:
        return self.backbone(self.fit(images), rule, keep_projections)

    def decode(self, levels: list[Tensor]) -> Tensor:
        """Logits at a quarter of the image's size."""
        return self.head(self.pyramid(levels))

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, classes, height, width) at the images' own size."""
        return F.interpolate(self.decode(self.encode(images).levels).float(), images.shape[-2:], mode="bilinear")


def build_network(config: ModelConfig, drop_path: float = 0.0) -> Network:
    kinds = {"backbone": Network, "masked_model": MaskedModel, "classifier": Classifier, "segmenter": Segmenter}
    return kinds[config.kind](config, drop_path)
