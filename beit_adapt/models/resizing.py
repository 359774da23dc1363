"""Bilinear resizing of (batch, channels, height, width) maps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.models.windows import known_equal, size_of


def resize(feature_map: Tensor, size: Sequence[int]) -> Tensor:
    if known_equal(feature_map.shape[-2:], size):
        return feature_map
    return F.interpolate(feature_map, size=tuple(size), mode="bilinear")


@lru_cache(maxsize=16)
def _shares(old: int, new: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(old, new): how much of each old position goes into each new one."""
    return F.interpolate(torch.eye(old, dtype=torch.float64, device=device)[None], new, mode="linear")[0].to(dtype)


class _ResizedFeatures(torch.autograd.Function):
    """torch's gradient scatters pixel by pixel, in no fixed order on a GPU. This one is a product along each axis."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, size: Sequence[int]) -> Tensor:
        ctx.old_size = size_of(features)
        with torch.autocast(features.device.type, enabled=False):  # on a GPU it would widen the result to fp32
            return resize(features, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sides = zip(ctx.old_size, size_of(gradient), strict=True)
        down, across = (_shares(old, new, gradient.device, gradient.dtype) for old, new in sides)
        rows = down @ gradient.permute(0, 2, 3, 1).flatten(2)
        return (across @ rows.unflatten(2, (gradient.shape[3], -1))).permute(0, 3, 1, 2), None


def resize_features(features: Tensor, size: Sequence[int]) -> Tensor:
    """For wide channels-last maps, at their own precision."""
    if known_equal(size_of(features), size) or torch.compiler.is_compiling():
        return resize(features, size).to(features.dtype)
    return _ResizedFeatures.apply(features, size)
