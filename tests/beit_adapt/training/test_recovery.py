"""What a long run meets: divergence, a full disk, a second start, and a folder that is moved or badly copied."""

import json
import os
import shutil
from unittest.mock import Mock

import pytest
import torch

from beit_adapt import load_model
from beit_adapt.errors import UserError
from beit_adapt.models.folder import weights_digest, write_folder
from beit_adapt.training import outputs, states
from beit_adapt.training.ownership import Ownership
from beit_adapt.training.states import State, States
from pretrain.task import PretrainTask
from tests.support import assert_identical, cli, last_state, metrics, randomized, refusal, results, run_until

pytestmark = pytest.mark.usefixtures("without_reports")


def state_at(step):
    return State(step, "data", {"model": {"weight": torch.zeros(1)}})


def scale_losses(factor_at, monkeypatch):
    passes = PretrainTask.passes

    def scaled(task, batch, step):
        return (done._replace(loss=done.loss * factor_at(step)) for done in passes(task, batch, step))

    monkeypatch.setattr(PretrainTask, "passes", scaled)


def test_a_state_from_at_least_a_tenth_of_the_run_back_is_kept(tmp_path):
    kept = States(tmp_path)
    for step in range(7, 1000, 7):
        kept.save(state_at(step))
        kept.prune(2, milestones=2, run_length=1000)
        assert len(kept.steps()) <= 4 and (step < 200 or 90 < step - kept.steps()[0] < 200)
    assert kept.steps() == [805, 903, 987, 994]


def test_the_advice_after_a_divergence_saves_the_run(trainers, tmp_path, monkeypatch):
    flags = "--train.steps 30 --train.save_every 1 --train.log_every 1 --train.max_skipped_steps 3"
    with monkeypatch.context() as patch:
        scale_losses(lambda step: torch.nan if step >= 24 else 1, patch)
        message = refusal(trainers["pretrain"], flags, "--out", tmp_path / "diverged")
    state = tmp_path / "diverged/state/step-000000021"
    assert f"add --branch_from {state}, another --out" in message and "steps 21, 24, 25, 26." in message

    branch = "pretrain --config", tmp_path / "diverged/config.yaml", "--branch_from", state, "--train.lr 1e-6 --out"
    run_until(23, monkeypatch, *branch, tmp_path / "branch")
    before = metrics(tmp_path / "diverged")
    shutil.rmtree(tmp_path / "diverged/state")
    cli(*branch, tmp_path / "branch")
    after = metrics(tmp_path / "branch")
    assert after[:21] == before[:21] and after[21]["loss"] == before[21]["loss"]
    assert after[21]["lr"] < before[21]["lr"] / 10
    assert results(tmp_path / "branch")["skipped_steps"] == 0 and States(tmp_path / "branch/state").steps() == [29, 30]


def test_a_branch_that_changes_nothing_ends_as_its_run(trainers, tmp_path):
    cli(trainers["uda"], "--train.save_every 4 --out", tmp_path / "run")
    cli(trainers["uda"], "--branch_from", tmp_path / "run/state/step-000000004", "--out", tmp_path / "branch")
    assert_identical(last_state(tmp_path / "branch"), last_state(tmp_path / "run"))


def test_a_branch_needs_a_whole_state_of_the_same_recipe_and_data(trainers, world, tmp_path, monkeypatch):
    data = shutil.copytree(world / "scenes/dusk_val/images", tmp_path / "data")
    run_until(1, monkeypatch, trainers["pretrain"], "--data", data, "--out", tmp_path / "run")
    branch = trainers["pretrain"], "--data", data, "--out", tmp_path / "branch", "--branch_from"
    state = tmp_path / "run/state/step-000000001"
    assert "is not a run's state" in refusal(*branch, tmp_path / "run")
    assert "train.steps: 6 then, 9 now" in refusal(*branch, state, "--train.steps 9")
    assert "Choose another --out" in refusal(*branch, state, "--out", tmp_path / "run")
    (data / "0000.png").rename(data / "renamed.png")
    assert "training data has changed" in refusal(*branch, state)
    (state / "state.json").write_text("{")
    assert "is damaged" in refusal(*branch, state)


@pytest.mark.parametrize(("factor", "last_scale"), [(torch.nan, 65536), (1e30, 1)])
def test_scattered_skips_do_not_take_the_loss_scale_to_zero(factor, last_scale, trainers, tmp_path, monkeypatch):
    """A loss that is not finite leaves the scale alone. Gradients that overflow halve it, down to 1."""
    scale_losses(lambda step: factor if step % 10 < 9 else 0.01, monkeypatch)
    cli(trainers["pretrain"], "--train.precision fp16 --train.steps 20 --train.log_every 1 --out", tmp_path)
    last = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()][19]
    assert (last["loss_scale"], last["skipped_steps"]) == (last_scale, 18)


@pytest.mark.parametrize(("cause", "left"), [("Disk quota exceeded", [3, 4]), ("Input/output error", [1, 2])])
def test_older_states_make_room_on_a_full_disk_alone(cause, left, tmp_path, monkeypatch):
    kept, write = States(tmp_path), states.write_tensors

    def room_for_two(path, tensors):
        if len(kept.steps()) == 2:
            raise OSError(f"{path} could not be written: {cause} (os error)")
        write(path, tensors)

    monkeypatch.setattr(states, "write_tensors", room_for_two)
    assert [step for step in (1, 2, 3, 4) if kept.save(state_at(step))][-2:] == kept.steps() == left


@pytest.mark.parametrize("fault", ["missing", "cut", "other weights"])
def test_a_model_that_is_not_the_runs_is_set_aside(fault, segmenter, trainers, tmp_path):
    run = shutil.copytree(segmenter, tmp_path / "run")
    if fault == "other weights":
        model = randomized(load_model(run))
        shutil.rmtree(run / "model")
        write_folder(run / "model", model.config, model.state_dict())
    elif fault == "cut":
        os.truncate(run / "model/model.safetensors", 1000)
    else:
        (run / "model/model.safetensors").unlink()
    for _ in range(2):
        cli(trainers["uda"], "--out", run)
    assert weights_digest(load_model(run)) == results(run)["weights"] == results(segmenter)["weights"]
    assert len(list(run.glob("model-set-aside-*/config.json"))) == 1


def test_a_cut_model_without_a_state_is_not_called_finished(segmenter, trainers, tmp_path):
    run = shutil.copytree(segmenter, tmp_path / "run", ignore=shutil.ignore_patterns("step-*"))
    os.truncate(run / "model/model.safetensors", 1000)
    assert "model.safetensors" in refusal(trainers["uda"], "--out", run)


@pytest.mark.parametrize("event", ["moved", "taken over"])
def test_a_run_that_loses_its_folder_writes_no_more(event, trainers, tmp_path, monkeypatch):
    run = tmp_path / "run"
    lose = Ownership(run).sign if event == "taken over" else lambda: run.rename(tmp_path / "elsewhere")
    monkeypatch.setattr(PretrainTask, "after_step", lambda _, step: step == 2 and lose())
    with pytest.raises(UserError, match=event):
        cli(trainers["pretrain"], "--train.save_every 2 --out", run)
    (only,) = tmp_path.iterdir()
    assert States(only / "state").steps() == [2] and metrics(only)[-1]["step"] == 2


def test_each_evaluation_is_logged_once_however_the_run_is_broken(trainers, tmp_path, monkeypatch):
    command = trainers["pretrain"], "--train.eval_every 2 --out"
    cli(*command, tmp_path / "unbroken")
    run_until(2, monkeypatch, *command, tmp_path / "broken")
    for _ in range(2):
        cli(*command, tmp_path / "broken")
    assert (tmp_path / "broken/metrics.jsonl").read_text() == (tmp_path / "unbroken/metrics.jsonl").read_text()


def test_a_disk_that_others_fill_costs_one_state_and_no_milestone(tmp_path, monkeypatch):
    kept = States(tmp_path)
    for step in (10, 20, 27, 28):
        kept.save(state_at(step))
    monkeypatch.setattr(states, "write_tensors", Mock(side_effect=OSError(28, "No space left on device")))
    assert not any(kept.save(state_at(step)) for step in (29, 30)) and kept.steps() == [10, 20, 28]


def test_the_milestones_leave_before_the_model_needs_their_room(trainers, tmp_path, monkeypatch):
    found = []
    monkeypatch.setattr(outputs, "write_folder", lambda *_: found.extend(States(tmp_path / "state").steps()))
    cli(trainers["tokenizer"], "--train.steps 30 --train.save_every 1 --out", tmp_path)
    assert found == [29, 30]


def test_the_advice_names_the_rate_of_the_phase_that_diverged(trainers, tmp_path):
    flags = "--high_resolution.lr 1e30 --high_resolution.share 0.5 --train.max_skipped_steps 1 --out"
    assert "a lower --high_resolution.lr" in refusal(trainers["finetune"], flags, tmp_path)


def test_a_folder_that_moves_during_the_last_evaluation_is_not_made_anew(trainers, tmp_path, monkeypatch):
    monkeypatch.setattr(PretrainTask, "evaluate", lambda _: (tmp_path / "run").rename(tmp_path / "moved") and {})
    assert "was moved" in refusal(trainers["pretrain"], "--out", tmp_path / "run")
    assert os.listdir(tmp_path) == ["moved"]


def test_a_branch_is_not_another_seed(trainers, world, tmp_path):
    command = trainers["uda"], "--val", world / "scenes/dusk_val"
    cli(*command, "--train.save_every 5 --out", tmp_path / "run")
    (tmp_path / "run/state").rename(tmp_path / "scratch")
    (tmp_path / "run/state").symlink_to(tmp_path / "scratch")
    cli(*command, "--train.seed 1 --branch_from", tmp_path / "run/state/step-000000005", "--out", tmp_path / "branch")
    assert "not two seeds" in refusal("summarize", tmp_path / "run", tmp_path / "branch")
