"""A fast dilated depthwise convolution. For channels-last maps, torch has only slow ones, on a CPU and on a GPU."""

from functools import lru_cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from beit_adapt.models.backbone import at_autocast


def _places(length: int, dilation: int, device: torch.device) -> Tensor:
    """Where each position of an axis goes: those `dilation` apart become neighbours, with a gap after each run."""
    runs = torch.arange(length, device=device) % dilation
    return runs.argsort(stable=True).argsort() + runs


class _Tiling:
    """Lays a map's d x d interleaved sub-grids side by side, with zeros between. There the dilation is 1."""

    def __init__(self, batch: int, height: int, width: int, dilation: int, device: torch.device) -> None:
        rows, columns = (side + min(side, dilation) - 1 for side in (height, width))
        self.plain, self.tiled = (batch, height, width), (batch, rows, columns)
        down = torch.arange(batch, device=device)[:, None] * rows + _places(height, dilation, device)
        self.places = (down[..., None] * columns + _places(width, dilation, device)).flatten()
        filled, self.origins = self.places.sort()
        self.starts = torch.searchsorted(filled, torch.arange(batch * rows * columns, device=device))

    def spread(self, feature_map: Tensor) -> Tensor:
        """Each place is the sum of one pixel or, in a gap, of none."""
        pixels = feature_map.permute(0, 2, 3, 1).flatten(0, 2).detach()
        tiles = F.embedding_bag(self.origins, pixels, self.starts, mode="sum")
        return tiles.unflatten(0, self.tiled).permute(0, 3, 1, 2)

    def gather(self, tiles: Tensor) -> Tensor:
        pixels = tiles.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, self.places)
        return pixels.unflatten(0, self.plain).permute(0, 3, 1, 2)


_tiling = lru_cache(maxsize=12)(_Tiling)


class _OnTiles(torch.autograd.Function):
    """Keeps only its input, which the head's branches share."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tiling: _Tiling) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tiling = tiling
        return tiling.gather(F.conv2d(tiling.spread(x), weight, padding=1, groups=len(weight)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), tiling = ctx.saved_tensors, ctx.tiling
        tiles, options = tiling.spread(gradient), {"padding": 1, "groups": len(weight)}
        grad_weight = conv2d_weight(tiling.spread(x), weight.shape, tiles, **options)
        return tiling.gather(F.conv2d(tiles, weight.flip(2, 3), None, **options)), grad_weight, None


def _shifted_sum(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Nine shifted copies, each with its weight, which the compiler can fuse."""
    height, width = x.shape[-2:]
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, *[dilation] * 4))
    terms = [
        padded.narrow(1, row * dilation, height).narrow(2, column * dilation, width) * weight[:, 0, row, column]
        for row, column in product(range(3), repeat=2)
    ]
    return sum(terms[1:], terms[0]).to(x.dtype).permute(0, 3, 1, 2)


class DilatedDepthwise(nn.Conv2d):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(channels, channels, 3, padding=dilation, dilation=dilation, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # first, since torch 2.11 may call compiling an export too
            return _shifted_sum(at_autocast(x), self.weight, self.dilation[0])
        if torch.compiler.is_exporting():
            return super().forward(x)
        tiling = _tiling(len(x), *x.shape[-2:], self.dilation[0], x.device)
        return _OnTiles.apply(at_autocast(x), at_autocast(self.weight), tiling)
