"""Triton kernels for attention with a bias that all images share. `biased_attention.py` launches them.

A program owns a block of one head's tokens, and takes the other side's tokens a step at a time. The bias is padded
to whole blocks and steps with minus infinity, which also masks the tokens past the end.
"""

import triton
import triton.language as tl


@triton.jit
def _head(table: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return table + tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[1]


@triton.jit
def _tile(table: tl.tensor, strides: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return _head(table, strides) + rows[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.jit
def _tokens(table: tl.tensor, strides: tl.tuple, rows: tl.tensor, count: int, width: tl.constexpr) -> tl.tensor:
    return tl.load(_tile(table, strides, rows, tl.arange(0, width)), rows[:, None] < count, other=0.0)


@triton.jit
def forward(
    tables: tl.tuple,
    strides: tl.tuple,
    queries: int,
    keys: int,
    width: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """The online softmax of FlashAttention (Dao et al. 2022)."""
    all_q, all_k, all_v, bias, out, log_sums = tables
    own = tl.program_id(0) * block + tl.arange(0, block)
    q = _tokens(all_q, strides[0], own, queries, width)
    peak, total = tl.full([block], -1e30, tl.float32), tl.zeros([block], tl.float32)
    attended = tl.zeros([block, width], tl.float32)
    for first in range(0, keys, step):
        other = first + tl.arange(0, step)
        k, v = _tokens(all_k, strides[1], other, keys, width), _tokens(all_v, strides[2], other, keys, width)
        logits = tl.dot(q, tl.trans(k)) * width**-0.5 + tl.load(_tile(bias, strides[3], own, other))
        higher = tl.maximum(peak, tl.max(logits, 1))
        probs, rescale = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        attended = tl.dot(probs.to(v.dtype), v, attended * rescale[:, None])
        peak, total = higher, total * rescale + tl.sum(probs, 1)
    total = tl.where(own < queries, total, 1.0)
    tl.store(_tile(out, strides[4], own, tl.arange(0, width)), attended / total[:, None], own[:, None] < queries)
    tl.store(_head(log_sums, strides[5]) + own * strides[5][2], peak + tl.log(total), own < queries)


@triton.jit
def backward(
    tables: tl.tuple,
    strides: tl.tuple,
    keys: int,
    queries: int,
    width: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """The bias and the maps are (keys, queries) here. `deltas` are each query's output times its gradient."""
    all_k, all_q, all_v, bias, grad_out, log_sums, deltas, grad_k, grad_v, grad_logits = tables
    own = tl.program_id(0) * block + tl.arange(0, block)
    k, v = _tokens(all_k, strides[0], own, keys, width), _tokens(all_v, strides[2], own, keys, width)
    k_sum, v_sum = tl.zeros([block, width], tl.float32), tl.zeros([block, width], tl.float32)
    for first in range(0, queries, step):
        other = first + tl.arange(0, step)
        q = _tokens(all_q, strides[1], other, queries, width)
        gradient = _tokens(grad_out, strides[4], other, queries, width)
        log_sum = tl.load(_head(log_sums, strides[5]) + other * strides[5][2], other < queries, other=0.0)
        delta = tl.load(_head(deltas, strides[6]) + other * strides[6][2], other < queries, other=0.0)
        logits = tl.dot(k, tl.trans(q)) * width**-0.5 + tl.load(_tile(bias, strides[3], own, other))
        probs = tl.exp(logits - log_sum[None, :])
        grad_tile = (probs * (tl.dot(v, tl.trans(gradient)) - delta[None, :])).to(q.dtype)
        v_sum, k_sum = tl.dot(probs.to(q.dtype), gradient, v_sum), tl.dot(grad_tile, q, k_sum)
        tl.store(_tile(grad_logits, strides[9], own, other), grad_tile, own[:, None] < keys)
    tl.store(_tile(grad_k, strides[7], own, tl.arange(0, width)), k_sum * width**-0.5, own[:, None] < keys)
    tl.store(_tile(grad_v, strides[8], own, tl.arange(0, width)), v_sum, own[:, None] < keys)
