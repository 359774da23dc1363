"""The Mix Transformer (Xie et al. 2021): four stages whose keys and values come from a coarser grid."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beit_adapt.models.architectures import MiTConfig, Size
from beit_adapt.models.backbone import (
    SELF_ATTENTION,
    Backbone,
    Block,
    Features,
    Projection,
    SelfAttention,
    Wanted,
    add_branch,
    as_map,
    as_tokens,
    at_autocast,
)

# The norms after embeddings and reductions keep torch's default of 1e-5.
NORM_EPS = 1e-6


class TokenConv(nn.Module):
    """A strided convolution from a map to normalised tokens: a patch embedding, or the reduction of keys."""

    def __init__(self, inputs: int, width: int, kernel: int, stride: int, padding: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, width, kernel, stride, padding)
        self.norm = nn.LayerNorm(width)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Size]:
        tokens, grid = as_tokens(self.proj(feature_map))
        return self.norm(tokens.to(self.norm.weight.dtype)), grid  # the residual stream stays in full precision


class MiTBlock(Block):
    gamma_2 = None

    def __init__(self, width: int, heads: int, reduction: int, mlp_ratio: int) -> None:
        super().__init__()
        self.heads = heads
        hidden = width * mlp_ratio
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.q = nn.Linear(width, width)
        self.reduce = TokenConv(width, width, reduction, reduction, 0) if reduction > 1 else None
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps=NORM_EPS)
        self.fc1 = nn.Linear(width, hidden)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.fc2 = nn.Linear(hidden, width)

    def project(self, tokens: Tensor, grid: Size, bias: Tensor | None) -> Projection:
        tokens = at_autocast(self.norm1(tokens))  # or each of its two readers would keep a copy
        keys, key_grid = (tokens, grid) if self.reduce is None else self.reduce(as_map(tokens, grid))
        parts = self.q(tokens), *self.kv(keys).chunk(2, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        return Projection(q, k, v, None, grid, key_grid, 0)

    def finish(
        self, tokens: Tensor, attended: Tensor, grid: Size, gate: Tensor | None, wanted: Wanted
    ) -> tuple[Tensor, Tensor]:
        tokens = add_branch(tokens, self.proj(attended), gate)
        hidden, _ = as_tokens(self.depthwise(as_map(self.fc1(self.norm2(tokens)), grid)))
        return tokens, self.fc2(F.gelu(hidden))


class Stage(nn.Module):
    def __init__(self, config: MiTConfig, index: int) -> None:
        super().__init__()
        width = config.widths[index]
        self.embed = TokenConv(config.widths[index - 1], width, 3, 2, 1) if index else TokenConv(3, width, 7, 4, 3)
        self.blocks = nn.ModuleList(
            MiTBlock(width, config.heads[index], config.reductions[index], config.mlp_ratio)
            for _ in range(config.depths[index])
        )
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)


def _init_layer(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.normal_(layer.weight, std=0.02)
    elif isinstance(layer, nn.Conv2d):
        nn.init.normal_(layer.weight, std=math.sqrt(2 * layer.groups / layer.weight[:, 0].numel()))
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        nn.init.zeros_(layer.bias)
    if isinstance(layer, TokenConv) and layer.proj.bias is not None:
        nn.init.normal_(layer.proj.bias, std=0.02)  # or MIC's hidden pixels reach the norm as all zeros


class MiT(Backbone):
    def __init__(self, config: MiTConfig, drop_path: float = 0.0) -> None:
        super().__init__(sum(config.depths), drop_path)
        self.config = config
        self.level_widths = config.widths
        self.stages = nn.ModuleList(Stage(config, index) for index in range(len(config.depths)))
        self.apply(_init_layer)

    def forward(self, images: Tensor, rule: SelfAttention = SELF_ATTENTION, keep_projections: bool = False) -> Features:
        feature_map = images.contiguous(memory_format=torch.channels_last)
        levels: list[Tensor] = []
        projections = []
        for stage in self.stages:
            assert isinstance(stage, Stage)
            tokens, grid = stage.embed(feature_map)
            if not levels:
                tokens = rule.open_streams(tokens)
                gates = self.draw_gates(tokens.shape[0])
            for block in stage.blocks:
                tokens, projection = self.run_block(block, tokens, grid, None, rule, next(gates))
                if keep_projections:
                    projections.append(projection)
            tokens = stage.norm(tokens)
            feature_map = as_map(tokens, grid)
            levels.append(feature_map)
        return Features(levels, tokens, projections)

    def layers(self) -> list[list[nn.Parameter]]:
        return [list(stage.parameters()) for stage in self.stages]
