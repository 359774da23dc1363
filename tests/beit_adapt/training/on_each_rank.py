"""Runs several command lines in one launch, since a launch costs far more than a tiny run.

Each rank leaves its own weights beside each run, and a command may give its last rank a signal or odd data.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from beit_adapt import ranks
from beit_adapt.cli import run_command
from beit_adapt.errors import Stopped, UserError
from beit_adapt.training.loop import Trainer
from beit_adapt.training.outputs import Outputs
from tests.beit_adapt.tape import use_tapes
from tests.support import PATIENCE

take_step, report = Trainer.take_step, Outputs.report


def unreachable():
    raise UserError("The shard could not be fetched.")


def stalled(position):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(PATIENCE)


def run(
    arguments, stop_at=None, spoil_at=None, fail_at=None, stall_at=None, only_sky=False, reports=False, replays=False
):
    def observed(trainer, engine, phase, batches):
        is_last_rank = ranks.rank() == ranks.count() - 1
        if is_last_rank and trainer.step + 1 == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if is_last_rank and trainer.step == spoil_at:
            batches = (batch | {"source": batch["source"] * float("nan")} for batch in batches)
        if is_last_rank and trainer.step == fail_at:
            batches = iter(unreachable, None)
        if is_last_rank and trainer.step == stall_at:
            trainer.task.sample = stalled
        if is_last_rank and only_sky:
            batches = (batch | {"labels": batch["labels"] * 0} for batch in batches)
        take_step(trainer, engine, phase, batches)
        if trainer.step not in (stop_at, fail_at, trainer.task.steps):
            return
        assert not replays or trainer.replay.graph
        modules = trainer.task.modules().items()
        tensors = {
            f"{part}/{name}": value.contiguous()
            for part, module in modules
            for name, value in module.state_dict().items()
        }
        save_file(tensors, f"{trainer.folder.path}.rank{ranks.rank()}")

    Trainer.take_step, Outputs.report = observed, report if reports else lambda *_, **__: None
    with suppress(Stopped if fail_at is None else UserError), pytest.MonkeyPatch.context() as monkeypatch:
        if replays and not torch.cuda.is_available():
            use_tapes(monkeypatch)
        run_command(arguments)


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[-1]).read_text()):
        run(**job)
