"""What a stage hands to the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from beit_adapt.data.loader import Batch
from beit_adapt.training.settings import TrainSettings

Results = dict[str, Any]


class Pass(NamedTuple):
    """One forward pass. `loss` gets one backward pass; `terms` are logged."""

    loss: Tensor
    terms: dict[str, Tensor]


class Phase(NamedTuple):
    """The steps from `start` up to `stop`, with an optimiser and a schedule of their own."""

    start: int
    stop: int
    train: TrainSettings
    lr_flag: str = "--train.lr"


class Task(ABC):
    """The loop owns DeepSpeed, precision, the schedule, random seeds, logging, saving and signals."""

    model: Any
    """The module that trains. Its `config` goes into the model folder."""
    train: TrainSettings
    samples: int
    """Training samples in an epoch."""
    data_identity: str
    """Changes with the training data, so that a run cannot resume on other data."""
    usual_recompute = "none"
    """What `train.recompute: auto` stands for."""
    turning_points: tuple[int, ...] = ()
    """Steps inside a phase from which `passes` does other work. A dry run tries each stretch."""
    replayable = False
    """Whether `passes` picks its kernels by the batch's names and shapes alone, so that a GPU can replay them."""

    def __init__(self, train: TrainSettings, device: torch.device) -> None:
        self.train, self.device = train, device

    @property
    def steps(self) -> int:
        return self.train.total_steps(self.samples)

    def phases(self) -> list[Phase]:
        return [Phase(0, self.steps, self.train)]

    def begin(self, phase: Phase) -> None:  # noqa: B027
        """Get ready for a phase. This may replace `model`."""

    def decays(self, name: str, parameter: Tensor) -> bool:
        """Whether weight decay applies."""
        return parameter.ndim > 1 and not name.endswith(("_token", "pos_embed"))

    def modules(self) -> dict[str, nn.Module]:
        """Everything that a resumed run needs, besides the optimiser."""
        return {"model": self.model}

    @abstractmethod
    def sample(self, position: int) -> dict[str, Any]:
        """The run's `position`-th sample. Runs in a loader process, with the global generators seeded for it."""

    def augment(self, batch: Batch, step: int) -> Batch:
        """The changes to a micro-batch that the host draws. Runs on the device, with the global generators seeded."""
        return batch

    @abstractmethod
    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        """The passes over one augmented micro-batch. Runs under autocast."""

    def after_step(self, step: int) -> None:  # noqa: B027
        """Called once the optimiser has taken step number `step`, counted from 0."""

    def review(self, terms: dict[str, Any]) -> dict[str, Any]:
        """Look at the averages of one log line, and return what is to be logged."""
        return terms

    @abstractmethod
    def evaluate(self) -> Results:
        """Figures in percent, or none. Runs on all ranks, in evaluation mode, under autocast, without gradients."""

    def trial_outputs(self) -> Tensor:
        """For any image. Runs as `draw` does."""
        return self.model(torch.rand(1, 3, *self.model.config.image_size, device=self.device))

    def draw(self, folder: Path, step: int) -> None:  # noqa: B027
        """Leave pictures for the report in the run folder. Runs as `evaluate` does, but on the first rank alone."""

    def show(self, results: Results) -> None:  # noqa: B027
        """Print more about the final results."""
