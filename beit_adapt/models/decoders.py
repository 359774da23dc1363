"""Segmentation heads: from a backbone's four levels to class logits at stride 4."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from beit_adapt.compiling import compilable
from beit_adapt.models.backbone import recomputed
from beit_adapt.models.windows import Box, known_equal, size_of

DILATIONS = (6, 12, 18)
DROPOUT = 0.1


def resize(feature_map: Tensor, size: Sequence[int]) -> Tensor:
    if known_equal(feature_map.shape[-2:], size):
        return feature_map
    return F.interpolate(feature_map, size=tuple(size), mode="bilinear")


def fuse_scales(context: Tensor, attention: Tensor, detail: Tensor, box: Box) -> Tensor:
    """HRDA's up((1 - a) x context) + up(a) x detail, on a grid twice as fine as the context's. a is 0 outside `box`."""
    height, width = (2 * side for side in size_of(context))
    inside = torch.zeros_like(attention[0, 0])
    box.at_stride(2).cut(inside).fill_(1)
    attention = attention * inside
    detail = F.pad(detail, (box.left, width - box.left - box.width, box.top, height - box.top - box.height))
    return resize((1 - attention) * context, (height, width)) + resize(attention, (height, width)) * detail


class DilatedDepthwise(nn.Conv2d):
    """On a CPU, runs as an undilated convolution on the d x d interleaved sub-grids: the same values, far sooner."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(channels, channels, 3, padding=dilation, dilation=dilation, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not torch.compiler.is_exporting():
            return recomputed(self._on_sub_grids, x)  # or each branch would keep its own reordered copy of `x`
        return super().forward(x)

    def _on_sub_grids(self, x: Tensor) -> Tensor:
        d, (height, width) = self.dilation[0], x.shape[-2:]
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, -width % d, 0, -height % d))
        grids = rearrange(padded, "b (h i) (w j) c -> (b i j) h w c", i=d, j=d).permute(0, 3, 1, 2)
        grids = F.conv2d(grids, self.weight, padding=1, groups=self.groups).permute(0, 2, 3, 1)
        merged = rearrange(grids, "(b i j) h w c -> b (h i) (w j) c", i=d, j=d)
        return merged[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def _normalised(conv: nn.Conv2d) -> nn.Sequential:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(conv.out_channels), relu=nn.ReLU(inplace=True)))


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return _normalised(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False))


def _classifier(channels: int, classes: int) -> nn.Conv2d:
    classifier = nn.Conv2d(channels, classes, 1)
    nn.init.normal_(classifier.weight, std=0.01)
    assert classifier.bias is not None
    nn.init.zeros_(classifier.bias)
    return classifier


def _doubling(inputs: int, outputs: int, bias: bool = True) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, 2, stride=2, bias=bias)


class Pyramid(nn.ModuleList):
    """Takes a ViT's four levels, all at stride 16, to strides 4, 8, 16 and 32."""

    def __init__(self, width: int) -> None:
        # The norm would cancel a bias, and Adam would then turn the rounding in its zero gradient into steps.
        first = _doubling(width, width, bias=False)
        quadrupling = nn.Sequential(first, nn.BatchNorm2d(width), nn.GELU(), _doubling(width, width))
        super().__init__([quadrupling, _doubling(width, width), nn.Identity(), nn.MaxPool2d(2, ceil_mode=True)])

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [
            scale(level.contiguous(memory_format=torch.channels_last))
            for scale, level in zip(self, levels, strict=True)
        ]


class LevelStack(nn.ModuleList):
    """Takes every level to the same channels and to the first level's size, and stacks them."""

    def __init__(self, level_widths: Sequence[int], channels: int) -> None:
        super().__init__(nn.Linear(width, channels) for width in level_widths)

    def forward(self, levels: list[Tensor]) -> Tensor:
        embedded = (
            embed(level.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for embed, level in zip(self, levels, strict=True)
        )
        return torch.cat([resize(level, levels[0].shape[-2:]) for level in embedded], dim=1)


class DAFormerHead(nn.Module):
    """Hoyer et al. 2022: all levels at one size, fused by a 1x1 and three dilated separable branches.

    Without branches a single 1x1 fuses them, which is HRDA's second head.
    """

    def __init__(self, level_widths: Sequence[int], channels: int, classes: int, branches: bool = True) -> None:
        super().__init__()
        stacked = channels * len(level_widths)
        self.embed = LevelStack(level_widths, channels)
        self.branches = nn.ModuleList([_conv(stacked, channels, 1)] if branches else [])
        for dilation in DILATIONS if branches else ():
            depthwise, pointwise = _normalised(DilatedDepthwise(stacked, dilation)), _conv(stacked, channels, 1)
            self.branches.append(nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=pointwise)))
        self.fuse = _conv(channels * len(self.branches), channels, 3) if branches else _conv(stacked, channels, 1)
        self.dropout = nn.Dropout2d(DROPOUT)
        self.classifier = _classifier(channels, classes)

    @compilable
    def forward(self, levels: list[Tensor]) -> Tensor:
        stacked = self.embed(levels)
        if self.branches:
            stacked = torch.cat([branch(stacked) for branch in self.branches], dim=1)
        return self.classifier(self.dropout(self.fuse(stacked)))


class LightHead(nn.Module):
    """For ViTs (Englert et al. 2024): two doublings and a 3x3 on the last block's tokens."""

    def __init__(self, width: int, channels: int, classes: int) -> None:
        super().__init__()
        convs = _doubling(width, channels), _doubling(channels, channels), nn.Conv2d(channels, channels, 3, padding=1)
        self.layers = nn.Sequential(*(layer for conv in convs for layer in (conv, LayerNorm2d(channels), nn.GELU())))
        self.classifier = _classifier(channels, classes)

    @compilable
    def forward(self, levels: list[Tensor]) -> Tensor:
        return self.classifier(self.layers(levels[-1].contiguous(memory_format=torch.channels_last)))
