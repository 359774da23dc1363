"""Signs of how adaptation is going that need no target labels."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.console import say
from uda_seg.teacher import PseudoLabels

SMOOTHING = 0.3
ESTABLISHED_SHARE = 2e-4
COLLAPSED_TO = 0.05


@torch.no_grad()
def health_terms(pseudo: PseudoLabels, mixed_logits: Tensor, from_source: Tensor, real: Tensor) -> dict[str, Tensor]:
    """Counted on the student's coarse grid, which is plenty for a trend. `real` is false on padding."""
    layers = torch.stack([pseudo.labels, pseudo.confident, real & ~from_source, real], dim=1).to(torch.uint8)
    labels, confident, on_target, real = F.interpolate(layers, mixed_logits.shape[-2:], mode="nearest").unbind(1)
    shares = torch.zeros(mixed_logits.shape[1], device=labels.device)
    shares.index_add_(0, labels.flatten().long(), real.flatten().to(shares))
    peaks, predicted = mixed_logits.max(1)
    agrees = (predicted == labels) & peaks.isfinite()  # diverged networks would agree on the first class
    return {
        "confident_share": confident.sum() / shares.sum(),
        "agreement": (agrees * on_target).sum() / on_target.sum().clamp(min=1),
        "pseudo_label_shares": shares / shares.sum(),
    }


class CollapseWatch:
    """Warns when a class that the teacher used to find all but vanishes from the pseudo-labels."""

    def __init__(self, class_names: tuple[str, ...]) -> None:
        self.class_names = class_names
        self.shares: np.ndarray | None = None
        self.peaks = np.zeros(len(class_names))
        self.collapsed: set[int] = set()

    def observe(self, shares: list[float], confident_share: float) -> None:
        if self.shares is None and confident_share < 0.1:  # an untrained teacher's guesses set no standard
            return
        latest = np.array(shares)
        self.shares = latest if self.shares is None else self.shares + SMOOTHING * (latest - self.shares)
        self.peaks = np.maximum(self.peaks, self.shares)
        is_gone = (self.peaks > ESTABLISHED_SHARE) & (self.shares < COLLAPSED_TO * self.peaks)
        collapsed = set(np.flatnonzero(is_gone).tolist())
        for index in sorted(collapsed - self.collapsed):
            name = self.class_names[index]
            say(
                f"Warning: '{name}' has collapsed in the pseudo-labels: from {self.peaks[index]:.3%} "
                f"of the pixels to {self.shares[index]:.3%}. If the target holds it, try another --train.seed."
            )
        self.collapsed = collapsed
