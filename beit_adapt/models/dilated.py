"""A dilated depthwise convolution that is also fast on a CPU, where torch's own is up to a hundred times slower."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from beit_adapt.models.backbone import at_autocast


def _places(length: int, dilation: int) -> Tensor:
    """Where each position of an axis goes: those `dilation` apart become neighbours, with a gap after each run."""
    runs = torch.arange(length) % dilation
    return runs.argsort(stable=True).argsort() + runs


class _Tiling:
    """Lays a map's d x d interleaved sub-grids side by side, with zeros between. There the dilation is 1."""

    def __init__(self, batch: int, height: int, width: int, dilation: int) -> None:
        rows, columns = (side + min(side, dilation) - 1 for side in (height, width))
        self.plain, self.tiled = (batch, height, width), (batch, rows, columns)
        down = torch.arange(batch)[:, None] * rows + _places(height, dilation)
        self.places = (down[..., None] * columns + _places(width, dilation)).flatten()
        filled, self.origins = self.places.sort()
        self.starts = torch.searchsorted(filled, torch.arange(batch * rows * columns))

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
        of_weight = conv2d_weight(tiling.spread(x), weight.shape, tiles, **options)
        return tiling.gather(F.conv2d(tiles, weight.flip(2, 3), None, **options)), of_weight, None


class DilatedDepthwise(nn.Conv2d):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(channels, channels, 3, padding=dilation, dilation=dilation, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():
            return super().forward(x)
        tiling = _tiling(len(x), *x.shape[-2:], self.dilation[0])
        return _OnTiles.apply(at_autocast(x), at_autocast(self.weight), tiling)
