"""The files that `predict` writes for one image. They are signed, so that only they are ever replaced."""

import io
import os
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from beit_adapt.data.images import opened, stem_of
from beit_adapt.data.pixels import read_pixels, to_image
from beit_adapt.digests import digest, file_stamp
from beit_adapt.errors import DamagedImage, UserError, some
from beit_adapt.pictures import overlay
from beit_adapt.publishing import published

SIGNATURE = "beit-adapt"
MAX_JPEG_SIDE = 65_500


def _signature(content: bytes) -> str:
    """With a checksum, because an editor may keep the text of a file that was corrected by hand."""
    return f"{SIGNATURE} {zlib.crc32(content):08x}"


def _origin(image: Path, method: str) -> str:
    return digest([file_stamp(image), method])


def _signed_jpeg(picture: Image.Image) -> bytes:
    """Its pixels are not known until it is encoded, so the signature follows the end mark, where no decoder reads."""
    picture.thumbnail((MAX_JPEG_SIDE, MAX_JPEG_SIDE))
    picture.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return encoded.getvalue() + _signature(encoded.getvalue()).encode()


def _is_ours(path: Path) -> bool:
    try:
        with opened(path) as image:
            if image.format == "JPEG":
                content = path.read_bytes()
                return content.endswith(_signature(content.rpartition(SIGNATURE.encode())[0]).encode())
            return "Software" in image.info and image.info["Software"] == _signature(image.tobytes())
    except DamagedImage:
        return False


class MaskFiles(NamedTuple):
    mask: Path
    overlay: Path | None
    earlier: list[Path]
    """What an earlier `predict` wrote for this image, under any name."""

    def clear(self) -> None:
        """Another model's files would pass as this one's."""
        for path in self.earlier:
            path.unlink(missing_ok=True)

    def are_current(self, image: Path, method: str) -> bool:
        """Whether an earlier `predict` wrote just these files, from this image and by this `method`."""
        if set(self.earlier) != {self.mask, self.overlay} - {None} or not image.exists():
            return False
        with opened(self.mask) as mask:
            return mask.info.get("Source") == _origin(image, method)

    def write(self, image: Path, classes: np.ndarray, method: str) -> None:
        self.clear()
        mask, text = Image.fromarray(classes), PngInfo()
        text.add_text("Software", _signature(mask.tobytes()))
        text.add_text("Source", _origin(image, method))
        with published(self.mask) as draft:
            mask.save(draft, "PNG", pnginfo=text)
        if self.overlay is not None:
            with published(self.overlay) as draft:
                draft.write_bytes(_signed_jpeg(overlay(to_image(read_pixels(image)), classes)))


def plan_files(names: list[str], out: Path, overlays: bool) -> list[MaskFiles]:
    plain = list(map(stem_of, names))
    shared = Counter(plain)  # a.jpg and a.png must not share a mask
    planned, theirs = [], []
    for name, short in zip(names, plain, strict=True):
        if shared[short] > 1:
            stems = [name, short]  # the first is today's, and an earlier run may have used the other
        elif name in shared:
            stems = [short]  # a.jpg is the stem of another image, a.jpg.png
        else:
            stems = [short, name]
        paths = [path for stem in stems for path in (out / f"{stem}.png", out / f"overlays/{stem}.jpg")]
        earlier = [path for path in paths if os.path.lexists(path) and _is_ours(path)]  # its name may be too long
        mask, overlay_file = paths[0], paths[1] if overlays else None
        theirs += [path for path in (mask, overlay_file) if path and path.exists() and path not in earlier]
        planned.append(MaskFiles(mask, overlay_file, earlier))
    if theirs:
        raise UserError(
            f"--out: this would replace files that `predict` did not write, or that were edited since: "
            f"{some(theirs, 3)}. Choose another folder."
        )
    return planned
