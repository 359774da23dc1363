"""The mean teacher and its pseudo-labels."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from beit_adapt.models.backbone import Projection
from beit_adapt.models.networks import Segmenter
from beit_adapt.models.resizing import resize
from uda_seg.settings import PAPER_CROP, TeacherSettings


class PseudoLabels(NamedTuple):
    labels: Tensor  # (batch, height, width)
    weight: Tensor  # q of Eq. 3, of the same shape
    confident: Tensor  # of the same shape
    projections: list[Projection]  # for [source, target], if the source was given


class Teacher(nn.Module):
    """Runs without dropout or drop path, but its BatchNorm uses the statistics of the batch."""

    def __init__(self, student: Segmenter, settings: TeacherSettings) -> None:
        super().__init__()
        self.settings = settings
        self.network = deepcopy(student).requires_grad_(False).eval()
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.track_running_stats = False
                module.running_mean = module.running_var = module.num_batches_tracked = None

    @torch.no_grad()
    def follow(self, student: Segmenter, steps_taken: int) -> None:
        """With no steps taken since it started, the teacher becomes a copy."""
        momentum = min(1 - 1 / (steps_taken + 1), self.settings.momentum)
        torch._foreach_lerp_(list(self.network.parameters()), list(student.parameters()), 1 - momentum)

    @torch.no_grad()
    def forward(self, target: Tensor, real: Tensor, trusted: Tensor, source: Tensor | None = None) -> PseudoLabels:
        """`real` is false on padding, and `trusted` on margins too. The source is there for the attention loss."""
        images = target if source is None else torch.cat([source, target])
        features = self.network.encode(self.network.context(images), keep_projections=source is not None)
        logits = self.network.coarse_logits(target, [level[-len(target) :] for level in features.levels])
        confidence, labels = resize(logits.float(), target.shape[-2:]).softmax(1).max(1)

        confident = (confidence >= self.settings.threshold) & real
        weight = trusted * (confident.float() if self.settings.per_pixel else confident.sum() / real.sum())
        height = target.shape[-2]
        top, bottom = (round(rows * height / PAPER_CROP) for rows in self.settings.margins)
        weight[:, :top] = 0
        weight[:, height - bottom :] = 0
        return PseudoLabels(labels, weight, confident, features.projections)
