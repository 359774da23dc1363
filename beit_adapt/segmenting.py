"""A segmenter's mask for one image of any size."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise

import numpy as np
import torch
from more_itertools import sliced
from torch import Tensor

from beit_adapt.data.pixels import resize_pixels
from beit_adapt.models.architectures import Size
from beit_adapt.models.networks import Segmenter
from beit_adapt.models.resizing import resize
from beit_adapt.models.windows import Box, cover, overlap_mean, size_of, window_starts
from beit_adapt.settings import InferenceSettings

# Attention grows with the square of the area, so larger images are cut into windows whatever the setting.
MAX_WHOLE_PIXELS = 2048 * 1024
PIXELS_PER_PASS = 1024 * 1024
LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}  # a CPU gains from its cache, and a GPU from few kernels
MAX_SIDES_LONG, MAX_SLIVER_GROWTH = 16, 2
NO_CLASS = 255  # where the logits are not finite; callers look for it when they next wait for the device


def scaled_size(image: Tensor, size: int | Size | None) -> Size:
    """`size` is the shorter side, or an exact height and width."""
    if isinstance(size, tuple):
        return size
    height, width = size_of(image)
    scale = 1 if size is None else size / min(height, width)
    # A sliver, as at the edge of a tiled image, would grow without bound.
    scale = min(scale, max(MAX_SLIVER_GROWTH, MAX_SIDES_LONG * (size or 0) / max(height, width)))
    return round(height * scale), round(width * scale)


def at_model_scale(image: Tensor, model: Segmenter) -> Tensor:
    return resize_pixels(image, scaled_size(image, model.head_config.shorter_side))


def apply_overrides(model: Segmenter, settings: InferenceSettings) -> None:
    head = model.head_config
    model.head_config = replace(
        head, shorter_side=settings.size or head.shorter_side, inference=settings.inference or head.inference
    )


def sliding_logits(logits_of: Callable[[Tensor], Tensor], image: Tensor, window: Size) -> Iterator[Tensor]:
    """The mean of the logits of all windows that cover each pixel of a (3, height, width) image.

    It comes in bands of rows from the top, because a large image's logits would not fit in memory.
    """
    height, width = size_of(image)
    boxes, tops = cover((height, width), window), window_starts(height, window[0])
    groups = sliced(boxes, max(1, PIXELS_PER_PASS // math.prod(window)))
    logits = chain.from_iterable(logits_of(torch.stack([box.cut(image) for box in group])) for group in groups)
    parts = zip((box._replace(top=0) for box in boxes), logits, strict=True)
    strips: list[Tensor] = []  # what the rows of windows so far hold from `top` down
    for top, bottom in pairwise([*tops, height]):
        strips.append(overlap_mean(islice(parts, len(boxes) // len(tops)), (boxes[0].height, width)))
        rows = bottom - top
        cuts = [strip[:, :rows] for strip in strips]
        yield overlap_mean(((Box(0, 0, *size_of(cut)), cut) for cut in cuts), (rows, width))
        strips = [strip[:, rows:] for strip in strips if strip.shape[1] > rows]


def _rows_at(logits: Tensor, places: np.ndarray, width: int) -> Tensor:
    """Rows of a new width, at rising fractional `places`. Those lie on the host, so that a GPU is not waited for."""
    first, last = math.floor(places[0]), math.ceil(places[-1])
    wide = resize(logits[None, :, first : last + 1], (last + 1 - first, width))[0]
    offsets = torch.from_numpy(places - first).to(logits.device, non_blocking=True)
    above, below = (wide.index_select(1, rows.long()) for rows in (offsets.floor(), offsets.ceil()))
    return above.lerp_(below, offsets.frac().to(above.dtype)[:, None])


def _resized(bands: Iterable[Tensor], height: int, size: Size) -> Iterator[Tensor]:
    """Bilinear resizing of (classes, `height`, width) logits that come in bands. It yields a few rows at a time."""
    # For each new row that is still to come, where it lies among the old rows.
    places = ((np.arange(size[0]) + 0.5) * height / size[0] - 0.5).clip(0, height - 1)
    bottom, last_row = 0, None
    for band in bands:
        held = band if last_row is None else torch.cat([last_row, band], dim=1)  # new rows lie between two bands too
        bottom, last_row = bottom + band.shape[1], band[:, -1:]
        ready = places <= bottom - 1
        together = max(1, LOGITS_AT_ONCE[held.device.type] // (len(held) * size[1]))
        within = places[ready] - (bottom - held.shape[1])
        for first in range(0, len(within), together):
            yield _rows_at(held, within[first : first + together], size[1])
        places = places[~ready]


def segment(model: Segmenter, image: Tensor, size: Size) -> Tensor:
    """Class numbers of the given size, for a (3, height, width) image that is at the model's scale."""
    whole = model.head_config.inference == "whole" and image[0].numel() <= MAX_WHOLE_PIXELS
    bands = [model(image[None])[0]] if whole else sliding_logits(model, image, model.config.image_size)
    peaks = (logits.max(0) for logits in _resized(bands, image.shape[1], size))
    return torch.cat([classes.to(torch.uint8).masked_fill_(~best.isfinite(), NO_CLASS) for best, classes in peaks])
