"""Carrying weights over to another head or size. Every change is reported; nothing else may be missing."""

from dataclasses import replace

import torch
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ARCHITECTURES, ModelConfig, TokenHeadConfig, ViTConfig
from beit_adapt.models.folder import Weights, load_strictly
from beit_adapt.models.loading import open_weights
from beit_adapt.models.networks import Network, build_network
from beit_adapt.models.positions import resize_embedding, resize_table
from beit_adapt.models.renaming import TABLE


def open_backbone(name: str, architecture: str | None = None) -> Weights:
    """Open a model to start from, whole. `architecture` names the size that a recipe was made for."""
    weights = open_weights(name)
    found = weights.config.architecture.outline
    if architecture and found != ARCHITECTURES[architecture].outline:
        known = next((f" ({key})" for key, shape in ARCHITECTURES.items() if shape.outline == found), "")
        raise UserError(
            f"--backbone: {name} is {found}{known}, but this recipe is for {architecture}. "
            "Give weights of that size, or pass --architecture null."
        )
    if weights.tensors is None:
        say(f"{name} is an architecture, so training starts from random weights.")
    else:
        load_strictly(build_network(weights.config), weights.tensors, name)
    return weights


def vit_at_size(config: ModelConfig, size: int, flag: str) -> ViTConfig:
    """The backbone of `config`, with its positions stored for square images of this side."""
    shape = config.architecture
    if not isinstance(shape, ViTConfig):
        raise UserError(f"--backbone: this stage needs a ViT, not {shape.outline}.")
    if size % shape.patch_size:
        raise UserError(f"{flag}: {size} is not a multiple of the backbone's patch size, {shape.patch_size}.")
    return replace(shape, grid=(size // shape.patch_size,) * 2)


def with_own_tables(shape: ViTConfig) -> ViTConfig:
    """After pretraining, each block learns its own copy of a shared position table."""
    return replace(shape, relative_positions="per_block") if shape.relative_positions == "shared" else shape


def _move_positions(tensors: dict[str, Tensor], old: ViTConfig, new: ViTConfig) -> None:
    if (old.relative_positions, new.relative_positions) == ("shared", "per_block"):
        table = tensors.pop(f"backbone.rel_pos_bias.{TABLE}")
        tensors |= {f"backbone.blocks.{index}.attn.{TABLE}": table for index in range(new.depth)}
        say("  copied the shared position table into every block")
    if old.grid != new.grid:
        for name, tensor in tensors.items():
            if name.endswith(TABLE):
                tensors[name] = resize_table(tensor.float(), old.grid, new.grid)
            elif name.endswith("pos_embed"):
                tensors[name] = resize_embedding(tensor.float(), old.grid, new.grid, old.registers)
        say(f"  resized positions from a grid of {old.grid} to {new.grid}")


def _parts(names: list[str]) -> str:
    return ", ".join(sorted({name.removeprefix("backbone.").split(".")[0] for name in names}))


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items() if not name.startswith("backbone.")}


def _same_task(old: ModelConfig, new: ModelConfig) -> bool:
    if isinstance(new.head, TokenHeadConfig):
        return old.head == new.head
    return (old.kind, old.class_names) == (new.kind, new.class_names)


def transfer(source: Weights, config: ModelConfig, drop_path: float = 0.0) -> Network:
    """Build `config` from `source`. Its head is kept only with the same kind, classes or tokens, and shapes."""
    network = build_network(config, drop_path)
    if source.tensors is None:
        return network
    say(f"Starting from a {source.config.kind.replace('_', ' ')}, {source.config.architecture.outline}:")
    tensors, fresh = dict(source.tensors), network.state_dict()
    old, new = source.config.architecture, config.architecture
    if isinstance(old, ViTConfig) and isinstance(new, ViTConfig):
        _move_positions(tensors, old, new)

    keep_head = _same_task(source.config, config) and _shapes(tensors) == _shapes(fresh)
    kept = {name: tensors[name] for name in fresh if name in tensors and (keep_head or name.startswith("backbone."))}
    for verb, names in (("dropped", tensors), ("new, at their initial values:", fresh)):
        if changed := [name for name in names if name not in kept]:
            say(f"  {verb} {_parts(changed)}")
    load_strictly(network, fresh | kept, "The starting model")
    return network
