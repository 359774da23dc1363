"""Images as uint8 (3, height, width) tensors, for the pipelines whose speed is bound by decoding and resizing."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from kornia_rs import io as kornia
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from torch import Tensor

from beit_adapt.data.images import UPRIGHT, as_shown, opened, orientation, to_tensor
from beit_adapt.models.architectures import Size

PNG_ORIENTATION_MARKS = (b"eXIf", b"type exif", b"adobe.xmp")
MAX_CROPS_LONG = 8


def _decoded(header: Image.Image) -> np.ndarray | None:
    """None unless the file holds upright RGB of 8 bits, as a JPEG or PNG."""
    is_png = isinstance(header, PngImageFile) and header.tile[0].args == "RGB"
    if not is_png and (header.format, header.mode) != ("JPEG", "RGB"):
        return None
    assert isinstance(header, ImageFile) and header.fp is not None
    header.fp.seek(0)
    content = header.fp.read()
    # A PNG may state its orientation after its pixels. Pillow would miss that once it had been asked too early.
    end = content[content.rfind(b"IDAT") :] if is_png else b""
    if any(mark in end for mark in PNG_ORIENTATION_MARKS) or orientation(header) != UPRIGHT:
        return None
    if is_png:
        return kornia.decode_image_png_u8(content, (header.height, header.width), "rgb")
    return kornia.decode_image_jpegturbo(content, "rgb")


def read_pixels(source: Path | bytes, name: object = None) -> Tensor:
    """The pixels of `read_image`. kornia decodes upright RGB without a copy, and a PNG in half of Pillow's time."""
    with opened(source, name) as image:
        with suppress(Exception):  # Pillow forgives more, and names the fault
            if (pixels := _decoded(image)) is not None:
                return torch.from_numpy(pixels).permute(2, 0, 1)
        return to_tensor(as_shown(image))


def resize_pixels(pixels: Tensor, size: Size, mode: str = "bilinear") -> Tensor:
    """On uint8, torch has Pillow's filters at four times its speed."""
    if pixels.shape[-2:] == size:
        return pixels
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # `pixels[None]` would not count as channels-last
    return F.interpolate(batch, size, mode=mode, antialias=True)[0]


def centre_crop(pixels: Tensor, size: Size, crop_ratio: float | None) -> Tensor:
    """The evaluation view: bicubic, so that the crop spans `crop_ratio` of the tighter side, or else all of both."""
    if crop_ratio is None:
        return resize_pixels(pixels, size, "bicubic")
    covered = [int(side / crop_ratio) for side in size]
    scale = max(wanted / side for wanted, side in zip(covered, pixels.shape[1:], strict=True))
    # A very long image loses its ends first, or a strip of one pixel's height would grow without bound.
    ends = [max(0, side - math.ceil(MAX_CROPS_LONG * max(covered) / scale)) // 2 for side in pixels.shape[1:]]
    pixels = pixels[:, ends[0] : -ends[0] or None, ends[1] : -ends[1] or None]
    rows, columns = (max(wanted, int(side * scale)) for wanted, side in zip(covered, pixels.shape[1:], strict=True))
    top, left = round((rows - size[0]) / 2), round((columns - size[1]) / 2)
    return resize_pixels(pixels, (rows, columns), "bicubic")[:, top : top + size[0], left : left + size[1]]


def to_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())
