"""The backbone interface: a backbone walks its own blocks, and takes the attention rule as an argument."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from beit_adapt.compiling import compilable
from beit_adapt.models.architectures import Size
from beit_adapt.models.biased_attention import BiasedAttention, has_kernels

# In elements: one image's largest explicit map, and how much of them a CPU takes at once.
MAX_EXPLICIT_MAP, CPU_MAPS_AT_ONCE = 1 << 27, 1 << 22
# With fewer keys, a map is smaller than the MLP's hidden layer, and is kept for the backward pass.
MIN_KEYS_TO_REBUILD = 256
Result = TypeVar("Result")
Wanted = Tensor | Literal["mean"] | None
"""The tokens that a block must finish: (batch, count) indices, the patches' mean, or with None all."""
Gates = tuple[Tensor | None, Tensor | None]
"""Drop path's (batch, 1, 1) factors for a block's attention and MLP."""


class Projection(NamedTuple):
    """One block's tokens, ready for attention."""

    q: Tensor  # (batch, heads, prefix + queries, head width)
    k: Tensor  # (batch, heads, prefix + keys, head width)
    v: Tensor
    bias: Tensor | None  # (1, heads, prefix + queries, prefix + keys)
    query_grid: Size
    key_grid: Size
    prefix: int  # class and register tokens, which come first

    def logits(self) -> Tensor:
        """The explicit map before its softmax, for the few uses that fused attention cannot serve."""
        keys = self.k.contiguous()  # or the product makes a transposed copy, which takes four times as long
        logits = (self.q * self.q.shape[-1] ** -0.5) @ keys.mT
        return logits if self.bias is None else logits.add_(self.bias)

    def images(self, rows: slice) -> "Projection":
        return self._replace(q=self.q[rows], k=self.k[rows], v=self.v[rows])

    def heads(self, chosen: slice) -> "Projection":
        q, k, v = (part[:, chosen] for part in (self.q, self.k, self.v))
        bias = None if self.bias is None else self.bias[:, chosen]
        return self._replace(q=q, k=k, v=v, bias=bias)

    def patches_only(self) -> "Projection":
        q, k, v = (part[:, :, self.prefix :] for part in (self.q, self.k, self.v))
        bias = None if self.bias is None else self.bias[:, :, self.prefix :, self.prefix :]
        return self._replace(q=q, k=k, v=v, bias=bias, prefix=0)


class Features(NamedTuple):
    levels: list[Tensor]  # four maps (batch, width, rows, columns), from early to late
    tokens: Tensor  # the last block's (batch, prefix + patches, width)
    projections: list[Projection]  # one a block, on request


def recomputed(function: Callable[..., Result], *arguments: object, unless: bool) -> Result:
    """Keeps only the arguments for the backward pass. `function` must draw no random numbers."""
    if unless or not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _explicit_attention(projection: Projection) -> Tensor:
    return projection.logits().softmax(-1) @ projection.v


class SelfAttention:
    """The default rule. Other rules run more streams, stacked on the batch axis, or disturb the result."""

    def open_streams(self, tokens: Tensor) -> Tensor:
        """The tokens that enter the first block."""
        return tokens

    def projected_streams(self, tokens: Tensor) -> Tensor:
        """The streams that a block projects to q, k and v."""
        return tokens

    def attend(self, projection: Projection) -> Tensor:
        """Attention output (batch, heads, tokens, head width) for every stream."""
        q, k, v, bias = projection[:4]
        if torch.compiler.is_dynamo_compiling():
            if k.shape[2] == 1:
                return _explicit_attention(projection)  # compiled for one key, the fused attention finds no GPU kernel
            if bias is not None and has_kernels(q):  # where compiling works, so does Triton
                return BiasedAttention.apply(q, k, v, bias)
        per_image = q.shape[1] * q.shape[2] * k.shape[2]
        if not (q.is_cpu and q.dtype == torch.bfloat16 and per_image <= MAX_EXPLICIT_MAP):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        # There two plain products take half the fused kernel's time, even with the map rebuilt for the gradient.
        groups = zip(*(part.split(max(1, CPU_MAPS_AT_ONCE // per_image)) for part in (q, k, v)), strict=True)
        small = k.shape[2] < MIN_KEYS_TO_REBUILD
        attended = [
            recomputed(_explicit_attention, projection._replace(q=q, k=k, v=v), unless=small) for q, k, v in groups
        ]
        return torch.cat([part.transpose(1, 2) for part in attended]).transpose(1, 2)  # as the block reads it

    def mlp_output(self, tokens: Tensor) -> Tensor:
        return tokens


SELF_ATTENTION = SelfAttention()


class Block(nn.Module):
    """A transformer block in two halves, with the rule between them."""

    recompute_mlp = False
    """`finish` holds three quarters of a block's activations, and all but its last product can be had again cheaply."""
    gamma_2: Tensor | None

    def project(self, tokens: Tensor, grid: Size, bias: Tensor | None) -> Projection:
        raise NotImplementedError

    def finish(
        self, tokens: Tensor, attended: Tensor, grid: Size, gate: Tensor | None, wanted: Wanted
    ) -> tuple[Tensor, Tensor]:
        """The tokens with the attention branch added, and the MLP's output for them."""
        raise NotImplementedError

    @compilable
    def forward(
        self, tokens: Tensor, grid: Size, bias: Tensor | None, rule: SelfAttention, gates: Gates, wanted: Wanted = None
    ) -> tuple[Tensor, Projection]:
        projection = self.project(rule.projected_streams(tokens), grid, bias)
        attended = rule.attend(projection).transpose(1, 2).flatten(2)
        tokens, mlp = recomputed(self.finish, tokens, attended, grid, gates[0], wanted, unless=not self.recompute_mlp)
        return add_branch(tokens, rule.mlp_output(mlp), gates[1], self.gamma_2), projection


def add_branch(tokens: Tensor, branch: Tensor, gate: Tensor | None, scale: Tensor | None = None) -> Tensor:
    """Drop path's gate and the layer scale are joined first, so that the tokens are read once."""
    factor = scale if gate is None else gate if scale is None else gate * scale
    return tokens + branch if factor is None else torch.addcmul(tokens, branch, factor)


class Backbone(nn.Module):
    """`forward(images, rule, keep_projections)` takes normalised images and returns `Features`."""

    level_widths: tuple[int, ...]
    survival: Tensor
    recompute = False
    """Keep only each block's input for the backward pass, and compute the rest again."""

    def __init__(self, depth: int, drop_path: float) -> None:
        super().__init__()
        self.drops_paths = drop_path > 0
        self.register_buffer("survival", 1 - torch.linspace(0, drop_path, depth).view(-1, 1, 1, 1, 1), persistent=False)

    def draw_gates(self, batch: int) -> Iterator[Gates]:
        """Drop path for all blocks at once. Blocks then differ only in their weights, and share compiled code."""
        if not (self.training and self.drops_paths):
            return repeat((None, None))
        kept = self.survival.expand(-1, 2, batch, 1, 1).bernoulli() / self.survival.clamp(min=1e-6)
        return ((attention, mlp) for attention, mlp in kept)

    def run_block(self, block: nn.Module, tokens: Tensor, *arguments: object) -> tuple[Tensor, Projection]:
        if self.recompute and tokens.requires_grad:
            return checkpoint(block, tokens, *arguments, use_reentrant=False)
        return block(tokens, *arguments)

    def layers(self) -> list[list[nn.Parameter]]:
        """Parameters by distance from the input, for layer decay. What is left out counts as head."""
        raise NotImplementedError


def as_map(tokens: Tensor, grid: Size) -> Tensor:
    """A view in channels-last layout, so nothing is copied."""
    return tokens.unflatten(1, grid).permute(0, 3, 1, 2)


def as_tokens(feature_map: Tensor) -> tuple[Tensor, Size]:
    rows, columns = feature_map.shape[-2:]
    return rearrange(feature_map, "b c h w -> b (h w) c"), (rows, columns)


def at_autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
