"""One pass over a set's masks: it checks every one of them before training, and counts each class's pixels."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from beit_adapt.cache import Arrays, cached_arrays
from beit_adapt.console import say
from beit_adapt.data.images import FIRST_SIDEWAYS, UPRIGHT, opened, orientation, upright_size
from beit_adapt.data.loader import read_all
from beit_adapt.digests import checksum, file_stamp
from beit_adapt.errors import DamagedImage, UserError, some
from uda_seg.layouts import LabelledSplit
from uda_seg.masks import IGNORE, Coding, describe_value, read_mask

CACHE_VERSION = 3
# GTA5 has sixty labels whose shape is a few percent off their image's.
SHAPE_TOLERANCE = 0.05


def require_same_shape(image_size: tuple[int, int], mask: np.ndarray, label: Path) -> None:
    if abs(image_size[0] / image_size[1] * mask.shape[1] / mask.shape[0] - 1) > SHAPE_TOLERANCE:
        raise UserError(
            f"{label} is {mask.shape[1]}x{mask.shape[0]}, but its image is {image_size[1]}x{image_size[0]} when "
            "upright, so they cannot line up."
        )


def is_turned_alone(image: Path, label: Path) -> bool:
    """Whether EXIF turns the image but not its mask, in a way that their shapes cannot check."""
    with suppress(DamagedImage), opened(image) as photo:
        turn, is_square = orientation(photo), abs((photo.width / photo.height) ** 2 - 1) <= SHAPE_TOLERANCE
        if turn > UPRIGHT and (turn < FIRST_SIDEWAYS or is_square):
            with opened(label) as mask:
                return orientation(mask) != turn
    return False


def turned_notice(images: Sequence[Path]) -> str:
    return (
        f"EXIF turns {len(images):,} images but not their masks: {some(images, 3)}. The masks are taken to be drawn "
        "on the images as a viewer shows them. If they were not, remove the images' EXIF."
    )


def _count(image: Path, label: Path, coding: Coding) -> np.ndarray:
    """Pixels of each class, then ignored pixels. All zero if a file is damaged."""
    try:
        mask = read_mask(label, coding)
        require_same_shape(upright_size(image), mask, label)
    except DamagedImage:
        return np.zeros(len(coding.class_names) + 1, np.int64)
    return np.bincount(mask.ravel(), minlength=IGNORE + 1)[[*range(len(coding.class_names)), IGNORE]]


def pixel_counts(data: LabelledSplit, coding: Coding) -> np.ndarray:
    """(images, classes + 1), the last column being ignored pixels. Cached until a file or the coding changes."""

    def count(index: int) -> np.ndarray:
        return _count(data.images[index], data.labels[index], coding)

    def count_all() -> Arrays:
        def read(index: int) -> tuple[np.ndarray, bool]:
            return count(index), is_turned_alone(data.images[index], data.labels[index])

        counts, turned = zip(*read_all(read, len(data), "Reading masks"), strict=True)
        return {"counts": np.stack(counts), "turned": np.array(turned)}

    key = [CACHE_VERSION, coding, *(file_stamp(path) for path in (*data.images, *data.labels))]
    found = cached_arrays("label-statistics", key, count_all)
    if turned := list(compress(data.images, found["turned"])):
        say(turned_notice(turned))
    counts = found["counts"]
    for index in np.flatnonzero(~counts.any(1)):  # the fault may have passed
        counts[index] = count(int(index))
    return counts


def mask_checksums(data: LabelledSplit) -> list[str]:
    """They outlast a copy of the set, and not a correction."""

    def read() -> Arrays:
        sums = read_all(lambda index: checksum(data.labels[index]), len(data), "Hashing masks")
        return {"sums": np.array(list(sums))}

    return cached_arrays("mask-checksums", map(file_stamp, data.labels), read)["sums"].tolist()


def damage(data: LabelledSplit, coding: Coding, counts: np.ndarray) -> list[str]:
    """What is wrong with each pair that could not be counted."""
    causes = []
    for index in np.flatnonzero(~counts.any(1)):
        try:
            upright_size(data.images[index])
            read_mask(data.labels[index], coding)
        except DamagedImage as cause:
            causes.append(str(cause))
    return causes


def unseen_classes(data: LabelledSplit, coding: Coding, counts: np.ndarray) -> tuple[str, ...]:
    """The classes that the source never shows. Refuses a source that leaves nothing to learn."""
    totals = dict(zip(coding.class_names, counts.sum(0).tolist(), strict=False))
    seen = [name for name, total in totals.items() if total]
    if len(seen) < 2:
        held = [index for index, total in enumerate(totals.values()) if total]
        values = [describe_value(value) for value, index in coding.classes.items() if index in held]
        if counts[:, -1].any():
            values.append(str(IGNORE))
        raise UserError(
            f"The masks in {data.root} hold {'only ' + seen[0] if seen else 'no class'} (values {some(values)}; "
            f"{IGNORE} is ignored), so there is nothing to learn. If {IGNORE} is a class, say so in the class file: "
            f"'{coding.class_names[0]}: 0' and '{coding.class_names[-1]}: {IGNORE}'."
        )
    unseen = tuple(name for name in totals if name not in seen)
    if unseen:
        say(f"The source never shows {some(unseen)}, so the model cannot learn them.")
    return unseen


def require_scorable(data: LabelledSplit, coding: Coding) -> None:
    counts = pixel_counts(data, coding)
    if causes := damage(data, coding, counts):
        raise UserError(causes[0])
    if not counts[:, :-1].any():
        raise UserError(f"Every pixel of {data.title} is ignored, so it cannot be scored. Test labels are blank.")
