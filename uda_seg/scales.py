"""Telling the user how much each set's images are resized, since only they know whether objects then match in size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from beit_adapt.console import say
from beit_adapt.data.images import upright_size
from beit_adapt.data.order import evenly_spaced
from beit_adapt.errors import DamagedImage
from beit_adapt.models.architectures import Size

IMAGES_MEASURED = 32
NOTABLE_SHRINKING, NOTABLE_MISMATCH = 3, 2


def _shorter_sides(images: Sequence[Path]) -> Iterator[int]:
    for path in evenly_spaced(images, IMAGES_MEASURED):
        with suppress(DamagedImage):  # training reports it
            yield min(upright_size(path))


def usual_scale(images: Sequence[Path], size: int | Size | None) -> float:
    if size is None or not (sides := list(_shorter_sides(images))):
        return 1.0
    return (min(size) if isinstance(size, tuple) else size) / median(sides)


def describe_scales(source: float, target: float) -> None:
    if source < 1 / NOTABLE_SHRINKING:
        say(f"Source images are shrunk {1 / source:.1f} times, which can erase thin objects. --source_size sets that.")
    if max(source, target) > NOTABLE_MISMATCH * min(source, target):
        say(
            f"Source images are scaled by {source:.2g} and target images by {target:.2g}. That suits two cameras with "
            "a like view. If objects span as many pixels in both, as when one set is cut into tiles, set --target_size."
        )
