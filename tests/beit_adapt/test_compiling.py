import pytest
import torch

from beit_adapt import compiling
from tests.support import cli, joined, last_state, metrics, refusal, relative_error

pytestmark = pytest.mark.usefixtures("without_reports")


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("pretrain", ""),
        ("uda", "--hrda true --crop 64 --mic.enabled true --train.recompute mlp"),
        ("uda", "--backbone mit_b0 --train.recompute blocks"),
    ],
)
def test_marked_functions_trace_whole_once_and_change_nothing(trainer, flags, trainers, tmp_path, monkeypatch):
    """Tracing is the same on every device. Generating kernels for the graphs is left to the GPU test."""
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile, leave = torch.compile, compiling.compiling
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    monkeypatch.setattr("beit_adapt.training.loop.compiling", lambda on, **_: counts.append(len(graphs)) or leave(on))
    compiling.compiled.cache_clear()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    # Gradients are compared. Adam would turn the rounding in those near zero into whole steps.
    common = "--train.steps 2 --train.lr 1e-12 --train.precision fp32 --train.compile"
    for on in ("false", "true"):
        cli(trainers[trainer], flags, common, on, "--out", tmp_path / on)
    compiling.compiled.cache_clear()

    assert counts[-3:] == [len(graphs)] * 3 and graphs  # all within the first micro-batch
    assert not torch._dynamo.utils.counters["graph_break"]
    plain, traced = (last_state(tmp_path / on) for on in ("false", "true"))
    assert relative_error(joined(traced, "exp_avg"), joined(plain, "exp_avg")) < 1e-5
    assert relative_error(joined(traced), joined(plain)) < 1e-6  # with BatchNorm's statistics


def test_a_rank_that_cannot_compile_goes_on_except_under_zero_2(trainers, tmp_path, monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(compiling, "compiled", lambda function: torch.compile(function, backend=broken))
    command = trainers["pretrain"], "--train.steps 1 --train.compile true --train.zero_stage"
    torch._dynamo.reset()
    message = refusal(*command, "2 --out", tmp_path / "two")
    assert "no C compiler" in message and "--train.compile false" in message
    cli(*command, "1 --out", tmp_path / "one")
    torch._dynamo.reset()
    assert metrics(tmp_path / "one")[-1]["step"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("trainer", ["pretrain", "finetune", "uda"])
def test_compiled_gpu_runs_track_plain_ones(trainer, trainers, tmp_path):
    for on in ("false", "true"):
        cli(trainers[trainer], "--train.compile", on, "--out", tmp_path / on)
    plain, compiled = (metrics(tmp_path / on)[-1]["loss"] for on in ("false", "true"))
    assert compiled == pytest.approx(plain, rel=0.05)
