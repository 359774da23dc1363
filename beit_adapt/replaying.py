"""CUDA graphs: work that repeats is recorded once, and the host then starts all its kernels with one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from beit_adapt.console import say

Tensors = dict[str, Tensor]


def can_replay(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream() -> Iterator[None]:
    """The default stream cannot be recorded, and the runs before a recording must set its own stream up."""
    usual = torch.cuda.current_stream()
    side = _side_stream(usual.device)
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        yield
    usual.wait_stream(side)


@contextmanager
def _recording() -> Iterator[torch.cuda.CUDAGraph]:
    """Nothing runs within it. Other threads may use the device meanwhile, as the loaders' does to pin batches."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        yield graph


class Replay:
    """Runs `work(inputs)`, from a recording once the same names and shapes have come twice in a row.

    `work` must not wait for the device or draw on the host's generators. A recording holds its peak memory and the
    addresses of all that it reads, cached tables included, so call `forget` before the model does anything else.
    """

    def __init__(self) -> None:
        self.fits = True
        self.forget()

    def forget(self) -> None:
        self.signature: object = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Tensors = {}
        self.outputs: Tensors = {}

    def __call__(self, work: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        signature = {name: (tensor.shape, tensor.dtype) for name, tensor in inputs.items()}
        repeated = signature == self.signature
        if not repeated:
            self.forget()
            self.signature = signature
        if self.graph is not None:
            for name, tensor in inputs.items():
                self.inputs[name].copy_(tensor)
            self.graph.replay()
            return {name: tensor.clone() for name, tensor in self.outputs.items()}

        with _on_side_stream():
            outputs = work(inputs)
            if repeated and self.fits:
                self._record(work, inputs)
        return outputs

    def _record(self, work: Callable[[Tensors], Tensors], inputs: Tensors) -> None:
        """A recording cannot reuse the gaps between live tensors, so it may not fit where the plain run does."""
        try:
            self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
            with _recording() as graph:
                self.outputs = work(self.inputs)
            self.graph = graph
        except torch.OutOfMemoryError:
            self.fits, self.inputs = False, {}
            say("A CUDA graph does not fit in the GPU's memory, so the run goes on without, and may be slower.")
