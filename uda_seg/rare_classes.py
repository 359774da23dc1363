"""Giving rare classes their due: by sampling (Hoyer et al. 2022), and for short runs by loss weights."""

import math

import numpy as np
from scipy.special import softmax

from beit_adapt.models.architectures import Size
from uda_seg.settings import PAPER_CROP

# The paper's thresholds hold for masks of this size and up, and shrink with smaller ones.
IMAGE_PIXELS, IMAGE_AREA = 3000, 1280 * 720
CROP_PIXELS = 1500
# The paper's rule suits street scenes. With few classes it would show some images all the time, and others never.
MAX_CLASS_CHANCE = 0.25
MAX_RATE, NEGLECTED_RATE, RESTORED_RATE = 10, 0.05, 0.5  # 1 is an image's even share of the draws
MIN_SHARE = 1e-3  # caps the weight of a class that is all but absent
USUAL_LABELLED_SHARE = 0.85


class RareClassSampler:
    """Draws a class, then an image that holds enough of it."""

    def __init__(self, counts: np.ndarray, temperature: float, crop: Size, bounded: bool) -> None:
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
        self.plain_chances = np.zeros(len(counts))  # that an image is drawn for no class's sake
        if bounded:
            self._bound(pixels.sum(1) > 0)
        self.plain_share = self.plain_chances.sum()

    def _bound(self, is_labelled: np.ndarray) -> None:
        """Caps each class's chance, spreads what is cut off over all images, and restores those still neglected."""
        labelled, holders = is_labelled.sum(), np.array([len(images) for images in self.images.values()])
        chances = np.minimum(self.chances, np.minimum(MAX_CLASS_CHANCE, MAX_RATE * holders / labelled))
        spare = (self.chances - chances).sum()
        rates = np.full(len(is_labelled), spare)
        for images, chance in zip(self.images.values(), chances, strict=True):
            rates[images] += chance * labelled / len(images)
        plain = is_labelled * (spare + RESTORED_RATE * (rates < NEGLECTED_RATE)) / labelled
        total = chances.sum() + plain.sum()
        self.chances, self.plain_chances = chances / total, plain / total

    def draw(self) -> tuple[int | None, int]:
        """A class, if the crop is to hold one, and an image. From numpy's global generator."""
        if (turn := np.random.choice(len(self.classes) + 1, p=[*self.chances, self.plain_share])) == len(self.classes):
            return None, int(np.random.choice(len(self.plain_chances), p=self.plain_chances / self.plain_share))
        wanted = int(self.classes[turn])
        return wanted, int(np.random.choice(self.images[wanted]))


def class_weights(counts: np.ndarray, balance: float) -> np.ndarray:
    """Loss weights that fall with a class's share, and average 1 over the source's pixels."""
    shares = counts[:, :-1].sum(0) / counts[:, :-1].sum()
    weights = np.maximum(shares, MIN_SHARE) ** -balance
    return weights / (weights @ shares)


def sparsity_weight(counts: np.ndarray) -> float:
    """The loss is a mean over all pixels, so sparse labels such as scribbles would drown in dense pseudo-labels.

    `counts` are of the masks that get drawn.
    """
    return max(1.0, USUAL_LABELLED_SHARE * counts.sum() / counts[:, :-1].sum())
