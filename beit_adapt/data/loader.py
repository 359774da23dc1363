"""Computing items in loader processes, in order."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from more_itertools import sliced
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from beit_adapt import ranks
from beit_adapt.console import track
from beit_adapt.data.workers import ignore_stop_signals, in_shared_memory, tended
from beit_adapt.errors import UserError
from beit_adapt.hardware import pick_workers, usable_cores

Item = TypeVar("Item")
Batch = dict[str, Tensor]

FILES_PER_TASK, MAX_READERS = 16, 32


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any], keys: Sequence[Any]) -> None:
        self.function, self.keys = function, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        try:
            return in_shared_memory(partial(self.function, self.keys[index]))
        except UserError as error:
            return error  # as a value, or the loader would wrap its message in a traceback
        except OSError as error:  # such as a network disk that has gone, after which a trainer can still save
            return UserError(str(error))


def _unchanged(item: Item) -> Item:
    return item


def load_each(
    function: Callable[[Any], Item], keys: Sequence[Any], workers: int, pin: bool = False
) -> Generator[Item, None, None]:
    loader = DataLoader(
        _Calls(function, keys),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=min(workers, len(keys)),
        worker_init_fn=ignore_stop_signals,
        pin_memory=pin,
        generator=torch.Generator(),  # or starting it would draw from the global generator
        multiprocessing_context="fork" if workers and keys else None,
    )
    items = iter(loader)
    with tended(items) if loader.num_workers else nullcontext():
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item


def read_all(read: Callable[[int], Item], length: int, title: str) -> Iterator[Item]:
    """For one pass over a set's files before any network runs, so it takes all the cores."""
    groups = list(sliced(range(length), FILES_PER_TASK))
    workers = min(MAX_READERS, usable_cores()) if len(groups) > 4 else 0
    return track(chain.from_iterable(load_each(lambda group: list(map(read, group)), groups, workers)), title, length)


def _stacked(values: list[Any]) -> Tensor:
    first = values[0]
    if isinstance(first, Tensor) and first.ndim == 3 and first.stride(0) == 1:
        return default_collate([image.permute(1, 2, 0) for image in values]).permute(0, 3, 1, 2)
    return default_collate(values)


def collate(samples: Sequence[dict[str, Any]]) -> Batch:
    """Images stay channels-last, as they were decoded. Reordering them is left to the device."""
    return {name: _stacked([sample[name] for sample in samples]) for name in samples[0]}


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device, non_blocking=True).contiguous() for name, tensor in batch.items()}


def evaluation_batches(
    sample: Callable[[int], dict[str, Any]],
    length: int,
    batch_size: int,
    workers: int | None,
    device: torch.device,
    title: str,
) -> Generator[Batch, None, None]:
    """This rank's share of the batches. The batches are the same for any number of ranks, and none is padded."""
    groups = list(sliced(range(length), batch_size))
    mine, workers = ranks.share_of(groups), pick_workers(workers, device)
    batches = load_each(
        lambda indices: collate([sample(index) for index in indices]), mine, workers, pin=device.type == "cuda"
    )
    for batch in track(batches, title, len(mine)):
        yield to_device(batch, device)
