"""What the student sees of a crop in training: all of it or, with HRDA, a context view and a detail view."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from beit_adapt.models.architectures import Size
from beit_adapt.models.networks import HRDASegmenter, Segmenter
from beit_adapt.models.windows import Box

DETAIL_SHARE = 0.1


class Prediction(NamedTuple):
    logits: Tensor
    box: Box  # the part of the crop that they are for
    share: float  # of the loss


class WholeCrop:
    def __init__(self, student: Segmenter, size: Size) -> None:
        self.student, self.crop = student, Box(0, 0, *size)

    def __call__(self, images: Tensor) -> Tensor:
        """The views, stacked on the batch axis. Those that span the crop come first."""
        return images

    def predictions(self, levels: list[Tensor]) -> list[Prediction]:
        """From the features of the views. The one that spans the crop comes first."""
        return [Prediction(self.student.decode(levels), self.crop, 1.0)]


class ContextAndDetail(WholeCrop):
    """The crop at half size, and one random window at full size that all images and streams share."""

    student: HRDASegmenter

    def __init__(self, student: HRDASegmenter, size: Size) -> None:
        super().__init__(student, size)
        top, left = (random.randrange(0, side + 1, 2 * student.stride) for side in student.detail_size)
        self.window = Box(top, left, *student.detail_size)

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat([self.student.context(images), self.window.cut(images)])

    def predictions(self, levels: list[Tensor]) -> list[Prediction]:
        context_levels, detail_levels = map(list, zip(*(level.chunk(2) for level in levels), strict=True))
        detail = self.student.decode(detail_levels)
        fused = self.student.fuse(context_levels, detail, self.window)
        return [Prediction(fused, self.crop, 1 - DETAIL_SHARE), Prediction(detail, self.window, DETAIL_SHARE)]


def draw_views(student: Segmenter, size: Size) -> WholeCrop:
    return ContextAndDetail(student, size) if isinstance(student, HRDASegmenter) else WholeCrop(student, size)
