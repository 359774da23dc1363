"""The order of samples and their random numbers, as functions of the seed alone."""

import random
from collections.abc import Sequence
from enum import IntEnum
from typing import TypeVar

import numpy as np
import torch

Item = TypeVar("Item")

SHARD_WINDOW = 128


class Stream(IntEnum):
    """Independent uses of one seed."""

    ORDER = 0
    TARGET_ORDER = 1
    SAMPLE = 2
    MICRO_BATCH = 3
    WEIGHTS = 4
    EVALUATION = 5


def seed_all(seed: int, stream: Stream, *position: int, device: torch.device | None = None) -> None:
    """Seed the global generators, which are the ones that timm, torchvision and dropout draw from."""
    value = int(np.random.SeedSequence([seed, stream, *position]).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(value)


def are_mixed(shard_labels: Sequence[np.ndarray]) -> bool | None:
    """Whether these shards' classes differ by little more than chance. None if they hold only one."""
    classes, columns = np.unique(np.concatenate(shard_labels), return_inverse=True)
    if len(classes) < 2:
        return None
    counts = np.zeros((len(shard_labels), len(classes)))
    np.add.at(counts, (np.arange(len(counts)).repeat(list(map(len, shard_labels))), columns), 1)
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    chi_squared = ((counts - expected) ** 2 / expected.clip(min=1e-12)).sum()
    by_chance = (len(counts) - 1) * (len(classes) - 1)
    return bool(chi_squared < 2 * by_chance + 30)  # under one in a million shuffles gets this far


class SampleOrder:
    """Maps a position in the run to a sample. Each epoch visits every sample once.

    Shards are shuffled, and samples are shuffled within a moving window of shards, so that reads stay local.
    """

    def __init__(self, shard_lengths: Sequence[int], seed: int, stream: Stream = Stream.ORDER) -> None:
        self.shard_lengths, self.length = shard_lengths, sum(shard_lengths)
        self.key = seed, stream
        self.epochs: dict[int, np.ndarray] = {}

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self.length)
        if epoch not in self.epochs:
            rng = np.random.default_rng([*self.key, epoch])
            shards = len(self.shard_lengths)
            turns = rng.permutation(shards) if shards > SHARD_WINDOW else np.zeros(shards)
            self.epochs = {epoch: np.argsort(turns.repeat(self.shard_lengths) + SHARD_WINDOW * rng.random(self.length))}
        return int(self.epochs[epoch][offset])


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` of them, the first and the last included."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int).tolist()]
