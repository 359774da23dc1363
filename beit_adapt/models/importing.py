"""Models from Microsoft, timm, transformers, NVIDIA, DAFormer and HRDA. The architecture is read from the tensors."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import torch

from beit_adapt.console import say
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES, imagenet_wnids
from beit_adapt.errors import UserError, some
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
from beit_adapt.models.checkpoints import read_checkpoint
from beit_adapt.models.folder import Weights
from beit_adapt.models.positions import CLASS_TOKEN_ROWS
from beit_adapt.models.renaming import TABLE, Tensors, daformer_names, mit_names, unwrap, vit_names
from beit_adapt.models.stated import WEIGHT_FILES, Stated, read_stated

HEAD_WIDTH = 64
SIXTEEN_HEADS = (1152, 1280, 1408, 1664)  # the widths of published ViTs whose heads are wider
HALVES = (0.5, 0.5, 0.5)
# Heads that we have no use for, and drop aloud.
FOREIGN_HEADS = r"(decoder|decode_head|auxiliary_head|fpn\d|pooler|classifier|head)\."


def _count(tensors: Tensors, prefix: str) -> int:
    return 1 + max(int(name.removeprefix(prefix).split(".")[0]) for name in tensors if name.startswith(prefix))


def _grid(tensors: Tensors, table: torch.Tensor | None, patch: int, stated: Stated) -> Size:
    if isinstance(stated.size, tuple):
        return stated.size[-2] // patch, stated.size[-1] // patch
    if table is not None:
        return ((math.isqrt(len(table) - CLASS_TOKEN_ROWS) + 1) // 2,) * 2
    return (math.isqrt(tensors["pos_embed"].shape[1]),) * 2


def _vit_config(tensors: Tensors, stated: Stated) -> ViTConfig:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    shared, own = tensors.get(f"rel_pos_bias.{TABLE}"), tensors.get(f"blocks.0.attn.{TABLE}")
    table = own if shared is None else shared
    usual_heads = 16 if width in SIXTEEN_HEADS else math.gcd(width, max(1, width // HEAD_WIDTH))
    if isinstance(stated.heads, tuple):
        raise UserError(f"The checkpoint is said to have {list(stated.heads)} heads, but a ViT has one number of them.")
    return ViTConfig(
        width=width,
        depth=_count(tensors, "blocks."),
        heads=(stated.heads or usual_heads) if table is None else table.shape[1],
        mlp_width=len(tensors["blocks.0.mlp.fc1.weight"]),
        patch_size=patch,
        grid=_grid(tensors, table, patch, stated),
        absolute_positions="pos_embed" in tensors,
        relative_positions="none" if table is None else "shared" if table is shared else "per_block",
        layer_scale=1.0 if "blocks.0.gamma_1" in tensors else None,
        registers=tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        mask_token="mask_token" in tensors,
        final_norm="norm.weight" in tensors,
        norm_eps=stated.layer_norm_eps,
    )


def _class_names(count: int, stated: Stated) -> tuple[str, ...]:
    """timm's mapping may leave out unused classes, which then go by their numbers."""
    if isinstance(stated.label_names, dict) and stated.label_names:
        return tuple(stated.label_names.get(index, str(index)) for index in range(count))
    labels = tuple(map(str, stated.label_names or (stated.id2label.get(index, "") for index in range(count))))
    if all(labels) and labels[0] != "LABEL_0":
        return labels
    if any(labels) and not all(labels):
        say(f"The checkpoint's names are not used, because class {labels.index('')} has none.")
    return imagenet_wnids() if count == 1000 else tuple(str(index) for index in range(count))


def _import_vit(tensors: Tensors, stated: Stated) -> tuple[ModelConfig, tuple[str, ...]]:
    shape = _vit_config(tensors, stated)
    size = shape.grid[0] * shape.patch_size, shape.grid[1] * shape.patch_size
    if shape.width % shape.heads:
        raise UserError(f"The checkpoint is said to have {shape.heads} heads, but its width is {shape.width}.")
    if stated.model_type in ("beit", "data2vec-vision") and size[0] != size[1]:
        raise UserError("This BEiT is not square, and transformers then reads its positions in another way.")
    if shape.absolute_positions and tensors["pos_embed"].shape[1] == math.prod(shape.grid):
        # timm folds the class token's position into the token where there are registers.
        tensors["pos_embed"] = torch.cat([torch.zeros(1, 1, shape.width), tensors["pos_embed"]], dim=1)
    # Without a config, go by the family's custom: ImageNet's statistics for DINOv2 and for the BEiT that was
    # pretrained on ImageNet-1k (which has absolute positions), and 0.5 for the other BEiTs and Google's ViT.
    like_imagenet = shape.patch_size == 14 or (shape.absolute_positions and "lm_head.weight" in tensors)
    mean, std = stated.normalisation(*((IMAGENET_MEAN, IMAGENET_STD) if like_imagenet else (HALVES, HALVES)))
    config = ModelConfig(shape, size, mean=mean, std=std)

    if "lm_head.weight" in tensors:
        return replace(config, head=TokenHeadConfig(len(tensors["lm_head.weight"]))), ("lm_head.",)
    averages = "fc_norm.weight" in tensors
    pools_as_ours = stated.global_pool in ("", "avg" if averages else "token")
    if "head.weight" in tensors and tensors["head.weight"].shape[1] == shape.width and pools_as_ours:
        names = _class_names(len(tensors["head.weight"]), stated)
        ratio = stated.crop_pct or (1.0 if size[0] >= 384 else 0.875)
        head = ClassHeadConfig(
            pooling="mean" if averages else "token",
            crop_ratio=None if (stated.crop_mode, ratio) == ("squash", 1) else ratio,
            unknown_class=names[-1] == "unknown" and stated.unknown_class,
        )
        names = names[:-1] if head.unknown_class else names
        return replace(config, head=head, class_names=names), ("head.", "fc_norm.")
    return config, ()


def _import_mit(tensors: Tensors, stated: Stated, is_daformer: bool) -> tuple[ModelConfig, tuple[str, ...]]:
    widths = tuple(len(tensors[f"stages.{stage}.norm.weight"]) for stage in range(4))
    kernels = (tensors.get(f"stages.{stage}.blocks.0.reduce.proj.weight") for stage in range(4))
    shape = MiTConfig(
        depths=tuple(_count(tensors, f"stages.{stage}.blocks.") for stage in range(4)),
        widths=widths,
        heads=stated.heads if isinstance(stated.heads, tuple) else tuple(width // widths[0] for width in widths),
        reductions=tuple(1 if kernel is None else kernel.shape[-1] for kernel in kernels),
        mlp_ratio=len(tensors["stages.0.blocks.0.fc1.weight"]) // widths[0],
    )
    mean, std = stated.normalisation(IMAGENET_MEAN, IMAGENET_STD)
    if not is_daformer:
        return ModelConfig(shape, (224, 224), mean=mean, std=std), ()
    classes, channels = tensors["head.classifier.weight"].shape[:2]
    names = CITYSCAPES_CLASSES if classes == len(CITYSCAPES_CLASSES) else _class_names(classes, Stated())
    hrda = "scale_attention.classifier.weight" in tensors
    side = 1024 if hrda else 512
    head = SegmentHeadConfig(channels=channels, hrda=hrda, shorter_side=side, inference="sliding" if hrda else "whole")
    return ModelConfig(shape, (side, side), head, names, mean, std), ("head.", "scale_attention.")


def _say_guesses(config: ModelConfig, stated: Stated, file: Path) -> None:
    shape, guesses = config.architecture, dict[str, object]()
    if not isinstance(shape, ViTConfig):
        return
    if stated.do_normalize:
        guesses |= {name: getattr(config, name) for name in ("mean", "std") if getattr(stated, name) is None}
    if stated.heads is None and shape.relative_positions == "none":
        guesses["num_heads"] = shape.heads
    if stated.size is None:
        guesses["img_size"] = config.image_size
    if isinstance(config.head, ClassHeadConfig) and not (stated.global_pool or stated.model_type):
        guesses["global_pool"] = "avg" if config.head.pooling == "mean" else "token"
    if guesses:
        say(f"{file.name} does not state these, so the usual ones are taken: {json.dumps(guesses)}.")
        say(f"To correct them, write that into {file.name}.json beside it.")


def import_weights(path: Path) -> Weights:
    """`path` is a checkpoint file, or a folder as transformers and timm save it."""
    file = path if path.is_file() else next((path / name for name in WEIGHT_FILES if (path / name).is_file()), None)
    if path.suffix == ".onnx" or (file is None and any(path.glob("*.onnx"))):
        raise UserError(f"{path} is an export for ONNX runtimes. Give the model that it was made from.")
    if file is None and any(path.glob("*.index.json")):
        raise UserError(f"{path} holds its weights in several files. Save it again with a larger max_shard_size.")
    if file is None:
        raise UserError(f"{path} is not a run or a model folder: it holds neither {' nor '.join(WEIGHT_FILES)}.")
    tensors, inside = read_checkpoint(file)
    tensors, stated = unwrap(tensors), read_stated(file, inside)
    try:
        if any(name.endswith("cls_token") for name in tensors):
            tensors = vit_names(tensors)
            config, head_prefixes = _import_vit(tensors, stated)
        else:
            is_daformer = any(name.endswith("head.fuse_layer.bottleneck.conv.weight") for name in tensors)
            tensors = mit_names(daformer_names(tensors) if is_daformer else tensors)
            config, head_prefixes = _import_mit(tensors, stated, is_daformer)
    except (KeyError, ValueError):
        raise UserError(
            f"{file} is not a whole BEiT, ViT, DINOv2 or MiT, or is a variant that is not supported, such as one with "
            f"SwiGLU or without a class token or positions. Its tensors are {some(tensors, 4)}."
        ) from None
    _say_guesses(config, stated, file)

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
