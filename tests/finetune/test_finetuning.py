from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.metrics import top_k_accuracy_score

from beit_adapt import load_model
from beit_adapt.data.addresses import open_images
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.data.pixels import centre_crop
from finetune.balancing import BalancedOrder, balanced_order
from finetune.settings import UnknownClassSettings
from finetune.task import FinetuneTask
from finetune.unknown_class import make_meshes
from finetune.validation import validate
from tests.support import cli, metrics, noise, refusal, results, save, settings_for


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
    phases = task_of(trainers).phases()
    assert [(phase.train.layer_decay, phase.train.weight_decay) for phase in phases] == [(0.85, 0.05), (0.85, 1e-8)]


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


def task_of(trainers, *flags):
    task = FinetuneTask(settings_for(trainers["finetune"], *flags, "--out unused"), torch.device("cpu"))
    task.begin(task.phases()[0])
    return task


def test_small_classes_are_repeated_within_a_bound():
    labels = np.repeat([0, 1, 2, 3], [100, 60, 10, 1])
    order = BalancedOrder(labels, seed=0)
    assert np.bincount([labels[order[position]] for position in range(280)]).tolist() == [100, 60, 100, 20]


def test_balancing_downloads_no_shard():
    images = Mock(address="https://example.org/shards")
    assert balanced_order(images, seed=0) is images.order.return_value and not images.label.called


def test_the_small_recipe_draws_a_rare_class_as_often(trainers, tmp_path):
    for index in range(22):
        save(noise(8, 8), tmp_path / ("good" if index < 20 else "scratched") / f"{index}.png")
    task = task_of(trainers, "--config small --backbone beit_tiny --data", tmp_path)
    assert sum(task.sample(position)["label"] for position in range(40)) == 20


@pytest.mark.parametrize(
    ("classes", "flags", "steps"),
    [
        (5, "", 100),
        (40, "", 120),
        (40, "--train.steps 7", 7),
        (40, "--train.epochs 2", 5),
        (40, "--config tiny --train.steps_per_class 4", 160),
    ],
)
def test_the_small_recipe_lengthens_with_the_classes(classes, flags, steps, tmp_path):
    for index in range(classes):
        save(noise(8, 8), tmp_path / f"{index}/0.png")
    settings = settings_for("finetune --config small --backbone beit_tiny --out unused --data", tmp_path, flags)
    assert FinetuneTask(settings, torch.device("cpu")).steps == steps


def test_a_class_that_is_never_found_shows_in_the_scores(classifier, trainers, tmp_path, capsys):
    model = load_model(classifier)
    common, rare = model.class_names[:2]
    model.head.bias.data[0] = 1e4
    for index in range(10):
        save(noise(8, 8), tmp_path / (common if index else rare) / f"{index}.png")
    with torch.no_grad():
        found = validate(model, open_images(str(tmp_path)), settings_for(trainers["finetune"], "--out unused"))
    assert (found["acc"], found["mean_class_acc"]) == (90, 50)
    assert f"No image of {rare} is recognised" in capsys.readouterr().out


def wide_images(folder):
    """Red at the left end and blue at the right."""
    pixels = np.zeros((32, 160, 3), np.uint8)
    pixels[:, :40, 0] = pixels[:, -40:, 2] = 255
    for name in ("a", "b"):
        save(pixels, folder / name / "0.png")
    return pixels


@pytest.mark.parametrize("mirror", [True, False])
def test_a_stretched_image_keeps_its_ends_and_is_mirrored_only_if_asked(mirror, trainers, tmp_path):
    wide_images(tmp_path)
    flags = f"--crop_ratio null --augment.min_crop_scale 1 --augment.rand_augment 0 --augment.mirror {mirror}"
    task = task_of(trainers, flags, "--data", tmp_path)
    lefts = {tuple(task.sample(position)["image"][:, 16, 0].tolist()) for position in range(30)}
    assert lefts == ({(255, 0, 0), (0, 0, 255)} if mirror else {(255, 0, 0)})


def test_a_model_that_stretches_does_so_in_other_libraries_too(trainers, tmp_path):
    pixels = wide_images(tmp_path / "data")
    cli(trainers["finetune"], "--crop_ratio null --train.steps 2 --data", tmp_path / "data", "--out", tmp_path / "run")
    model = load_model(tmp_path / "run")
    ours = model.normalize(centre_crop(torch.from_numpy(pixels).permute(2, 0, 1), (48, 48), None))
    for library in ("timm", "transformers"):
        cli("export", tmp_path / "run", "--format", library, "--out", tmp_path / library)
        assert load_model(tmp_path / library).config.head.crop_ratio is None
    stated = timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{tmp_path / 'timm'}"))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "transformers")
    image = Image.fromarray(pixels)
    for theirs in (timm.data.create_transform(**stated)(image), processor(image, return_tensors="pt").pixel_values[0]):
        torch.testing.assert_close(theirs, ours, atol=0.02, rtol=0)


def test_inputs_are_blended_as_their_targets_and_meshes_are_normalised_alike(trainers):
    task = task_of(trainers, "--augment.mixup 5 --augment.smoothing 0 --unknown.noise 0 --unknown.jitter 0")
    shades = torch.tensor([0.1, 0.3, 0.6, 0.9])
    seed_all(0, Stream.MICRO_BATCH)
    batch = task.augment({"image": shades.view(4, 1, 1, 1).repeat(1, 3, 32, 32), "label": torch.arange(4)}, 0)
    *blends, mesh = batch["inputs"] * task.model.std + task.model.mean
    assert batch["targets"][:4].max() < 0.95
    torch.testing.assert_close(torch.stack(blends).mean((1, 2, 3)), batch["targets"][:4, :4] @ shades)
    assert (mesh[..., None] - shades).abs().amin(-1).max() < 1e-5


@pytest.mark.parametrize("chance", [0, 1])
def test_erasing_and_the_meshes_noise_follow_their_settings(chance, trainers):
    flags = f"--augment.erasing {chance} --unknown.noise {chance} --augment.mixup 0 --unknown.jitter 0"
    batch = task_of(trainers, flags).augment({"image": torch.full((4, 3, 32, 32), 0.5), "label": torch.arange(4)}, 0)
    assert (batch["inputs"].std((2, 3)).amax(1) > 1e-4).tolist() == [bool(chance)] * 5


@pytest.mark.parametrize("magnitude", [0, 9])
def test_rand_augment_follows_its_setting(magnitude, trainers, tmp_path):
    for name in ("a", "b"):
        save(np.full((32, 32, 3), (200, 90, 30), np.uint8), tmp_path / name / "0.png")
    task = task_of(trainers, f"--augment.rand_augment {magnitude} --data", tmp_path)
    seed_all(0, Stream.MICRO_BATCH)
    assert (len({int(task.sample(position)["image"].sum()) for position in range(30)}) > 5) == bool(magnitude)


def test_validation_scores_are_scikit_learns(trainers, tmp_path):
    labels = np.arange(40) % 8
    images = [noise(40, 56, seed) for seed in range(40)]
    for index, pixels in enumerate(images):
        save(pixels, tmp_path / f"{labels[index]}/{index:02d}.png")
    task = task_of(trainers, "--train.micro_batch_size 4 --data", tmp_path, "--val", tmp_path)
    model = task.model.eval()
    crops = torch.stack([centre_crop(torch.from_numpy(pixels).permute(2, 0, 1), (32, 32), 0.875) for pixels in images])
    seen, logits = [], torch.randn(40, 9)

    def answer(_, arguments, output):
        """Drawn logits for the images. Meshes, which are floats, are surely unknown."""
        if arguments[0].is_floating_point():
            return output.index_fill(1, torch.tensor(8), 50)
        seen.extend(places := [next(n for n in range(40) if torch.equal(crops[n], crop)) for crop in arguments[0]])
        return logits[places]

    with torch.no_grad(), model.register_forward_hook(answer):
        found = task.evaluate()
    expected = [100 * top_k_accuracy_score(labels, logits[:, :8], k=k) for k in (1, 5)]
    assert [found["acc"], found["top5"]] == pytest.approx(expected) and expected[1] < 100
    assert found["mesh_auroc"] == 100 and sorted(seen) == list(range(40))
