"""Colour jitter for whole batches, on the device that trains."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import adjust_hue, rgb_to_grayscale

# Each change blends a pixel with an anchor, made of these shares of its own grey and of the image's mean grey.
BRIGHTNESS, CONTRAST, SATURATION = (0.0, 0.0), (0.0, 1.0), (1.0, 0.0)


def draw_changes(strength: float) -> Tensor:
    """One image's (3, 3) changes in a random order: each is a factor and an anchor. Draws from Python's generator."""
    anchors = random.sample([BRIGHTNESS, CONTRAST, SATURATION], 3)
    return torch.tensor([(random.uniform(max(0, 1 - strength), 1 + strength), *anchor) for anchor in anchors])


def apply_changes(views: Sequence[Tensor], changes: Tensor) -> list[Tensor]:
    """The views are (batch, 3, height, width) renderings of the same images in [0, 1]. `changes` is (batch, any, 3)."""
    for change in changes[..., None, None, None].unbind(1):
        factor, own_share, mean_share = change.unbind(1)
        greys = [rgb_to_grayscale(view) for view in views]
        offset = (1 - factor) * mean_share * greys[0].mean((1, 2, 3), keepdim=True)
        anchors = (torch.addcmul(offset, grey, (1 - factor) * own_share) for grey in greys)
        views = [torch.addcmul(anchor, view, factor).clamp_(0, 1) for anchor, view in zip(anchors, views, strict=True)]
    return list(views)


def jitter(images: Tensor, strength: float, hue: float = 0.0) -> Tensor:
    """Change brightness, contrast, saturation and hue, in a random order and by random factors for each image."""
    changes = torch.stack([draw_changes(strength) for _ in images]).to(images.device, non_blocking=True)
    before_hue = random.randint(0, 3)
    (images,) = apply_changes([images], changes[:, :before_hue])
    if hue:
        images = torch.stack([adjust_hue(image, random.uniform(-hue, hue)) for image in images])
    return apply_changes([images], changes[:, before_hue:])[0]
