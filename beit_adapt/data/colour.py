"""Colour jitter for whole batches, on the device that trains."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import adjust_hue, rgb_to_grayscale


def jitter(views: Sequence[Tensor], strength: float, hue: float = 0.0) -> list[Tensor]:
    """Change brightness, contrast, saturation and hue, in a random order and by random factors for each image.

    The views are (batch, 3, height, width) renderings of the same images in [0, 1], and all get the same change.
    """
    views = list(views)
    batch, device = len(views[0]), views[0].device
    for change in torch.randperm(4).tolist():
        if change == 3 and hue:
            turns = torch.empty(batch).uniform_(-hue, hue).tolist()
            views = [torch.stack(list(map(adjust_hue, view, turns))) for view in views]
        elif change < 3 and strength:
            factor = torch.empty(batch, 1, 1, 1, device=device).uniform_(max(0, 1 - strength), 1 + strength)
            if change == 0:
                anchors = [factor.new_zeros(())] * len(views)
            elif change == 1:
                anchors = [rgb_to_grayscale(views[0]).mean((1, 2, 3), keepdim=True)] * len(views)
            else:
                anchors = [rgb_to_grayscale(view) for view in views]
            views = [
                torch.addcmul(anchor * (1 - factor), view, factor).clamp_(0, 1)
                for anchor, view in zip(anchors, views, strict=True)
            ]
    return views
