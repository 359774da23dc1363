import json
from itertools import repeat

import pytest
import torch

from beit_adapt import ranks
from beit_adapt.training.engine import Engine
from beit_adapt.training.loop import Trainer
from beit_adapt.training.run_folder import RunFolder
from benchmarks import speed
from benchmarks.costs import count_costs
from benchmarks.steps import TASKS
from tests.support import settings_for

CPU = torch.device("cpu")


def test_costs_of_a_worked_example():
    first, second = torch.ones(3, 4), torch.ones(4, 5)
    costs = count_costs(lambda: (first @ second).sum().item(), CPU)
    assert costs == {"gflop": 2 * 3 * 4 * 5 / 1e9, "operator_calls": 3, "host_syncs": 1}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("pretrain", ""),
        ("finetune", ""),
        ("uda", ""),
        ("uda", "--backbone mit_b0 --hrda true --mic.enabled true --crop 64"),
    ],
)
def test_a_step_never_waits_for_the_host(name, flags, trainers, tmp_path):
    settings = settings_for(trainers[name], flags, "--out", tmp_path)
    ranks.join(CPU)
    trainer = Trainer(task := TASKS[name](settings, CPU), RunFolder(settings), torch.bfloat16)
    trainer.begin(phase := task.phases()[0])
    engine, batches = Engine(task, phase, torch.bfloat16), repeat(next(trainer.batches.between(0, 1)))
    costs = count_costs(lambda: trainer.take_step(engine, phase, batches), CPU)
    assert costs["host_syncs"] == 0 and costs["operator_calls"] > 100


def test_the_benchmark_writes_both_sides_and_their_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "describe_machine", dict)
    monkeypatch.setattr(speed, "USUAL_SECONDS", 0)
    monkeypatch.setattr(speed, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(speed.console, "quiet", False)  # put back afterwards
    speed.main(["--out", str(tmp_path), "--only", "segmentation_input", "help"])
    found = json.loads((tmp_path / "benchmarks.json").read_text())["workloads"]
    sides = found["segmentation_input"]
    assert sides["baseline"]["speed_up"] == sides["baseline"]["seconds"] / sides["ours"]["seconds"]
    assert found["help"]["ours"]["seconds"] > 0
