"""That the task puts its settings and its data to use."""

import cv2
import numpy as np
import pytest
import torch

from tests.support import cli, noise, results, save, settings_for, write_cityscapes
from uda_seg.crops import Cropper
from uda_seg.task import AdaptationTask

pytestmark = pytest.mark.usefixtures("without_reports")


def task_of(trainers, *flags):
    return AdaptationTask(settings_for(trainers["uda"], *flags, "--out unused"), torch.device("cpu"))


@pytest.mark.parametrize(("start", "expected"), [(0, [0.5, 1, 1.5, 2]), (0.5, [0, 0, 3, 3.5])])
def test_the_teacher_is_the_mean_of_the_students_since_its_start(start, expected, trainers):
    task, found = task_of(trainers, f"--teacher.start {start}"), []
    for step in range(4):
        task.model.head.classifier.bias.data.fill_(step + 1)
        task.after_step(step)
        found.append(task.step.teacher.network.head.classifier.bias[0].item())
    assert found == pytest.approx(expected)


def test_only_the_student_has_dropout_and_drop_path(trainers):
    step, images = task_of(trainers, "--drop_path 0.5").step, torch.rand(8, 3, 32, 32)
    networks = step.student, step.teacher.network, lambda images: step.frozen(images).tokens
    assert [torch.equal(network(images), network(images)) for network in networks] == [False, True, True]


def test_class_weights_reach_the_step(trainers):
    task = task_of(trainers)
    weights = task.domains.class_weights
    assert weights.max() > 2 * weights.min()
    assert task.step.class_weights[: len(weights)].tolist() == pytest.approx(weights)


def test_a_mit_decays_all_but_its_encoders_norms(trainers):
    task = task_of(trainers, "--backbone mit_b0")
    spared = {parameter for name, parameter in task.model.named_parameters() if not task.decays(name, parameter)}
    norms = [module for module in task.model.backbone.modules() if isinstance(module, torch.nn.LayerNorm)]
    assert spared == {parameter for norm in norms for parameter in norm.parameters()}


def test_the_drawn_rare_class_is_the_one_cropped_for(trainers, monkeypatch):
    domains, asked = task_of(trainers).domains, []
    monkeypatch.setattr(domains.rare_classes, "draw", lambda: (2, 7))
    monkeypatch.setattr(Cropper, "labelled", lambda _, *arguments: asked.extend(arguments) or (None, None))
    domains.sample(0)
    image, _, _, wanted, pixels = asked
    assert (image, wanted, pixels) == (domains.source.images[7], 2, domains.rare_classes.crop_pixels)


def test_a_target_has_its_own_size_margins_and_padding(trainers):
    sample = task_of(trainers, "--crop 64 --target_size 48 --teacher.image_margins [4,8,2]").sample(0)
    assert (sample["real"].sum(), sample["trusted"].sum()) == (48 * 48, 36 * 44)
    assert sample["trusted"].any(1).nonzero().flatten().tolist() == list(range(4, 40))


def test_a_run_on_synthia_is_scored_on_its_16_classes(tmp_path, capsys):
    blue_green_red = np.zeros((32, 48, 3), np.uint16)
    blue_green_red[..., 2] = np.repeat([3, 4, 2, 21, 5, 7, 15, 9, 6, 1, 10, 17, 8, 19, 12, 11], 3)
    save(noise(32, 48), tmp_path / "synthia/RGB/0.png")
    (tmp_path / "synthia/GT/LABELS").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "synthia/GT/LABELS/0.png"), blue_green_red)
    data = "--source", tmp_path / "synthia", "--val", write_cityscapes(tmp_path / "cityscapes")
    cli("uda --config tiny --method source_only --train.steps 1 --target_size 48", *data, "--out", tmp_path / "run")
    found = results(tmp_path / "run")
    assert (found["class_set"], found["miou"]) == ("SYNTHIA's 16 classes", found["miou_16"])
    assert capsys.readouterr().out.count("(not in the source)") == 3
