"""Fused attention for BEiT's trainable position bias, which keeps torch's own attention off its fast GPU kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, STEP = 64, 32  # tokens
HEAD_WIDTHS = 16, 32, 64
OPERATOR = "beit_adapt::biased_attention"


def has_kernels(q: Tensor) -> bool:
    return q.is_cuda and q.dtype in (torch.bfloat16, torch.float16) and q.shape[-1] in HEAD_WIDTHS


def _run_kernel(kernel: str, inputs: list[Tensor], results: list[Tensor]) -> None:
    """Programs own the first input's tokens and step through the second's."""
    from beit_adapt.models import bias_kernels  # Triton comes only with torch's GPU builds

    (batch, heads, own, width), others, tables = inputs[0].shape, inputs[1].shape[2], (*inputs, *results)
    strides = tuple((0 if len(table) == 1 else table.stride(0), *table.stride()[1:]) for table in tables)
    getattr(bias_kernels, kernel)[-(-own // BLOCK), heads, batch](tables, strides, own, others, width, BLOCK, STEP)


# An operator, so that compiling keeps the call. `custom_op` would wrap each launch in much more Python.
torch.library.define(OPERATOR, "(str kernel, Tensor[] inputs, Tensor(a!)[] results) -> ()")
torch.library.impl(OPERATOR, "default", _run_kernel)
torch.library.register_fake(OPERATOR, lambda *_: None)
_launch = torch.ops.beit_adapt.biased_attention.default


def _padded(bias: Tensor) -> Tensor:
    return F.pad(bias, (0, -bias.shape[3] % STEP, 0, -bias.shape[2] % BLOCK), value=-torch.inf).contiguous()


def _empty_by_token(like: Tensor) -> Tensor:
    """With each token's heads side by side, as the block's products read them."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


class BiasedAttention(torch.autograd.Function):
    """q, k and v are (batch, heads, tokens, head width), and the bias is (1, heads, queries, keys)."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        out, log_sums = _empty_by_token(q), q.new_empty(q.shape[:3], dtype=torch.float32)
        _launch("forward", [q, k, v, _padded(bias)], [out, log_sums])
        ctx.save_for_backward(q, k, v, bias, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        """The logits' gradient is written out once, so that its sums over keys and over images need no atomics."""
        q, k, v, bias, out, log_sums = ctx.saved_tensors
        by_key, deltas = _padded(bias.mT), (out.float() * gradient).sum(3)
        grad_k, grad_v, grad_logits = _empty_by_token(k), _empty_by_token(v), k.new_empty(*k.shape[:3], by_key.shape[3])
        _launch("backward", [k, q, v, by_key, gradient, log_sums, deltas], [grad_k, grad_v, grad_logits])
        grad_q, grad_bias = grad_logits.mT @ k * q.shape[3] ** -0.5, grad_logits.sum(0, keepdim=True).mT
        return grad_q[:, :, : q.shape[2]], grad_k, grad_v, grad_bias[:, :, : q.shape[2]]
