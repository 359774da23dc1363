"""Training crops. Only the kept window's mask values are looked up."""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from beit_adapt.data.images import to_tensor
from beit_adapt.data.pixels import read_pixels, resize_pixels, to_image
from beit_adapt.models.architectures import Size
from beit_adapt.models.windows import Box, size_of
from beit_adapt.segmenting import scaled_size
from uda_seg.masks import IGNORE, Coding, class_numbers, read_values

REDRAWS = 10
MAX_CLASS_SHARE = 0.75
PADDING_GREY = 116
# In an image of more crops than this, blind redraws would miss a small object, so a crop is aimed at it.
MAX_SEARCHED_CROPS = 16
SURVEYED_PIXELS = 1 << 20


class Window(NamedTuple):
    """A place on the image as it would be at `scaled` size."""

    scaled: Size
    top: int
    left: int
    height: int
    width: int

    def image(self, image: Tensor) -> Tensor:
        (rows, columns), (height, width) = self.scaled, size_of(image)
        if rows * columns <= height * width:
            return Box(*self[1:]).cut(resize_pixels(image, self.scaled))
        # An enlarged image can be of any size, so only its window is rendered, which torch cannot do.
        left, right = (x * width / columns for x in (self.left, self.left + self.width))
        top, bottom = (y * height / rows for y in (self.top, self.top + self.height))
        size, box = (self.width, self.height), (left, top, right, bottom)
        return to_tensor(to_image(image).resize(size, Image.Resampling.BILINEAR, box))

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """The mask's value at the centre of each pixel."""
        rows = (2 * np.arange(self.top, self.top + self.height) + 1) * mask.shape[0] // (2 * self.scaled[0])
        columns = (2 * np.arange(self.left, self.left + self.width) + 1) * mask.shape[1] // (2 * self.scaled[1])
        return mask[:, columns[0] : columns[-1] + 1][rows].take(columns - columns[0], axis=1)


MaskIn = Callable[[Window], np.ndarray]


class Cropper:
    """Draws from Python's global generator. An image smaller than the crop is padded at the bottom and right."""

    def __init__(self, size: int | Size | None, crop: Size, zoom: float, mirror: bool = True) -> None:
        self.size, self.crop, self.zoom, self.mirror = size, crop, zoom, mirror

    def _scale(self, image: Tensor) -> Size:
        factor = self.zoom ** random.uniform(-1, 1)
        rows, columns = scaled_size(image, self.size)
        return max(1, round(rows * factor)), max(1, round(columns * factor))

    def _window(self, scaled: Size, around: Sequence[int] | None = None) -> Window:
        """Anywhere, or anywhere that holds the pixel `around`."""
        size = height, width = min(self.crop[0], scaled[0]), min(self.crop[1], scaled[1])
        if around is None:
            top, left = random.randint(0, scaled[0] - height), random.randint(0, scaled[1] - width)
        else:
            top, left = (
                random.randint(max(0, at + 1 - side), min(at, whole - side))
                for at, side, whole in zip(around, size, scaled, strict=True)
            )
        return Window(scaled, top, left, height, width)

    def _places(self, wanted: int | None, scaled: Size, mask_in: MaskIn) -> np.ndarray:
        """(count, 2) pixels to aim at. There are none where the image is small enough to search."""
        if wanted is None or math.prod(scaled) <= MAX_SEARCHED_CROPS * math.prod(self.crop):
            return np.empty((0, 2), int)
        step = math.ceil(math.sqrt(math.prod(scaled) / SURVEYED_PIXELS))
        grid = math.ceil(scaled[0] / step), math.ceil(scaled[1] / step)
        cells = np.argwhere(mask_in(Window(grid, 0, 0, *grid)) == wanted)
        return (2 * cells + 1) * scaled // (2 * np.array(grid))  # their centres

    def _varied_window(self, scaled: Size, mask_in: MaskIn, places: np.ndarray) -> tuple[Window, Tensor, Tensor]:
        """Unless it is aimed, it is redrawn while one class covers most of it. With its mask and pixels per class."""
        around = places[random.randrange(len(places))].tolist() if len(places) else None
        for _ in range(1 + REDRAWS):
            window = self._window(scaled, around)
            mask = torch.from_numpy(mask_in(window))
            counts = mask.flatten().bincount(minlength=IGNORE)[:IGNORE]
            if around or int(counts.max()) < MAX_CLASS_SHARE * int(counts.sum()):
                break
        return window, mask, counts

    def _flip_and_pad(self, *layers: tuple[Tensor, int]) -> list[Tensor]:
        flip = self.mirror and random.random() < 0.5
        padding = 0, self.crop[1] - layers[0][0].shape[-1], 0, self.crop[0] - layers[0][0].shape[-2]
        return [
            torch.nn.functional.pad(layer.flip(-1) if flip else layer, padding, value=fill) for layer, fill in layers
        ]

    def labelled(
        self, path: Path, label: Path, coding: Coding, wanted: int | None = None, pixels: float = 0
    ) -> list[Tensor]:
        """Image and class numbers. With a `wanted` class, the crop is redrawn until it holds over `pixels` of it."""
        image, values = read_pixels(path), read_values(label, coding)

        def mask_in(window: Window) -> np.ndarray:
            return class_numbers(window.mask(values), coding, label)

        places = self._places(wanted, scaled := self._scale(image), mask_in)
        for _ in range(1 + REDRAWS):
            window, mask, counts = self._varied_window(scaled, mask_in, places)
            if wanted is None or counts[wanted] > pixels:
                break
        return self._flip_and_pad((window.image(image), PADDING_GREY), (mask, IGNORE))

    def unlabelled(self, path: Path, margins: tuple[int, int, int] = (0, 0, 0)) -> list[Tensor]:
        """The image, which of its pixels are not padding, and which also lie within the image's margins."""
        image = read_pixels(path)
        window = self._window(self._scale(image))
        (rows, columns), (top, bottom, sides) = window.scaled, margins
        down, across = torch.arange(window.height)[:, None] + window.top, torch.arange(window.width) + window.left
        trusted = ((top <= down) & (down < rows - bottom)) & ((sides <= across) & (across < columns - sides))
        real = torch.ones_like(trusted)
        return self._flip_and_pad((window.image(image), PADDING_GREY), (real, False), (trusted, False))
