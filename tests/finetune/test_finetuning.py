import pytest
import torch

from beit_adapt import load_model
from finetune.settings import UnknownClassSettings
from finetune.task import FinetuneTask
from finetune.unknown_class import make_meshes
from tests.support import cli, metrics, refusal, results, settings_for


def test_a_mesh_is_a_grid_of_pieces_of_the_images():
    rows, columns = torch.meshgrid(torch.arange(12.0), torch.arange(12.0), indexing="ij")
    images = torch.stack([torch.stack([torch.full_like(rows, index), rows, columns]) for index in range(8)]) / 16
    (mesh,) = make_meshes(images, 1, UnknownClassSettings(grid=(3, 3), noise=0, jitter=0)) * 16
    pieces = mesh.unfold(1, 4, 4).unfold(2, 4, 4).flatten(1, 2).transpose(0, 1)
    assert all(torch.equal(piece - piece[:, :1, :1], images[0, :, :4, :4] * 16) for piece in pieces)
    assert len(mesh[0].unique()) > 2


def test_mixup_and_smoothing_never_give_weight_to_the_unknown_class(trainers):
    flags = "--augment.mixup 5 --augment.cutmix 1 --augment.erasing 0.5 --unknown.share 0.25 --out unused"
    task = FinetuneTask(settings_for(trainers["finetune"], flags), torch.device("cpu"))
    targets = task.augment({"image": torch.rand(8, 3, 32, 32), "label": torch.arange(8) % 4}, 0)["targets"]
    assert targets[:, 4].tolist() == [0] * 8 + [1] * 2
    assert targets.sum(1).tolist() == pytest.approx([1] * 10)
    assert targets[:8, :4].min().item() == pytest.approx(0.1 / 4)


def test_one_run_goes_from_low_to_high_resolution(trainers, world, tmp_path):
    cli(trainers["finetune"], "--train.log_every 1 --val", world / "objects/day", "--out", tmp_path)
    config = load_model(tmp_path).config
    assert (config.image_size, config.architecture.grid, config.head.crop_ratio) == ((48, 48), (6, 6), 1.0)
    assert [metrics(tmp_path)[step]["lr"] for step in (0, 4)] == pytest.approx([2e-3, 3e-4])
    assert results(tmp_path)["top5"] == 100 > results(tmp_path)["acc"]


def test_a_linear_probe_leaves_the_backbone_alone(classifier, world, tmp_path):
    flags = "--config linear_probe --size 32 --train.steps 2 --train.batch_size 8 --backbone"
    cli("finetune", flags, classifier, "--data", world / "objects/day", "--out", tmp_path)
    before, after = load_model(classifier), load_model(tmp_path)
    assert all(map(torch.equal, before.backbone.parameters(), after.backbone.parameters()))
    assert after.head.weight.abs().max() > 2e-5 and after.head.out_features == 4


def test_wrong_data_is_refused(trainers, world, tmp_path):
    command = [*trainers["finetune"], "--out", tmp_path]
    assert "one sub-folder a class" in refusal(command, "--data", world / "unlabelled")
    assert "classes that the model lacks: balloon, tower" in refusal(command, "--val", world / "objects/dusk")
    assert "needs a ViT" in refusal(command, "--backbone mit_b0")


def test_settings_that_would_do_something_else_are_refused(trainers, tmp_path):
    command = [*trainers["finetune"], "--out", tmp_path]
    assert "would shrink the model from --size 64" in refusal(command, "--size 64")
    assert "must be up to 10" in refusal(command, "--augment.rand_augment 15")
    assert "--train is a group" in refusal(command, "--train {epochs:3}")


def test_the_size_of_a_phase_that_is_left_out_does_not_matter(trainers, tmp_path):
    cli(trainers["finetune"], "--high_resolution.size 7 --high_resolution.share 0 --train.steps 1 --out", tmp_path)
    assert load_model(tmp_path).config.image_size == (32, 32)
