"""Telling masks from images by the names that public sets and labelling tools give them."""

import os
import re
from functools import cache
from pathlib import Path

from beit_adapt.data.images import files_below, is_image, stem_of
from beit_adapt.errors import UserError

COULD_BE_CLASSES = r"labels?|masks?|annotations?|gt"
ONLY_MASKS = (
    r"ann_dir|gt(fine|coarse)|ground[-_ ]?truth|segmentation(class|object)\w*"
    r"|(train|val|valid|test)[-_]?(labels?|masks?|annot)"
)
MASK_FOLDER = re.compile(rf"(^|/)((?P<doubtful>{COULD_BE_CLASSES})|{ONLY_MASKS})/", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"images?|imgs?|img_dir|jpegimages|rgb(_anon)?", re.IGNORECASE)
MASK_ENDINGS = ("_mask", "-mask")


def _beside_their_images(names: list[str]) -> list[str]:
    """Such as a_mask.png beside a.jpg."""
    suspects = [name for name in names if stem_of(name).endswith(MASK_ENDINGS)]
    stems = set(map(stem_of, names)) if suspects else set()
    return [name for name in suspects if stem_of(name)[: -len(MASK_ENDINGS[0])] in stems]


def without_masks(names: list[str]) -> list[str]:
    masks = set(_beside_their_images(names))
    return [name for name in names if name not in masks and not MASK_FOLDER.search(name)]


def images_below(root: Path) -> list[str]:
    return without_masks(sorted(filter(is_image, files_below(root))))


def refuse_masks(root: Path, names: list[str]) -> None:
    """For sets whose folders may be classes. One called `mask` must lie beside images, or repeat their names."""
    remedy = "which would pass as images. Give the images alone, or a folder of links to them."
    if masks := _beside_their_images(names):
        raise UserError(f"{root} holds masks such as {masks[0]}, {remedy}")
    suspects = list(filter(None, map(MASK_FOLDER.search, names)))
    stems = set(map(stem_of, names)) if suspects else set()
    has_image_folder = cache(
        lambda above: any(IMAGE_FOLDER.fullmatch(entry.name) for entry in os.scandir(root / above))
    )
    for match in suspects:
        above, below = match.string[: match.end(1)], match.string[match.end() :]
        if not match["doubtful"] or above + stem_of(below) in stems or has_image_folder(above):
            raise UserError(f"{root / above / match[2]} holds masks, {remedy}")
