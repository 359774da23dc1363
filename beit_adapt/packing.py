"""Faster linear layers on a CPU, for weights that no longer change."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

USUAL_ROWS = 4096  # a hint for the layout, which serves any number of rows


class PackedWeights(TorchFunctionMode):
    """Under bf16 autocast, lays each weight out for oneDNN once. A plain product does so on every call.

    The results have no gradients, and later changes to a weight are not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.packed: dict[Tensor, Tensor] = {}

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self.packed:
            self.packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), USUAL_ROWS)
        bias = None if bias is None else bias.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), self.packed[weight], bias, "none", [], "")

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is F.linear and isinstance(arguments[1], nn.Parameter) and torch.is_autocast_enabled("cpu"):
            function = self._linear
        return function(*arguments, **(options or {}))
