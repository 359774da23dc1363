"""The cross-domain attention consistency loss (Section 3.3)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.compiling import compilable
from beit_adapt.models.architectures import Size
from beit_adapt.models.backbone import Projection, recomputed

PAPER_KEYS = 256


def _side(from_source: Tensor, grid: Size) -> Tensor:
    """M' of Eq. 6: (batch, 1, tokens), true where a token comes from the source."""
    return F.interpolate(from_source[:, None].to(torch.uint8), grid, mode="nearest").flatten(2).bool()


def _student_logits(student: Projection) -> Tensor:
    """The gradient of a mean over a whole map is so small that fp16 loses much of it, even when loss-scaled."""
    if student.q.dtype != torch.float16:
        return student.logits()
    with torch.autocast(student.q.device.type, enabled=False):
        return student._replace(q=student.q.float(), k=student.k.float()).logits()


@compilable
def _block_loss(student: Projection, teacher: Projection, query_side: Tensor, key_side: Tensor) -> Tensor:
    on_source, on_target = teacher.logits().chunk(2)
    # Log-softmax, because the log of a softmax overflows in fp16.
    guide = torch.where(query_side[..., None], on_source, on_target).log_softmax(-1, dtype=torch.float32)  # Eq. 6
    divergence = guide.exp() * (guide - _student_logits(student).log_softmax(-1, dtype=torch.float32))
    return (divergence * (query_side[..., None] == key_side[..., None, :])).mean()  # Eq. 7


def attention_loss(student: list[Projection], teacher: list[Projection], from_source: Tensor) -> Tensor:
    """The mean over blocks, and over every element of their maps.

    `student` holds the mixed images, and `teacher` [source, target] on the batch axis. `from_source` is the
    (batch, height, width) mix mask. Maps are rebuilt in the backward pass, so only one block's exist at a time.
    """
    sides = {
        grid: _side(from_source, grid) for grid in {g for block in student for g in (block.query_grid, block.key_grid)}
    }
    losses = [
        recomputed(
            _block_loss, ours.patches_only(), theirs.patches_only(), sides[ours.query_grid], sides[ours.key_grid]
        )
        for ours, theirs in zip(student, teacher, strict=True)
    ]
    return torch.stack(losses).mean()


def weight_for_keys(student: list[Projection]) -> float:
    """The mean over keys shrinks as keys are added. This keeps each query's pull as strong as in the paper."""
    rows, columns = student[-1].key_grid
    return rows * columns / PAPER_KEYS
