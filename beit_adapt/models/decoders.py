"""Segmentation heads: from a backbone's four levels to class logits at stride 4."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from beit_adapt.compiling import compilable
from beit_adapt.models.backbone import at_autocast
from beit_adapt.models.dilated import DilatedDepthwise
from beit_adapt.models.products import Doubling, Pointwise, doubled, per_pixel
from beit_adapt.models.resizing import resize, resize_features
from beit_adapt.models.windows import Box, size_of

DILATIONS = (6, 12, 18)
DROPOUT = 0.1


def fuse_scales(context: Tensor, attention: Tensor, detail: Tensor, box: Box) -> Tensor:
    """HRDA's up((1 - a) x context) + up(a) x detail, on a grid twice as fine as the context's. a is 0 outside `box`."""
    height, width = (2 * side for side in size_of(context))
    inside = torch.zeros_like(attention[0, 0])
    box.at_stride(2).cut(inside).fill_(1)
    attention = attention * inside
    detail = F.pad(detail, (box.left, width - box.left - box.width, box.top, height - box.top - box.height))
    return resize((1 - attention) * context, (height, width)) + resize(attention, (height, width)) * detail


def _normalised(conv: nn.Conv2d) -> nn.Sequential:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(conv.out_channels), relu=nn.ReLU(inplace=True)))


def _pointwise(inputs: int, outputs: int) -> nn.Sequential:
    return _normalised(Pointwise(inputs, outputs, bias=False))


def _classifier(channels: int, classes: int) -> nn.Conv2d:
    classifier = nn.Conv2d(channels, classes, 1)
    nn.init.normal_(classifier.weight, std=0.01)
    assert classifier.bias is not None
    nn.init.zeros_(classifier.bias)
    return classifier


class ToDouble(NamedTuple):
    """A level whose last doubling is still to be done."""

    feature_map: Tensor
    doubling: Doubling

    def through(self, embed: nn.Linear) -> Tensor:
        """Both layers are linear, and their product costs a quarter of running one after the other."""
        weight = at_autocast(self.doubling.weight).contiguous(memory_format=torch.channels_last)
        return doubled(self.feature_map, per_pixel(weight, embed.weight), embed(self.doubling.bias))


Level = Tensor | ToDouble


class Pyramid(nn.ModuleList):
    """Takes a ViT's four levels, all at stride 16, to strides 4, 8, 16 and 32."""

    def __init__(self, width: int) -> None:
        # The norm would cancel a bias, and Adam would then turn the rounding in its zero gradient into steps.
        first = Doubling(width, width, bias=False)
        quadrupling = nn.Sequential(first, nn.BatchNorm2d(width), nn.GELU(), Doubling(width, width))
        super().__init__([quadrupling, Doubling(width, width), nn.Identity(), nn.MaxPool2d(2, ceil_mode=True)])

    def forward(self, levels: list[Tensor]) -> list[Level]:
        first, second, third, fourth = (level.contiguous(memory_format=torch.channels_last) for level in levels)
        quadrupling, doubling, _, halving = self
        assert isinstance(quadrupling, nn.Sequential) and isinstance(doubling, Doubling)
        *early, last = quadrupling
        assert isinstance(last, Doubling)
        for layer in early:
            first = layer(first)
        return [ToDouble(first, last), ToDouble(second, doubling), third, halving(fourth)]


class LevelStack(nn.ModuleList):
    """Takes every level to the same channels and to the first level's size, and stacks them."""

    def __init__(self, level_widths: Sequence[int], channels: int) -> None:
        super().__init__(nn.Linear(width, channels) for width in level_widths)

    def forward(self, levels: Sequence[Level]) -> Tensor:
        embedded = []
        for embed, level in zip(self, levels, strict=True):
            assert isinstance(embed, nn.Linear)
            embedded.append(
                level.through(embed) if isinstance(level, ToDouble) else per_pixel(level, embed.weight, embed.bias)
            )
        return torch.cat([resize_features(level, size_of(embedded[0])) for level in embedded], dim=1)


class DAFormerHead(nn.Module):
    """Hoyer et al. 2022: all levels at one size, fused by a 1x1 and three dilated separable branches.

    Without branches a single 1x1 fuses them, which is HRDA's second head.
    """

    def __init__(self, level_widths: Sequence[int], channels: int, classes: int, branches: bool = True) -> None:
        super().__init__()
        stacked = channels * len(level_widths)
        self.embed = LevelStack(level_widths, channels)
        self.branches = nn.ModuleList([_pointwise(stacked, channels)] if branches else [])
        for dilation in DILATIONS if branches else ():
            depthwise, pointwise = _normalised(DilatedDepthwise(stacked, dilation)), _pointwise(stacked, channels)
            self.branches.append(nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=pointwise)))
        if branches:
            self.fuse = _normalised(nn.Conv2d(channels * len(self.branches), channels, 3, padding=1, bias=False))
        else:
            self.fuse = _pointwise(stacked, channels)
        self.dropout = nn.Dropout2d(DROPOUT)
        self.classifier = _classifier(channels, classes)

    @compilable
    def forward(self, levels: Sequence[Level]) -> Tensor:
        stacked = self.embed(levels)
        if self.branches:
            stacked = torch.cat([branch(stacked) for branch in self.branches], dim=1)
        return self.classifier(self.dropout(self.fuse(stacked)))


class LightHead(nn.Module):
    """For ViTs (Englert et al. 2024): two doublings and a 3x3 on the last block's tokens."""

    def __init__(self, width: int, channels: int, classes: int) -> None:
        super().__init__()
        convs = Doubling(width, channels), Doubling(channels, channels), nn.Conv2d(channels, channels, 3, padding=1)
        self.layers = nn.Sequential(*(layer for conv in convs for layer in (conv, LayerNorm2d(channels), nn.GELU())))
        self.classifier = _classifier(channels, classes)

    @compilable
    def forward(self, levels: list[Tensor]) -> Tensor:
        return self.classifier(self.layers(levels[-1].contiguous(memory_format=torch.channels_last)))
