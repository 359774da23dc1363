import random
import shutil

import numpy as np
import pytest
import torch

from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.errors import UserError
from tests.support import (
    assert_identical,
    cli,
    last_state,
    metrics,
    noise,
    refusal,
    results,
    save,
    settings_for,
    write_cityscapes,
)
from uda_seg import label_statistics
from uda_seg.crops import Cropper
from uda_seg.domains import Domains
from uda_seg.health import CollapseWatch, health_terms
from uda_seg.layouts import ImageSplit
from uda_seg.masks import Coding
from uda_seg.rare_classes import RareClassSampler, class_weights
from uda_seg.teacher import PseudoLabels

pytestmark = pytest.mark.usefixtures("without_reports")


def test_rare_classes_are_drawn_by_daformers_rule():
    area = 1914 * 1052
    counts = np.array([[area - 43_001, 40_000, 3001, 0, 0, 0], [area - 3010, 0, 3000, 0, 10, 0]])
    sampler = RareClassSampler(counts, 0.01, (512, 512), bounded=False)
    shares = counts.sum(0)[[0, 1, 2, 4]] / counts.sum()
    np.testing.assert_allclose(sampler.chances, np.exp(-shares / 0.01) / np.exp(-shares / 0.01).sum())
    # Class 3 is absent, and class 4 is always under 3,000 pixels.
    assert {sampler.draw() for _ in range(300)} == {(1, 0), (2, 0), (4, 1)}
    assert sampler.crop_pixels == 1500


def test_rare_class_thresholds_follow_the_image_size():
    sampler = RareClassSampler(np.array([[4076, 20, 0], [4090, 6, 0]]), 0.01, (64, 64), bounded=False)
    assert sampler.images[1].tolist() == [0] and sampler.crop_pixels == pytest.approx(23.4, abs=0.1)


def draws(counts):
    np.random.seed(0)
    sampler = RareClassSampler(np.pad(counts, ((0, 0), (0, 1))), 0.01, (64, 64), bounded=True)
    return [sampler.draw() for _ in range(4000)]


@pytest.mark.parametrize("kinds", [1, 5])
def test_images_without_an_object_are_drawn_too(kinds):
    counts = np.tile([4000] + [0] * kinds, (100, 1))
    counts[range(20), 1 + np.arange(20) % kinds] = 96
    images = np.array([image for _, image in draws(counts)])
    assert len(set(images)) == 100 and 0.25 < (images >= 20).mean() < 0.7


def test_a_stray_pixel_does_not_take_over():
    counts = np.tile([1300, 1300, 1300, 0], (200, 1))
    counts[0, 3] = 1
    assert 0.03 < np.mean([image == 0 for _, image in draws(counts)]) < 0.07


def test_only_own_data_departs_from_daformers_rule(trainers, tmp_path):
    write_cityscapes(tmp_path / "cityscapes")
    flags = "--rare_classes.temperature 0.01 --out", tmp_path / "run"
    own, streets = (
        Domains(settings_for(trainers["uda"], *flags, source)).rare_classes
        for source in ([], ["--source", tmp_path / "cityscapes"])
    )
    assert own.chances.max() <= 0.25 < streets.chances.max() and not streets.plain_chances.any()


def test_class_weights_average_one_over_pixels():
    assert class_weights(np.array([[90, 10, 55]]), 0.5) == pytest.approx([1 / 1.2, 3 / 1.2])


def own_set(root, mask):
    save(noise(*mask.shape), root / "images/a.png")
    save(mask, root / "labels/a.png")
    (root / "classes.txt").write_text("left\nright")
    return root


def halves(side):
    return np.tile(np.arange(side) >= side // 2, (side, 1)).astype(np.uint8)


@pytest.mark.parametrize(("ignored_rows", "weight"), [(4, 1), (38, 17)])
def test_sparse_labels_weigh_about_as_much_as_full_ones(ignored_rows, weight, trainers, tmp_path):
    mask = halves(40)
    mask[:ignored_rows] = 255
    settings = settings_for(trainers["uda"], "--source", own_set(tmp_path, mask), "--out unused")
    save(noise(40, 40), tmp_path / "images/never_drawn.png")
    save(np.full_like(mask, 255), tmp_path / "labels/never_drawn.png")
    assert Domains(settings).class_weights == pytest.approx([weight] * 2)


@pytest.mark.parametrize("mirror", [True, False])
def test_mirroring_can_be_switched_off(mirror, trainers, tmp_path):
    flags = f"--augment.mirror {mirror} --source_size 32 --out unused --source"
    domains = Domains(settings_for(trainers["uda"], flags, own_set(tmp_path, halves(32))))
    assert {int(domains.sample(position)["labels"][0, 0]) for position in range(30)} == {0, int(mirror)}


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--source_size 32", "scaled by 0.2 and target images by 0.5"),
        ("--source_size 40 --target_size 16", "shrunk 4.0 times"),
        ("--source_size 160 --target_size 64", None),
    ],
)
def test_a_doubtful_scale_is_named(flags, notice, trainers, tmp_path, capsys):
    Domains(settings_for(trainers["uda"], flags, "--out unused --source", own_set(tmp_path, halves(160))))
    said = capsys.readouterr().out
    assert notice in said if notice else "Source images are" not in said


def test_statistics_are_cached_until_files_change(world, tmp_path, monkeypatch):
    source = shutil.copytree(world / "scenes/dusk_val", tmp_path / "source")
    flags = "--method source_only --classes", world / "scenes/classes.txt", "--source", source, "--out unused"
    settings = settings_for("uda --config tiny", *flags)
    before = Domains(settings)
    with monkeypatch.context() as patch:
        patch.setattr(label_statistics, "read_mask", None)
        assert Domains(settings).identity == before.identity
    save(noise(64, 64), source / "images/added.png")
    save(np.full((64, 64), 5, np.uint8), source / "labels/added.png")
    assert len(Domains(settings).rare_classes.images[5]) == len(before.rare_classes.images[5]) + 1
    assert sorted(path.name for path in source.iterdir()) == ["images", "labels"]


@pytest.mark.parametrize(("size", "crop"), [(None, (40, 56)), (150, (64, 32)), ((70, 200), (48, 48)), (30, (64, 64))])
def test_crops_line_up_even_when_the_mask_has_another_size(size, crop, tmp_path):
    classes = np.random.default_rng(0).integers(0, 3, (4, 6), dtype=np.uint8)
    image = save(np.eye(3, dtype=np.uint8)[classes.repeat(25, 0).repeat(25, 1)] * 255, tmp_path / "image.png")
    label = save(classes.repeat(24, 0).repeat(24, 1), tmp_path / "label.png")
    random.seed(0)
    for _ in range(10):
        pixels, mask = Cropper(size, crop, 1.3).labelled(image, label, Coding.plain(("r", "g", "b")))
        assert pixels.shape[1:] == mask.shape == crop
        assert (pixels.argmax(0) == mask)[mask != 255].float().mean() > 0.93
        assert bool((mask == 255).any()) == (size == 30)


def test_crops_are_redrawn_to_hold_the_wanted_class(tmp_path):
    mask = np.zeros((32, 320), np.uint8)
    mask[16:], mask[:, 150:170] = 1, 2
    files = (
        save(noise(32, 320), tmp_path / "image.png"),
        save(mask, tmp_path / "label.png"),
        Coding.plain(("a", "b", "c")),
    )
    random.seed(0)
    found = [
        sum(2 in Cropper(None, (32, 32), 1).labelled(*files, wanted, 50)[1] for _ in range(50)) for wanted in (None, 2)
    ]
    assert found[0] < 20 and found[1] > 35


@pytest.mark.parametrize(("size", "top"), [(None, 0), (None, 700), (2400, 1194)])
def test_crops_find_a_small_object_in_a_large_image(size, top, tmp_path):
    mask = np.zeros((1200, 1600), np.uint8)
    mask[top : top + 6, top : top + 6] = 1
    files = save(255 * mask, tmp_path / "image.png"), save(mask, tmp_path / "label.png"), Coding.plain(("a", "b"))
    random.seed(0)
    for _ in range(5):
        pixels, labels = Cropper(size, (32, 32), 1).labelled(*files, 1, 10)
        assert labels.sum() > 10 and pixels[0, labels == 1].min() > 127


def test_target_labels_change_nothing(trainers, world, tmp_path):
    target = shutil.copytree(world / "scenes/dusk_val", tmp_path / "target")
    command = [*trainers["uda"], "--train.steps", "3", "--target", target, "--out"]
    cli(command, tmp_path / "present")
    for label in (target / "labels").iterdir():
        save(noise(64, 64)[..., 0], label)
    cli(command, tmp_path / "scrambled")
    shutil.rmtree(target / "labels")
    cli(command, tmp_path / "deleted")
    for run in ("scrambled", "deleted"):
        assert_identical(last_state(tmp_path / run), last_state(tmp_path / "present"))


@pytest.mark.parametrize("flags", ["--backbone mit_b0 --crop [32,64]", "--method daformer --perturbation random"])
def test_a_flat_folder_of_jpegs_trains_saves_and_predicts(flags, trainers, tmp_path):
    for index, size in enumerate([(33, 47), (90, 40)]):
        save(noise(*size), tmp_path / f"target/{index}.jpg")
    cli(
        trainers["uda"],
        flags,
        "--train.steps 2 --target_size 30 --target",
        tmp_path / "target",
        "--out",
        tmp_path / "run",
    )
    cli("predict", tmp_path / "run", tmp_path / "target", "--out", tmp_path / "masks")
    assert "miou" not in results(tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "masks").glob("*.png")) == ["0.png", "1.png"]


def test_a_late_teacher_starts_as_the_student(trainers, tmp_path):
    cli(trainers["uda"], "--teacher.start 0.5 --train.log_every 1 --train.save_every 3 --out", tmp_path)
    assert ["mixed" in line for line in metrics(tmp_path)] == [False] * 3 + [True] * 3
    shutil.rmtree(tmp_path / "state/step-000000006")
    state = last_state(tmp_path)
    assert torch.equal(state["teacher/network.head.classifier.weight"], state["model/head.classifier.weight"])


def test_a_collapse_is_visible_without_target_labels(segmenter, capsys):
    assert sum(metrics(segmenter)[-1]["pseudo_label_shares"].values()) == pytest.approx(1)
    watch = CollapseWatch(("road", "train", "absent"))
    for share in [0.01] * 5 + [0.0, 0.02] * 5:
        watch.observe([1 - share, share, 0], confident_share=0.6)
    assert capsys.readouterr().out == ""
    for _ in range(20):
        watch.observe([1, 0, 0], confident_share=0.6)
    (warning,) = capsys.readouterr().out.splitlines()
    assert "'train' has collapsed" in warning


@pytest.mark.parametrize(("logit", "agreement"), [(1.0, 1), (-1.0, 0), (torch.nan, 0)])
def test_a_diverged_student_agrees_with_nothing(logit, agreement):
    labels, logits = torch.zeros(1, 4, 4, dtype=torch.long), torch.zeros(1, 2, 2, 2)
    logits[:, 0] = logit
    pseudo = PseudoLabels(labels, labels.float(), labels.bool(), [])
    assert health_terms(pseudo, logits, labels.bool(), real=~labels.bool())["agreement"] == agreement


def test_padding_does_not_count_in_the_health_curves():
    real = (torch.arange(8) < 2).expand(1, 8, 8)
    logits = torch.tensor([0.0, 1.0]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    terms = health_terms(PseudoLabels(real.long(), real.float(), real, []), logits, torch.zeros_like(real), real)
    assert [term.tolist() for term in terms.values()] == [1, 1, [0, 1]]


def test_a_cut_validation_image_is_refused_before_training(trainers, world, tmp_path):
    image = shutil.copytree(world / "scenes/dusk_val", tmp_path / "val") / "images/0003.png"
    image.write_bytes(image.read_bytes()[:-200])
    assert "0003.png cannot be read" in refusal(trainers["uda"], "--val", tmp_path / "val", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_damaged_source_masks_are_named_though_never_drawn(trainers, world, tmp_path, capsys):
    source = shutil.copytree(world / "scenes", tmp_path / "scenes") / "day"
    (source / "labels/0001.png").write_bytes(b"")
    cli(trainers["uda"], "--train.steps 1 --source", source, "--out", tmp_path / "one")
    assert "0001.png cannot be read" in capsys.readouterr().err
    (source / "labels/0002.png").write_bytes(b"")
    assert "2 of 48 training images" in refusal(trainers["uda"], "--source", source, "--out", tmp_path / "two")


def test_target_damage_counts_against_the_target(trainers, tmp_path):
    for index in range(5):
        path = save(noise(40, 40), tmp_path / f"target/{index}.png")
        path.write_bytes(b"" if index < 2 else path.read_bytes())
    flags = "--train.max_damaged_share 0.2 --target", tmp_path / "target", "--out", tmp_path / "run"
    assert "2 of 5 target images" in refusal(trainers["uda"], *flags)


def test_sets_of_one_size_each_have_their_own_share_of_damage(trainers, world, tmp_path, capsys):
    source, target = (shutil.copytree(world / "scenes/dusk_val", tmp_path / name) for name in ("day", "night"))
    for root in (source, target):
        (image := root / "images/0001.png").write_bytes(image.read_bytes()[:-200])
    flags = "--rare_classes.enabled false --classes", world / "scenes/classes.txt", "--out", tmp_path / "run"
    cli(trainers["uda"], "--source", source, "--target", target, *flags)
    assert capsys.readouterr().err.count("Replaced by another image") == 2


def test_masks_and_other_splits_never_pass_as_target_images(tmp_path):
    for name in ("a.jpg", "imgs/b.jpg", "labels/a.png", "imgs/Masks/b.png"):
        save(noise(4, 4), tmp_path / "target" / name)
    assert ImageSplit(tmp_path / "target", "train").names == ["a.jpg", "imgs/b.jpg"]
    save(noise(4, 4), tmp_path / "leftImg8bit/val/town/a_leftImg8bit.png")
    with pytest.raises(UserError, match="Give the folder that holds it"):
        ImageSplit(tmp_path / "leftImg8bit", "train")


def test_a_sub_folder_is_not_taken_for_the_whole_target(tmp_path, capsys):
    for name in ("images/a.jpg", "images/b.jpg", "masks/a.png", "cam2/a.jpg"):
        save(noise(4, 4), tmp_path / name)
    assert ImageSplit(tmp_path, "train").names == ["a.jpg", "b.jpg"]
    assert "such as cam2/a.jpg. They are passed over" in capsys.readouterr().out
    save(noise(4, 4), tmp_path / "cam2/b.jpg")
    with pytest.raises(UserError, match="2 images outside images/"):
        ImageSplit(tmp_path, "train")


def test_own_data_may_have_splits(trainers, tmp_path, capsys):
    for name in ("train/a", "train/b", "val/c"):
        save(noise(40, 40), tmp_path / f"own/images/{name}.png")
        save(np.eye(40, dtype=np.uint8), tmp_path / f"own/labels/{name}.png")
    (tmp_path / "classes.txt").write_text("road\ncar")
    flags = [f"--{name}={tmp_path / 'own'}" for name in ("source", "target", "val")] + ["--out", tmp_path / "run"]
    domains = Domains(settings_for(trainers["uda"], flags))
    assert (domains.source.names, len(domains.target), domains.val.names) == (
        ["train/a.png", "train/b.png"],
        2,
        ["val/c.png"],
    )
    assert "are also" not in capsys.readouterr().out
    Domains(settings_for(trainers["uda"], flags, "--target", tmp_path / "own/images/val"))
    assert "1 of the 1 images that are scored are also adapted to" in capsys.readouterr().out
    without_val = settings_for(trainers["uda"], flags, "--val null")
    assert Domains(without_val).val.names == ["val/c.png"]
    (tmp_path / "own/labels/val/c.png").unlink()
    assert Domains(without_val).val is None and "not scored: 1 of 1 images" in capsys.readouterr().out
    for root in (tmp_path / "own", tmp_path / "own/images/val"):
        with pytest.raises(UserError, match="no 'test' split"):
            ImageSplit(root, "test")


def test_a_folder_named_rgb_does_not_make_a_target_synthia(trainers, tmp_path):
    save(noise(40, 40), tmp_path / "night/RGB/a.png")
    flags = "--source_size 96 --target", tmp_path / "night", "--out", tmp_path / "run"
    assert Domains(settings_for(trainers["uda"], *flags)).target_size == 96


def test_a_baseline_without_a_target_is_scored_at_the_benchmarks_size(tmp_path):
    cityscapes = write_cityscapes(tmp_path / "cityscapes")
    save(noise(40, 40), tmp_path / "own/images/a.png")
    save(np.eye(40, dtype=np.uint8), tmp_path / "own/labels/a.png")
    (tmp_path / "own/classes.txt").write_text("\n".join(CITYSCAPES_CLASSES))
    flags = "uda --method source_only --source_size 96 --out unused --val", cityscapes, "--source"
    assert Domains(settings_for(*flags, tmp_path / "own")).target_size == 512
    assert Domains(settings_for(*flags, cityscapes)).target_size == 96


def test_a_run_inside_its_target_does_not_join_it(trainers, tmp_path):
    save(noise(40, 40), tmp_path / "a.png")
    command = trainers["uda"], "--train.steps 1 --target", tmp_path, "--out", tmp_path / "run"
    cli(*command)
    save(noise(40, 40), tmp_path / "run/strips.png")
    assert Domains(settings_for(*command)).target.names == ["a.png"]


def test_margins_that_leave_no_pseudo_labels_are_refused(trainers, tmp_path):
    assert "no pseudo-labels in 96 rows" in refusal(
        trainers["uda"], "--teacher.image_margins [30,66,0] --out", tmp_path
    )


def test_crops_are_redrawn_while_one_class_has_three_quarters(tmp_path):
    mask = np.zeros((32, 128), np.uint8)
    mask[:16, 64:] = 1
    files = save(noise(32, 128), tmp_path / "image.png"), save(mask, tmp_path / "label.png"), Coding.plain(("a", "b"))
    random.seed(0)
    assert all(Cropper(None, (32, 32), 1).labelled(*files)[1].float().mean() > 0.25 for _ in range(30))
