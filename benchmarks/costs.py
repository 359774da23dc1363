"""Counts the arithmetic, the operator calls and the host syncs of a piece of work."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
NEED_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.bincount}
CPU_ATTENTION = {  # the place of the queries among the arguments, and the matrix products
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 5),
}


def _flops(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any], result: Any) -> int:
    """torch's own formulas lack the CPU's fused operators, and ignore groups in a convolution's gradient."""
    if operator in CPU_ATTENTION:
        place, products = CPU_ATTENTION[operator]
        return 2 * products * arguments[place].numel() * arguments[place + 1].shape[2]
    if operator is torch.ops.mkldnn._linear_pointwise:
        return 2 * arguments[0].numel() * result.shape[-1]
    if operator is aten.convolution_backward:
        gradient, inputs, weight, *_, transposed, _, _, wanted = arguments
        pixels = math.prod((inputs if transposed else gradient).shape[2:])
        return 2 * len(inputs) * pixels * weight.numel() * sum(wanted[:2])
    return flop_registry[operator](*arguments, **options, out_val=result) if operator in flop_registry else 0


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = self.calls = self.syncs = 0
        self.from_data = WeakIdKeyDictionary()  # tells a loss from an optimiser's step count, which a host holds

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result, operator = function(*arguments, **(options or {})), function.overloadpacket
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        if any(tensor.numel() > 1 or tensor in self.from_data for tensor in inputs):
            self.from_data.update({leaf: None for leaf in tree_leaves(result) if isinstance(leaf, Tensor)})
            by_mask = operator is aten.index and any(tensor.dtype == torch.bool for tensor in inputs[1:])
            self.syncs += operator in NEED_VALUES or by_mask
        self.calls += not function.is_view
        self.flops += _flops(operator, arguments, options or {}, result)
        return result


def count_costs(work: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Counted uncompiled. A GPU reports its syncs; on a CPU they are the calls that would make a GPU wait."""
    with torch.compiler.set_stance("force_eager"), _Counter() as counter:
        work()
    costs = {"gflop": counter.flops / 1e9, "operator_calls": counter.calls, "host_syncs": counter.syncs}
    if device.type == "cuda":
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            work()
            torch.cuda.set_sync_debug_mode("default")
        costs["host_syncs"] = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return costs
