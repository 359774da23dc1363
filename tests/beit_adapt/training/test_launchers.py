"""Real processes: launchers, several ranks and nodes, signals and kills."""

import json
import signal
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from beit_adapt.digests import checksum
from beit_adapt.processes import has_ended
from beit_adapt.training.states import States
from benchmarks.kills import compare
from tests.support import (
    BIN,
    PATIENCE,
    ROOT,
    assert_identical,
    cli,
    free_port,
    joined,
    labelled,
    last_state,
    launched,
    refusal,
    relative_error,
    results,
    run_until,
    wait_until,
    words,
    write_tar,
)

DRIVER = Path(__file__).with_name("on_each_rank.py")
TRAINERS = ["tokenizer", "pretrain", "finetune", "uda"]
FP32 = ["--train.precision", "fp32"]
ENDLESS = "--train.steps 100000 --train.workers 1 --train.save_every 3"
COMBINATIONS = {
    f"{backbone}_{method}_{hrda}_{mic}": f"--backbone {backbone} --method {method} --hrda {hrda} --mic.enabled {mic} "
    f"--mic.masking {masking} --mic.cell 16 --crop 64 --train.steps 2"
    for backbone, masking in (("beit_tiny", "blocks"), ("mit_b0", "pixels"))
    for method, hrda, mic in product(("daformer", "cdac"), ("false", "true"), ("false", "true"))
}

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="compares CPU ranks with this process"),
    pytest.mark.usefixtures("without_reports"),
]


def torchrun_nodes(*command):
    where = f"--nnodes 2 --nproc_per_node 1 --master_addr 127.0.0.1 --master_port {free_port()}"
    return [[BIN / "torchrun", where, f"--node_rank {node}", *command] for node in range(2)]


@pytest.fixture(scope="module")
def two_nodes(trainers, classifier, world, tmp_path_factory):
    """Everything that needs two ranks, in one launch of two DeepSpeed nodes on loopback."""
    out = tmp_path_factory.mktemp("two_nodes")
    val = {"finetune": ["--val", world / "objects/day"], "uda": ["--val", world / "scenes/dusk_val"]}
    jobs = []

    def job(name, *parts, **options):
        jobs.append({"arguments": words(*parts, "--out", out / name), **options})

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in TRAINERS:
            job(f"{name}_step", trainers[name], FP32, stop_at=1)
            job(f"{name}_halfway", trainers[name], FP32, stop_at=3)
            run_until(3, monkeypatch, trainers[name], FP32, "--out", out / f"{name}_continued")
            job(f"{name}_continued", trainers[name], FP32, val.get(name, []), reports=True)
    for stage in (1, 2):
        job(f"zero{stage}", trainers["uda"], FP32, f"--train.zero_stage {stage}", stop_at=3)
        job(f"zero{stage}", trainers["uda"], FP32, f"--train.zero_stage {stage}", reports=True)
    for name, flags in COMBINATIONS.items():
        job(name, trainers["uda"], FP32, flags, stop_at=1)
        job(name, trainers["uda"], FP32, flags)
    job("replayed", trainers["uda"], FP32, "--train.cuda_graphs true", replays=True)
    job("tokens", "tokens", trainers["pretrain"][1:], "--views 1")
    job("no_thing", trainers["uda"], only_sky=True)
    for name, lengths in {"uneven": (5, 7, 1), "single": (13,)}.items():
        (shards := out / f"{name}_shards").mkdir()
        for number, length in enumerate(lengths):
            write_tar(shards / f"{number}.tar", labelled(range(20 * number, 20 * number + length)))
        job(name, trainers["finetune"], "--data", shards, "--val", shards)
    write_tar(out / "corrupt.tar", labelled(range(12)) | {"3.png": b"not an image"})
    job("corrupt", trainers["finetune"], "--data", out / "corrupt.tar")
    job("cut_off", trainers["pretrain"], fail_at=3, reports=True)
    for stage in (1, 2):
        job(f"cut_off{stage}", trainers["uda"], FP32, f"--train.zero_stage {stage}", fail_at=3)
        job(f"cut_off{stage}", trainers["uda"], FP32, f"--train.zero_stage {stage}")
    job("stalled", trainers["uda"], FP32, "--train.zero_stage 2 --train.workers 0", stall_at=3)
    job("stalled", trainers["uda"], FP32, "--train.zero_stage 2")
    job("zero_halfway", trainers["pretrain"], "--train.zero_stage 1", stop_at=1)
    for stage in (0, 2):
        job(f"spoilt{stage}", trainers["uda"], f"--train.zero_stage {stage}", spoil_at=2)
    job(
        "visda",
        "visda --batch_size 7 --model",
        classifier,
        "--list",
        world / "objects/dusk.txt",
        "--source",
        world / "objects/day",
    )
    (out / "jobs.json").write_text(json.dumps(jobs))

    (out / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    where = "--hostfile", out / "hostfile", f"--no_ssh --master_addr 127.0.0.1 --master_port {free_port()}"
    with launched(
        *([BIN / "deepspeed", *where, f"--node_rank {node}", DRIVER, out / "jobs.json"] for node in range(2)),
        PYTHONPATH=str(ROOT),
    ) as nodes:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    return out


def check_update(trainer, trainers, out, tmp_path, monkeypatch):
    run_until(1, monkeypatch, trainers[trainer], FP32, "--out", tmp_path / "step")
    one, two = last_state(tmp_path / "step"), last_state(out / f"{trainer}_step")
    assert relative_error(joined(two, "exp_avg"), joined(one, "exp_avg")) < 1e-5  # a tenth of the gradient
    assert relative_error(joined(two), joined(one)) < 1e-5


def check_moving_between_ranks(trainer, trainers, out, tmp_path):
    cli(trainers[trainer], FP32, "--out", tmp_path / "unbroken")
    cli(trainers[trainer], FP32, "--out", out / f"{trainer}_halfway")
    for run in ("halfway", "continued"):
        assert (
            relative_error(joined(last_state(out / f"{trainer}_{run}")), joined(last_state(tmp_path / "unbroken")))
            < 1e-4
        )


def test_two_nodes_train_as_one_rank_does(two_nodes, trainers, tmp_path, monkeypatch):
    for trainer in TRAINERS:
        check_update(trainer, trainers, two_nodes, tmp_path / trainer, monkeypatch)
        check_moving_between_ranks(trainer, trainers, two_nodes, tmp_path / trainer)
    for name in ("zero1", "zero2", "replayed"):
        ours, plain = (
            load_file(run / "model/model.safetensors") for run in (two_nodes / name, tmp_path / "uda/unbroken")
        )
        assert relative_error(joined(ours), joined(plain)) < 1e-4
    assert "needs its 2 rank(s)" in refusal(
        trainers["pretrain"], "--train.zero_stage 1 --out", two_nodes / "zero_halfway"
    )


def test_every_combination_trains_resumes_and_predicts(two_nodes, trainers, world, tmp_path):
    for name, flags in COMBINATIONS.items():
        cli(trainers["uda"], FP32, flags, "--out", tmp_path / name)
        assert relative_error(joined(last_state(two_nodes / name)), joined(last_state(tmp_path / name))) < 1e-4, name
        cli("predict", two_nodes / name, world / "scenes/dusk/images/0000.png", "--out", tmp_path / "masks" / name)
        assert Image.open(tmp_path / "masks" / name / "0000.png").size == (64, 64)


def test_a_cache_made_on_two_ranks_is_one_ranks(two_nodes, trainers, tmp_path):
    cli("tokens", trainers["pretrain"][1:], "--views 1 --out", tmp_path)
    ours, theirs = (sorted(folder.glob("part-*")) for folder in (two_nodes / "tokens", tmp_path))
    assert ours and list(map(checksum, ours)) == list(map(checksum, theirs))


def test_ranks_hold_equal_students_and_teachers(two_nodes):
    for first in two_nodes.glob("*.rank0"):
        assert_identical(load_file(first), load_file(first.with_suffix(".rank1")))
    assert any(name.startswith("teacher/") for name in load_file(two_nodes / "uda_continued.rank1"))


def test_one_ranks_non_finite_step_is_skipped_on_all(two_nodes):
    for stage in (0, 2):
        assert results(two_nodes / f"spoilt{stage}")["skipped_steps"] == 1
        assert joined(load_file(two_nodes / f"spoilt{stage}.rank0")).isfinite().all()


def test_odd_data_leaves_no_rank_behind(two_nodes):
    for run in ("uneven", "single", "corrupt", "no_thing"):
        assert (results(two_nodes / run)["steps"], results(two_nodes / run)["skipped_steps"]) == (6, 0)
    for run in ("uneven", "single"):
        assert results(two_nodes / run)["top5"] == 100  # with two classes, 100 means that each image counted once


def test_one_ranks_fault_in_the_data_saves_the_last_step(two_nodes):
    assert States(two_nodes / "cut_off/state").steps() == [3]
    for broken, unbroken in (("cut_off1", "zero1"), ("cut_off2", "zero2"), ("stalled", "zero2")):
        assert States(two_nodes / broken / "state").steps() == [3, 6]
        # BatchNorm's counter includes the abandoned passes, and nothing reads it.
        states = (last_state(two_nodes / run).items() for run in (broken, unbroken))
        assert_identical(*({key: value for key, value in state if "num_batches" not in key} for state in states))


def test_an_error_beside_busy_loaders_does_not_hang():
    program = "from beit_adapt.data.loader import load_each; items = load_each(abs, range(99), 2); next(items); 1 / 0"
    with launched([[sys.executable, "-c", program]]) as (process,):
        assert process.wait(PATIENCE) == 1


def test_evaluation_on_two_ranks_counts_each_sample_once(two_nodes, trainers, classifier, world, tmp_path):
    cli("evaluate --precision fp32", two_nodes / "uda_continued", world / "scenes/dusk_val", "--out", tmp_path / "uda")
    confusion = torch.tensor(results(two_nodes / "uda_continued")["confusion"])
    assert confusion.sum() == 12 * 64 * 64
    assert (confusion - torch.tensor(results(tmp_path / "uda")["confusion"])).abs().sum() <= 4

    on_two = results(two_nodes / "finetune_continued")
    cli(trainers["finetune"], FP32, "--val", world / "objects/day", "--out", two_nodes / "finetune_continued")
    assert on_two == pytest.approx(results(two_nodes / "finetune_continued"))

    cli(
        "visda --batch_size 7 --model",
        classifier,
        "--list",
        world / "objects/dusk.txt",
        "--source",
        world / "objects/day",
        "--out",
        tmp_path / "visda",
    )
    assert all(
        results(tmp_path / "visda")[name] == pytest.approx(results(two_nodes / "visda")[name])
        for name in ("acc", "auroc")
    )


def test_term_to_the_launcher_saves_and_leaves_no_process(trainers, tmp_path):
    launcher = BIN / "deepspeed", f"--num_gpus 2 --master_port {free_port()} pretrain/run.py"
    arguments = words(
        trainers["pretrain"][1:], ENDLESS, "--train.save_every 100000 --train.log_every 1 --out", tmp_path
    )
    with launched([*launcher, arguments]) as (top,):
        wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size)
        assert "Another run is using" in refusal("pretrain", arguments)
        family = top.children(recursive=True)
        assert len(family) >= 5  # the inner launcher, two ranks and their loaders
        top.terminate()
        wait_until(lambda: all(map(has_ended, family)), 60)
    assert len(States(tmp_path / "state").steps()) == 1


def test_a_signal_to_every_process_saves_and_exits_75_even_with_the_log_on_a_full_disk(trainers, tmp_path):
    on_a_full_disk = ["sh", "-c", 'exec "$@" > /dev/full 2>&1', "sh", sys.executable]
    command = on_a_full_disk, "uda_seg/train.py", trainers["uda"][1:], ENDLESS, "--out", tmp_path
    with launched(command, PYTHONUNBUFFERED="") as (trainer,):
        wait_until(lambda: States(tmp_path / "state").steps() or has_ended(trainer))
        loaders = trainer.children(recursive=True)
        for process in [*loaders, trainer]:
            process.send_signal(signal.SIGTERM)
        assert trainer.wait(60) == 75
        assert loaders and all(map(has_ended, loaders))
    last_line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert States(tmp_path / "state").steps()[-1] == last_line["step"]


def test_when_one_node_dies_the_other_says_so_and_exits_non_zero(trainers, tmp_path, capfd):
    with launched(*torchrun_nodes("uda_seg/train.py", trainers["uda"][1:], ENDLESS, "--out", tmp_path)) as (
        first,
        second,
    ):
        wait_until(States(tmp_path / "state").steps)
        family = first.children(recursive=True) + second.children(recursive=True)
        second.children()[0].kill()
        assert first.wait(60) != 0 and second.wait(60) != 0
        wait_until(lambda: all(map(has_ended, family)), 60)
    assert "error: Another rank has ended" in capfd.readouterr().err


@pytest.mark.parametrize("trainer", TRAINERS)
def test_sigkill_loses_nothing(trainer, trainers, tmp_path):
    _, identical = compare(trainers[trainer], tmp_path, kills=2)
    assert identical
