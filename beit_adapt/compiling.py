"""Regional `torch.compile`: marked functions run compiled inside a training step, and plainly everywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

from beit_adapt.errors import UserError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MIN_STEPS = 1000  # a shorter run would not win its compile time back
MAX_VARIANTS = 128  # a MiT's four stages, for each pass of student and teacher

_active = False


def pays_to_compile(device: torch.device, steps: int) -> bool:
    """From the A100 on. On a CPU the compiled code is no faster."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and steps >= MIN_STEPS


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def compilable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return (compiled(function) if _active else function)(*arguments, **options)

    return call


@contextmanager
def compiling(enabled: bool, may_fall_back: bool = True) -> Iterator[None]:
    """Where compiling fails, as on a node without a C compiler, torch runs the plain code if it `may_fall_back`."""
    global _active
    with torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS, suppress_errors=may_fall_back):
        _active = enabled
        try:
            yield
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n\n")[0]
            raise UserError(f"Compiling failed: {cause}\nAdd --train.compile false.") from None
        finally:
            _active = False
