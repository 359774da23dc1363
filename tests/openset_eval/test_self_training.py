from dataclasses import replace

import numpy as np
import pytest
import torch

from beit_adapt import load_model, ranks
from openset_eval.features import FOR_ADAPTATION, MIRRORED, PLAIN, SMALLER
from openset_eval.self_training import Lessons, SelfTraining, choose_lessons, self_trained, train_settings
from tests.support import assert_identical, cli, results, settings_for

HEAD = torch.eye(3), torch.zeros(3)


@pytest.fixture
def settings():
    return settings_for("visda --model beit_tiny --list . --out unused --precision fp32 --adaptation.epochs 12")


def lessons_of(classes, sound=FOR_ADAPTATION):
    return Lessons(np.arange(len(classes)), np.array(classes), np.full(len(classes), 1 / len(classes)), list(sound))


def test_lessons_are_each_classs_surest_known_images():
    classes = np.repeat([0, 1, 2], [80, 80, 5])
    doubtful, unknown = (np.arange(len(classes)) % 5 == rest for rest in (0, 1))
    features = torch.eye(3)[classes] * torch.where(torch.from_numpy(doubtful), 0.1, 1)[:, None]
    lessons = choose_lessons(features[:, None], *HEAD, classes, unknown + 0.5 * doubtful)
    assert sorted(lessons.images) == np.flatnonzero(~doubtful & ~unknown).tolist()
    assert np.array_equal(lessons.classes, classes[lessons.images])
    assert np.bincount(lessons.classes, lessons.chances) == pytest.approx([4 / 9, 4 / 9, 1 / 9])


def test_a_view_that_changes_the_classes_is_not_called_sound():
    classes = np.arange(90) % 3
    features = torch.eye(3)[classes]
    views = torch.stack([features, features, features.roll(1, 0)], dim=1)
    assert choose_lessons(views, *HEAD, classes, np.zeros(90)).sound == [*PLAIN, SMALLER]


@pytest.mark.parametrize(
    ("sound", "side", "mirrors"), [(PLAIN, 32, False), ([*PLAIN, SMALLER], 16, False), ([*PLAIN, MIRRORED], 32, True)]
)
def test_crops_are_smaller_or_mirrored_only_where_that_is_sound(sound, side, mirrors, classifier, settings):
    ramp, lessons = (4 * torch.arange(64)).byte().expand(3, 64, 64), lessons_of([0], sound)
    task = SelfTraining(load_model(classifier), lambda _: ramp, lessons, train_settings(lessons, settings))
    crops = torch.stack([task.sample(position)["image"] for position in range(20)])
    assert crops.shape[-2:] == (side, side)
    assert (crops[..., 0] > crops[..., -1]).any() == mirrors


def test_a_copy_learns_the_lessons_under_the_same_head(classifier, settings):
    ranks.join(torch.device("cpu"))
    model, classes = load_model(classifier), [2, 0, 1]
    images = (255 * torch.eye(3)).byte()[:, :, None, None].expand(3, 3, 32, 32)
    settings.adaptation = replace(settings.adaptation, epochs=150, lr=1e-3)
    student = self_trained(model, images.__getitem__, lessons_of(classes), settings)
    assert model(images).argmax(1).tolist() != classes == student(images).argmax(1).tolist()
    assert_identical(student.head.state_dict(), model.head.state_dict())
    assert_identical(model.state_dict(), load_model(classifier).state_dict())


@pytest.mark.parametrize(("count", "batch"), [(1, 16), (2, 16), (3, 24), (16, 16), (64, 64)])
@pytest.mark.parametrize("batch_size", [1, 7, 256])
def test_any_number_of_ranks_takes_the_same_steps(count, batch, batch_size, settings, monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: count)
    train = train_settings(lessons_of([0] * 160), replace(settings, batch_size=batch_size))
    assert train.steps == 120 and train.micro_batches_per_rank(count) >= 1
    assert train.batch_size == batch if count != 3 else 16 < train.batch_size <= batch
    assert train_settings(lessons_of([0] * 30_000), settings).steps == 2000


def test_a_ruined_student_has_no_say(classifier, world, tmp_path):
    command = "visda --adapt true --adaptation.min_images 1 --model", classifier, "--list", world / "objects/dusk.txt"
    for name, flags in {"without": "", "ruined": "--adaptation.epochs 12 --adaptation.lr 1"}.items():
        cli(*command, flags, "--out", tmp_path / name)
    assert results(tmp_path / "without")["adaptation"]["self_trained"] is False
    assert (tmp_path / "ruined/adapt_pred.txt").read_text() == (tmp_path / "without/adapt_pred.txt").read_text()
