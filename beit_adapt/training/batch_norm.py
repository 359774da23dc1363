"""Keeps BatchNorm's running statistics equal on all ranks, and independent of how micro-batches are shared out."""

import torch
from torch import Tensor, nn

from beit_adapt import ranks


class RunningStatistics:
    """Each micro-batch updates the statistics that the step began with, and the step keeps the mean of the results."""

    def __init__(self, model: nn.Module) -> None:
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        self.buffers = [
            buffer for norm in norms for buffer in (norm.running_mean, norm.running_var) if buffer is not None
        ]
        self.results: list[Tensor] = []
        if self.buffers:
            self.start = torch.cat(self.buffers)

    def _restart(self) -> None:
        torch._foreach_copy_(self.buffers, self.start.split([len(buffer) for buffer in self.buffers]))

    def end_micro_batch(self) -> None:
        if self.buffers:
            self.results.append(torch.cat(self.buffers))
            self._restart()

    def end_step(self, skipped: Tensor) -> None:
        """A skipped step leaves them as they were, since a non-finite forward pass has spoilt its results."""
        if self.buffers:
            mean = ranks.total(torch.stack(self.results).sum(0), just_met=True) / (len(self.results) * ranks.count())
            self.start = torch.where(skipped | ~mean.isfinite().all(), self.start, mean)
            self.results.clear()
            self._restart()
