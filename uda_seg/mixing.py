"""ClassMix (Olsson et al. 2021) and the colour changes of the mixed image."""

import random

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from beit_adapt.data.colour import jitter
from uda_seg.masks import IGNORE
from uda_seg.settings import AugmentSettings

BLUR_SIGMAS = 0.15, 1.15
BLUR_KERNEL = 11  # over four sigmas to each side
MAX_HUE_TURN = 0.5


def class_mix_mask(labels: Tensor) -> Tensor:
    """For each image, true on a random half (rounded up) of the label values in the whole micro-batch."""
    flat = labels.flatten(1)
    present = torch.zeros(IGNORE + 1, dtype=torch.bool, device=labels.device).scatter_(0, flat.flatten(), True)
    # Ranks in a random order in which absent values come last. Unlike `unique`, this needs no host sync.
    draws = torch.rand(len(labels), IGNORE + 1, device=labels.device).masked_fill(~present, 2)
    chosen = draws.argsort(1).argsort(1) < (present.sum() + 1) // 2
    return chosen.gather(1, flat).view_as(labels)


def disturb_colours(images: Tensor, settings: AugmentSettings) -> Tensor:
    """Whether jitter and blur happen is drawn once for the micro-batch."""
    with torch.autocast(images.device.type, enabled=False):
        if random.random() < settings.jitter_chance:
            images = jitter(images, settings.jitter, hue=min(settings.jitter, MAX_HUE_TURN))
        if random.random() < settings.blur_chance:
            images = gaussian_blur(images, [BLUR_KERNEL] * 2, [random.uniform(*BLUR_SIGMAS)] * 2)
    return images
