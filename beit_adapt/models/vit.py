"""One vision transformer for BEiT, plain ViT and DINOv2, under the parameter names of timm's BEiT."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from beit_adapt.models.architectures import Size, ViTConfig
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
)
from beit_adapt.models.positions import position_bias, resize_embedding, table_rows
from beit_adapt.models.products import Patchwise


def init_weight(weight: Tensor) -> Tensor:
    """BEiT's initialisation: normal with std 0.02, cut at one std."""
    bound = math.erf(1 / math.sqrt(2))
    with torch.no_grad():
        return weight.uniform_(-bound, bound).erfinv_().mul_(0.02 * math.sqrt(2))


def init_layer(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        init_weight(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def _vector(*shape: int) -> nn.Parameter:
    return nn.Parameter(init_weight(torch.empty(shape)))


def _table(config: ViTConfig) -> nn.Parameter:
    return nn.Parameter(torch.zeros(table_rows(config.grid), config.heads))


class Attention(nn.Module):
    """The weights of attention. Keys need no bias: it adds one number to all of a query's logits."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.q_bias = nn.Parameter(torch.zeros(config.width))
        self.v_bias = nn.Parameter(torch.zeros(config.width))
        self.proj = nn.Linear(config.width, config.width)
        self.relative_position_bias_table = _table(config) if config.relative_positions == "per_block" else None


class ViTBlock(Block):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.heads, self.prefix = config.heads, 1 + config.registers
        self.norm1 = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.attn = Attention(config)
        self.norm2 = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.mlp = Mlp(config.width, config.mlp_width)
        self.gamma_1, self.gamma_2 = (
            None if config.layer_scale is None else nn.Parameter(torch.full((config.width,), config.layer_scale))
            for _ in range(2)
        )

    def project(self, tokens: Tensor, grid: Size, bias: Tensor | None) -> Projection:
        qkv_bias = torch.cat([self.attn.q_bias, torch.zeros_like(self.attn.q_bias), self.attn.v_bias])
        qkv = F.linear(self.norm1(tokens), self.attn.qkv.weight, qkv_bias)
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, self.heads, -1)).unbind(2))
        return Projection(q, k, v, bias, grid, grid, self.prefix)

    def finish(
        self, tokens: Tensor, attended: Tensor, grid: Size, gate: Tensor | None, wanted: Wanted
    ) -> tuple[Tensor, Tensor]:
        if isinstance(wanted, Tensor):
            index = wanted[..., None].expand(-1, -1, tokens.shape[2])  # take_along_dim would fix an export's batch
            tokens, attended = tokens.gather(1, index), attended.gather(1, index)
        tokens = add_branch(tokens, self.attn.proj(attended), gate, self.gamma_1)
        hidden = self.mlp.act(self.mlp.fc1(self.norm2(tokens)))
        if isinstance(wanted, str):  # the rest of the block is linear, so the mean can go first
            tokens, hidden = (part[:, self.prefix :].mean(1, keepdim=True) for part in (tokens, hidden))
        return tokens, self.mlp.fc2(hidden)


class ViT(Backbone):
    def __init__(self, config: ViTConfig, drop_path: float = 0.0) -> None:
        super().__init__(config.depth, drop_path)
        self.config = config
        width, depth = config.width, config.depth
        self.level_widths, self.prefix = (width,) * 4, 1 + config.registers
        # Blocks 3, 5, 7 and 11 of 12, and 7, 11, 15 and 23 of 24.
        self.level_blocks = [max(0, depth * sixths // 6 - 1) for sixths in (2, 3, 4)]

        self.patch_embed = nn.Sequential(OrderedDict(proj=Patchwise(3, width, config.patch_size)))
        self.cls_token = _vector(1, 1, width)
        self.mask_token = _vector(1, 1, width) if config.mask_token else None
        self.reg_token = _vector(1, config.registers, width) if config.registers else None
        self.pos_embed = _vector(1, 1 + math.prod(config.grid), width) if config.absolute_positions else None
        shared = config.relative_positions == "shared"
        self.rel_pos_bias = nn.ParameterDict({"relative_position_bias_table": _table(config)} if shared else {})
        blocks = [ViTBlock(config) for _ in range(depth)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width, eps=config.norm_eps) if config.final_norm else nn.Identity()

        self.apply(init_layer)
        for number, block in enumerate(blocks, start=1):
            block.attn.proj.weight.data /= math.sqrt(2 * number)
            block.mlp.fc2.weight.data /= math.sqrt(2 * number)

    def embed(self, images: Tensor, masked: Tensor | None) -> tuple[Tensor, Size]:
        patches, grid = as_tokens(self.patch_embed(images))
        if masked is not None:
            assert self.mask_token is not None
            patches = torch.where(masked[..., None], self.mask_token, patches)
        tokens = torch.cat([self.cls_token.expand(images.shape[0], -1, -1), patches], dim=1)
        if self.pos_embed is not None:
            tokens = tokens + resize_embedding(self.pos_embed, self.config.grid, grid, self.config.registers)
        if self.reg_token is not None:
            tokens = torch.cat([tokens[:, :1], self.reg_token.expand(images.shape[0], -1, -1), tokens[:, 1:]], dim=1)
        return tokens, grid

    def _bias(self, table: Tensor | None, grid: Size, otherwise: Tensor | None = None) -> Tensor | None:
        return otherwise if table is None else position_bias(table, self.config.grid, grid)

    def forward(
        self,
        images: Tensor,
        rule: SelfAttention = SELF_ATTENTION,
        keep_projections: bool = False,
        masked: Tensor | None = None,
        wanted: Wanted = None,
    ) -> Features:
        """`masked` (batch, patches) marks the patches that become the mask token.

        With `wanted` tokens, the last block finishes those alone, and there are no levels.
        """
        tokens, grid = self.embed(images, masked)
        tokens = rule.open_streams(tokens)
        shared_bias = self._bias(self.rel_pos_bias.get("relative_position_bias_table"), grid)
        outputs, projections, gates = [], [], self.draw_gates(tokens.shape[0])
        for index, block in enumerate(self.blocks):
            assert isinstance(block, ViTBlock)
            bias = self._bias(block.attn.relative_position_bias_table, grid, otherwise=shared_bias)
            finished = wanted if block is self.blocks[-1] else None
            tokens, projection = self.run_block(block, tokens, grid, bias, rule, next(gates), finished)
            outputs += [tokens] * self.level_blocks.count(index)
            if keep_projections:
                projections.append(projection)
        tokens = self.norm(tokens)
        outputs = [*outputs, tokens] if wanted is None else []
        return Features([as_map(output[:, self.prefix :], grid) for output in outputs], tokens, projections)

    def layers(self) -> list[list[nn.Parameter]]:
        embeddings = [*self.parameters(recurse=False), *self.patch_embed.parameters()]
        return [embeddings, *(list(block.parameters()) for block in self.blocks)]
