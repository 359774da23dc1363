"""The files that `predict` writes for one image. They are signed, so that only they are ever replaced."""

import zlib
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from beit_adapt.data.images import opened, read_image
from beit_adapt.errors import DamagedImage, UserError, some
from beit_adapt.files import published
from beit_adapt.pictures import overlay

SIGNATURE = "beit-adapt"


def _signature(mask: Image.Image) -> str:
    """With a checksum, because an editor may keep the text of a mask that was corrected by hand."""
    return f"{SIGNATURE} {zlib.crc32(mask.tobytes()):08x}"


def _is_ours(path: Path) -> bool:
    try:
        with opened(path, path) as image:
            if image.format == "JPEG":
                return image.info.get("comment") == SIGNATURE.encode()
            return "Software" in image.info and image.info["Software"] == _signature(image)
    except DamagedImage:
        return False


class MaskFiles(NamedTuple):
    mask: Path
    overlay: Path | None

    def write(self, image: Path, classes: np.ndarray) -> None:
        mask, text = Image.fromarray(classes), PngInfo()
        text.add_text("Software", _signature(mask))
        with published(self.mask) as draft:
            mask.save(draft, pnginfo=text)
        if self.overlay is not None:
            with published(self.overlay) as draft:
                overlay(read_image(image), classes).save(draft, quality=90, comment=SIGNATURE)


def plan_files(names: list[str], out: Path, overlays: bool) -> list[MaskFiles]:
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    shared = Counter(stems)  # a.jpg and a.png must not share a mask
    stems = [stem if shared[stem] == 1 else name for name, stem in zip(names, stems, strict=True)]
    planned = [MaskFiles(out / f"{stem}.png", out / f"overlays/{stem}.jpg" if overlays else None) for stem in stems]
    if theirs := [path for files in planned for path in files if path and path.exists() and not _is_ours(path)]:
        raise UserError(
            f"--out: this would replace files that `predict` did not write, or that were edited since: "
            f"{some(theirs, 3)}. Choose another folder."
        )
    return planned
