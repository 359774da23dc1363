"""Keeps fp16's loss scale from sinking until all gradients round to zero."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from beit_adapt import ranks


class ScaleGuard:
    """torch halves the scale on every skipped step, and doubles it only after 2,000 good ones in a row.

    A loss that is itself not finite is no fault of the scale, so such a step leaves it as it was.
    """

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self.scaler, self.one = scaler, torch.ones((), device=device)
        self.losses = torch.zeros_like(self.one)

    def scale(self) -> Tensor:
        """Unlike `get_scale`, this does not wait for the device."""
        return self.scaler.scale(self.one)

    def add(self, loss: Tensor) -> None:
        self.losses += loss

    @contextmanager
    def correcting(self) -> Iterator[None]:
        """Enter on all ranks, around the step in which the scaler updates itself."""
        before, was_finite = self.scale(), ranks.total(self.losses, just_met=True).isfinite()
        yield
        self.scaler.update(torch.where(was_finite, self.scale(), before).clamp(min=1))
        self.losses.zero_()
