"""Lets the head learn from one stream at a time, and the backbone from all of them at once."""

from typing import Any

import torch
from torch import Tensor


class _WithGradient(torch.autograd.Function):
    """Worth 0. The gradient has been through a backward pass, so it already carries the loss scale."""

    @staticmethod
    def forward(ctx: Any, level: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return level.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


class Relay:
    """Cuts the graph below the head, whose activations are then freed by each stream's own backward pass."""

    def __init__(self, levels: list[Tensor], streams: int) -> None:
        self.levels = levels
        parts = zip(*(level.detach().chunk(streams) for level in levels), strict=True)
        self.streams = [[part.requires_grad_() for part in stream] for stream in parts]

    def loss(self) -> Tensor:
        """Hands the backbone the gradients that the streams have gathered."""
        loss = self.levels[0].new_zeros((), dtype=torch.float32, requires_grad=True)  # even if the backbone is frozen
        for level, *parts in zip(self.levels, *self.streams, strict=True):
            if gradients := [part.grad for part in parts if part.grad is not None]:  # a head may pass a level over
                loss = loss + _WithGradient.apply(level, torch.cat(gradients))
        return loss
