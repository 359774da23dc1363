"""The quick decoder against Pillow."""

import io
import struct
import zlib
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from beit_adapt.data import pixels
from beit_adapt.data.images import find_images, read_image, to_tensor
from beit_adapt.data.pixels import read_pixels, resize_pixels
from beit_adapt.errors import DamagedImage, Stopped
from tests.support import noise

TURNED = Image.Exif()
TURNED[0x0112] = 6


def encoded(format, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(noise(37, 50)).convert(mode).save(file, format, **options)
    return file.getvalue()


def with_last_chunk(png, kind, content):
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    return png[:-12] + chunk + png[-12:]


QUICK = {
    "png": encoded("PNG"),
    "png with a transparent colour": encoded("PNG", transparency=(1, 2, 3)),
    "jpeg": encoded("JPEG"),
    "full-colour jpeg": encoded("JPEG", subsampling=0),
    "progressive jpeg": encoded("JPEG", progressive=True),
}
OTHERS = {
    **{f"{mode} png": encoded("PNG", mode) for mode in ("L", "P", "RGBA")},
    **{f"{mode} jpeg": encoded("JPEG", mode) for mode in ("L", "CMYK")},
    **{f"turned {format}": encoded(format, exif=TURNED) for format in ("PNG", "JPEG")},
    "png turned after its pixels": with_last_chunk(encoded("PNG"), b"eXIf", TURNED.tobytes()[6:]),
    "png without its end": encoded("PNG")[:-12],
    "16-bit png": cv2.imencode(".png", noise(37, 50).astype(np.uint16) * 257)[1].tobytes(),
    "webp": encoded("WEBP"),
}


@pytest.mark.parametrize("kind", [*QUICK, *OTHERS])
def test_pixels_are_pillows(kind, monkeypatch):
    content = (QUICK | OTHERS)[kind]
    if kind in QUICK:
        monkeypatch.setattr(pixels, "as_shown", None)
    assert torch.equal(read_pixels(content, kind), to_tensor(read_image(content, kind)))


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_cut_image_is_named(kind):
    with pytest.raises(DamagedImage, match="cut one cannot be read"):
        read_pixels(QUICK[kind][:-200], "cut one")


def test_a_stop_signal_is_not_taken_for_a_fault_in_the_file(monkeypatch):
    monkeypatch.setattr(pixels, "_decoded", Mock(side_effect=Stopped))
    with pytest.raises(Stopped):
        read_pixels(QUICK["png"])


@pytest.mark.parametrize("size", [(18, 25), (30, 21), (37, 50), (80, 99)])
def test_resizing_is_pillows(size):
    image = Image.fromarray(noise(37, 50))
    expected = to_tensor(image.resize(size[::-1], Image.Resampling.BILINEAR))
    assert (resize_pixels(to_tensor(image), size).int() - expected).abs().max() <= 1


@pytest.mark.data
@pytest.mark.parametrize("folder", ["imagenet", "gta5/images", "cityscapes", "objectnet"])
def test_real_files_give_pillows_pixels(folder, real_data):
    for name in find_images(root := real_data / folder):
        assert torch.equal(read_pixels(root / name), to_tensor(read_image(root / name))), name
