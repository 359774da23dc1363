"""Models from Microsoft, timm, transformers, NVIDIA, DAFormer and HRDA. The architecture is read from the tensors."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from beit_adapt.console import say
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES, imagenet_wnids
from beit_adapt.errors import UserError, some
from beit_adapt.files import read_json
from beit_adapt.models.architectures import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ClassHeadConfig,
    MiTConfig,
    ModelConfig,
    SegmentHeadConfig,
    Size,
    TokenHeadConfig,
    ViTConfig,
)
from beit_adapt.models.checkpoints import read_tensors
from beit_adapt.models.folder import Weights
from beit_adapt.models.positions import CLASS_TOKEN_ROWS
from beit_adapt.models.renaming import TABLE, Tensors, daformer_names, mit_names, unwrap, vit_names

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILES = ("config.json", "preprocessor_config.json")
HALVES = (0.5, 0.5, 0.5)
# Heads that we have no use for, and drop aloud.
FOREIGN_HEADS = r"(decode_head|auxiliary_head|pooler|classifier|head)\."


def _hints(file: Path) -> dict[str, Any]:
    """What tensors cannot tell: heads, eps, normalisation and class names."""
    hints: dict[str, Any] = {}
    for path in map(file.with_name, CONFIG_FILES if file.name in WEIGHT_FILES else [file.name + ".json"]):
        if path.is_file():
            hints |= read_json(path)
    return hints.get("pretrained_cfg", {}) | hints.get("model_args", {}) | hints


def _count(tensors: Tensors, prefix: str) -> int:
    return 1 + max(int(name.removeprefix(prefix).split(".")[0]) for name in tensors if name.startswith(prefix))


def _grid(tensors: Tensors, table: torch.Tensor | None, patch: int, hints: dict[str, Any]) -> Size:
    size = hints.get("image_size") or hints.get("input_size")
    if isinstance(size, list):
        return size[-2] // patch, size[-1] // patch
    if table is not None:
        return ((math.isqrt(len(table) - CLASS_TOKEN_ROWS) + 1) // 2,) * 2
    return (math.isqrt(tensors["pos_embed"].shape[1]),) * 2


def _vit_config(tensors: Tensors, hints: dict[str, Any]) -> ViTConfig:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    shared, own = tensors.get(f"rel_pos_bias.{TABLE}"), tensors.get(f"blocks.0.attn.{TABLE}")
    table = own if shared is None else shared
    stated_heads = hints.get("num_attention_heads") or hints.get("num_heads") or (16 if width == 1280 else width // 64)
    return ViTConfig(
        width=width,
        depth=_count(tensors, "blocks."),
        heads=stated_heads if table is None else table.shape[1],
        mlp_width=len(tensors["blocks.0.mlp.fc1.weight"]),
        patch_size=patch,
        grid=_grid(tensors, table, patch, hints),
        absolute_positions="pos_embed" in tensors,
        relative_positions="none" if table is None else "shared" if table is shared else "per_block",
        layer_scale=1.0 if "blocks.0.gamma_1" in tensors else None,
        registers=tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        mask_token="mask_token" in tensors,
        final_norm="norm.weight" in tensors,
        norm_eps=hints.get("layer_norm_eps", 1e-6),
    )


def _class_names(count: int, hints: dict[str, Any]) -> tuple[str, ...]:
    labels = hints.get("label_names") or [hints.get("id2label", {}).get(str(index), "") for index in range(count)]
    if all(labels) and labels[0] != "LABEL_0":
        return tuple(labels)
    return imagenet_wnids() if count == 1000 else tuple(str(index) for index in range(count))


def _import_vit(tensors: Tensors, hints: dict[str, Any]) -> tuple[ModelConfig, tuple[str, ...]]:
    shape = _vit_config(tensors, hints)
    size = shape.grid[0] * shape.patch_size, shape.grid[1] * shape.patch_size
    if shape.absolute_positions and tensors["pos_embed"].shape[1] == math.prod(shape.grid):
        # timm folds the class token's position into the token where there are registers.
        tensors["pos_embed"] = torch.cat([torch.zeros(1, 1, shape.width), tensors["pos_embed"]], dim=1)
    # Without a config, go by the family's custom: ImageNet's statistics for DINOv2 and for the BEiT that was
    # pretrained on ImageNet-1k (which has absolute positions), and 0.5 for the other BEiTs and Google's ViT.
    like_imagenet = shape.patch_size == 14 or (shape.absolute_positions and "lm_head.weight" in tensors)
    custom = (IMAGENET_MEAN, IMAGENET_STD) if like_imagenet else (HALVES, HALVES)
    mean, std = (
        tuple(hints.get(f"image_{key}") or hints.get(key) or usual)
        for key, usual in zip(("mean", "std"), custom, strict=True)
    )
    if "image_mean" not in hints and "mean" not in hints:
        say(f"The checkpoint states no normalisation; using its family's usual mean {mean} and std {std}.")
    config = ModelConfig(shape, size, mean=mean, std=std)

    if "lm_head.weight" in tensors:
        return replace(config, head=TokenHeadConfig(len(tensors["lm_head.weight"]))), ("lm_head.",)
    if "head.weight" in tensors and tensors["head.weight"].shape[1] == shape.width:
        names = _class_names(len(tensors["head.weight"]), hints)
        head = ClassHeadConfig(
            pooling="mean" if "fc_norm.weight" in tensors else "token",
            crop_ratio=hints.get("crop_pct") or (1.0 if size[0] >= 384 else 0.875),
            unknown_class=names[-1] == "unknown" and bool(hints.get("unknown_class")),
        )
        names = names[:-1] if head.unknown_class else names
        return replace(config, head=head, class_names=names), ("head.", "fc_norm.")
    return config, ()


def _import_mit(tensors: Tensors, hints: dict[str, Any], is_daformer: bool) -> tuple[ModelConfig, tuple[str, ...]]:
    widths = tuple(len(tensors[f"stages.{stage}.norm.weight"]) for stage in range(4))
    kernels = (tensors.get(f"stages.{stage}.blocks.0.reduce.proj.weight") for stage in range(4))
    shape = MiTConfig(
        depths=tuple(_count(tensors, f"stages.{stage}.blocks.") for stage in range(4)),
        widths=widths,
        heads=tuple(hints.get("num_attention_heads") or (width // widths[0] for width in widths)),
        reductions=tuple(1 if kernel is None else kernel.shape[-1] for kernel in kernels),
        mlp_ratio=len(tensors["stages.0.blocks.0.fc1.weight"]) // widths[0],
    )
    if not is_daformer:
        return ModelConfig(shape, (224, 224)), ()
    classes, channels = tensors["head.classifier.weight"].shape[:2]
    names = CITYSCAPES_CLASSES if classes == len(CITYSCAPES_CLASSES) else _class_names(classes, {})
    hrda = "scale_attention.classifier.weight" in tensors
    side = 1024 if hrda else 512
    head = SegmentHeadConfig(channels=channels, hrda=hrda, shorter_side=side, inference="sliding" if hrda else "whole")
    return ModelConfig(shape, (side, side), head, names), ("head.", "scale_attention.")


def import_weights(path: Path) -> Weights:
    """`path` is a checkpoint file, or a folder as transformers and timm save it."""
    file = path if path.is_file() else next((path / name for name in WEIGHT_FILES if (path / name).is_file()), None)
    if path.suffix == ".onnx" or (file is None and any(path.glob("*.onnx"))):
        raise UserError(f"{path} is an export for ONNX runtimes. Give the model that it was made from.")
    if file is None:
        raise UserError(f"{path} is not a run or a model folder: it holds neither {' nor '.join(WEIGHT_FILES)}.")
    hints = _hints(file)
    if (activation := hints.get("hidden_act", "gelu")) != "gelu":
        raise UserError(f"{path} uses the activation {activation}; only GELU is supported.")
    tensors = unwrap(read_tensors(file))
    try:
        if any(name.endswith("cls_token") for name in tensors):
            tensors = vit_names(tensors)
            config, head_prefixes = _import_vit(tensors, hints)
        else:
            is_daformer = any(name.endswith("head.fuse_layer.bottleneck.conv.weight") for name in tensors)
            tensors = mit_names(daformer_names(tensors) if is_daformer else tensors)
            config, head_prefixes = _import_mit(tensors, hints, is_daformer)
    except (KeyError, ValueError):
        raise UserError(
            f"{file} is not a whole BEiT, ViT, DINOv2 or MiT. Its tensors are {some(tensors, 4)}."
        ) from None

    ours, dropped = {}, []
    for name, tensor in tensors.items():
        if name.startswith(head_prefixes):
            ours[name] = tensor
        elif re.match(FOREIGN_HEADS, name) or name.startswith("fc_norm."):
            dropped.append(name)
        else:
            ours[f"backbone.{name}"] = tensor
    if dropped:
        say(f"Taking the backbone alone from {file.name}; its head is of another kind ({some(dropped, 2)}).")
    return Weights(config, ours)
