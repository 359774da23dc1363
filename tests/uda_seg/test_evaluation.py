import io
import json
import shutil
import statistics
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from PIL import Image

from beit_adapt import load_model
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.data.images import to_tensor
from beit_adapt.models.folder import write_folder
from beit_adapt.segmenting import at_model_scale
from tests.support import cli, noise, randomized, refusal, results, save, write_cityscapes
from uda_seg.attention_figure import query_attention
from uda_seg.evaluation import NOT_IN_SYNTHIA, score
from uda_seg.layouts import CITYSCAPES_IDS


@pytest.fixture(scope="module")
def cityscapes(tmp_path_factory):
    return write_cityscapes(tmp_path_factory.mktemp("cityscapes"))


@pytest.fixture(scope="module")
def street_run(cityscapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("streets")
    recipe = "--config gta_cdac_mit_b5 --backbone mit_b0 --architecture null --head.channels 8"
    sizes = "--crop 32 --source_size 48 --target_size 48 --train.steps 3 --train.lr 1e-3"
    cli("uda", recipe, sizes, "--source", cityscapes, "--target", cityscapes, "--out", run)
    return run


def test_miou_of_the_submitted_zip_is_cityscapesscripts(street_run, cityscapes, tmp_path):
    cli("submit", street_run, cityscapes, "--split val --out", tmp_path)
    ZipFile(tmp_path / "cityscapes_val.zip").extractall(tmp_path / "masks")
    official.args.quiet, official.args.evalInstLevelScore = True, False
    official.args.exportFile = str(tmp_path / "official.json")
    masks, truths = (
        sorted(map(str, folder.rglob("*.png"))) for folder in (tmp_path / "masks", cityscapes / "gtFine/val")
    )
    theirs, ours = official.evaluateImgLists(masks, truths, official.args), results(street_run)
    assert ours["split"] == "Cityscapes val" and ours["miou"] > 0
    assert ours["miou"] == pytest.approx(100 * theirs["averageScoreClasses"])
    expected = [100 * theirs["classScores"][name] for name in CITYSCAPES_CLASSES]
    np.testing.assert_allclose(np.array(list(ours["iou"].values()), float), expected)


def test_blank_test_labels_are_not_scored(street_run, cityscapes, tmp_path):
    assert "Test labels are blank" in refusal("evaluate", street_run, cityscapes, "--split test --out", tmp_path)


def test_a_benchmarks_class_cannot_be_ignored_unnoticed(street_run, cityscapes, tmp_path):
    for road_or_car in (7, 26):
        flags = f"--ignore_label {road_or_car} --out", tmp_path
        assert "The values of Cityscapes are fixed" in refusal("evaluate", street_run, cityscapes, *flags)


def test_acdc_zip_holds_train_ids(street_run, cityscapes, tmp_path):
    (image,) = (cityscapes / "leftImg8bit/test").rglob("*.png")
    save(Image.open(image), tmp_path / "acdc/rgb_anon/fog/test/seq/frame_rgb_anon.png")
    for data in (tmp_path / "acdc", cityscapes):
        cli("submit", street_run, data, "--out", tmp_path)
    train_ids = Image.open(io.BytesIO(ZipFile(tmp_path / "acdc_test.zip").read("labelTrainIds/frame_rgb_anon.png")))
    label_ids = Image.open(io.BytesIO(ZipFile(tmp_path / "cityscapes_test.zip").read(image.name)))
    assert (train_ids.mode, train_ids.size) == ("L", (96, 48))
    assert np.array_equal(np.array(CITYSCAPES_IDS)[np.asarray(train_ids)], label_ids)


def test_a_zip_is_replaced_by_its_own_model_alone(street_run, cityscapes, tmp_path):
    for _ in range(2):
        cli("submit", street_run, cityscapes, "--out", tmp_path)
    sent = (tmp_path / "cityscapes_test.zip").read_bytes()
    other = randomized(load_model(str(street_run)), 0.01)
    write_folder(tmp_path / "other", other.config, other.state_dict())
    assert "is not from this model" in refusal("submit", tmp_path / "other", cityscapes, "--out", tmp_path)
    assert (tmp_path / "cityscapes_test.zip").read_bytes() == sent


def test_zero_is_kept_apart_from_undefined():
    scores = score(torch.tensor([[6, 0, 0], [2, 0, 0], [0, 0, 0]]), ("road", "never in the source", "in neither"))
    assert (list(scores["iou"].values()), scores["miou"], scores["class_set"]) == ([75, 0, None], 37.5, "all 3 classes")


def test_synthia_averages_16_classes():
    confusion = torch.eye(19, dtype=torch.int64)
    confusion[[9, 14, 16]] = confusion[0].clone()
    scores = score(confusion, CITYSCAPES_CLASSES, NOT_IN_SYNTHIA)
    assert (scores["miou"], scores["miou_19"]) == pytest.approx((1525 / 16, 1525 / 19))
    assert scores["class_set"] == "SYNTHIA's 16 classes"


def test_summary_gives_mean_and_spread(segmenter, street_run, tmp_path):
    first = results(segmenter)
    other = shutil.copytree(segmenter, tmp_path / "other")
    (other / "results.json").write_text(
        json.dumps(first | {"weights": "other", "miou": 50.0, "iou": first["iou"] | {"sky": None}})
    )
    cli("summarize", segmenter, other, other, "--out", tmp_path)
    summary, both = json.loads((tmp_path / "summary.json").read_text()), [first["miou"], 50]
    assert summary["miou"] == pytest.approx({"mean": statistics.mean(both), "std": statistics.stdev(both), "runs": 2})
    assert summary["iou"]["sky"] == {"mean": first["iou"]["sky"], "std": None, "runs": 1}
    assert "different images or classes" in refusal("summarize", segmenter, street_run)


def test_summary_takes_each_model_once_and_one_recipe_only(segmenter, world, tmp_path):
    other = shutil.copytree(segmenter, tmp_path / "other")
    cli("evaluate", other / "model", world / "scenes/dusk_val", "--out", tmp_path / "scores")
    cli("summarize", segmenter, other, tmp_path / "scores", "--out", tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["miou"]["runs"] == 1
    scores = results(tmp_path / "scores")
    (tmp_path / "scores/results.json").write_text(json.dumps(scores | {"miou": 50.0}))
    assert "scores of one model" in refusal("summarize", segmenter, tmp_path / "scores")

    def summary_with(recipe, **changes):
        stored = scores | {"weights": "other", "recipe": scores["recipe"] | recipe} | changes
        (tmp_path / "scores/results.json").write_text(json.dumps(stored))
        return "summarize", segmenter, tmp_path / "scores", "--out", tmp_path

    other = other.rename(tmp_path / "moved")  # the scores know their recipe without the run
    cli(*summary_with({"train.seed": 1}))
    assert json.loads((tmp_path / "summary.json").read_text())["miou"]["runs"] == 2
    assert "differ in method" in refusal(*summary_with({"method": "source_only"}))
    assert "differ in source" in refusal(*summary_with({"source": "scenes/dusk"}))
    assert "different images" in refusal(*summary_with({}, images=2))
    cli("evaluate", other, world / "scenes/dusk_val", "--size 48 --out", tmp_path / "scores")
    assert "different --size" in refusal("summarize", segmenter, tmp_path / "scores")


def test_summary_has_synthias_mean_for_an_oracle(street_run, tmp_path):
    cli("summarize", street_run, "--out", tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["miou_16"]["mean"] == results(street_run)["miou_16"]


def test_attention_figure(segmenter, street_run, world, tmp_path):
    images = "--source", world / "scenes/day/images/0000.png", "--target", world / "scenes/dusk/images/0000.png"
    cli("attention", segmenter, street_run, *images, "--target_pixel [63,5] --out", tmp_path)
    width, height = Image.open(tmp_path / "attention.png").size
    assert width > height  # three columns, two rows
    assert "would replace" in refusal(
        "attention", segmenter, *images, "--source", tmp_path / "attention.png", "--out", tmp_path
    )
    assert "lies outside" in refusal("attention", segmenter, *images, "--source_pixel [64,5] --out", tmp_path)


@pytest.mark.parametrize("block", [0, -1])
def test_the_figure_shows_the_pixels_row_of_the_whole_map(block, segmenter):
    model, image = load_model(segmenter), Image.fromarray(noise(32, 48))
    with torch.no_grad():
        scaled = at_model_scale(to_tensor(image), model)
        projection = model.encode(scaled[None], keep_projections=True).projections[block].patches_only()
        maps = projection.logits().softmax(-1).mean(1).view(*projection.query_grid, *projection.key_grid)
        torch.testing.assert_close(query_attention(model, image, (47, 0), block), maps[0, -1])
