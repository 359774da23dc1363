"""A ViT as timm's or transformers' BEiT, which can express plain ViT and DINOv2 too."""

import math
from typing import Any

import torch

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ClassHeadConfig, ModelConfig, TokenHeadConfig, ViTConfig
from beit_adapt.models.folder import CONFIG_FILE, WEIGHTS_FILE, write_tensors
from beit_adapt.models.networks import Network
from beit_adapt.models.renaming import Rules, Tensors, rename
from beit_adapt.publishing import filled, write_json
from beit_adapt.settings import ExportSettings

Files = dict[str, dict[str, Any]]

TIMM_EPS = 1e-6
TRANSFORMERS_RULES: Rules = [
    (r"^patch_embed\.proj", "beit.embeddings.patch_embeddings.projection"),
    (r"^pos_embed", "beit.embeddings.position_embeddings"),
    (r"^(cls|mask)_token", r"beit.embeddings.\1_token"),
    (r"^rel_pos_bias", "beit.encoder.relative_position_bias"),
    (r"^blocks", "beit.encoder.layer"),
    (r"\.attn\.q_bias", ".attn.query.bias"),
    (r"\.attn\.v_bias", ".attn.value.bias"),
    (r"\.attn\.relative", ".attn.relative_position_bias.relative"),
    (r"\.attn\.proj", ".attention.output.dense"),
    (r"\.attn\.", ".attention.attention."),
    (r"\.mlp\.fc1", ".intermediate.dense"),
    (r"\.mlp\.fc2", ".output.dense"),
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"\.gamma_", ".lambda_"),
    (r"^fc_norm", "beit.pooler.layernorm"),
    (r"^head", "classifier"),
]


def _labels(config: ModelConfig) -> list[str]:
    head = config.head
    if not isinstance(head, ClassHeadConfig):
        return []
    return [*config.class_names, "unknown"] if head.unknown_class else list(config.class_names)


def _crop(config: ModelConfig) -> dict[str, Any]:
    """In timm's words, which our import also reads from transformers' files."""
    ratio = config.head.crop_ratio if isinstance(config.head, ClassHeadConfig) else 1.0
    return {"crop_pct": ratio or 1.0, "crop_mode": "center" if ratio else "squash"}


def _for_timm(config: ModelConfig, shape: ViTConfig, tensors: Tensors) -> tuple[Files, Tensors]:
    """timm's BEiT has no mask token and no token head."""
    if shape.norm_eps > TIMM_EPS:
        raise UserError(f"timm's BEiT cannot take this model's norm eps, {shape.norm_eps}. Use --format transformers.")
    size = [side * shape.patch_size for side in shape.grid]
    arguments = {
        "img_size": size,
        "patch_size": shape.patch_size,
        "embed_dim": shape.width,
        "depth": shape.depth,
        "num_heads": shape.heads,
        "mlp_ratio": math.ceil(1e6 * shape.mlp_width / shape.width) / 1e6,  # timm rounds the product down
        "init_values": shape.layer_scale,
        "use_abs_pos_emb": shape.absolute_positions,
        "use_rel_pos_bias": shape.relative_positions == "per_block",
        "use_shared_rel_pos_bias": shape.relative_positions == "shared",
        "global_pool": "token" if shape.final_norm else "avg",
    }
    data = {
        "input_size": [3, *size],
        "fixed_input_size": True,
        "interpolation": "bicubic",
        **_crop(config),
    }
    labels = _labels(config)
    description = {
        "architecture": "beit_base_patch16_224",
        "num_classes": len(labels),
        "label_names": labels,
        "model_args": arguments,
        "pretrained_cfg": data
        | {"mean": config.mean, "std": config.std, "num_classes": len(labels), "classifier": "head"},
    }
    return {CONFIG_FILE: description}, {
        name: tensor for name, tensor in tensors.items() if not name.startswith(("mask_token", "lm_head"))
    }


def _for_transformers(config: ModelConfig, shape: ViTConfig, tensors: Tensors) -> tuple[Files, Tensors]:
    if shape.grid[0] != shape.grid[1]:
        raise UserError(f"transformers' BEiT misreads positions on a grid of {shape.grid}. Use --format timm.")
    for block in [name.removesuffix("qkv.weight") for name in tensors if name.endswith("qkv.weight")]:
        parts = tensors.pop(f"{block}qkv.weight").chunk(3)
        tensors |= {
            f"{block}{name}.weight": part.clone() for name, part in zip(("query", "key", "value"), parts, strict=True)
        }
    vocabulary = config.head.vocab_size if isinstance(config.head, TokenHeadConfig) else None
    tensors = rename(tensors, [*TRANSFORMERS_RULES, (r"^norm", "layernorm" if vocabulary else "beit.layernorm")])
    side = shape.grid[0] * shape.patch_size
    labels = _labels(config)
    description: dict[str, Any] = {
        "model_type": "beit",
        "architectures": [
            "BeitForMaskedImageModeling" if vocabulary else "BeitForImageClassification" if labels else "BeitModel"
        ],
        "image_size": side,
        "patch_size": shape.patch_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.mlp_width,
        "layer_norm_eps": shape.norm_eps,
        "layer_scale_init_value": shape.layer_scale or 0.0,
        "use_absolute_position_embeddings": shape.absolute_positions,
        "use_relative_position_bias": shape.relative_positions == "per_block",
        "use_shared_relative_position_bias": shape.relative_positions == "shared",
        "use_mask_token": shape.mask_token,
        "use_mean_pooling": bool(vocabulary) or not shape.final_norm,
    }
    description |= {"vocab_size": vocabulary} if vocabulary else {"id2label": dict(enumerate(labels))} if labels else {}
    crop, square = _crop(config), {"height": side, "width": side}
    processor = {
        "image_processor_type": "BitImageProcessor",  # unlike BEiT's own, it keeps an image's shape and then crops
        "size": square if crop["crop_mode"] == "squash" else {"shortest_edge": int(side / crop["crop_pct"])},
        "crop_size": square,
        **crop,
        "image_mean": config.mean,
        "image_std": config.std,
    }
    return {CONFIG_FILE: description, "preprocessor_config.json": processor}, tensors


def export_as_beit(model: Network, settings: ExportSettings) -> None:
    config, shape = model.config, model.config.architecture
    if not isinstance(shape, ViTConfig) or shape.registers:
        raise UserError(
            f"Only a ViT without registers can be written as {settings.format}'s BEiT, and {settings.model} is none."
        )
    if config.kind == "segmenter":
        say(f"{settings.format} has no such segmentation head, so the backbone is written alone.")
    tensors = (model.backbone if config.kind == "segmenter" else model).state_dict()
    tensors = rename(tensors, [(r"^backbone\.", "")])
    if not shape.final_norm:  # both libraries then expect a norm after pooling
        tensors = {"fc_norm.weight": torch.ones(shape.width), "fc_norm.bias": torch.zeros(shape.width)} | tensors
    files, tensors = (_for_timm if settings.format == "timm" else _for_transformers)(config, shape, tensors)
    if isinstance(config.head, ClassHeadConfig) and config.head.unknown_class:
        files[CONFIG_FILE]["unknown_class"] = True  # for our own import: the last label is not a class
    with filled(settings.out) as draft:
        for name, content in files.items():
            write_json(draft / name, content)
        write_tensors(draft / WEIGHTS_FILE, tensors)
    say(f"Wrote {settings.out}.")
