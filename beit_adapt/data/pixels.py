"""Images as uint8 (3, height, width) tensors, for the pipelines whose speed is bound by decoding and resizing."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from kornia_rs import io as kornia
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from torch import Tensor

from beit_adapt.data.images import UPRIGHT, opened, orientation, read_image, to_tensor
from beit_adapt.models.architectures import Size

PNG_ORIENTATION_MARKS = (b"eXIf", b"type exif", b"adobe.xmp")


def _decoded(header: Image.Image, content: bytes) -> np.ndarray | None:
    if header.format == "JPEG":
        return kornia.decode_image_jpegturbo(content, "rgb")
    if isinstance(header, PngImageFile) and header.tile[0].args == "RGB":  # 8 bits
        end = content[content.rfind(b"IDAT") :]  # a PNG may state its orientation after its pixels
        if not any(mark in end for mark in PNG_ORIENTATION_MARKS):
            return kornia.decode_image_png_u8(content, (header.height, header.width), "rgb")
    return None


def read_pixels(source: Path | bytes, name: object = None) -> Tensor:
    """The pixels of `read_image`. kornia decodes upright RGB without a copy, and a PNG in half of Pillow's time."""
    # Pillow gets all other files, and those that kornia refuses: it forgives more, and names the fault.
    with suppress(Exception), opened(source, name) as header:
        if header.mode == "RGB" and orientation(header) == UPRIGHT:
            pixels = _decoded(header, source if isinstance(source, bytes) else source.read_bytes())
            if pixels is not None:
                return torch.from_numpy(pixels).permute(2, 0, 1)
    return to_tensor(read_image(source, name))


def resize_pixels(pixels: Tensor, size: Size, mode: str = "bilinear") -> Tensor:
    """On uint8, torch has Pillow's filters at four times its speed."""
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # `pixels[None]` would not count as channels-last
    return F.interpolate(batch, size, mode=mode, antialias=True)[0]


def to_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())
