"""What happened between log lines, counted on the device so that a step never waits for the host."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from beit_adapt import ranks


class Tally:
    def __init__(self, device: torch.device) -> None:
        self.terms: dict[str, list[Tensor]] = defaultdict(list)
        # Non-finite steps: in all, in the current streak, and in the longest streak since this start.
        self.skipped, self.streak, self.longest_streak = torch.zeros(3, dtype=torch.int64, device=device).unbind()

    def add(self, terms: dict[str, Tensor]) -> None:
        for name, term in terms.items():
            self.terms[name].append(term)

    def count_step(self, skipped: Tensor) -> None:
        self.skipped = self.skipped + skipped
        self.streak = (self.streak + 1) * skipped
        self.longest_streak = torch.maximum(self.longest_streak, self.streak)

    def averages(self) -> dict[str, Any]:
        """Each term's mean over its finite values on all ranks, or None if it had none. Starts the next line."""
        averages = {}
        for name, terms in self.terms.items():
            values = torch.stack(terms).float()
            finite = values.isfinite()
            total, count = ranks.total(torch.stack([values.where(finite, 0).sum(0), finite.sum(0)]))
            averages[name] = (total / count).tolist() if count.all() else None
        self.terms.clear()
        return averages
