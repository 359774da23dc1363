"""Drawn files with the sizes, formats and compression of the real data sets."""

from pathlib import Path

import dall_e
import numpy as np
import torch
from PIL import Image

from beit_adapt.data.scenes import CLASSES, KNOWN, draw_scene

PHOTOS, STREETS = 64, 4


def _save(size: tuple[int, int], grain: float, rng: np.random.Generator, path: Path, label: Path | None = None) -> None:
    """The grain sets the file's size."""
    image, mask = draw_scene("day", list(KNOWN), rng)
    pixels = np.asarray(image.resize(size, Image.Resampling.BICUBIC)) + rng.normal(0, grain, (*size[::-1], 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=95)
    if label is not None:
        label.parent.mkdir(exist_ok=True)
        mask.resize(size, Image.Resampling.NEAREST).save(label)


def write_samples(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(PHOTOS):
        _save((500, 375), 14, rng, folder / f"photos/class{index % 2}/{index}.jpg")
    for name, size in (("source", (1914, 1052)), ("target", (2048, 1024))):
        for index in range(STREETS):
            _save(size, 1.5, rng, folder / name / f"images/{index}.png", folder / name / f"labels/{index}.png")
    (folder / "classes.txt").write_text("\n".join([*CLASSES, *(f"unused{n}" for n in range(19 - len(CLASSES)))]))
    torch.save(dall_e.Encoder(), folder / "encoder.pkl")
