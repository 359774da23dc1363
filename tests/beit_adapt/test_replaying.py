from contextlib import nullcontext

import pytest
import torch

from beit_adapt import replaying
from tests.beit_adapt.tape import Tape
from tests.support import cli, joined, last_state, metrics, relative_error

pytestmark = pytest.mark.usefixtures("without_reports")
ON_GPU = torch.cuda.is_available()


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu) if ON_GPU else "tape"])
def replays(monkeypatch):
    """Grows by one with each replay."""
    if not ON_GPU:
        monkeypatch.setattr(replaying, "can_replay", lambda device: True)
        monkeypatch.setattr(replaying, "_on_side_stream", nullcontext)
        monkeypatch.setattr(replaying, "_recording", Tape)
    kind = torch.cuda.CUDAGraph if ON_GPU else Tape
    calls, replay = [], kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@pytest.mark.parametrize("compiled", ["false", "true"] if ON_GPU else ["false"])
@pytest.mark.parametrize(
    ("trainer", "flags", "recordings"),
    [
        ("pretrain", "--train.eval_every 3", 2),
        ("pretrain", "--train.precision fp16 --train.recompute blocks", 1),
        ("finetune", "--high_resolution.lr 1e-12", 2),
        ("uda", "--mic.enabled true --teacher.start 0.34 --augment.source_jitter 0.4", 2),
        ("uda", "--backbone mit_b0 --train.recompute mlp", 1),
    ],
)
def test_replayed_steps_are_the_plain_ones(trainer, flags, recordings, compiled, trainers, replays, tmp_path):
    """At a rate near 0 the moments hold every step's gradient, and a GPU's rounding does not grow between steps."""
    common = f"--train.compile {compiled} --train.precision fp32 --train.log_every 1 --train.lr 1e-12"
    runs = tmp_path / "replayed", tmp_path / "plain"
    for run, on in zip(runs, ("true", "false"), strict=True):
        cli(trainers[trainer], common, flags, "--train.cuda_graphs", on, "--out", run)
    assert len(replays) == 12 - 2 * recordings
    found, expected = ([line.get("loss") for line in metrics(run)] for run in runs)
    assert found == pytest.approx(expected, rel=1e-3 * ON_GPU)
    found, expected = map(last_state, runs)
    assert relative_error(joined(found, "exp_avg"), joined(expected, "exp_avg")) <= 2e-3 * ON_GPU
    assert relative_error(joined(found), joined(expected)) <= 1e-4 * ON_GPU  # with BatchNorm's statistics


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("tokenizer", ""),
        ("pretrain", "--train.zero_stage 1"),
        ("uda", "--hrda true --crop 64"),
        ("uda", "--method daformer --perturbation random"),
    ],
)
def test_steps_that_change_from_one_to_the_next_are_not_replayed(trainer, flags, trainers, replays, tmp_path, capsys):
    cli(trainers[trainer], flags, "--train.cuda_graphs true --train.steps 2 --out", tmp_path)
    assert not replays and "CUDA graphs are not used" in capsys.readouterr().out
