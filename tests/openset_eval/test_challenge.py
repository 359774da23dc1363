import csv
import os
import shutil
from itertools import chain, count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from beit_adapt import load_model
from beit_adapt.data.pixels import centre_crop, read_pixels
from beit_adapt.models.folder import write_folder
from beit_adapt.models.networks import Classifier
from openset_eval import source_statistics
from openset_eval.features import FOR_ADAPTATION, PLAIN, target_image
from openset_eval.lists import Targets
from tests.support import cli, refusal, results, save

FILES = ("source_only_pred.txt", "adapt_pred.txt")


@pytest.fixture
def visda(classifier, world):
    data = "--root", world / "objects", "--source", world / "objects/day"
    return ["visda", "--model", classifier, *data, "--adaptation.min_images", "1"]


def test_labels_change_no_prediction_and_the_files_score_the_same(visda, world, tmp_path):
    lines = [line.split() for line in (world / "objects/dusk.txt").read_text().splitlines()]
    lists = {
        "labelled": [f"{path} {label}" for path, label in lines],
        "scrambled": [f"{path} {(int(label) * 3 + index) % 5}" for index, (path, label) in enumerate(lines)],
        "unlabelled": [path for path, _ in lines],
    }
    for name, listed in lists.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(listed))
        cli(visda, "--adapt true --list", tmp_path / f"{name}.txt", "--out", tmp_path / name)
    for file in FILES:
        (text,) = {(tmp_path / name / file).read_text() for name in lists}
        assert [line.split()[0] for line in text.splitlines()] == lists["unlabelled"]
        assert {line.split()[1] for line in text.splitlines()} <= set("0123")  # never the unknown class
    assert results(tmp_path / "unlabelled")["acc"] is None

    cli(
        "visda --submission",
        tmp_path / "labelled",
        "--list",
        tmp_path / "labelled.txt",
        "--out",
        tmp_path,
    )
    from_model = results(tmp_path / "labelled")
    assert all(results(tmp_path)[key] == from_model[key] for key in ("acc", "auroc", "source_only", "adapted"))
    assert from_model["score"] == "mahalanobis" and len(from_model["scores"]) == 9
    in_place = "visda --list", tmp_path / "labelled.txt", "--submission", tmp_path / "labelled", "--out"
    assert "results of another kind" in refusal(*in_place, tmp_path / "labelled")
    cli(*in_place, tmp_path)  # its own earlier results may go


def test_adapting_leaves_the_source_models_file_alone(visda, world, tmp_path):
    for adapts in ("false", "true"):
        cli(visda, "--list", world / "objects/dusk.txt", "--adapt", adapts, "--out", tmp_path / adapts)
    assert (tmp_path / "false" / FILES[0]).read_text() == (tmp_path / "true" / FILES[0]).read_text()


def test_a_target_too_small_to_adapt_to_is_seen_once(classifier, world, tmp_path, monkeypatch):
    embed, seen, listed = Classifier.embed, [], world / "objects/dusk.txt"
    monkeypatch.setattr(Classifier, "embed", lambda model, images: seen.append(len(images)) or embed(model, images))
    cli("visda --adapt true --model", classifier, "--list", listed, "--out", tmp_path)
    assert sum(seen) == len(listed.read_text().splitlines())
    assert "target has under 100 images" in results(tmp_path)["adaptation"]["reason"]


@pytest.mark.parametrize("broken_batch", [0, 1])
def test_features_that_are_not_finite_are_refused(broken_batch, classifier, world, tmp_path, monkeypatch):
    embed, numbers = Classifier.embed, count()
    monkeypatch.setattr(Classifier, "embed", lambda *given: embed(*given) / (next(numbers) != broken_batch))
    command = "visda --batch_size 4 --model", classifier, "--list", world / "objects/dusk.txt", "--out", tmp_path
    assert "not finite" in refusal(*command) and not (tmp_path / FILES[0]).exists()


@pytest.mark.gpu
def test_gpu_scores_track_fp32(visda, world, tmp_path):
    for precision in ("auto", "fp32"):
        cli(
            visda,
            "--adapt true --list",
            world / "objects/dusk.txt",
            "--precision",
            precision,
            "--out",
            tmp_path / precision,
        )
    found, exact = (results(tmp_path / precision) for precision in ("auto", "fp32"))
    assert found["auroc"] == pytest.approx(exact["auroc"], abs=3)
    assert "target has under" not in found["adaptation"].get("reason", "")  # it ran, though a guard may drop its result


def test_a_folder_scores_as_its_list(visda, world, tmp_path):
    for name in ("dusk", "dusk.txt"):
        cli(visda, "--batch_size 1 --list", world / "objects" / name, "--out", tmp_path / name)
    assert results(tmp_path / "dusk")["scores"] == results(tmp_path / "dusk.txt")["scores"]


def test_source_statistics_are_saved_for_reuse(visda, trainers, world, tmp_path, monkeypatch):
    command = [*visda, "--list", world / "objects/dusk.txt", "--out"]
    cli(command, tmp_path / "first")
    monkeypatch.setattr(source_statistics, "feature_batches", None)
    cli(command, tmp_path / "first")
    saved = tmp_path / "first/source_statistics.npz"
    cli(command, tmp_path / "second", "--source", saved)
    assert results(tmp_path / "second") == results(tmp_path / "first")
    cli(trainers["finetune"], "--out", tmp_path / "other")
    assert "another model" in refusal(command, tmp_path / "third", "--source", saved, "--model", tmp_path / "other")
    np.save(tmp_path / "array.npy", np.zeros(3))
    array = (tmp_path / "array.npy").rename(tmp_path / "array.npz")
    assert "is not a source_statistics.npz" in refusal(command, tmp_path / "fourth", "--source", array)


def test_classes_that_the_source_lacks_are_named(visda, world, tmp_path, capsys):
    some = shutil.copytree(world / "objects/day", tmp_path / "some", ignore=shutil.ignore_patterns("house", "tent"))
    cli(visda, "--source", some, "--list", world / "objects/dusk.txt", "--out", tmp_path / "out")
    assert "The source has no image of house, tent" in capsys.readouterr().out


def test_missing_and_damaged_images_stop_the_evaluation(classifier, world, tmp_path):
    shutil.copy(world / "objects/dusk.txt", tmp_path)
    command = "visda --model", classifier, "--list", tmp_path / "dusk.txt", "--out", tmp_path / "out"
    assert "Is --root right?" in refusal(*command)
    shutil.copytree(world / "objects/dusk", tmp_path / "dusk")
    (tmp_path / "dusk/car/0001.png").write_bytes(b"")
    assert "0001.png cannot be read" in refusal(*command, "--workers 1")


@pytest.mark.data
def test_objectnets_red_border_is_cut(real_data):
    targets = Targets(real_data / "objectnet", sorted(os.listdir(real_data / "objectnet")), None)
    for index in range(2):
        width, height = Image.open(targets.file(index)).size
        assert target_image(targets, index).shape == (3, height - 4, width - 4)


@pytest.mark.data
@pytest.mark.download
def test_googles_vit_on_imagenet(real_data, tmp_path, monkeypatch):
    # With so few images adaptation steps back before it reads the other views, which would triple the time.
    monkeypatch.setattr("openset_eval.predictions.FOR_ADAPTATION", PLAIN)
    cli(
        "visda --model google/vit-base-patch16-224 --adapt true --list",
        real_data / "imagenet/list.txt",
        "--out",
        tmp_path,
    )
    found = results(tmp_path)
    assert found["source_only"]["acc"] == found["acc"] == pytest.approx(91.5, abs=1)
    assert found["auroc"] is None


def test_an_unlabelled_target_comes_back_by_name_and_by_score(classifier, world, tmp_path):
    flat, out = tmp_path / "flat", tmp_path / "out"
    flat.mkdir()
    for number, path in enumerate(sorted(world.glob("objects/dusk/*/*.png"))):
        shutil.copy(path, flat / f"={number}.png")
    command = "visda --adapt true --model", classifier, "--list", flat, "--out", out
    cli(*command)
    names, table = results(out)["class_names"], out / "by_unknown_score.csv"
    lines = sorted(map(str.split, (out / FILES[1]).read_text().splitlines()), key=lambda line: -float(line[2]))
    expected = [[f"./{path}", number, names[int(number)], score] for path, number, score in lines]
    assert list(csv.reader(table.read_text().splitlines()))[1:] == expected
    assert results(out)["predicted"] == [sum(row[2] == name for row in expected) for name in names]
    page = (out / "report.html").read_text()
    assert all(text in page for text in ("by their unknown score", "Adaptation was not used", f"<td>{flat}</td>"))
    table.write_text("checked by hand")
    assert "edited since" in refusal(*command)


def test_predictions_and_source_statistics_are_those_of_the_plain_model(classifier, world, tmp_path):
    model = load_model(classifier)
    model.head.bias.data = torch.randn(5)
    write_folder(tmp_path / "model", model.config, model.state_dict())
    by_class = [
        sorted((world / "objects/day" / name).iterdir())[:count] for count, name in enumerate(model.class_names, 1)
    ]
    files = [save(Image.open(file), tmp_path / "source" / file.parent.name / file.name) for file in chain(*by_class)]
    (tmp_path / "list.txt").write_text("\n".join(map(str, files)))
    data = "--list", tmp_path / "list.txt", "--source", tmp_path / "source"
    cli("visda --precision fp32 --score max_softmax --model", tmp_path / "model", *data, "--out", tmp_path / "out")

    crops = torch.stack([centre_crop(read_pixels(file), (32, 32), 0.875) for file in files])
    confidences, classes = model(crops)[:, :4].softmax(1).max(1)
    found = np.loadtxt(tmp_path / "out" / FILES[0], usecols=(1, 2))
    assert found[:, 0].tolist() == classes.tolist() and np.corrcoef(found[:, 1], confidences.detach())[0, 1] < -0.9999
    stored, unit = np.load(tmp_path / "out/source_statistics.npz"), F.normalize(model.embed(model.normalize(crops)))
    assert stored["class_counts"].tolist() == [1, 2, 3, 4]
    sums = torch.stack([part.sum(0) for part in unit.detach().split([1, 2, 3, 4])])
    np.testing.assert_allclose(stored["unit_class_sums"], sums, atol=1e-5)


def test_adaptation_sees_a_smaller_view_and_a_larger_mirrored_one(classifier):
    pixels = torch.arange(64, dtype=torch.uint8).expand(3, 64, 64)
    views = [view(pixels, load_model(classifier))[0, 0].int() for view in FOR_ADAPTATION]
    assert [(len(row), bool(row[0] > row[-1])) for row in views] == [(32, False), (24, False), (40, True)]
