import cv2
import numpy as np
import pytest
from cityscapesscripts.helpers.labels import id2label
from PIL import Image

from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.errors import UserError
from tests.support import cli, noise, refusal, results, save
from uda_seg.class_file import read_class_file
from uda_seg.layouts import ImageSplit, LabelledSplit
from uda_seg.masks import Coding, read_mask

HALVES = np.repeat([[0] * 20 + [1] * 20], 32, axis=0).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [128, 64, 128]], np.uint8)
STREETS = Coding.plain(CITYSCAPES_CLASSES)


def palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def class_file(folder, text):
    (folder / "classes.txt").write_bytes(text.encode())
    return folder / "classes.txt"


def own_data(root, mask, classes, suffix=".png"):
    for name in ("a", "b é"):
        save(noise(32, 40), root / f"images/{name}.JPG", format="JPEG")
        save(mask, root / f"labels/{name}{suffix}")
    class_file(root, classes)
    return root


@pytest.mark.parametrize(
    ("mask", "name", "classes"),
    [
        (HALVES, "m.png", "sky\nroad"),
        (HALVES, "m.png", "\ufeff# two classes\r\n sky \r\n\r\nroad\t\r\n"),
        (HALVES * 255, "m.png", "sky: 0\nroad: 255"),
        (HALVES + 1, "m.png", "sky: 1\nroad: 2\nignore: 0"),
        (HALVES + 1, "m.png", "Ignore: 0\nsky: 1\nroad: 2"),
        (np.dstack([COLOURS[HALVES], HALVES * 255]), "m.png", "sky: 0,0,0\nroad: 128,64,128"),
        (HALVES.astype(np.uint16) * 1000, "m.png", "sky: 0 7\nroad: 1000, 1001"),
        (HALVES.astype(bool), "m.png", "sky\nroad"),
        (HALVES.astype(bool), "m.png", "sky: 0\nroad: 255"),
        (np.dstack([HALVES] * 3), "m.png", "sky\nroad"),
        (COLOURS[HALVES], "m.png", "sky: 0,0,0\nroad: (128, 64, 128)"),
        (COLOURS[HALVES], "m.png", "sky: 0\nroad: #804080"),
        (palette_image(HALVES, COLOURS), "m.png", "sky\nroad"),
        (palette_image(1 - HALVES, COLOURS[::-1]), "m.png", "sky: #000000\nroad: #804080"),
        (HALVES * 255, "m.jpg", "sky: 0\nroad: 255"),
        (COLOURS[HALVES], "m.jpg", "sky: 0,0,0\nroad: 128,64,128"),
    ],
)
def test_own_masks_are_read_as_the_class_file_says(mask, name, classes, tmp_path):
    coding = read_class_file(class_file(tmp_path, classes))
    assert coding.class_names == ("sky", "road")
    assert np.array_equal(read_mask(save(mask, tmp_path / name), coding), HALVES)
    assert Coding.from_pairs(coding.class_names, coding.as_pairs()) == coding


@pytest.mark.parametrize(
    ("mask", "suffix", "named"),
    [
        (HALVES * 255, ".png", "values 0, 255"),
        (COLOURS[HALVES], ".png", "(0,0,0), (128,64,128)"),
        (HALVES + 1, ".png", "values 1, 2, and no class is known for 2"),
        (HALVES * 19 + 7, ".png", "values 7, 26"),
        (HALVES, ".jpg", "is a JPEG"),
        (np.full_like(HALVES, 255), ".png", "nothing to learn"),
        (np.dstack([0 * COLOURS[HALVES], HALVES * 255]), ".png", "differ only in transparency"),
        (HALVES.T.copy(), ".png", "cannot line up"),
    ],
)
def test_unexplained_masks_are_refused_before_training(mask, suffix, named, tmp_path):
    source = own_data(tmp_path / "data", mask, "sky\nroad", suffix)
    assert named in refusal("uda --config tiny --method source_only --source", source, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sky\nroad\nsky", "line 3: 'sky' is already on line 1"),
        ("sky: 1\nroad: 1", "line 2: 1 already stands for 'sky'"),
        ("sky: 128 128 128\nroad: 128 64 128", "already stands for 'sky'.*128,64,128"),
        ("sky: 1\nroad", "line 2: 'road' has no mask value"),
        ("sky: blue\nroad: 1", "line 1: 'blue' is not"),
        ("sky: 300,0,0\nroad: 1", "too large"),
        ("0 sky\n1 road", "unclear"),
        ("name,id\nsky,1\nroad,2", "unclear"),
        ("sky, road", "one line"),
        ("sky", "names 1 class"),
        ("sky\nroad\nignore: 0", "also the number of the class 'sky'"),
    ],
)
def test_ambiguous_class_files_are_refused(text, named, tmp_path):
    with pytest.raises(UserError, match=named):
        read_class_file(class_file(tmp_path, text))


@pytest.mark.parametrize(("step", "value"), [(1, 1), (1000, 1000), (257, 1)])
def test_masks_in_three_channels_of_16_bits(step, value, tmp_path):
    cv2.imwrite(path := tmp_path / "m.png", np.dstack([HALVES] * 3).astype(np.uint16) * step)
    coding = read_class_file(class_file(tmp_path, f"sky: 0\nroad: {value}"))
    assert np.array_equal(read_mask(path, coding), HALVES)
    cv2.imwrite(path, COLOURS[HALVES].astype(np.uint16))
    with pytest.raises(UserError, match="colours of 16 bits"):
        read_mask(path, coding)


def test_grey_masks_keep_their_numbers_beside_a_colour(tmp_path):
    coding = read_class_file(class_file(tmp_path, "sky: 0\nroad: 1000\ncar: 0,0,142\nfog: 9,9,9"))
    mask = save(np.array([[0, 1000, 255, 9]], np.uint16), tmp_path / "m.png")
    assert read_mask(mask, coding).tolist() == [[0, 1, 255, 3]]


def test_a_jpegs_areas_of_another_value_become_no_class(tmp_path):
    coding = read_class_file(class_file(tmp_path, "sky: 0\nroad: 200"))
    mask, expected = HALVES * 200, HALVES.copy()
    mask[:16, :16] = expected[:16, :16] = 255
    assert np.array_equal(read_mask(save(mask, tmp_path / "m.jpg"), coding), expected)
    mask[:16, :16] = 90
    with pytest.raises(UserError, match=r"far from the class file's values, such as \(90,90,90\)"):
        read_mask(save(mask, tmp_path / "m.jpg"), coding)


def test_a_copy_of_the_given_class_file_changes_nothing(tmp_path):
    source, val = (own_data(tmp_path / name, HALVES + np.eye(32, 40, dtype=np.uint8), "") for name in ("source", "val"))
    (source / "classes.txt").unlink()
    given = class_file(val, "void: 0\nsky: 1\nroad: 2")
    flags = "--ignore_label 0 --source", source, "--val", val, "--classes", given, "--out", tmp_path / "run"
    cli("uda --config tiny --method source_only --train.steps 1", *flags)
    assert results(tmp_path / "run")["confusion"][0] == [0, 0, 0]


def test_a_model_remembers_how_its_masks_were_read(tmp_path):
    data = own_data(tmp_path / "data", np.where(np.eye(32, 40), 9, HALVES + 1).astype(np.uint8), "sky: 1\nroad: 2")
    flags = "--config tiny --method source_only --train.steps 1 --ignore_label 9 --source"
    cli("uda", flags, data, "--val", data, "--out", tmp_path / "run")
    cli("evaluate", tmp_path / "run", data, "--out", tmp_path / "same")
    cli(
        "evaluate",
        tmp_path / "run",
        data,
        "--classes",
        class_file(tmp_path, "road: 2\nsky: 1\nignore: 9"),
        "--out",
        tmp_path / "turned",
    )
    assert (
        results(tmp_path / "run")["confusion"]
        == results(tmp_path / "same")["confusion"]
        == results(tmp_path / "turned")["confusion"]
    )


def test_a_scored_sets_own_class_file_counts(tmp_path):
    source = own_data(tmp_path / "source", np.where(np.eye(32, 40), 9, HALVES).astype(np.uint8), "sky\nroad")
    turned = own_data(tmp_path / "turned", np.where(np.eye(32, 40), 9, 1 - HALVES).astype(np.uint8), "road\nsky")
    flags = "--config tiny --method source_only --train.steps 1 --ignore_label 9 --source"
    cli("uda", flags, source, "--val", turned, "--out", run := tmp_path / "run")
    for data in (source, turned):
        cli("evaluate", run, data, "--out", tmp_path / "scores")
        assert results(tmp_path / "scores")["confusion"] == results(run)["confusion"]
    class_file(turned, "road\nwater")
    assert "disagree about sky, water" in refusal("evaluate", run, turned, "--out", tmp_path / "scores")


def test_a_given_class_file_overrules_the_sources_and_its_copies(tmp_path):
    source, val = (own_data(tmp_path / name, HALVES, "sky\nroad") for name in ("source", "val"))
    flags = "--source", source, "--val", val, "--classes", class_file(tmp_path, "above: 1\nbelow: 0")
    cli("uda --config tiny --method source_only --train.steps 1", *flags, "--out", tmp_path / "run")
    cli("evaluate", tmp_path / "run", val, "--out", tmp_path / "scores")
    assert results(tmp_path / "scores")["iou"] == results(tmp_path / "run")["iou"]


def test_a_run_notices_corrected_masks_but_not_copied_ones(tmp_path):
    source = own_data(tmp_path / "source", HALVES, "sky\nroad")
    command = "uda --config tiny --method source_only --train.steps 1 --source", source, "--out", tmp_path / "run"
    cli(*command)
    save(HALVES, source / "labels/a.png")
    cli(*command)
    save(1 - HALVES, source / "labels/a.png")
    assert "training data has changed" in refusal(*command)


def test_a_missing_mask_is_named(tmp_path):
    (own_data(tmp_path, HALVES, "sky\nroad") / "labels/a.png").unlink()
    with pytest.raises(UserError, match=r"1 of 2 images.*a\.png"):
        LabelledSplit(tmp_path, "train")


@pytest.mark.data
@pytest.mark.parametrize(("folder", "layout"), [("gta5", "GTA5"), ("cityscapes", "Cityscapes")])
def test_real_benchmark_labels(folder, layout, real_data):
    data = LabelledSplit(real_data / folder, "train")
    train_ids = np.array([id2label[value].trainId if value in id2label else 255 for value in range(256)])
    expected = train_ids[np.asarray(Image.open(data.labels[0]))]
    assert data.layout.name == layout and len(np.unique(expected)) > 8
    assert np.array_equal(read_mask(data.labels[0], data.coding(STREETS)), expected)


def test_synthias_class_is_in_the_red_of_16_bits(tmp_path):
    ids = [3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11, 0, 13, 14, 22]
    save(noise(1, len(ids)), tmp_path / "RGB/0000001.png")
    (tmp_path / "GT/LABELS").mkdir(parents=True)
    blue_green_red = np.array([[[0, 3000, value] for value in ids]], np.uint16)
    cv2.imwrite(str(tmp_path / "GT/LABELS/0000001.png"), blue_green_red)
    data = LabelledSplit(tmp_path, "train")
    assert read_mask(data.labels[0], data.coding(STREETS)).tolist() == [[*range(19), *[255] * 4]]


def test_acdcs_clear_weather_twins_stay_out(tmp_path):
    for name in [
        "fog/train/s/1_rgb_anon",
        "rain/train/s/2_rgb_anon",
        "fog/train_ref/s/1_rgb_ref_anon",
        "fog/val/s/3_rgb_anon",
    ]:
        save(noise(4, 4), tmp_path / f"rgb_anon/{name}.png")
    save(np.array([[18, 255]], np.uint8), tmp_path / "gt/fog/val/s/3_gt_labelTrainIds.png")
    assert ImageSplit(tmp_path, "train").names == ["fog/train/s/1_rgb_anon.png", "rain/train/s/2_rgb_anon.png"]
    val = LabelledSplit(tmp_path, "val")
    assert read_mask(val.labels[0], val.coding(STREETS)).tolist() == [[18, 255]]
    with pytest.raises(UserError, match="no class is known for 26"):  # labelIds where trainIds are due
        read_mask(save(np.array([[7, 26]], np.uint8), val.labels[0]), val.coding(STREETS))
