"""A segmenter's mask for one image of any size."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import torch
from more_itertools import sliced
from torch import Tensor

from beit_adapt.data.pixels import resize_pixels
from beit_adapt.models.architectures import Size
from beit_adapt.models.networks import Segmenter
from beit_adapt.models.resizing import resize
from beit_adapt.models.windows import cover, overlap_mean, size_of
from beit_adapt.settings import InferenceSettings

# Attention grows with the square of the area, so larger images are cut into windows whatever the setting.
MAX_WHOLE_PIXELS = 2048 * 1024
PIXELS_PER_PASS = 1024 * 1024
LOGITS_AT_ONCE = 1 << 26
NO_CLASS = 255  # where the logits are not finite; callers look for it when they next wait for the device


def scaled_size(image: Tensor, size: int | Size | None) -> Size:
    """`size` is the shorter side, or an exact height and width."""
    if isinstance(size, tuple):
        return size
    height, width = size_of(image)
    scale = 1 if size is None else size / min(height, width)
    return round(height * scale), round(width * scale)


def at_model_scale(image: Tensor, model: Segmenter) -> Tensor:
    return resize_pixels(image, scaled_size(image, model.head_config.shorter_side))


def apply_overrides(model: Segmenter, settings: InferenceSettings) -> None:
    head = model.head_config
    model.head_config = replace(
        head, shorter_side=settings.size or head.shorter_side, inference=settings.inference or head.inference
    )


def sliding_logits(logits_of: Callable[[Tensor], Tensor], image: Tensor, window: Size) -> Tensor:
    """The mean of the logits of all windows that cover each pixel. `image` is (3, height, width)."""
    boxes, together = cover(size_of(image), window), max(1, PIXELS_PER_PASS // math.prod(window))
    groups = sliced(boxes, together)
    logits = chain.from_iterable(logits_of(torch.stack([box.cut(image) for box in group])) for group in groups)
    return overlap_mean(zip(boxes, logits, strict=True), size_of(image))


def _best_class(logits: Tensor, size: Size) -> Tensor:
    """Argmax after resizing. Classes are resized a few at a time, so that a large mask needs little memory."""
    together = max(1, LOGITS_AT_ONCE // math.prod(size))

    def best_from(first: int) -> tuple[Tensor, Tensor]:
        some = logits[None, first : first + together].to(memory_format=torch.channels_last)  # four times as fast
        return resize(some, size)[0].max(0)

    best, classes = best_from(0)
    for first in range(together, len(logits), together):
        values, indices = best_from(first)
        classes = torch.where(values > best, indices + first, classes)
        best = torch.maximum(values, best)
    return classes.to(torch.uint8).masked_fill_(~best.isfinite(), NO_CLASS)


def segment(model: Segmenter, image: Tensor, size: Size) -> Tensor:
    """Class numbers of the given size, for a (3, height, width) image that is at the model's scale."""
    if model.head_config.inference == "whole" and image[0].numel() <= MAX_WHOLE_PIXELS:
        return _best_class(model(image[None])[0], size)
    return _best_class(sliding_logits(model, image, model.config.image_size), size)
