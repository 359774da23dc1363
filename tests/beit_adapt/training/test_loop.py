"""The loop in one process."""

import io
import json
import os
import resource
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from beit_adapt.data.downloading import download
from beit_adapt.errors import Stopped, UserError
from beit_adapt.files import read_json
from beit_adapt.hardware import require_kernels
from beit_adapt.processes import has_ended
from beit_adapt.publishing import write_json
from beit_adapt.training import signals, states
from beit_adapt.training.loop import Trainer
from beit_adapt.training.optimizer import build_optimizer, learning_rate
from beit_adapt.training.settings import TrainSettings
from beit_adapt.training.task import Phase
from finetune.task import FinetuneTask
from pretrain.tokenizer_task import TokenizerTask
from tests.support import (
    PATIENCE,
    assert_identical,
    cli,
    joined,
    last_state,
    metrics,
    noise,
    refusal,
    relative_error,
    results,
    run_until,
    save,
    settings_for,
    wait_until,
)
from uda_seg.step import AdaptationStep
from uda_seg.task import AdaptationTask

pytestmark = pytest.mark.usefixtures("without_reports")


def spoil_steps(steps, monkeypatch):
    """NaN goes in with the images, so it also reaches BatchNorm."""
    passes = AdaptationTask.passes
    spoilt = lambda batch, step: batch | {"source": batch["source"] * torch.nan} if step in steps else batch  # noqa: E731
    monkeypatch.setattr(AdaptationTask, "passes", lambda task, batch, step: passes(task, spoilt(batch, step), step))


@pytest.mark.parametrize("trainer", ["tokenizer", "pretrain", "finetune", "uda"])
def test_a_stopped_run_ends_as_an_unbroken_one(trainer, trainers, tmp_path, monkeypatch):
    """Step 4 is the last of fine-tuning's first phase. Workers and recomputation change on the way."""
    command = [*trainers[trainer], "--train.log_every", "1", "--out"]
    cli(command, tmp_path / "unbroken")
    run_until(2, monkeypatch, command, tmp_path / "broken", "--train.workers 2")
    run_until(4, monkeypatch, command, tmp_path / "broken", "--train.recompute blocks", number=signal.SIGUSR1)
    run_until(5, monkeypatch, command, tmp_path / "broken", number=signal.SIGINT)
    cli(trainer, "--config", tmp_path / "broken/config.yaml")
    assert_identical(last_state(tmp_path / "broken"), last_state(tmp_path / "unbroken"))
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "unbroken")
    assert results(tmp_path / "broken") == results(tmp_path / "unbroken")
    assert sorted(os.listdir(tmp_path / "broken/state")) == ["step-000000005", "step-000000006"]


def test_a_closed_terminal_stops_the_run_unless_it_is_under_nohup(trainers, tmp_path, monkeypatch):
    command = trainers["tokenizer"], "--out", tmp_path
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        run_until(2, monkeypatch, *command, number=signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        monkeypatch.setattr(TokenizerTask, "after_step", lambda *_: signal.raise_signal(signal.SIGHUP))
        cli(*command)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert results(tmp_path)["steps"] == 6


@pytest.mark.parametrize("step", [0, 3, 4, 5])
def test_a_fault_in_the_data_loses_no_step(step, trainers, tmp_path, monkeypatch):
    """It comes with a step's second micro-batch. Step 4 is the first at the higher resolution."""
    sample = FinetuneTask.sample

    def cut_off(task, position):
        if position == 4 * step + 3:
            raise UserError("The shard could not be fetched.")
        return sample(task, position)

    with monkeypatch.context() as patch:
        patch.setattr(FinetuneTask, "sample", cut_off)
        message = refusal(trainers["finetune"], "--out", tmp_path / "broken")
    assert message == f"The shard could not be fetched.\nThe same command continues the run from step {step}."
    for run in ("broken", "unbroken"):
        cli(trainers["finetune"], "--out", tmp_path / run)
    assert_identical(last_state(tmp_path / "broken"), last_state(tmp_path / "unbroken"))


def test_a_disk_that_goes_away_loses_no_step(trainers, world, tmp_path, monkeypatch):
    cli("shard", world / "objects/day", "--out", shards := tmp_path / "shards")
    after_step = FinetuneTask.after_step

    def unmounting(task, step):
        if step == 1:
            shutil.rmtree(shards)
        after_step(task, step)

    monkeypatch.setattr(FinetuneTask, "after_step", unmounting)
    message = refusal(trainers["finetune"], "--train.workers 0 --data", shards, "--out", tmp_path / "run")
    assert message.endswith("shard-000000.tar'\nThe same command continues the run from step 2.")
    assert states.States(tmp_path / "run/state").steps() == [2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_does_not_wait_for_a_stalled_download(workers, trainers, tmp_path, monkeypatch):
    sample, pid = FinetuneTask.sample, tmp_path / "pid"

    def stalling(task, position):
        if position == 4 * 3 + 3:
            download(f"pipe:echo $$ > {pid}; exec sleep {PATIENCE}", io.BytesIO())
        return sample(task, position)

    with monkeypatch.context() as patch:
        patch.setattr(FinetuneTask, "sample", stalling)
        patch.setattr(signals, "STALL_SECONDS", 2)
        command = trainers["finetune"], f"--train.workers {workers} --out", tmp_path / "broken"
        run_until(4, patch, *command, message="waiting for data.\nThe same command continues the run from step 3")
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid.read_text()))
        wait_until(lambda: has_ended(process), 10)
    for run in ("broken", "unbroken"):
        cli(trainers["finetune"], "--out", tmp_path / run)
    assert_identical(last_state(tmp_path / "broken"), last_state(tmp_path / "unbroken"))


def test_other_settings_other_data_and_other_files_are_refused(trainers, world, tmp_path, monkeypatch):
    shutil.copytree(world / "objects/day", tmp_path / "data")
    command = [*trainers["finetune"], "--data", tmp_path / "data", "--out", tmp_path / "run"]
    run_until(1, monkeypatch, command)
    assert "train.lr: 0.002 then, 0.5 now" in refusal(command, "--train.lr 0.5")
    assert "holds files that are not a run's" in refusal(command, "--out", tmp_path / "data")
    assert "has no model yet" in refusal("predict", tmp_path / "run", tmp_path / "data", "--out", tmp_path / "x")
    (tmp_path / "data/car/0000.png").unlink()
    assert "training data has changed" in refusal(command)


def test_a_run_follows_data_that_has_moved(trainers, world, tmp_path, monkeypatch):
    first, second, fewer, repainted = (tmp_path / f"job{number}/data" for number in range(4))
    command = [*trainers["finetune"], "--out", tmp_path / "run", "--data"]
    run_until(1, monkeypatch, command, shutil.copytree(world / "objects/day", first))
    max((shutil.copytree(first, fewer) / "car").iterdir()).unlink()
    for image in shutil.copytree(first, repainted).glob("*/*.png"):
        save(noise(8, 8), image)
    shutil.copytree(first, second)
    assert "other settings" in refusal(command, second)
    shutil.rmtree(first)
    assert "other settings" in refusal(command, repainted)
    assert "training data has changed" in refusal(command, fewer)
    cli(command, second)
    cli(trainers["finetune"], "--out", tmp_path / "unbroken")
    assert_identical(last_state(tmp_path / "run"), last_state(tmp_path / "unbroken"))


def test_another_backbone_does_not_pass_as_one_that_has_moved(trainers, classifier, tmp_path, monkeypatch):
    first, moved, other = (shutil.copytree(classifier / "model", tmp_path / name / "model") for name in "abc")
    write_json(other / "config.json", read_json(other / "config.json") | {"mean": [0.1, 0.2, 0.3]})
    command = [*trainers["finetune"], "--out", tmp_path / "run", "--backbone"]
    run_until(1, monkeypatch, command, first)
    shutil.rmtree(first)
    assert "other settings" in refusal(command, other)
    cli(command, moved)


def test_the_advised_command_continues_a_run_that_was_renamed(trainers, tmp_path, monkeypatch):
    run_until(1, monkeypatch, trainers["pretrain"], "--out", tmp_path / "first")
    renamed = (tmp_path / "first").rename(tmp_path / "second")
    advice = refusal(trainers["pretrain"], "--train.lr 0.5 --out", renamed).rpartition("continue that run with ")[2]
    cli("pretrain", advice.removesuffix("."))
    assert results(renamed)["steps"] == 6 and not (tmp_path / "first").exists()


def test_scores_outlast_a_model_that_was_taken_away(segmenter, trainers, tmp_path):
    run = shutil.copytree(segmenter, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    cli(trainers["uda"], "--out", run)
    assert results(run)["miou"] == results(segmenter)["miou"]


def test_a_run_that_starts_anew_has_no_results(trainers, tmp_path, monkeypatch):
    cli(trainers["pretrain"], "--out", tmp_path)
    for name in ("state", "model"):
        shutil.rmtree(tmp_path / name)
    run_until(1, monkeypatch, trainers["pretrain"], "--out", tmp_path)
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("damaged", ["state.safetensors", "state.json"])
def test_a_damaged_state_falls_back_to_the_one_before(damaged, trainers, tmp_path, monkeypatch, capsys):
    command = [*trainers["uda"], "--train.save_every", "2", "--out"]
    cli(command, tmp_path / "unbroken")
    run_until(4, monkeypatch, command, tmp_path / "run")
    file = tmp_path / "run/state/step-000000004" / damaged
    file.write_bytes(file.read_bytes()[:-9] + b"bit flips")
    cli(command, tmp_path / "run")
    assert "Falling back to step 2" in capsys.readouterr().out
    assert_identical(last_state(tmp_path / "run"), last_state(tmp_path / "unbroken"))


def test_a_full_disk_keeps_the_earlier_state_and_training_goes_on(trainers, tmp_path, monkeypatch, capsys):
    write = states.write_tensors

    def fills_up(path, tensors):
        write(path, tensors)
        if "4" in path.parent.name or "6" in path.parent.name:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(states, "write_tensors", fills_up)
    cli(trainers["pretrain"], "--train.save_every 2 --train.keep_states 1 --out", tmp_path)
    assert "No space left on device). A restart would fall back to step 2" in capsys.readouterr().out
    assert os.listdir(tmp_path / "state") == ["step-000000002"] and results(tmp_path)["steps"] == 6


def test_a_model_that_cannot_be_written_is_written_by_the_same_command(trainers, tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        if "model" in path.name:
            raise SafetensorError("No space left on device")
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="could not be written: No space"):
        patch.setattr("beit_adapt.models.folder.save_file", full)
        cli(trainers["tokenizer"], "--out", tmp_path)
    cli(trainers["tokenizer"], "--out", tmp_path)
    assert results(tmp_path)["steps"] == 6


@pytest.mark.parametrize("step", [2, 6])
def test_a_signal_during_a_save_does_not_wait_for_the_evaluation(step, trainers, tmp_path, monkeypatch):
    save = states.States.save

    def signalling(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return save(*arguments)

    monkeypatch.setattr(states.States, "save", signalling)
    monkeypatch.setattr(TokenizerTask, "evaluate", lambda _: pytest.fail("it evaluated"))
    with pytest.raises(Stopped):
        cli(trainers["tokenizer"], f"--train.eval_every {step} --out", tmp_path)
    assert states.States(tmp_path / "state").steps() == [step]
    assert (tmp_path / "model").exists() == (step == 6)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGKILL), "A loader process died with status -9"),
        (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)), "A loader got no shared memory"),
    ],
)
def test_a_loader_that_fails_loses_no_step(fault, message, trainers, tmp_path, monkeypatch):
    sample, take_step = TokenizerTask.sample, Trainer.take_step

    def failing(task, position):
        if position == 4 * 3:
            wait_until((tmp_path / "three_steps").exists)
            fault()
        return sample(task, position)

    def marking(trainer, *rest):
        take_step(trainer, *rest)
        if trainer.step == 3:
            (tmp_path / "three_steps").touch()

    monkeypatch.setattr(TokenizerTask, "sample", failing)
    monkeypatch.setattr(Trainer, "take_step", marking)
    assert message in refusal(trainers["tokenizer"], "--train.workers 1 --out", tmp_path / "run")
    assert states.States(tmp_path / "run/state").steps() == [3]


def test_saving_by_time(trainers, tmp_path):
    cli(trainers["pretrain"], "--train.save_minutes 1e-9 --train.keep_states 9 --out", tmp_path)
    assert len(os.listdir(tmp_path / "state")) == 6


@pytest.mark.parametrize(
    "flags", ["--train.precision fp32", "--train.precision bf16 --train.clip 1", "--train.zero_stage 2"]
)
def test_a_non_finite_step_changes_nothing_and_is_counted(flags, trainers, tmp_path, monkeypatch):
    spoil_steps({2}, monkeypatch)
    command = [*trainers["uda"], *flags.split(), "--out", tmp_path]
    run_until(2, monkeypatch, command)
    before = last_state(tmp_path)
    run_until(3, monkeypatch, command)
    after = last_state(tmp_path)
    kept = [name for name in before if name.startswith(("model/", "optimizer/")) and "num_batches" not in name]
    assert_identical({name: before[name] for name in kept}, {name: after[name] for name in kept})
    cli(command)
    assert results(tmp_path)["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in last_state(tmp_path).values())


def test_a_streak_of_them_stops_the_run(trainers, tmp_path, monkeypatch):
    spoil_steps({2, 3, 4, 5}, monkeypatch)
    message = refusal(trainers["uda"], "--train.max_skipped_steps 2 --train.save_every 2 --out", tmp_path)
    assert "2 steps in a row" in message
    assert os.listdir(tmp_path / "state") == ["step-000000002"] and not (tmp_path / "model").exists()


def test_fp16_recovers_from_an_overflow_and_saves_its_scale(trainers, tmp_path, monkeypatch):
    passes = FinetuneTask.passes

    def overflowing(task, batch, step):
        for done in passes(task, batch, step):
            yield done._replace(loss=done.loss * (1e4 if step == 1 else 0.01))

    monkeypatch.setattr(FinetuneTask, "passes", overflowing)
    command = [
        *trainers["finetune"],
        *["--high_resolution.size", "null", "--train.clip", "0.01", "--train.log_every", "1", "--out"],
    ]
    cli(command, tmp_path / "unbroken", "--train.precision fp16")
    run_until(3, monkeypatch, command, tmp_path / "run", "--train.precision fp16")
    cli(command, tmp_path / "run", "--train.precision fp16")
    assert_identical(last_state(tmp_path / "run"), last_state(tmp_path / "unbroken"))
    assert last_state(tmp_path / "run")["optimizer/loss_scale"].tolist() == [32768, 4]
    assert [line["skipped_steps"] for line in metrics(tmp_path / "run")] == [0, 1, 1, 1, 1, 1]
    cli(command, tmp_path / "fp32", "--train.precision fp32")
    norms = [metrics(tmp_path / run)[0]["gradient_norm"] for run in ("run", "fp32")]
    assert norms[0] == pytest.approx(norms[1], rel=0.01)


@pytest.mark.parametrize("flags", ["--train.precision fp32", "--train.precision fp16", "--train.zero_stage 1"])
def test_clipping_reaches_the_optimiser_unscaled(flags, trainers, tmp_path):
    cli(trainers["pretrain"], flags, "--train.clip 0.001 --train.save_every 1 --train.keep_states 6 --out", tmp_path)
    saved = map(load_file, sorted(tmp_path.glob("state/*/state.safetensors")))
    norms = (joined(state, "exp_avg").norm() for state in saved)
    # The first moment after the first step that is taken; fp16 skips some while it finds its scale.
    assert next(filter(None, norms)).item() == pytest.approx(0.1 * 0.001, rel=1e-3)


def test_accumulating_equals_one_large_micro_batch(trainers, tmp_path):
    for size in (2, 4):
        flags = f"--train.micro_batch_size {size} --train.steps 1 --train.precision fp32 --train.clip null"
        cli(trainers["pretrain"], flags, "--jitter 0 --drop_path 0 --out", tmp_path / str(size))
    name = "optimizer/lm_head.weight.exp_avg"
    assert relative_error(last_state(tmp_path / "2")[name], last_state(tmp_path / "4")[name]) < 1e-5


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
def test_a_damaged_validation_image_is_named_before_training(name, trainers, world, tmp_path):
    val = shutil.copytree(world / "objects/day", tmp_path / "val")
    command = trainers[name], "--val", val, "--out", tmp_path / "run"
    cli(*command, "--dry_run true")  # a set that once was whole is checked again
    image = sorted(val.glob("*/*"))[-1]
    image.write_bytes(image.read_bytes()[:-200])
    assert f"{image.name} cannot be read" in refusal(*command) and not (tmp_path / "run").exists()


def test_damaged_images_are_replaced_up_to_a_share(trainers, world, tmp_path, capsys):
    data = shutil.copytree(world / "scenes/dusk_val/images", tmp_path / "data")
    (data / "0003.png").write_bytes(b"not an image")
    cli(trainers["pretrain"], "--data", data, "--out", tmp_path / "one")
    assert capsys.readouterr().err.count("0003.png cannot be read") == 1
    assert "0003.png cannot be read" in refusal(trainers["pretrain"], "--val", data, "--out", tmp_path / "val")
    (data / "0004.png").write_bytes(b"")
    assert "2 of 12 training images" in refusal(
        trainers["pretrain"], "--data", data, "--train.workers 1 --out", tmp_path / "two"
    )


def test_dry_run_reports_and_writes_nothing(trainers, tmp_path, capsys):
    cli(trainers["finetune"], "--dry_run true --train.lr_batch_size 8 --out", tmp_path / "run")
    said = capsys.readouterr().out
    for fact in (
        "global batch of 4",
        "rate 0.001: 0.002 at batch 8",
        "Disk:",
        "Memory:",
        "Steps 4 to 6",
        "Expected time",
    ):
        assert fact in said
    assert not (tmp_path / "run").exists()


def test_dry_run_tries_the_steps_after_a_late_teacher_starts(trainers, tmp_path, monkeypatch, capsys):
    adapted, passes = set(), AdaptationStep.passes
    monkeypatch.setattr(
        AdaptationStep, "passes", lambda step, batch: adapted.add("mixed" in batch) or passes(step, batch)
    )
    cli(trainers["uda"], "--dry_run true --teacher.start 0.5 --out", tmp_path / "run")
    said = capsys.readouterr().out
    assert adapted == {False, True} and "Steps 0 to 3" in said and "Steps 3 to 6" in said


def test_a_newer_state_format_is_refused_and_kept(trainers, tmp_path, monkeypatch):
    run_until(1, monkeypatch, trainers["pretrain"], "--out", tmp_path)
    (tmp_path / "state/step-000000001/state.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in refusal(trainers["pretrain"], "--out", tmp_path)


def test_running_out_of_gpu_memory_names_the_remedy(trainers, tmp_path, monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(AdaptationTask, "passes", too_large)
    assert "--train.recompute blocks" in refusal(trainers["uda"], "--dry_run true --out", tmp_path)


def test_schedule():
    cosine = Phase(10, 20, TrainSettings(lr=1, min_lr=0.2, warmup=0.2))
    assert [learning_rate(step, cosine) for step in (10, 11, 12, 16)] == pytest.approx([0.5, 1, 1, 0.6])
    assert learning_rate(18, Phase(10, 20, TrainSettings(lr=1, warmup=0.2, schedule="linear"))) == 0.25


def test_the_optimiser_follows_the_schedule_at_each_groups_scale(trainers, tmp_path):
    rates = []
    record = lambda optimizer, *_: rates.append([group["lr"] for group in optimizer.param_groups])  # noqa: E731
    with register_optimizer_step_pre_hook(record):
        cli(trainers["uda"], "--train.steps 4 --train.warmup 0.5 --train.head_lr_scale 10 --out", tmp_path)
    assert list(map(min, rates)) == pytest.approx([5e-4, 1e-3, 1e-3, 5e-4])
    assert list(map(max, rates)) == pytest.approx([5e-3, 1e-2, 1e-2, 5e-3])


def test_layer_decay_is_beits(trainers):
    task = FinetuneTask(settings_for(trainers["finetune"], "--train.layer_decay 0.5 --out unused"), torch.device("cpu"))
    groups = build_optimizer(task, task.phases()[0]).param_groups
    found = {parameter: (group["lr_scale"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    named = dict(task.model.named_parameters())
    expected = {
        "backbone.cls_token": (1 / 32, 0),
        "backbone.patch_embed.proj.weight": (1 / 32, 0.05),
        "backbone.blocks.0.gamma_1": (1 / 16, 0),
        "backbone.blocks.3.mlp.fc1.weight": (1 / 2, 0.05),
        "head.weight": (1, 0.05),
    }
    assert {name: found[named[name]] for name in expected} == expected and len(found) == len(named)


def test_gpus_that_torch_cannot_use_are_not_passed_over(trainers, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert "has 8 GPU(s), but torch" in refusal(trainers["uda"], "--out", tmp_path)


def test_a_build_without_kernels_for_the_card_is_named():
    require_kernels("V100", (7, 0), ["sm_50", "sm_70", "sm_90"])
    require_kernels("A10", (8, 6), ["sm_75", "sm_80", "sm_90a"])
    with pytest.raises(UserError, match=r"(?s)no kernels for the V100.*cu126"):
        require_kernels("V100", (7, 0), ["sm_75", "sm_80", "sm_120", "compute_120"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("trainer", ["tokenizer", "pretrain", "finetune", "uda"])
def test_gpu_runs_resume_and_track_fp32(trainer, precision, trainers, tmp_path, monkeypatch):
    command = [*trainers[trainer], "--train.log_every", "1", "--out"]
    cli(command, tmp_path / "fp32", "--train.precision fp32")
    run_until(3, monkeypatch, command, tmp_path / "run", "--train.precision", precision)
    cli(command, tmp_path / "run", "--train.precision", precision)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(metrics(tmp_path / "fp32")[0]["loss"], rel=0.05)
    assert results(tmp_path / "run")["steps"] == 6


def test_editing_a_runs_config_does_not_change_the_run(trainers, tmp_path):
    cli(trainers["pretrain"], "--out", tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("  steps: 6", "  steps: 9"))
    assert "train.steps: 6 then, 9 now" in refusal("pretrain --config", config)
    cli(trainers["pretrain"], "--out", tmp_path)
    assert results(tmp_path)["steps"] == 6 and "  steps: 6" in config.read_text()


def test_a_users_own_config_is_never_replaced(trainers, tmp_path):
    (config := tmp_path / "config.yaml").write_text("size: 32  # best so far")
    assert "not a run's" in refusal(trainers["pretrain"], "--config", config, "--out", tmp_path)
    assert config.read_text() == "size: 32  # best so far"


def test_a_frozen_backbone_stays_frozen_at_the_higher_resolution(trainers):
    settings = settings_for(trainers["finetune"], "--train.layer_decay 0 --out unused")
    assert [phase.train.layer_decay for phase in FinetuneTask(settings, torch.device("cpu")).phases()] == [0, 0]


def test_scores_name_their_images_and_outlast_a_run_without_val(trainers, world, tmp_path):
    cli(trainers["finetune"], "--val", world / "objects/day", "--out", tmp_path)
    scored = results(tmp_path)
    cli(trainers["finetune"], "--out", tmp_path)
    assert scored["split"] == "training images" and results(tmp_path) == scored
    for part in ("model", "state"):
        shutil.rmtree(tmp_path / part)
    cli(trainers["finetune"], "--train.seed 1 --out", tmp_path)
    assert "acc" not in results(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer", "pretrain"])
def test_training_scores_do_not_replace_validation_scores(name, trainers, world, tmp_path):
    cli(trainers[name], "--train.steps 1 --val", world / "scenes/dusk_val/images", "--out", tmp_path)
    scored = results(tmp_path)
    cli(trainers[name], "--train.steps 1 --out", tmp_path)
    assert results(tmp_path) == scored


@pytest.mark.parametrize("name", ["tokenizer", "pretrain", "finetune", "uda"])
def test_a_run_that_diverges_at_its_end_does_not_finish(name, trainers, tmp_path):
    for _ in range(2):  # nor when it is run again
        assert "has diverged" in refusal(trainers[name], "--train.steps 2 --train.lr 1e20 --out", tmp_path)
    assert not (tmp_path / "model").exists()
