"""A task's optimiser steps. `loop.py` adds what keeps a long run alive."""

from collections.abc import Iterator
from contextlib import closing

import torch

from beit_adapt import ranks, replaying
from beit_adapt.compiling import compiling, pays_to_compile
from beit_adapt.console import say, track
from beit_adapt.data.loader import Batch
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.errors import UserError
from beit_adapt.models.backbone import Backbone, Block
from beit_adapt.training.batches import MicroBatches
from beit_adapt.training.engine import Engine
from beit_adapt.training.optimizer import learning_rate
from beit_adapt.training.tally import Tally
from beit_adapt.training.task import Phase, Task


class StepAbandoned(UserError):
    """Raised on all ranks, with the weights as the last step left them."""


def _pick_replay(task: Task) -> replaying.Replay | None:
    asked = task.train.cuda_graphs
    possible = replaying.can_replay(task.device) and task.replayable and not task.train.zero_stage
    if asked and not possible:
        say("CUDA graphs are not used: they need a GPU, and no ZeRO, HRDA, random attention or tokenizer training.")
    wanted = ranks.count() == 1 if asked is None else asked
    return replaying.Replay() if wanted and possible else None


class Stepper:
    def __init__(self, task: Task, dtype: torch.dtype) -> None:
        self.task, self.train, self.dtype = task, task.train, dtype
        self.batches = MicroBatches(task)
        self.tally = Tally(task.device)
        self.compiles = pays_to_compile(task.device, task.steps) if self.train.compile is None else self.train.compile
        self.replay = _pick_replay(task)
        self.step = 0

    def begin(self, phase: Phase) -> None:
        if self.replay:
            self.replay.forget()
        self.batch: Batch = {}
        seed_all(self.train.seed, Stream.WEIGHTS, phase.stop)
        self.task.begin(phase)
        recompute = self.task.usual_recompute if self.train.recompute == "auto" else self.train.recompute
        for module in self.task.modules().values():
            for part in module.to(self.task.device).modules():
                if isinstance(part, Backbone):
                    part.recompute = recompute == "blocks"
                elif isinstance(part, Block):
                    part.recompute_mlp = recompute == "mlp"
        self.task.model.train()

    def accumulate(self, engine: Engine, batches: Iterator[Batch]) -> None:
        """If any rank cannot get its data, all of them learn of it before they update the weights."""
        cause = None
        for _ in range(self.train.micro_batches_per_rank(ranks.count())):
            try:
                self.batch = self.batch if cause else next(batches)
            except UserError as error:
                cause = str(error)
                if not self.train.zero_stage or ranks.count() == 1:
                    break
                # ZeRO exchanges gradients in every backward pass, so this rank keeps up on its last batch.
                if not self.batch:  # the phase has just begun, and there is nothing to save
                    raise
            with compiling(self.compiles):
                self.tally.add(engine.accumulate(self.batch, self.step, self.replay))
        if ranks.on_any([cause is not None])[0]:
            raise StepAbandoned(next(filter(None, ranks.gathered(cause))))

    def take_step(self, engine: Engine, phase: Phase, batches: Iterator[Batch]) -> None:
        self.accumulate(engine, batches)
        skipped = engine.step(learning_rate(self.step, phase))
        self.tally.count_step(skipped)
        self.tally.add({"gradient_norm": engine.gradient_norm})
        self.task.after_step(self.step)
        self.step += 1


def train_in_memory(task: Task, dtype: torch.dtype, title: str) -> None:
    """For a short task of one phase, whose model is used and not kept: nothing is logged or saved."""
    stepper, (phase,) = Stepper(task, dtype), task.phases()
    stepper.begin(phase)
    engine = Engine(task, phase, dtype)
    with closing(stepper.batches.between(0, phase.stop)) as batches:
        for _ in track(range(phase.stop), title, phase.stop):
            stepper.take_step(engine, phase, batches)
