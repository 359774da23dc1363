import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from openset_eval import adaptation, source_statistics
from openset_eval.adaptation import adapt
from openset_eval.features import target_image
from openset_eval.lists import Targets
from openset_eval.settings import AdaptSettings
from tests.support import cli, refusal, results

FILES = ("source_only_pred.txt", "adapt_pred.txt")


@pytest.fixture
def visda(classifier, world):
    return ["visda", "--model", classifier, "--root", world / "objects", "--source", world / "objects/day"]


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
        "visda --known_classes 4 --submission",
        tmp_path / "labelled",
        "--list",
        tmp_path / "labelled.txt",
        "--out",
        tmp_path,
    )
    from_model = results(tmp_path / "labelled")
    assert all(results(tmp_path)[key] == from_model[key] for key in ("acc", "auroc", "source_only", "adapted"))
    assert from_model["score"] == "mahalanobis" and len(from_model["scores"]) == 9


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


def test_missing_and_damaged_images_stop_the_evaluation(classifier, world, tmp_path):
    shutil.copy(world / "objects/dusk.txt", tmp_path)
    command = "visda --model", classifier, "--list", tmp_path / "dusk.txt", "--out", tmp_path / "out"
    assert "Is --root right?" in refusal(*command)
    shutil.copytree(world / "objects/dusk", tmp_path / "dusk")
    (tmp_path / "dusk/car/0001.png").write_bytes(b"")
    assert "0001.png cannot be read" in refusal(*command, "--workers 1")


def shifted_clusters(classes, images, noise=1.4, shift=1.2):
    centres, labels = torch.randn(classes, 64), torch.arange(images) % classes
    features = centres[labels] + noise * torch.randn(images, 64)
    weight = centres + shift * torch.randn(classes, 64)  # a head that was fitted to another domain
    before = (features @ weight.T).argmax(1).numpy()
    return labels.numpy(), [features, weight, torch.zeros(classes), before, np.random.default_rng(0).random(images)]


@pytest.mark.parametrize(("classes", "images"), [(5, 400), (200, 6000)])
def test_adaptation_mends_a_shifted_head(classes, images, monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_GROUP", 3000)
    labels, inputs = shifted_clusters(classes, images)
    after, account = adapt(*inputs, AdaptSettings())
    assert account["used"] and (after == labels).mean() > (inputs[3] == labels).mean() + 0.03


@pytest.mark.parametrize(("classes", "images"), [(200, 3000), (1000, 6000)])
def test_adaptation_spares_a_head_that_already_fits(classes, images):
    labels, inputs = shifted_clusters(classes, images, noise=2.2, shift=0)
    after, _ = adapt(*inputs, AdaptSettings())
    assert (after == labels).mean() > (inputs[3] == labels).mean() - 0.005


def test_rare_classes_do_not_eat_into_common_ones():
    labels = torch.multinomial(torch.tensor([1, 0.4, 0.2, 0.1, 0.05]), 3000, replacement=True).numpy()
    centres = torch.eye(5, 64)
    features = centres[labels] + 0.45 * torch.randn(3000, 64)
    before = features[:, :5].argmax(1).numpy()  # the best head for classes of one size
    after, _ = adapt(features, centres, torch.zeros(5), before, np.random.default_rng(0).random(3000), AdaptSettings())
    assert (after == labels).mean() > (before == labels).mean()


def test_adaptation_steps_back_with_too_few_images():
    _, inputs = shifted_clusters(100, 120)
    after, account = adapt(*inputs, AdaptSettings())
    assert np.array_equal(after, inputs[3]) and "under 5 images" in account["reason"]


def test_adaptation_steps_back_when_clusters_are_not_classes():
    labels, styles = torch.arange(600) % 3, torch.arange(600) // 200
    labels = torch.where(torch.rand(600) < 0.6, styles, labels)  # each style leans to one class
    features = torch.cat([torch.eye(3)[labels], 20 * torch.eye(3)[styles]], 1) + 0.05 * torch.randn(600, 6)
    scores = np.random.default_rng(0).random(600)
    after, _ = adapt(features, torch.eye(3, 6), torch.zeros(3), labels.numpy(), scores, AdaptSettings())
    assert np.array_equal(after, labels)


@pytest.mark.data
def test_objectnets_red_border_is_cut(real_data):
    targets = Targets(real_data / "objectnet", sorted(os.listdir(real_data / "objectnet")), None)
    for index in range(2):
        width, height = Image.open(targets.file(index)).size
        assert target_image(targets, index).shape == (3, height - 4, width - 4)


@pytest.mark.data
@pytest.mark.download
def test_googles_vit_on_imagenet(real_data, tmp_path):
    cli(
        "visda --model google/vit-base-patch16-224 --adapt true --list",
        real_data / "imagenet/list.txt",
        "--out",
        tmp_path,
    )
    found = results(tmp_path)
    assert found["source_only"]["acc"] == found["acc"] == pytest.approx(91.5, abs=1)
    assert found["auroc"] is None
