"""Giving rare classes their due: by sampling (Hoyer et al. 2022), and for short runs by loss weights."""

import math

import numpy as np
from scipy.special import softmax

from beit_adapt.models.architectures import Size
from uda_seg.settings import PAPER_CROP

# The paper's thresholds hold for masks of this size and up, and shrink with smaller ones.
IMAGE_PIXELS, IMAGE_AREA = 3000, 1280 * 720
CROP_PIXELS = 1500
MIN_SHARE = 1e-3  # caps the weight of a class that is all but absent


class RareClassSampler:
    """Draws a class, then an image that holds enough of it."""

    def __init__(self, counts: np.ndarray, temperature: float, crop: Size) -> None:
        """`counts` is (images, classes + 1), with ignored pixels last."""
        pixels = counts[:, :-1]
        enough = pixels > IMAGE_PIXELS * np.minimum(1, counts.sum(1, keepdims=True) / IMAGE_AREA)
        self.classes = np.flatnonzero(pixels.any(0))
        self.chances = softmax((1 - pixels.sum(0)[self.classes] / pixels.sum()) / temperature)
        # A class that is always small is drawn from every image that has it.
        self.images = {
            index: np.flatnonzero(enough[:, index] if enough[:, index].any() else pixels[:, index])
            for index in self.classes.tolist()
        }
        self.crop_pixels = CROP_PIXELS * math.prod(crop) / PAPER_CROP**2

    def draw(self) -> tuple[int, int]:
        """A class and an image, from numpy's global generator."""
        wanted = int(np.random.choice(self.classes, p=self.chances))
        return wanted, int(np.random.choice(self.images[wanted]))


def class_weights(counts: np.ndarray, balance: float) -> np.ndarray:
    """Loss weights that fall with a class's share, and average 1 over the source's pixels."""
    shares = counts[:, :-1].sum(0) / counts[:, :-1].sum()
    weights = np.maximum(shares, MIN_SHARE) ** -balance
    return weights / (weights @ shares)
