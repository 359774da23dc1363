"""What a run is about to do, and `--dry_run`, which tries it for a few steps."""

import shutil
import time
from contextlib import closing
from itertools import pairwise

import psutil
import torch

from beit_adapt import ranks
from beit_adapt.console import duration, say
from beit_adapt.errors import UserError
from beit_adapt.hardware import peak_memory
from beit_adapt.training.engine import Engine
from beit_adapt.training.loop import Trainer
from beit_adapt.training.task import Phase, Task

WARM_STEPS, TIMED_STEPS = 2, 3
GB = 1e9


def describe_plan(task: Task, dtype: torch.dtype) -> None:
    train = task.train
    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    say(f"{parameters:,} parameters on {task.device.type} in {str(dtype).removeprefix('torch.')}.")
    say(
        f"{task.steps:,} steps over {task.samples:,} samples, at a global batch of {train.batch_size}: "
        f"{ranks.count()} rank(s) x {train.micro_batches_per_rank(ranks.count())} micro-batch(es) "
        f"x {train.micro_batch_size}."
    )
    if train.lr_batch_size is None:
        say(f"Peak learning rate {train.peak_lr:.3g}. It does not follow the batch size.")
    else:
        say(f"Peak learning rate {train.peak_lr:.3g}: {train.lr:.3g} at batch {train.lr_batch_size}, scaled linearly.")


def _check_disk(trainer: Trainer) -> None:
    sizes = {
        name: sum(tensor.nbytes for tensor in module.state_dict().values())
        for name, module in trainer.task.modules().items()
    }
    state = sum(sizes.values()) + 2 * sizes["model"]  # AdamW's two moments
    needed = (trainer.train.keep_states + trainer.train.keep_milestones + 1) * state + sizes["model"]
    path = trainer.folder.path
    free = shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free
    if needed > free:
        raise UserError(f"The run needs {needed / GB:.2f} GB in {path}, but only {free / GB:.2f} GB are free.")
    say(f"Disk: {needed / GB:.2f} GB needed, {free / GB:.1f} GB free.")


def _time_steps(trainer: Trainer, engine: Engine, phase: Phase, start: int, stop: int) -> float:
    """The seconds that the steps from `start` up to `stop` would take, going by the first few."""
    with closing(trainer.batches.between(start, start + WARM_STEPS + TIMED_STEPS)) as batches:
        for steps in (WARM_STEPS, TIMED_STEPS):
            started = time.monotonic()
            for _ in range(steps):
                trainer.step = start
                trainer.take_step(engine, phase, batches)
            loss = trainer.tally.averages()["loss"]  # waits for the device
    if loss is None:
        raise UserError("The loss is not finite in the first steps. Check the weights and --train.precision.")
    per_step = (time.monotonic() - started) / TIMED_STEPS
    say(f"Steps {start} to {stop}: {per_step:.3g} s a step, loss {loss:.4g}.")
    return per_step * (stop - start)


def rehearse(trainer: Trainer) -> None:
    task, device = trainer.task, trainer.task.device
    ranks.from_first(lambda: _check_disk(trainer))
    seconds = 0.0
    for phase in task.phases():
        trainer.begin(phase)
        engine = Engine(task, phase, trainer.dtype)
        turns = [step for step in task.turning_points if phase.start < step < phase.stop]
        for start, stop in pairwise([phase.start, *turns, phase.stop]):
            seconds += _time_steps(trainer, engine, phase, start, stop)
    capacity = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    say(f"Memory: {peak_memory(device) / GB:.2f} GB at the peak, of {capacity / GB:.1f} GB.")
    say(f"Expected time: {duration(seconds)}, without evaluation. Nothing was written.")
