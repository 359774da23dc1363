"""A CUDA graph's rules on a CPU, so that replaying is tested where there is no GPU."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from beit_adapt import replaying
from benchmarks.costs import NEED_VALUES


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Tape(TorchDispatchMode):
    """Keeps each operator with the very tensors and numbers that it got. Recording leaves no tensor changed."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.overloadpacket not in NEED_VALUES, f"{operator} waits for the device"
        assert operator.namespace != "c10d", f"{operator} needs the other ranks"
        assert operator is not torch.ops.aten.lift_fresh.default or arguments[0].ndim == 0, "a copy from the host"
        read = {address(tensor): tensor.untyped_storage() for tensor in tensors((arguments, options))}
        self.before |= {place: (held, held.clone()) for place, held in read.items() if place not in self.before}
        result = operator(*arguments, **(options or {}))
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, [tensor.detach() for tensor in tensors(result)]))
        return result

    def __exit__(self, *details):
        super().__exit__(*details)
        for held, copy in self.before.values():
            held.copy_(copy)

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, arguments, options, results in self.calls:
                for result, found in zip(results, tensors(operator(*arguments, **options)), strict=True):
                    if address(result) != address(found):
                        result.copy_(found)


def use_tapes(monkeypatch):
    monkeypatch.setattr(replaying, "can_replay", lambda device: True)
    monkeypatch.setattr(replaying, "_on_side_stream", nullcontext)
    monkeypatch.setattr(replaying, "_recording", Tape)
