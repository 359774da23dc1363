import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import cli, noise, refusal, save, settings_for, write_cityscapes
from uda_seg.inspection import survey_of
from uda_seg.label_statistics import pixel_counts
from uda_seg.layouts import LabelledSplit
from uda_seg.masks import Coding


def surveyed(*arguments):
    survey = survey_of(settings_for("inspect", *arguments))
    return survey, [[list(map(str, row)) for row in table.rows] for table in survey.tables]


@pytest.fixture
def own(tmp_path):
    for name, value in (("a", 1), ("b", 7)):
        mask = np.zeros((10, 20), np.uint8)
        mask[:, :5] = value
        save(noise(10, 20, seed=value), tmp_path / f"set/images/{name}.png")
        save(mask, tmp_path / f"set/labels/{name}.png")
    return tmp_path / "set"


def test_values_are_shown_before_there_is_a_class_file(own):
    survey, (sizes, values, _) = surveyed(own)
    assert sizes == [["20x10", "2", "100.00"]]
    assert [(row[0], *row[2:]) for row in values] == [("0", "2", "75.00"), ("1", "1", "12.50"), ("7", "1", "12.50")]
    assert len(survey.problems) == 1 and "needs a class file" in survey.problems[0]
    assert survey.legend == ["value 0", "value 1", "value 7"]


def test_every_problem_is_listed_in_one_pass(own, tmp_path, capsys):
    (own / "classes.txt").write_text("road\n<b>car\ntrain\n")
    shutil.copy(own / "images/a.png", own / "images/copy.png")
    (own / "images/cut.png").write_bytes((own / "images/a.png").read_bytes()[:200])
    save(noise(20, 10), own / "images/tall.png")
    for name in ("cut", "tall", "spare"):
        shutil.copy(own / "labels/a.png", own / f"labels/{name}.png")
    cli("inspect", own, "--out", tmp_path / "out")
    page, shown = (tmp_path / "out/inspection.html").read_text(), capsys.readouterr().out
    causes = (
        "known for 7",
        "No mask holds train",
        "no image: spare.png",
        "same picture",
        "cut.png cannot",
        "has no mask",
        "line up",
    )
    assert all(cause in page and cause in shown for cause in causes) and "7 problem(s)" in shown
    assert "&lt;b&gt;car" in page and "<b>" not in page
    assert Image.open(tmp_path / "out/overview.png").width > 500
    assert "would join the data" in refusal("inspect", own, "--out", own / "look")


def test_a_benchmarks_mask_without_an_image_is_named(tmp_path):
    next((write_cityscapes(tmp_path) / "leftImg8bit/val").rglob("*1_000019*")).unlink()
    assert "belong to no image: val/town/town_000001" in str(surveyed(tmp_path, "--split val")[0].problems)
    assert not any("no image" in problem for problem in surveyed(tmp_path)[0].problems)


def test_a_clean_set_has_no_problems(own):
    (own / "classes.txt").write_text("road\ncar\n")
    survey, (_, values, classes) = surveyed(own, "--ignore_label 7")
    assert classes == [["road", "2", "75.00"], ["car", "1", "12.50"]]
    assert (values[2][1], survey.problems) == ("(ignored)", [])


def test_class_folders_and_their_shards_agree(world, tmp_path):
    cli("shard", world / "objects/day", "--out", tmp_path / "shards")
    (folder, tables), (shards, same) = surveyed(world / "objects/day"), surveyed(tmp_path / "shards")
    assert tables == same and tables[1] == [[name, "12", "25.00"] for name in ("car", "house", "tent", "tree")]
    assert (folder.layout, shards.layout) == ("an image folder, with classes", "webdataset shards, with classes")


def test_a_target_has_images_alone(world, tmp_path, capsys):
    cli("inspect", world / "scenes/dusk", "--out", tmp_path)
    assert "48 images; laid out as own data, without masks; 0 problem(s)" in capsys.readouterr().out


def test_masks_that_cannot_be_paired_leave_the_images_surveyed(own):
    save(noise(20, 10), own / "images/a.jpg")
    survey, _ = surveyed(own)
    assert survey.sizes.total() == 3 and "would share the mask" in survey.problems[0]
    (own / "labels").rename(own / "masks")
    for name, size in (("wide", (10, 20, 3)), ("tall", (20, 10, 3))):  # the same bytes, and not the same picture
        save(np.zeros(size, np.uint8), own / f"images/{name}.png")
    assert surveyed(own)[0].problems == [f"{own / 'masks'} is not read. Masks belong in {own / 'labels'}."]


@pytest.mark.parametrize(
    ("turn", "shape", "named"), [(3, (8, 12), True), (6, (8, 8), True), (6, (12, 8), False), (1, (8, 8), False)]
)
def test_a_turn_that_shapes_cannot_check_is_named(turn, shape, named, tmp_path, capsys):
    exif, own = Image.Exif(), tmp_path / "own"
    exif[0x0112] = turn
    save(noise(8, max(shape)), own / "images/a.jpg", exif=exif)
    save(np.eye(*shape, dtype=np.uint8), own / "labels/a.png")
    (own / "classes.txt").write_text("road\ncar")
    cli("inspect", own, "--out", tmp_path / "inspection")
    pixel_counts(LabelledSplit(own, "train"), Coding.plain(("road", "car")))
    assert capsys.readouterr().out.count("EXIF turns 1 images") == 2 * named
