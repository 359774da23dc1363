import struct
import unicodedata
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from beit_adapt.data.addresses import is_trained_on, open_images
from beit_adapt.data.class_sets import imagenet_wnids
from beit_adapt.data.colour import BRIGHTNESS, CONTRAST, SATURATION, apply_changes, draw_changes
from beit_adapt.data.images import find_images, read_image, to_tensor, upright_size
from beit_adapt.data.mask_names import without_masks
from beit_adapt.data.pixels import centre_crop, read_pixels
from beit_adapt.errors import DamagedImage, UserError
from tests.support import noise, refusal, save
from uda_seg.layouts import ImageSplit


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.new("L", (8, 6), 100)),
        ("alpha.png", Image.new("RGBA", (8, 6), (100, 100, 100, 255))),
        ("cmyk.jpg", Image.new("RGB", (8, 6), (100, 100, 100)).convert("CMYK")),
        ("deep.png", Image.fromarray(np.full((6, 8), 100 * 257, np.uint16))),
        *((f"{bits}_bits.png", Image.fromarray(np.full((6, 8), 100 << bits - 8, np.uint16))) for bits in (8, 10, 12)),
        ("camera.jfif", Image.new("RGB", (8, 6), (100, 100, 100))),
        ("palette.png", Image.new("RGB", (8, 6), (100, 100, 100)).quantize()),
    ],
)
def test_every_mode_gives_the_same_rgb(name, image, tmp_path):
    assert np.array_equal(read_image(save(image, tmp_path / name)), np.full((6, 8, 3), 100))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
def test_colours_that_would_be_read_as_black_are_refused(name, tmp_path):
    cv2.imwrite(tmp_path / name, np.full((6, 8, 3), 100 * 257, np.uint16))
    assert read_pixels(tmp_path / name).unique().tolist() == [100]
    cv2.imwrite(tmp_path / name, np.full((6, 8, 3), 4000, np.uint16))
    with pytest.raises(DamagedImage, match="12 of their 16 bits"):
        read_pixels(tmp_path / name)


def test_photos_in_other_formats_are_named(tmp_path, capsys):
    for name in ("a.jfif", "b.HEIC", "notes.txt"):
        (tmp_path / name).touch()
    assert find_images(tmp_path) == ["a.jfif"] and capsys.readouterr().out.endswith("PNG: b.HEIC.\n")


def test_a_png_named_jpeg_and_broken_exif_are_read(tmp_path):
    assert read_image(save(noise(6, 8), tmp_path / "a.JPEG", format="PNG")).size == (8, 6)
    assert read_image(save(noise(6, 8), tmp_path / "b.jpg", exif=b"Exif\0\0MM\0*\xff\xff\xff")).size == (8, 6)


@pytest.mark.parametrize("name", ["turned.png", "turned.jpg", "turned.tif"])
def test_exif_rotation(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    path = save(stored, tmp_path / name, exif=exif)
    assert upright_size(path) == (32, 16)
    assert np.abs(np.asarray(read_image(path), int) - np.rot90(stored, -1)).max() < 8


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    content = bytearray(save(noise(4, 4), tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(DamagedImage, match="over the limit of 150,000,000 pixels"):
        read_image(bytes(content), "huge.png")


def test_a_cut_image_is_named(tmp_path):
    path = save(noise(64, 64), tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(DamagedImage, match=r"cut\.jpg cannot be read"):
        read_image(path)


def test_clutter_is_never_a_class_or_a_sample(tmp_path):
    cafe = unicodedata.normalize("NFD", "café")
    for name in [f"{cafe}/a b.JPG", "dog/é.png", "dog/._x.jpg", ".ipynb_checkpoints/x.png", "__MACOSX/dog/x.png"]:
        save(noise(4, 4), tmp_path / name, format="PNG")
    for name in [".DS_Store", "dog/Thumbs.db"]:
        (tmp_path / name).write_text("clutter")
    (tmp_path / "empty").mkdir()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    images = open_images(str(tmp_path))
    assert (images.class_names, len(images), images.image(0).size) == (("café", "dog"), 2, (4, 4))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("night/a.jpg", "night/labels/a.png"),
        ("x/a.jpg", "Masks/x/a.png"),
        ("Imgs/a.jpg", "masks/a_1.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("train/a.jpg", "train_labels/a_L.png"),
        ("a.jpg", "a_mask.png"),
    ],
)
def test_masks_never_pass_as_images(image, mask, tmp_path):
    for name in (image, mask):
        save(noise(4, 4), tmp_path / name)
    with pytest.raises(UserError, match="holds masks"):
        open_images(str(tmp_path))
    assert without_masks([image, mask]) == [image]


def test_a_class_may_be_called_mask(tmp_path):
    for name in ("mask/1.jpg", "no_mask/1.jpg"):
        save(noise(4, 4), tmp_path / name)
    assert open_images(str(tmp_path)).class_names == ("mask", "no_mask")


def test_a_subset_of_imagenet_is_not_renumbered(tmp_path):
    for wnid in ("n01443537", "n15075141"):
        save(noise(4, 4), tmp_path / wnid / "x.JPEG")
    images = open_images(str(tmp_path))
    assert (
        images.label_map(imagenet_wnids()) == images.label_map([f"name {index}" for index in range(1000)]) == [1, 999]
    )
    with pytest.raises(UserError, match="classes that the model lacks"):
        images.label_map(["cat", "dog"])


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("seg_train", "seg_test"), ("zip/Train", "zip/valid")])
def test_train_and_val_folders_are_splits(train, val, tmp_path):
    for name in (f"{train}/a/1.png", f"{train}/b/1.png", f"{val}/b/1.png", f"{train}/../devkit/logo.png"):
        save(noise(4, 4), tmp_path / name)
    assert [open_images(str(tmp_path), split).class_names for split in ("train", "validation")] == [("a", "b"), ("b",)]


def test_classes_with_such_words_are_no_splits(tmp_path):
    for name in ("bullet_train", "test_tube", "train", "valley"):
        save(noise(4, 4), tmp_path / name / "1.png")
    assert len(open_images(str(tmp_path)).class_names) == 4


def test_validation_images_are_not_trained_on_unnoticed(tmp_path):
    for name in ("pets/cat/1.png", "pets/val/cat/2.png", "other/cat/1.png"):
        save(noise(4, 4), tmp_path / name)
    (tmp_path / "link").symlink_to("pets")
    pets, link, other, val = (open_images(str(tmp_path / name)) for name in ("pets", "link", "other", "link/val"))
    assert is_trained_on(link, pets) and not is_trained_on(other, pets)
    with pytest.raises(UserError, match="both trained on and scored"):
        is_trained_on(val, pets)


def test_numbered_folders_go_by_name_if_the_model_has_numbers_for_names(tmp_path):
    for number in range(3):
        save(noise(4, 4), tmp_path / f"{number}/x.png")
    assert open_images(str(tmp_path)).label_map(["0", "1", "10", "2", "other"]) == [0, 1, 3]


def test_numbered_folders_keep_their_numbers(tmp_path):
    for number in range(12):
        save(noise(4, 4), tmp_path / f"{number}/x.png")
    assert open_images(str(tmp_path)).class_names == tuple(map(str, range(12)))


@pytest.mark.parametrize("size", [(375, 500), (333, 120), (224, 224)])
def test_centre_crop_is_torchvisions(size):
    image = Image.fromarray(noise(*size))
    resized = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)(image)
    expected = transforms.PILToTensor()(transforms.CenterCrop(224)(resized))
    found = centre_crop(to_tensor(image), (224, 224), 0.875)
    assert (found.int() - expected).abs().float().mean() < 0.5  # rounding alone


@pytest.mark.parametrize("upright", [False, True])
def test_centre_crop_of_a_strip_too_long_to_resize_whole(upright):
    strip = torch.zeros(3, 1, 2_000_001, dtype=torch.uint8)
    strip[..., 999_998:1_000_003] = 200
    found = centre_crop(strip.mT if upright else strip, (224, 224), 0.875)
    assert found.shape == (3, 224, 224) and found.unique().tolist() == [200]


def test_jitter_changes_both_views_alike_and_each_image_differently():
    images = torch.rand(1, 3, 8, 8).repeat(3, 1, 1, 1)
    large, small = apply_changes([images, images[:, :, :4]], torch.stack([draw_changes(0.4) for _ in images]))
    torch.testing.assert_close(large[:, :, :4], small)
    assert not torch.allclose(large[0], large[1], atol=0.01)


def test_colour_changes_are_torchvisions():
    image, adjust = torch.rand(3, 8, 8), transforms.functional
    changes = torch.tensor([[(1.3, *SATURATION), (0.7, *CONTRAST), (1.2, *BRIGHTNESS)]])
    expected = adjust.adjust_brightness(adjust.adjust_contrast(adjust.adjust_saturation(image, 1.3), 0.7), 1.2)
    torch.testing.assert_close(apply_changes([image[None]], changes)[0][0], expected)


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.webp", "RGBA"), ("a.gif", "RGBA")])
def test_a_drawing_on_a_clear_ground_is_read_as_on_paper(ink, paper, name, mode, tmp_path):
    strokes = np.eye(8, dtype=bool)
    layers = np.dstack([*[np.full((8, 8), ink)] * 3, 255 * strokes]).astype(np.uint8)
    path = save(Image.fromarray(layers).convert(mode), tmp_path / name, lossless=True)
    assert np.array_equal(read_pixels(path), np.where([strokes] * 3, ink, paper))


@pytest.mark.parametrize("alpha", ["nothing", "depth", "infrared"])
def test_a_fourth_band_that_is_no_transparency_changes_no_colour(alpha, tmp_path):
    colours, band = noise(32, 32), noise(32, 32, seed=1)[..., 0].clip(min=1) * (alpha != "nothing")
    band[0, 0] = 0
    if alpha == "infrared":
        colours[:4] = band[:4] = 0  # outside the scene
    path = save(np.dstack([colours, band]), tmp_path / ("a.tif" if alpha == "infrared" else "a.png"))
    assert np.array_equal(read_image(path), colours)


def test_a_deep_set_that_would_be_blank_is_refused_but_a_blank_tile_is_not(classifier, tmp_path):
    for number in range(4):
        save(7000 + 4 * noise(16, 16, number)[..., 0].astype(np.uint16), tmp_path / f"thermal/{number}.png")
    thermal, out = tmp_path / "thermal", ("--out", tmp_path / "out")
    commands = ("shard",), ("predict", classifier), ("visda --model", classifier, "--list")
    assert all("0.png holds 7,0" in refusal(*command, thermal, *out) for command in commands)
    with pytest.raises(UserError, match="all but blank"):
        ImageSplit(thermal, "train")
    for number in range(1, 4):
        save(257 * noise(16, 16, number)[..., 0].astype(np.uint16), thermal / f"{number}.png")
    assert len(open_images(str(thermal))) == 4


@pytest.mark.parametrize(("name", "side", "named"), [("a.tif", 8, True), ("a.gif", 8, True), ("a.tif", 4, False)])
def test_a_stack_is_named_and_a_preview_is_not(name, side, named, tmp_path, capsys):
    save(noise(8, 8), tmp_path / name, save_all=True, append_images=[Image.fromarray(noise(side, side, seed=1))])
    open_images(str(tmp_path))
    assert ("Only the first page" in capsys.readouterr().out) == named


def test_folders_beside_the_split_are_named(tmp_path, capsys):
    for name in ("train", "test", "unlabeled"):
        save(noise(4, 4), tmp_path / name / "1.png")
    open_images(str(tmp_path))
    assert "taking train/, and not test/, unlabeled/." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
def test_a_stack_that_is_cut_anywhere_does_not_stop_its_set(name, tmp_path):
    path = save(noise(4, 4), tmp_path / name, save_all=True, append_images=[Image.fromarray(noise(4, 4, seed=1))] * 2)
    whole = path.read_bytes()
    for kept in range(0, len(whole), 3):
        path.write_bytes(whole[:kept])
        assert len(open_images(str(tmp_path))) == 1


@pytest.mark.parametrize("name", ["lossy.webp", "erased.png"])
def test_a_little_dirt_under_a_clear_ground_is_no_picture(name, tmp_path):
    layers = np.zeros((96, 96, 4), np.uint8)
    layers[:4, :4, :3], layers[40:44, :, 3], layers[60:64, 60:64] = 255, 255, (255, 0, 0, 255)
    assert np.mean(read_image(save(layers, tmp_path / name))) > 235
