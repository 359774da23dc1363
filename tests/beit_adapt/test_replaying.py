from contextlib import contextmanager

import pytest
import torch

from beit_adapt import replaying
from beit_adapt.models.vit import ViT
from tests.beit_adapt.tape import Tape, use_tapes
from tests.support import cli, joined, last_state, metrics, relative_error

pytestmark = pytest.mark.usefixtures("without_reports")
ON_GPU = torch.cuda.is_available()


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu) if ON_GPU else "tape"])
def replays(monkeypatch):
    """Grows by one with each replay."""
    if not ON_GPU:
        use_tapes(monkeypatch)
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


@pytest.mark.parametrize("late", [False, True])
def test_a_recording_that_does_not_fit_changes_nothing(late, trainers, replays, tmp_path, monkeypatch, capsys):
    """Memory runs out in the recording's forward pass, or late in its backward pass. The setting is the default."""
    recording, embed, failing = replaying._recording, ViT.embed, []

    @contextmanager
    def cramped():
        with recording() as graph:
            failing.append(True)
            yield graph

    def fail(*_):
        if failing and failing.pop():
            raise torch.OutOfMemoryError

    def embed_and_fail(*arguments):
        tokens, grid = embed(*arguments)
        if tokens.requires_grad:
            tokens.register_hook(fail) if late else fail()
        return tokens, grid

    monkeypatch.setattr(replaying, "_recording", cramped)
    monkeypatch.setattr(ViT, "embed", embed_and_fail)
    common = "--train.precision fp32 --train.lr 1e-12"
    cli(trainers["uda"], common, "--out", tmp_path / "cramped")
    assert not replays and capsys.readouterr().out.count("does not fit") == 1
    cli(trainers["uda"], common, "--train.cuda_graphs false --out", tmp_path / "plain")
    found, expected = (last_state(tmp_path / run) for run in ("cramped", "plain"))
    assert relative_error(joined(found, "exp_avg"), joined(expected, "exp_avg")) <= 2e-3 * ON_GPU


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
