"""Finding and decoding images."""

import errno
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageStat
from PIL.ImageFile import ImageFile
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.errors import DamagedImage, ImageOutOfReach, UserError, some
from beit_adapt.run_layout import RUN_RECORD_FILE

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 1 << 30
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF")
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw")
BIT_DEPTHS = (8, 10, 12, 16, 32)
MIN_CLEAR_SHARE = 0.01
PLAIN_SPAN, LIGHT_INK = 32, 230  # in shades of grey
UPRIGHT, FIRST_SIDEWAYS = 1, 5  # EXIF orientations


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def files_below(folder: str | Path, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Links are followed, except back into a folder above them. A run's pictures are no data, wherever it lies."""
    if (real := os.path.realpath(folder)) in above or (prefix and Path(folder, RUN_RECORD_FILE).exists()):
        return
    for entry in list(os.scandir(folder)):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from files_below(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def stem_of(name: str) -> str:
    """With its folders, and without its suffix."""
    return name.rpartition(".")[0] or name


def find_images(root: Path) -> list[str]:
    """Sorted paths below `root`, relative to it."""
    names = list(files_below(root))
    found, unread = list(filter(is_image, names)), [name for name in names if name.lower().endswith(UNREAD_SUFFIXES)]
    if unread:
        say(f"These images in {root} are left out until they are converted to JPEG or PNG: {some(sorted(unread), 3)}.")
    if archives := [name for name in names if name.lower().endswith(".tar")]:
        say(f"These archives in {root} are left out: {some(sorted(archives), 3)}. Shards need a folder to themselves.")
    if not found:
        raise UserError(f"{root} holds no images (files ending in {', '.join(SUFFIXES)}).")
    return sorted(found)


def _may_pass(error: Exception, source: Path | bytes) -> bool:
    """A link to nothing stays broken, as does a forbidden file, or one whose header sends a seek out of bounds."""
    number = getattr(error, "errno", None)
    if number == errno.ENOENT and isinstance(source, Path):
        return not source.is_symlink()
    return number not in (None, errno.EACCES, errno.EINVAL)


@contextmanager
def opened(source: Path | bytes, name: object = None) -> Iterator[Image.Image]:
    """An image whose header has been read and found within the limits. Failures inside the block name the file."""
    name = name or source
    try:
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_IMAGE_BYTES:
            raise DamagedImage(f"{name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB for an image.")
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        # Pillow warns about broken EXIF, and about sizes that are within our limit.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DamagedImage(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = "it is not in a known image format" if isinstance(error, Image.UnidentifiedImageError) else error
        fault = ImageOutOfReach if _may_pass(error, source) else DamagedImage
        raise fault(f"{name} cannot be read: {cause}.") from None


def orientation(image: Image.Image) -> int:
    """The base class reads only what the header held; PNG's own method would decode the pixels."""
    with suppress(Exception):
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, UPRIGHT))
    return UPRIGHT


def upright_size(path: Path) -> tuple[int, int]:
    """Height and width as `read_image` returns them, from the header alone."""
    with opened(path) as image:
        sideways = orientation(image) >= FIRST_SIDEWAYS and image.format != "TIFF"  # whose size Pillow has turned
        return (image.width, image.height) if sideways else (image.height, image.width)


def eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Cameras store 10 or 12 bits in 16 without scaling them, and the top byte of those is black."""
    brightest = int(pixels.max())
    depth = next(depth for depth in BIT_DEPTHS if brightest < 1 << depth)
    return (pixels.clip(min=0) >> (depth - 8)).astype(np.uint8)


def is_cut_to_top_byte(image: Image.Image) -> bool:
    """Pillow keeps 16 bits only for plain grey. Ask before the image is decoded."""
    return isinstance(image, ImageFile) and bool(re.search(r"(RGB[AX]?|LA);16[BLN]|'RGB', 65535", str(image.tile)))


def _on_backdrop(image: Image.Image) -> Image.Image:
    """A drawing or cut-out as a viewer shows it. Where clear pixels hide a picture, alpha is depth or a mask."""
    layers = image if image.mode == "RGBA" else image.convert("RGBA")
    colours, alpha = layers.convert("RGB"), layers.getchannel("A")
    if alpha.histogram()[0] < MIN_CLEAR_SHARE * image.width * image.height:
        return colours
    grey = colours.convert("L")
    hidden = np.asarray(grey)[np.asarray(alpha) == 0]
    if image.format != "WEBP" and np.ptp(np.percentile(hidden, [5, 95])) > PLAIN_SPAN:  # WebP smears what is hidden
        return colours
    is_light = ImageStat.Stat(grey, alpha).mean[0] > LIGHT_INK
    return Image.composite(colours, Image.new("RGB", image.size, "black" if is_light else "white"), alpha)


def as_shown(image: Image.Image) -> Image.Image:
    """8-bit RGB, turned upright as a viewer shows it. Decodes an image that is `opened`."""
    deep_colour = is_cut_to_top_byte(image)
    image.load()
    if deep_colour and np.asarray(image)[..., :3].max() <= 16:
        raise ValueError("its colours fill at most 12 of their 16 bits, which is black; scale them to the full range")
    with suppress(Exception):  # broken EXIF leaves the image as it is stored
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # convert() would clip 16 bits rather than scale them
        return Image.fromarray(eight_bits(np.asarray(image))).convert("RGB")
    if image.mode == "RGB":
        return image
    # In a TIFF, a fourth band is as often infrared.
    return _on_backdrop(image) if image.has_transparency_data and image.format != "TIFF" else image.convert("RGB")


def read_image(source: Path | bytes, name: object = None) -> Image.Image:
    with opened(source, name) as image:
        return as_shown(image)


def to_tensor(image: Image.Image) -> Tensor:
    """uint8 (3, height, width)."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
