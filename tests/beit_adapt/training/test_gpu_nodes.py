"""Two nodes that exchange gradients through NCCL. Under two host names, they may share one card."""

import json
import os
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import (
    PATIENCE,
    ROOT,
    assert_identical,
    cli,
    free_port,
    joined,
    last_state,
    launched,
    relative_error,
    words,
)


@pytest.mark.gpu
def test_two_nodes_with_graphs_train_as_one_rank_does_without(trainers, world, without_reports, tmp_path):
    """At a rate near 0 the moments hold every step's gradient. The first rank alone draws, and records again."""
    common = "--train.precision fp32 --train.lr 1e-12 --train.steps 9 --train.eval_every 3 --train.workers 0"
    runs = {
        "pretrain": [trainers["pretrain"], common],
        "finetune": [trainers["finetune"], common, "--high_resolution.lr 1e-12"],
        "uda": [trainers["uda"], common, "--val", world / "scenes/dusk_val"],
    }
    jobs = [
        {
            "arguments": words(*flags, "--train.cuda_graphs true --out", tmp_path / name),
            "reports": True,
            "replays": True,
        }
        for name, flags in runs.items()
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    job = f"WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} NCCL_SOCKET_IFNAME=lo"
    driver = Path(sys.executable), Path(__file__).with_name("on_each_rank.py"), tmp_path / "jobs.json"
    commands = ([f"env {job} RANK={rank} NCCL_HOSTID=node{rank}", *driver] for rank in range(2))
    with launched(*commands, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])) as nodes:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    for name, flags in runs.items():
        assert_identical(*(load_file(tmp_path / f"{name}.rank{rank}") for rank in range(2)))
        cli(*flags, "--train.cuda_graphs false --out", tmp_path / "alone" / name)
        found, expected = (joined(last_state(folder / name), "exp_avg") for folder in (tmp_path, tmp_path / "alone"))
        assert relative_error(found, expected) < 2e-3, name
