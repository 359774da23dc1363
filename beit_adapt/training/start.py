"""From settings to a run that is started, resumed or rehearsed."""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

import torch

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.hardware import pick_device, pick_dtype, when_out_of_memory
from beit_adapt.models.folder import read_folder
from beit_adapt.training.loop import Trainer
from beit_adapt.training.plan import describe_plan, rehearse
from beit_adapt.training.run_folder import RunFolder
from beit_adapt.training.settings import RunSettings
from beit_adapt.training.signals import StopRequest
from beit_adapt.training.task import Task

Settings = TypeVar("Settings", bound=RunSettings)


def train(settings: Settings, make_task: Callable[[Settings, torch.device], Task]) -> None:
    remedy = "Add --train.recompute blocks, which a saved run accepts, or start with a lower --train.micro_batch_size."
    with StopRequest() as stop, closing(RunFolder(settings)) as folder, when_out_of_memory(remedy):
        device = pick_device()
        dtype = pick_dtype(settings.train.precision, device)
        ranks.join(device)
        settings.train.micro_batches_per_rank(ranks.count())
        settings.train.check_zero(dtype == torch.float16)
        ranks.from_first(folder.check)

        seed_all(settings.train.seed, Stream.WEIGHTS)
        trainer = Trainer(make_task(settings, device), folder, dtype)
        describe_plan(trainer.task, dtype)
        if settings.dry_run:
            rehearse(trainer)
            return

        step = ranks.from_first(lambda: folder.claim(trainer.task.data_identity))
        if step is None and ranks.from_first(folder.model.exists):
            ranks.from_first(lambda: read_folder(folder.model, type(trainer.task.model.config))[0])  # names any damage
            say(f"This run has finished, and without its state nothing is evaluated. The model is in {folder.model}.")
            return
        stop.listen()
        trainer.run(None if step is None else folder.states.load(step), stop)
        trainer.outputs.write_model()
        with stop.interruptible():
            trainer.outputs.finish(int(trainer.tally.skipped))
