"""BEiT's relative position table and absolute position embeddings, at any grid."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from beit_adapt.models.architectures import Size
from beit_adapt.models.backbone import as_map, as_tokens, at_autocast
from beit_adapt.models.windows import known_equal

CLASS_TOKEN_ROWS = 3
MAX_EXPORTED_SIDE = 128  # patches
MAX_SMALL_GRID = 1024  # patches, whose index takes 8 MB. It grows with their square


def table_rows(grid: Size) -> int:
    return (2 * grid[0] - 1) * (2 * grid[1] - 1) + CLASS_TOKEN_ROWS


def _cached(function: Callable[..., Tensor], entries: int = 8) -> Callable[..., Tensor]:
    """Except while exporting or compiling, where sizes are symbols and tensors are stand-ins."""
    cached = lru_cache(maxsize=entries)(torch.inference_mode(False)(function))  # training may use the result later
    return lambda *arguments: (function if torch.compiler.is_compiling() else cached)(*arguments)


def _spline_matrix(old_side: int, new_side: int) -> np.ndarray:
    """Cubic interpolation along one axis of the table, as a (new offsets, old offsets) matrix.

    The old offsets sit at 0, ±1, ±(1 + r), ±(1 + r + r²), ..., with the last on the new largest offset.
    """
    from scipy.interpolate import CubicSpline
    from scipy.optimize import brentq

    old_reach, new_reach = old_side - 1, new_side - 1
    identity = np.eye(2 * old_reach + 1)
    if old_reach == 0:
        matrix = np.ones((2 * new_reach + 1, 1))
    elif new_reach == old_reach or (new_reach < old_reach and new_reach <= 2):
        matrix = identity[old_reach - new_reach : old_reach + new_reach + 1]  # the knots that are needed, unchanged
    else:
        powers = np.arange(old_reach)
        gaps = (
            [new_reach] if old_reach == 1 else brentq(lambda r: (r**powers).sum() - new_reach, 0, new_reach) ** powers
        )
        knots = np.cumsum(gaps)
        matrix = CubicSpline(np.r_[-knots[::-1], 0, knots], identity)(np.arange(-new_reach, new_reach + 1))
    return matrix.astype(np.float32)


@_cached
def _spline(old_side: int, new_side: int, device: torch.device) -> Tensor:
    """For an export's free side, the matrices of all sides are stored in a row. The one for n starts at (n - 1)²."""
    if isinstance(new_side, int):
        return torch.from_numpy(_spline_matrix(old_side, new_side)).to(device)
    matrices = np.concatenate([_spline_matrix(old_side, side) for side in range(1, MAX_EXPORTED_SIDE + 1)])
    return torch.from_numpy(matrices)[torch.arange(2 * new_side - 1) + (new_side - 1) * (new_side - 1)]


def resize_table(table: Tensor, old: Size, new: Size) -> Tensor:
    """Resize a (rows, heads) table. Being two matrix products, it also passes gradients."""
    if known_equal(old, new):
        return table
    offsets = table[:-CLASS_TOKEN_ROWS].T.unflatten(1, (2 * old[0] - 1, 2 * old[1] - 1))
    down, across = (_spline(*sides, table.device).to(table.dtype) for sides in zip(old, new, strict=True))
    with torch.autocast(table.device.type, enabled=False):
        resized = down @ offsets @ across.T
    return torch.cat([resized.flatten(1).T, table[-CLASS_TOKEN_ROWS:]])


def _position_index(grid: Size, device: torch.device) -> Tensor:
    """(tokens, tokens) rows of the table. The last three are from the class token, to it, and from it to itself."""
    rows, columns = grid
    places = (
        torch.arange(rows, device=device)[:, None] * (2 * columns - 1) + torch.arange(columns, device=device)
    ).flatten()
    offsets = (2 * rows - 1) * (2 * columns - 1)
    between_patches = places[:, None] - places + offsets // 2
    first_row = torch.cat([places[:1] + offsets + 2, 0 * places + offsets])
    return torch.cat([first_row[None], torch.cat([0 * places[:, None] + offsets + 1, between_patches], dim=1)])


_small_index, _large_index = _cached(_position_index), _cached(_position_index, entries=1)


def position_bias(table: Tensor, stored: Size, grid: Size) -> Tensor:
    """(1, heads, tokens, tokens). Four dimensions keep attention on its fused path."""
    large = statically_known_true(grid[0] * grid[1] > MAX_SMALL_GRID)
    index, columns = (_large_index if large else _small_index)(grid, table.device), resize_table(table, stored, grid).T
    # A gather lands in this layout, and unlike indexing or an embedding its gradient needs no sorting.
    bias = columns.gather(1, index.flatten().expand(len(columns), -1))
    return at_autocast(bias).unflatten(1, index.shape)[None]


def resize_embedding(embedding: Tensor, old: Size, new: Size, registers: int) -> Tensor:
    """Resize (1, 1 + patches, width) absolute positions as DINOv2 does: only with registers does it antialias."""
    if known_equal(old, new):
        return embedding
    patches = F.interpolate(as_map(embedding[:, 1:], old).float(), size=new, mode="bicubic", antialias=registers > 0)
    return torch.cat([embedding[:, :1], as_tokens(patches)[0].to(embedding.dtype)], dim=1)
