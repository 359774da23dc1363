import csv
import os
import warnings
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from beit_adapt import load_model, prediction, segmenting
from beit_adapt.mask_files import plan_files
from beit_adapt.models.architectures import ARCHITECTURES, ModelConfig, SegmentHeadConfig
from beit_adapt.models.folder import write_folder
from beit_adapt.models.networks import Segmenter, as_float
from beit_adapt.models.windows import cover, window_starts
from beit_adapt.prediction import masks_for
from beit_adapt.segmenting import scaled_size, segment, sliding_logits
from tests.support import cli, noise, randomized, refusal, save


class ByColour(Segmenter):
    """Calls each pixel by its strongest channel, so that the right mask is known."""

    def forward(self, images):
        return as_float(images)


def test_windows_overlap_by_half_and_end_at_the_edge():
    assert [window_starts(length, 512) for length in (100, 512, 1024, 900)] == [[0], [0], [0, 256, 512], [0, 256, 388]]


def test_overlapping_windows_are_averaged():
    window_mean = lambda windows: windows.mean((2, 3), keepdim=True).expand_as(windows)  # noqa: E731
    for shape in ((1, 1, 6), (1, 6, 1)):
        bands = sliding_logits(window_mean, torch.arange(6.0).view(shape), (4, 4))
        assert torch.cat(list(bands), 1).flatten().tolist() == [1.5, 1.5, 2.5, 2.5, 3.5, 3.5]


class ByWindow(Segmenter):
    """Its windows disagree about the pixels that they share."""

    def forward(self, images):
        return images - 5 * images.mean((2, 3), keepdim=True)


def by_window(inference):
    head = SegmentHeadConfig(channels=4, inference=inference)
    return ByWindow(ModelConfig(ARCHITECTURES["beit_tiny"], (33, 48), head, ("r", "g", "b")))


@pytest.mark.parametrize("inference", ["whole", "sliding"])
@pytest.mark.parametrize(("scaled", "size"), [((99, 130), (301, 200)), ((150, 60), (4, 31)), ((20, 70), (20, 70))])
def test_bands_give_the_mask_of_all_logits_at_once(scaled, size, inference, monkeypatch):
    monkeypatch.setitem(segmenting.LOGITS_AT_ONCE, "cpu", 4000)
    model, image = by_window(inference), torch.randn(3, *scaled)
    total, count = torch.zeros_like(image), torch.zeros(scaled)
    for box in cover(scaled, model.config.image_size if inference == "sliding" else scaled):
        box.cut(total).add_(model(box.cut(image)[None])[0])
        box.cut(count).add_(1)
    expected = F.interpolate((total / count)[None], size, mode="bilinear")[0].argmax(0)
    assert (segment(model, image, size) != expected).sum() <= 1  # rounding may break a near tie


def test_a_tall_images_logits_are_never_all_held(monkeypatch):
    monkeypatch.setattr(segmenting, "PIXELS_PER_PASS", 1)
    model, image = by_window("sliding"), torch.randn(3, 2000, 48)
    with torch.profiler.profile(profile_memory=True) as profile:
        segment(model, image, (2000, 48))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < image.nbytes / 10


@pytest.mark.parametrize("inference", ["whole", "sliding"])
@pytest.mark.parametrize("size", [(1052, 1914), (767, 1023), (33, 47), (200, 90)])
def test_masks_line_up_with_the_upright_image(size, inference, tmp_path, monkeypatch):
    monkeypatch.setitem(segmenting.LOGITS_AT_ONCE, "cpu", 1_600_000)
    head = SegmentHeadConfig(channels=4, shorter_side=120, inference=inference)
    model = ByColour(ModelConfig(ARCHITECTURES["beit_tiny"], (128, 96), head, ("r", "g", "b")))
    truth = np.zeros(size, np.uint8)
    truth[: size[0] // 3], truth[:, : size[1] // 4] = 1, 2
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(
        np.rot90(np.eye(3, dtype=np.uint8)[truth] * 255).copy(), tmp_path / "turned.jpg", exif=exif, subsampling=0
    )
    (mask,) = masks_for(model, [path], workers=0)
    assert mask.shape == size and (mask == truth).mean() > 0.99


@pytest.mark.parametrize(
    ("size", "scaled"), [((54, 540), (540, 5400)), ((1, 1080), (8, 8640)), ((300, 30000), (540, 54000))]
)
def test_only_a_sliver_is_enlarged_less_than_asked(size, scaled):
    assert scaled_size(torch.empty(0, *size), 540) == scaled


def test_an_image_too_wide_for_a_jpeg_gets_its_overlay(tmp_path):
    (files,) = plan_files(["wide.png"], tmp_path / "out", overlays=True)
    files.write(save(noise(2, 66_000), tmp_path / "wide.png"), np.zeros((2, 66_000), np.uint8), "any model")
    assert (Image.open(files.mask).width, Image.open(files.overlay).width) == (66_000, 65_500)


def test_predict_writes_one_mask_for_each_image(segmenter, tmp_path):
    image = Image.fromarray(noise(33, 47))
    files = {
        "a.jpg": image.convert("CMYK"),
        "a.png": image.convert("RGBA"),
        "deep/b c.png": image.convert("L").convert("I;16"),
    }
    for name, content in files.items():
        save(content, tmp_path / "images" / name)
    cli("predict", segmenter, tmp_path / "images", "--out", tmp_path / "out")
    for name in ("a.jpg.png", "a.png.png", "deep/b c.png"):
        mask = Image.open(tmp_path / "out" / name)
        assert (mask.mode, mask.size) == ("L", (47, 33)) and np.max(mask) < 6
    assert "mix with the images" in refusal("predict", segmenter, tmp_path / "images", "--out", tmp_path / "images")


def test_predict_tables_a_classifiers_answers_as_text(classifier, tmp_path):
    pixels = noise(32, 32)
    save(pixels, tmp_path / "images/=cmd().png")
    cli("predict", classifier, tmp_path / "images", "--precision fp32 --out", tmp_path)
    (row,) = csv.DictReader((tmp_path / "predictions.csv").open())
    model = load_model(classifier)
    assert row["path"] == "./=cmd().png" and row["name"] == model.class_names[int(row["class"])]
    assert 0.25 <= float(row["confidence"]) <= 1


def test_the_wrong_kind_of_model_is_named(classifier, tokenizer, world, tmp_path):
    data = world / "scenes/dusk_val"
    assert "holds a classifier, but a segmenter" in refusal("evaluate", classifier, data, "--out", tmp_path)
    assert "holds a tokenizer, but a model" in refusal("predict", tokenizer, data, "--out", tmp_path)


@pytest.mark.parametrize("name", ["b.png", "overlays/b.jpg"])
def test_predict_replaces_no_file_of_the_users(name, segmenter, tmp_path):
    for stem in "ab":
        save(noise(8, 8), tmp_path / f"night/{stem}.jpg")
    theirs = save(noise(8, 8), tmp_path / "out" / name)
    before = theirs.read_bytes()
    assert name in refusal("predict", segmenter, tmp_path / "night", "--out", tmp_path / "out")
    assert theirs.read_bytes() == before and not (tmp_path / "out/a.png").exists()


def test_predict_replaces_its_own_masks_until_they_are_corrected(segmenter, tmp_path):
    command = "predict", segmenter, save(noise(8, 8), tmp_path / "night/a.jpg"), "--out", tmp_path / "out"
    cli(*command)
    cli(*command)
    mask, text = Image.open(tmp_path / "out/a.png"), PngInfo()
    text.add_text("Software", mask.info["Software"])
    mask.point(lambda value: value + 1).save(tmp_path / "out/a.png", pnginfo=text)
    assert "edited since" in refusal(*command)


def test_predictions_never_join_the_labels(segmenter, tmp_path):
    images = save(noise(8, 8), tmp_path / "images/val/a.jpg").parent
    assert "would replace the labels" in refusal("predict", segmenter, images, "--out", tmp_path / "labels/val")


def test_an_overlay_that_was_drawn_on_stays(segmenter, tmp_path):
    command = "predict", segmenter, save(noise(8, 8), tmp_path / "night/a.jpg"), "--out", tmp_path / "out"
    cli(*command)
    drawn = Image.open(tmp_path / "out/overlays/a.jpg")
    drawn.paste("red", (0, 0, 4, 4))
    drawn.save(tmp_path / "out/overlays/a.jpg")
    assert "edited since" in refusal(*command)


def test_predict_passes_over_masks_as_training_does(segmenter, tmp_path):
    for name in ("a.jpg", "labels/a.png"):
        save(noise(8, 8), tmp_path / "night" / name)
    cli("predict", segmenter, tmp_path / "night", "--overlays false --out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.png"]


def test_unreadable_images_are_all_named_and_cost_no_other_its_prediction(segmenter, classifier, tmp_path):
    flags = "--precision fp32 --batch_size 2 --out"
    for stem in "de":
        save(noise(32, 32), tmp_path / f"night/{stem}.jpg")
    cli("predict", classifier, tmp_path / "night", flags, tmp_path / "clean")
    for stem in "abc":
        (tmp_path / f"night/{stem}.jpg").touch()
    for model in (segmenter, classifier):
        message = refusal("predict", model, tmp_path / "night", flags, tmp_path / "out")
        assert all(f"{stem}.jpg cannot be read" in message for stem in "abc")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["d.png", "e.png"]
    assert (tmp_path / "out/predictions.csv").read_text() == (tmp_path / "clean/predictions.csv").read_text()


def test_tables_and_results_of_others_are_kept(classifier, segmenter, world, tmp_path):
    for name, command in {"predictions.csv": ["predict", classifier], "results.json": ["evaluate", segmenter]}.items():
        (tmp_path / name).write_text("mine")
        assert name in refusal(command, world / "scenes/dusk_val", "--out", tmp_path)
        assert (tmp_path / name).read_text() == "mine"


def test_under_a_launcher_the_first_rank_alone_predicts(classifier, world, tmp_path, monkeypatch):
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", "0")
        cli("predict", classifier, world / "scenes/dusk_val", "--out", tmp_path)
        assert (tmp_path / "predictions.csv").exists() == (rank == "0")


def test_a_corrected_table_is_kept(classifier, world, tmp_path):
    command = "predict", classifier, world / "scenes/dusk_val", "--out", tmp_path
    cli(*command)
    cli(*command)
    table = tmp_path / "predictions.csv"
    table.write_text(table.read_text().replace("0000.png,", "0000.png,1"))
    assert "edited since" in refusal(*command)


def test_no_earlier_file_passes_as_the_new_prediction(segmenter, tmp_path):
    for stem in "abc":
        save(noise(8, 8), tmp_path / f"night/{stem}.jpg")
    command = "predict", segmenter, tmp_path / "night", "--out", tmp_path / "out"
    cli(*command)
    save(noise(8, 8), tmp_path / "night/a.png")
    (tmp_path / "night/b.jpg").write_bytes(b"")
    assert "b.jpg cannot be read" in refusal(*command, "--overlays false")
    assert sorted(path.name for path in (tmp_path / "out").rglob("*.*")) == ["a.jpg.png", "a.png.png", "c.png"]
    cli("predict", segmenter, tmp_path / "night/a.png", "--out", tmp_path / "out")
    assert not (tmp_path / "out/a.png.png").exists()
    assert "mix with the images" in refusal("predict", segmenter, tmp_path / "out/overlays", "--out", tmp_path / "out")


def test_a_broken_model_gives_no_answers(classifier, segmenter, world, tmp_path):
    for run in (classifier, segmenter):
        model = load_model(run)
        model.backbone.cls_token.data.fill_(torch.nan)
        write_folder(tmp_path / model.config.kind, model.config, model.state_dict())
    data, image = world / "scenes/dusk_val", world / "scenes/dusk_val/images/0000.png"
    for command in (
        ["predict", tmp_path / "classifier", data],
        ["predict", tmp_path / "segmenter", data],
        ["evaluate", tmp_path / "segmenter", data],
        ["attention", tmp_path / "segmenter", "--source", image, "--target", image],
    ):
        assert "not finite" in refusal(command, "--out", tmp_path / "out")
        assert not list((tmp_path / "out").rglob("*.*"))


def test_one_commands_results_are_not_anothers_to_replace(classifier, segmenter, world, tmp_path):
    visda = ["visda", "--model", classifier, "--list", world / "objects/dusk.txt"]
    for first, second in permutations([visda, ["evaluate", segmenter, world / "scenes/dusk_val"]]):
        cli(first, "--out", tmp_path / first[0])
        assert "results of another kind" in refusal(second, "--out", tmp_path / first[0])


@pytest.mark.parametrize("name", ["source_only_pred.txt", "adapt_pred.txt", "report.html"])
def test_another_tools_results_are_not_replaced(name, classifier, world, tmp_path):
    (tmp_path / name).write_text("theirs")
    flags = "--list", world / "objects/dusk.txt", "--out", tmp_path
    assert f"{name} would be lost" in refusal("visda --adapt true --model", classifier, *flags)


def test_predict_does_only_what_is_new_or_changed(segmenter, tmp_path, capsys):
    def written(*flags, model=segmenter):
        cli("predict", model, tmp_path / "night", "--out", tmp_path / "out", *flags)
        return int(capsys.readouterr().out.partition("Wrote ")[2].split()[0])

    for stem in "abc":
        save(noise(8, 8), tmp_path / f"night/{stem}.png")
    assert [written(), written()] == [3, 0]
    save(noise(8, 9), tmp_path / "night/a.png")
    (tmp_path / "out/overlays/b.jpg").unlink()
    assert written() == 2 and Image.open(tmp_path / "out/a.png").size == (9, 8)
    other = randomized(load_model(segmenter))
    write_folder(tmp_path / "other", other.config, other.state_dict())
    assert [written(model=tmp_path / "other"), written(), written("--size 16")] == [3, 3, 3]


def test_earlier_predictions_outlast_a_disk_that_goes_away(segmenter, classifier, tmp_path, monkeypatch):
    paths = [save(noise(8, 8), tmp_path / f"night/{stem}.png") for stem in "ab"]
    commands = [("predict", model, tmp_path / "night", "--out", tmp_path / "out") for model in (segmenter, classifier)]
    for command in commands:
        cli(*command)
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    monkeypatch.setattr(prediction, "spot_check", lambda *_: paths[0].unlink())  # once the folder has been listed
    for command in commands:
        assert "a.png cannot be read" in refusal(*command)
        save(noise(8, 8), paths[0])
    monkeypatch.undo()
    paths[0].write_bytes(b"")
    assert "a.png cannot be read" in refusal("predict", classifier, paths[0], "--out", tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == before


def test_the_longest_file_name_gets_its_mask(segmenter, tmp_path):
    image = save(noise(8, 8), tmp_path / "night" / ("n" * 251 + ".png"))
    save(noise(8, 8), tmp_path / "night/lost+found/a.png")
    for _ in range(2):
        cli("predict", segmenter, image.parent, "--out", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == [image.name, "overlays"]


def test_what_predict_would_pass_over_is_named(classifier, tmp_path, capsys):
    for name in ("images/a.png", "labels/a.png", "test/b.png"):
        save(noise(8, 8), tmp_path / "set" / name)
    command = "predict", classifier, tmp_path / "set", "--out", tmp_path / "out"
    cli(*command)
    assert "passing over test/b.png." in capsys.readouterr().out
    assert "are for a segmenter" in refusal(*command, "--size 64")


def test_images_that_a_model_would_misread_are_refused(classifier):
    model, images = load_model(classifier), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    slips = [
        (images.float(), "Divide them by 255"),
        (images.long(), "not torch.int64"),
        (images[0], r"not \[3, 32, 32\]"),
        (images.permute(0, 2, 3, 1), r"not \[2, 32, 32, 3\]"),
        (images.numpy(), "not ndarray"),
    ]
    for given, cause in slips:
        with pytest.raises(ValueError, match=cause):
            model(images=given)
    with pytest.warns(UserWarning, match="normalised already"):
        model(model.normalize(images))
    with warnings.catch_warnings(action="error"):
        expected = model(images / 255)
    for wrapped in (torch.compile(model, backend="eager"), torch.export.export(model, (images / 255,)).module()):
        torch.testing.assert_close(wrapped(images / 255), expected)


def test_masks_outlast_the_targets_of_linked_images(segmenter, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.png").symlink_to(image := save(noise(8, 8), tmp_path / "store/a.png"))
    cli(*(command := ("predict", segmenter, tmp_path / "links", "--out", tmp_path / "out")))
    image.unlink()
    assert "a.png cannot be read" in refusal(*command) and (tmp_path / "out/a.png").exists()
