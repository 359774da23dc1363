"""The backbone interface: a backbone walks its own blocks, and takes the attention rule as an argument."""

from typing import NamedTuple

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from beit_adapt.models.architectures import Size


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
        logits = (self.q * self.q.shape[-1] ** -0.5) @ self.k.mT
        return logits if self.bias is None else logits + self.bias

    def images(self, rows: slice) -> "Projection":
        return self._replace(q=self.q[rows], k=self.k[rows], v=self.v[rows])

    def patches_only(self) -> "Projection":
        q, k, v = (part[:, :, self.prefix :] for part in (self.q, self.k, self.v))
        bias = None if self.bias is None else self.bias[:, :, self.prefix :, self.prefix :]
        return self._replace(q=q, k=k, v=v, bias=bias, prefix=0)


class Features(NamedTuple):
    levels: list[Tensor]  # four maps (batch, width, rows, columns), from early to late
    tokens: Tensor  # the last block's (batch, prefix + patches, width)
    projections: list[Projection]  # one a block, on request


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
        return F.scaled_dot_product_attention(projection.q, projection.k, projection.v, attn_mask=projection.bias)

    def mlp_output(self, tokens: Tensor) -> Tensor:
        return tokens


SELF_ATTENTION = SelfAttention()


class Block(nn.Module):
    """A transformer block in two halves, with the rule between them."""

    def project(self, tokens: Tensor, grid: Size, bias: Tensor | None) -> Projection:
        raise NotImplementedError

    def finish(self, tokens: Tensor, attended: Tensor, grid: Size, rule: SelfAttention) -> Tensor:
        raise NotImplementedError

    def forward(
        self, tokens: Tensor, grid: Size, bias: Tensor | None, rule: SelfAttention
    ) -> tuple[Tensor, Projection]:
        projection = self.project(rule.projected_streams(tokens), grid, bias)
        attended = rule.attend(projection).transpose(1, 2).flatten(2)
        return self.finish(tokens, attended, grid, rule), projection


class Backbone(nn.Module):
    """`forward(images, rule, keep_projections)` takes normalised images and returns `Features`."""

    level_widths: tuple[int, ...]
    recompute = False
    """Keep only each block's input for the backward pass, and compute the rest again."""

    def run_block(
        self, block: nn.Module, tokens: Tensor, grid: Size, bias: Tensor | None, rule: SelfAttention
    ) -> tuple[Tensor, Projection]:
        if self.recompute and tokens.requires_grad:
            return checkpoint(block, tokens, grid, bias, rule, use_reentrant=False)
        return block(tokens, grid, bias, rule)

    def layers(self) -> list[list[nn.Parameter]]:
        """Parameters by distance from the input, for layer decay. What is left out counts as head."""
        raise NotImplementedError


def as_map(tokens: Tensor, grid: Size) -> Tensor:
    """A view in channels-last layout, so nothing is copied."""
    return tokens.unflatten(1, grid).permute(0, 3, 1, 2)


def as_tokens(feature_map: Tensor) -> tuple[Tensor, Size]:
    rows, columns = feature_map.shape[-2:]
    return rearrange(feature_map, "b c h w -> b (h w) c"), (rows, columns)
