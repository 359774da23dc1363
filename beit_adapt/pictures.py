"""Masks in colour, and sheets of captioned images."""

import colorsys
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from beit_adapt.data.pixels import to_image
from beit_adapt.publishing import published

GOLDEN_RATIO = 0.6180339887
# Neighbouring classes get distant hues. The last entry is for ignored pixels.
PALETTE = np.array(
    [colorsys.hsv_to_rgb((0.58 + index * GOLDEN_RATIO) % 1, 0.7, (0.95, 0.75, 0.55)[index % 3]) for index in range(255)]
    + [(0, 0, 0)]
)
PALETTE = (PALETTE * 255).astype(np.uint8)


def colour_of(index: int) -> str:
    """As HTML and matplotlib take it."""
    return "#" + PALETTE[index % 255].tobytes().hex()


def coloured(mask: np.ndarray) -> Image.Image:
    return Image.fromarray(PALETTE[mask])


def overlay(image: Image.Image, mask: np.ndarray) -> Image.Image:
    return Image.blend(image, coloured(mask), 0.5)


def as_picture(image: Tensor) -> Image.Image:
    """From (3, height, width) floats in [0, 1]."""
    return to_image(image.float().clamp(0, 1).mul(255).round().byte().cpu())


def save_sheet(
    path: Path,
    captions: Sequence[str],
    rows: Sequence[Sequence[Image.Image]],
    title: str = "",
    classes: Sequence[str] = (),
) -> None:
    """One column for each caption. The `classes` of any masks are stored as text, for a report's legend."""
    from matplotlib.figure import Figure

    inches = 1.9
    heights = [inches * row[0].height / row[0].width for row in rows]
    figure = Figure((inches * len(captions), sum(heights) + 0.7), layout="constrained")
    axes = figure.subplots(len(rows), len(captions), squeeze=False, height_ratios=heights)
    for row_axes, row in zip(axes, rows, strict=True):
        for cell, picture in zip(row_axes, row, strict=True):
            cell.imshow(picture)
            cell.set_axis_off()
    for cell, caption in zip(axes[0], captions, strict=True):
        cell.set_title(caption, fontsize=9, parse_math=False)
    if title:
        figure.suptitle(title, fontsize=10, parse_math=False)
    with published(path) as draft:
        figure.savefig(draft, dpi=130, metadata={"Classes": json.dumps(classes)})


def sheet_classes(path: Path) -> list[str]:
    with Image.open(path) as image:
        return json.loads(image.info.get("Classes", "[]"))
