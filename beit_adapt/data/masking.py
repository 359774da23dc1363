"""BEiT's blockwise masking, with an exact count so that every batch has the same shape."""

import math
import random

import torch
from torch import Tensor

from beit_adapt.models.architectures import Size

LOG_ASPECT = math.log(0.3)
TRIES_PER_SIZE = 10


class BlockMasker:
    """Draws from Python's global generator."""

    def __init__(self, grid: Size, count: int, min_block: int = 16) -> None:
        self.grid, self.count, self.min_block = grid, count, min_block

    def _rectangle(self, smallest: int, largest: int) -> set[int]:
        rows, columns = self.grid
        area, aspect = random.uniform(smallest, largest), math.exp(random.uniform(LOG_ASPECT, -LOG_ASPECT))
        height = min(rows, max(1, round(math.sqrt(area * aspect))))
        width = min(columns, max(1, round(math.sqrt(area / aspect))))
        top, left = random.randint(0, rows - height), random.randint(0, columns - width)
        return {row * columns + column for row in range(top, top + height) for column in range(left, left + width)}

    def rectangles(self) -> list[set[int]]:
        """They may overlap, and together cover exactly `count` patches."""
        chosen: list[set[int]] = []
        masked: set[int] = set()
        misses = 0
        while remaining := self.count - len(masked):
            # Where no rectangle of the minimum size fits the rest of the budget, the minimum gives way.
            smallest = max(1, min(self.min_block, remaining) - misses // TRIES_PER_SIZE)
            rectangle = self._rectangle(smallest, remaining)
            misses += 1
            if len(rectangle) >= smallest and 0 < len(rectangle - masked) <= remaining:
                chosen.append(rectangle)
                masked |= rectangle
                misses = 0
        return chosen

    def __call__(self) -> Tensor:
        """The sorted indices of the masked patches."""
        return torch.tensor(sorted(set().union(*self.rectangles())), dtype=torch.int64)
