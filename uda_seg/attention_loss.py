"""The cross-domain attention consistency loss (Section 3.3)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.compiling import compilable
from beit_adapt.models.architectures import Size
from beit_adapt.models.backbone import CPU_MAPS_AT_ONCE, Projection

PAPER_KEYS = 256


def _side(from_source: Tensor, grid: Size) -> Tensor:
    """M' of Eq. 6: (batch, 1, tokens), true where a token comes from the source."""
    return F.interpolate(from_source[:, None].to(torch.uint8), grid, mode="nearest").flatten(2).bool()


@compilable
def _block_terms(student: Projection, teacher: Projection, query_side: Tensor, key_side: Tensor) -> list[Tensor]:
    """The loss's sum over the maps, and its gradients for the student's q, k and any bias. Heads are on axis 1."""
    on_source, on_target = teacher.logits().chunk(2)
    # Log-softmax, because the log of a softmax overflows in fp16.
    guide = torch.where(query_side[..., None], on_source, on_target).log_softmax(-1, dtype=torch.float32)  # Eq. 6
    ours = student.logits().log_softmax(-1, dtype=torch.float32)
    masked_guide = guide.exp().mul_((query_side[..., None] == key_side[..., None, :]).float())
    loss = guide.sub_(ours).mul_(masked_guide).sum((2, 3))  # Eq. 7

    # For p = masked_guide, the gradient for the student's logits is their softmax times sum(p), less p.
    dtype = torch.float32 if student.q.dtype == torch.float16 else student.q.dtype  # or small shares would be lost
    grad_logits = ours.exp_().mul_(masked_guide.sum(-1, keepdim=True)).sub_(masked_guide).to(dtype)
    q, k = (part.to(dtype) * part.shape[-1] ** -0.5 for part in (student.q, student.k))
    with torch.autocast(q.device.type, enabled=False):
        terms = [loss, grad_logits @ k, grad_logits.mT @ q]
    return terms if student.bias is None else [*terms, grad_logits.sum(0, keepdim=True, dtype=dtype)]


class _WithGradients(torch.autograd.Function):
    """A mean over `count` elements, whose sum's gradients for the `inputs` are known."""

    @staticmethod
    def forward(ctx: Any, terms: list[Tensor], count: int, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*terms[1:])
        ctx.count = count
        return terms[0].sum() / count

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.saved_tensors, gradient / ctx.count)


def _block_loss(student: Projection, teacher: Projection, query_side: Tensor, key_side: Tensor) -> Tensor:
    q, k, _, bias = student[:4]
    heads, count = q.shape[1], q[..., 0].numel() * k.shape[2]
    together = max(1, CPU_MAPS_AT_ONCE * heads // count) if q.is_cpu else heads
    with torch.no_grad():
        groups = (slice(first, first + together) for first in range(0, heads, together))
        parts = [_block_terms(student.heads(group), teacher.heads(group), query_side, key_side) for group in groups]
    terms = parts[0] if len(parts) == 1 else [torch.cat(term, dim=1) for term in zip(*parts, strict=True)]
    return _WithGradients.apply(terms, count, q, k, *([] if bias is None else [bias]))


def attention_loss(student: list[Projection], teacher: list[Projection], from_source: Tensor) -> Tensor:
    """The mean over blocks, and over every element of their maps.

    `student` holds the mixed images, and `teacher` [source, target] on the batch axis. `from_source` is the
    (batch, height, width) mix mask. A block's gradients are taken along with its loss, so its maps are built once
    and never kept.
    """
    sides = {
        grid: _side(from_source, grid) for grid in {g for block in student for g in (block.query_grid, block.key_grid)}
    }
    losses = [
        _block_loss(ours.patches_only(), theirs.patches_only(), sides[ours.query_grid], sides[ours.key_grid])
        for ours, theirs in zip(student, teacher, strict=True)
    ]
    return torch.stack(losses).mean()


def weight_for_keys(student: list[Projection]) -> float:
    """The mean over keys shrinks as keys are added. This keeps each query's pull as strong as in the paper."""
    rows, columns = student[-1].key_grid
    return rows * columns / PAPER_KEYS
