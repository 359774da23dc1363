"""Faults of a whole set, which no single image proves: a blank tile or one stack is no cause for a message."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from beit_adapt.console import say
from beit_adapt.data.images import eight_bits, opened
from beit_adapt.data.order import evenly_spaced
from beit_adapt.errors import DamagedImage, UserError

SPOTS = 16
MIN_SHADES = 16
MOST = 0.75


class _Spot(NamedTuple):
    path: Path
    is_stack: bool
    lost_range: tuple[int, int] | None


def _lost_range(image: Image.Image) -> tuple[int, int] | None:
    """The darkest and brightest value of a deep grey image whose detail does not survive 8 bits."""
    if not image.mode.startswith("I"):
        return None
    pixels = np.asarray(image)
    shades = int(np.ptp(eight_bits(pixels))) + 1
    return (pixels.min(), pixels.max()) if shades < MIN_SHADES and len(np.unique(pixels)) > 4 * shades else None


def _is_stack(image: Image.Image) -> bool:
    """A smaller second page is a preview, and a camera's second JPEG is a map of depth or gain."""
    first = image.size
    with suppress(Exception):  # there is no second page, or it is damaged
        image.seek(1)
        return image.format != "MPO" and image.size == first
    return False


def spot_check(root: Path, names: Sequence[str]) -> None:
    spots = []
    for name in evenly_spaced(names, SPOTS):
        path = root / name
        with suppress(DamagedImage), opened(path) as image:  # whoever needs the file names its fault
            spots.append(_Spot(path, lost_range=_lost_range(image), is_stack=_is_stack(image)))
    flat = [(spot.path, *spot.lost_range) for spot in spots if spot.lost_range]
    if len(flat) > MOST * len(spots):
        path, darkest, brightest = flat[0]
        raise UserError(
            f"The images in {root} use so little of their range that they would be read as all but blank: {path.name} "
            f"holds {darkest:,} to {brightest:,}. Save them with the range that matters scaled to 0 to 255."
        )
    if stacks := [spot.path for spot in spots if spot.is_stack]:
        say(f"Only the first page or frame is read of files such as {stacks[0]}. Save each as a file to use them all.")
