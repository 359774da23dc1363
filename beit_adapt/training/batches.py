"""A rank's micro-batches. The run is one endless sequence of samples, so the step is the only state."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from beit_adapt import ranks
from beit_adapt.data.loader import Batch, collate, load_each, to_device
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.errors import DamagedImage, UserError
from beit_adapt.hardware import pick_workers
from beit_adapt.training.damage import DamageLog
from beit_adapt.training.task import Task

MAX_REPLACEMENTS = 50
Damage = list[tuple[str, tuple[str, int]]]
"""Each unreadable image's fault, with the name and size of its set."""


class MicroBatches:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.damage = DamageLog(task.train.max_damaged_share)

    def _sample(self, position: int, damaged: Damage) -> dict[str, Any]:
        stand_in = position
        for attempt in range(MAX_REPLACEMENTS):
            seed_all(self.task.train.seed, Stream.SAMPLE, position, attempt)
            try:
                return self.task.sample(stand_in)
            except DamagedImage as damage:
                damaged.append((str(damage), damage.among or ("training", self.task.samples)))
                stand_in = position + np.random.randint(1, 1000)  # near in the order, so that its shard is at hand
        raise UserError(f"{MAX_REPLACEMENTS} training images in a row cannot be read. The last: {damaged[-1][0]}")

    def load(self, number: int) -> tuple[Batch, Damage]:
        size = self.task.train.micro_batch_size
        damaged: Damage = []
        samples = [self._sample(position, damaged) for position in range(number * size, (number + 1) * size)]
        return collate(samples), damaged

    def between(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """Seeds the generators for each micro-batch as it is handed out, so that dropout ignores ranks too."""
        train, device = self.task.train, self.task.device
        per_step = train.batch_size // train.micro_batch_size
        numbers = range(start * per_step + ranks.rank(), stop * per_step, ranks.count())
        loaded = load_each(self.load, numbers, pick_workers(train.workers, device), pin=device.type == "cuda")
        with closing(loaded):
            for number, (batch, damaged) in zip(numbers, loaded, strict=True):
                for cause, among in damaged:
                    self.damage.report([cause], *among)
                seed_all(train.seed, Stream.MICRO_BATCH, number, device=device)
                yield to_device(batch, device)
