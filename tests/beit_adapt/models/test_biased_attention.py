"""Where there is no GPU, Triton's interpreter runs the same kernels."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from beit_adapt.models import backbone
from beit_adapt.models.biased_attention import BiasedAttention
from tests.support import relative_error

ON_GPU = torch.cuda.is_available()
ROUNDING = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if ON_GPU else "cpu"])
def device(request):
    pytest.importorskip("triton", None if ON_GPU else "3.8")  # 3.6's interpreter fails with today's NumPy
    return request.param


def assert_attends(attend, dtype, device, batch, tokens, width, keys=None):
    """q, k and v are views of one product, as in a block."""
    qkv = torch.randn(batch, tokens, 3, 3, width, device=device).to(dtype)
    bias = 3 * torch.randn(1, 3, tokens, keys or tokens, device=device).to(dtype)
    gradient = torch.randn(batch, 3, tokens, width, device=device).to(dtype)

    def results(function, dtype):
        leaves = [part.detach().to(dtype).requires_grad_() for part in (qkv, bias)]
        q, k, v = leaves[0].permute(2, 0, 3, 1, 4)
        out = function(q, k[:, :, :keys], v[:, :, :keys], leaves[1])
        of_qkv, of_bias = torch.autograd.grad(out, leaves, gradient.to(dtype))
        return out.detach(), *of_qkv.unbind(2), of_bias

    pairs = zip(results(attend, dtype), results(F.scaled_dot_product_attention, torch.float64), strict=True)
    for found, expected in pairs:
        assert relative_error(found, expected) < ROUNDING[dtype]


@pytest.mark.parametrize("dtype", list(ROUNDING) if ON_GPU else [torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 197, 64), (1, 64, 32), (3, 5, 16), (2, 70, 16, 33)], ids=str)
def test_values_and_gradients_are_those_of_plain_attention(shape, dtype, device):
    assert_attends(BiasedAttention.apply, dtype, device, *shape)


def test_a_compiled_block_takes_the_kernels(device, monkeypatch):
    def attend(*parts):
        return backbone.SELF_ATTENTION.attend(backbone.Projection(*parts, (8, 8), (8, 8), 1))

    if not ON_GPU:
        monkeypatch.setattr(backbone, "has_kernels", lambda q: True)
    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_attends(compiled, torch.float16, device, 2, 65, 32)
    assert "beit_adapt::biased_attention" in {event.name for event in profile.events()}


BUILD_FOR_A100 = """
import torch
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from beit_adapt.models import bias_kernels
from beit_adapt.models.biased_attention import BiasedAttention

card = {"device": 0, "stream": 0, "target": GPUTarget("cuda", 80, 32)}
driver.set_active(SimpleNamespace(**{f"get_current_{name}": lambda *_, name=name: card[name] for name in card}))
for kernel in (bias_kernels.forward, bias_kernels.backward):
    kernel.run = lambda *given, grid, warmup, run=kernel.run: print(run(*given, grid=grid, warmup=True).metadata.shared)
q = torch.zeros(2, 3, 197, 64, dtype=torch.bfloat16, requires_grad=True)
BiasedAttention.apply(q, q, q, q.new_zeros(1, 3, 197, 197)).backward(q)
"""


def test_the_kernels_build_within_any_cards_shared_memory():
    """The interpreter accepts more than the compiler does. Cards from the A100 on give a program at least 99 KB."""
    pytest.importorskip("triton")
    built = subprocess.check_output([sys.executable, "-c", BUILD_FOR_A100], env=os.environ | {"TRITON_INTERPRET": "0"})
    forward, backward = map(int, built.split())
    assert max(forward, backward) <= 99 * 1024
