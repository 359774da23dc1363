"""What the tokenizer's training and pretraining share: random views of unlabelled images."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.data.addresses import is_trained_on, open_images
from beit_adapt.data.loader import Batch, collate, evaluation_batches, to_device
from beit_adapt.data.order import Stream, evenly_spaced, seed_all
from beit_adapt.errors import DamagedImage
from beit_adapt.training.task import Task
from pretrain.settings import PretrainSettings, TokenizerSettings

MAX_TRAINING_IMAGES_SCORED = 2048
PICTURED_IMAGES = 6


class UnlabelledTask(Task):
    def __init__(self, settings: TokenizerSettings | PretrainSettings, device: torch.device) -> None:
        super().__init__(settings.train, device)
        self.images = open_images(settings.data)
        self.val = None if settings.val is None else open_images(settings.val, "validation")
        self.split = "training images" if self.val is None or is_trained_on(self.val, self.images) else self.val.address
        if self.val is not None:
            self.val.require_readable()
        self.samples, self.data_identity = len(self.images), self.images.identity
        self.order = self.images.order(settings.train.seed)
        self.scored = min(self.samples, MAX_TRAINING_IMAGES_SCORED) if self.val is None else len(self.val)
        self.warned = False

    @abstractmethod
    def views(self, image: Tensor) -> dict[str, Any]: ...

    def sample(self, position: int) -> dict[str, Any]:
        return self.views(self.images.pixels(self.order[position]))

    def warn_of_few_tokens(self, are_few: bool) -> None:
        """Blank images and a collapsed tokenizer both give excellent figures."""
        if are_few and not self.warned:
            self.warned = True
            say(
                "Warning: nearly all patches get the same token, which teaches a model nothing. Look at the report's "
                "pictures: the images may be blank or too dark, or the tokenizer may not suit them."
            )

    def _fixed_sample(self, index: int) -> dict[str, Any]:
        """The same view of the same image at every evaluation."""
        seed_all(0, Stream.EVALUATION, index)
        if self.val is not None:
            return self.views(self.val.pixels(index))
        for offset in range(self.samples - 1):
            with suppress(DamagedImage):  # training has reported it
                return self.views(self.images.pixels(self.order[(index + offset) % self.samples]))
        return self.views(self.images.pixels(self.order[(index - 1) % self.samples]))

    def fixed_batches(self) -> Iterator[Batch]:
        workers, size = self.train.workers, self.train.micro_batch_size
        return evaluation_batches(self._fixed_sample, self.scored, size, workers, self.device, "Evaluating")

    def pictured_batch(self) -> Batch:
        indices = evenly_spaced(range(self.scored), PICTURED_IMAGES)
        return to_device(collate([self._fixed_sample(index) for index in indices]), self.device)
