"""Covering an image with half-overlapping windows."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from beit_adapt.models.architectures import Size


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, layers: Tensor) -> Tensor:
        """A view of the last two axes."""
        return layers[..., self.top : self.top + self.height, self.left : self.left + self.width]

    def at_stride(self, stride: int) -> "Box":
        return Box(*(length // stride for length in self))


def size_of(layers: Tensor) -> Size:
    return layers.shape[-2], layers.shape[-1]


def known_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """False for the free sizes of an export, so that a short cut for one size does not get into the graph."""
    return all(statically_known_true(one == other) for one, other in zip(first, second, strict=True))


def window_starts(length: int, window: int) -> list[int]:
    """Half a window apart. The last one ends at the edge."""
    stride, last = max(1, window // 2), max(0, length - window)
    return [min(turn * stride, last) for turn in range(math.ceil(last / stride) + 1)]


def cover(size: Size, window: Size) -> list[Box]:
    corners = product(*map(window_starts, size, window))
    return [Box(top, left, *map(min, size, window)) for top, left in corners]


def overlap_mean(parts: Iterable[tuple[Box, Tensor]], size: Size) -> Tensor:
    """At each pixel, the mean of the parts that cover it, in fp32."""
    total = count = None
    for box, part in parts:
        if total is None or count is None:
            total, count = (part.new_zeros(*shape, *size, dtype=torch.float32) for shape in (part.shape[:-2], ()))
        box.cut(total).add_(part)
        box.cut(count).add_(1)
    assert total is not None and count is not None
    return total.div_(count)
