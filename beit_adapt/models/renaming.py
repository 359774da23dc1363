"""Other projects' parameter names, translated to ours."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from beit_adapt.errors import UserError

Tensors = dict[str, Tensor]
Rules = Sequence[tuple[str, str]]

TABLE = "relative_position_bias_table"
WRAPPERS = r"^((module|model|_orig_mod|backbone|beit|data2vec_vision|vit|dinov2|dinov2_with_registers|segformer)\.)+"
# Teachers, frozen encoders and buffers that we compute ourselves.
NOT_NEEDED = r"^(module\.)?(ema_model|imnet_model)\.|relative_position_index$"

# Rules apply in order, each to the result of the one before. transformers' names on disk and in memory differ.
VIT_RULES: Rules = [
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^register_tokens", "reg_token"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^(encoder\.relative_position_bias|shared_position_bias)\.", "rel_pos_bias."),
    (r"\.(attention\.attention\.)?relative_position_bias\.", ".attn."),
    (r"\.attention\.(?:attention\.)?([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.(?:lambda_|layer_scale|ls)([12])(\.lambda1|\.gamma)?$", r".gamma_\1"),
    (r"^layernorm\.", "norm."),
    (r"^pooler\.layernorm\.", "fc_norm."),
    (r"^classifier\.", "head."),
]
MIT_RULES: Rules = [
    (r"^encoder\.patch_embeddings\.(\d)\.", r"stages.\1.embed."),
    (r"^encoder\.block\.(\d)\.", r"stages.\1.blocks."),
    (r"^encoder\.layer_norm\.(\d)\.", r"stages.\1.norm."),
    *((rf"^patch_embed{stage + 1}\.", f"stages.{stage}.embed.") for stage in range(4)),
    *((rf"^block{stage + 1}\.", f"stages.{stage}.blocks.") for stage in range(4)),
    *((rf"^norm{stage + 1}\.", f"stages.{stage}.norm.") for stage in range(4)),
    (r"\.patch_embeddings\.", ".embed."),
    (r"\.attention\.(?:self\.)?([qkv])(uery|ey|alue|_proj)\.", r".\1."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".proj."),
    (r"\.(attn\.sr|attention\.self\.sr|attention\.sequence_reduction\.sequence_reduction)\.", ".reduce.proj."),
    (r"\.(attn\.norm|attention\.(self|sequence_reduction)\.layer_norm)\.", ".reduce.norm."),
    (r"\.attn\.", "."),
    (r"\.(layer_norm_1|layernorm_before)\.", ".norm1."),
    (r"\.(layer_norm_2|layernorm_after)\.", ".norm2."),
    (r"\.layer_norm\.", ".norm."),
    (r"\.mlp\.(?:dense|fc)([12])\.", r".fc\1."),
    (r"\.mlp\.dwconv\.dwconv\.", ".depthwise."),
]
DAFORMER_RULES: Rules = [
    (r"^decode_head\.(?=scale_attention\.)", ""),
    (r"^decode_head\.(head\.)?", "head."),
    (r"\.embed_layers\.(\d)\.proj\.", r".embed.\1."),
    (r"\.fuse_layer\.aspp_modules\.", ".branches."),
    (r"\.(depthwise|pointwise)_conv\.", r".\1."),
    (r"\.fuse_layer\.(bottleneck\.)?", ".fuse."),
    (r"\.conv_seg\.", ".classifier."),
]


def rename(tensors: Tensors, rules: Rules) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            raise UserError(f"The checkpoint has two tensors for {name}, and only one can be used.")
        renamed[name] = tensor
    return renamed


def unwrap(tensors: Tensors) -> Tensors:
    return rename(
        {name: tensor for name, tensor in tensors.items() if not re.search(NOT_NEEDED, name)}, [(WRAPPERS, "")]
    )


def _stack(tensors: Tensors, parts: str, suffix: str) -> None:
    """Join `<block>.q<suffix>`, `<block>.k<suffix>`, ... into `<block>.qk...<suffix>` wherever all are there."""
    ending = f".{parts[0]}{suffix}"
    for block in [name.removesuffix(ending) for name in tensors if name.endswith(ending)]:
        names = [f"{block}.{part}{suffix}" for part in parts]
        if all(name in tensors for name in names):
            tensors[f"{block}.{parts}{suffix}"] = torch.cat([tensors.pop(name) for name in names])


def vit_names(tensors: Tensors) -> Tensors:
    tensors = rename(tensors, [*VIT_RULES, (r"\.attn\.([qkv])\.bias$", r".attn.\1_bias")])
    _stack(tensors, "qkv", ".weight")
    for block in [name.removesuffix("qkv.bias") for name in tensors if name.endswith(".qkv.bias")]:
        tensors[f"{block}q_bias"], _, tensors[f"{block}v_bias"] = tensors.pop(f"{block}qkv.bias").chunk(3)
    if not any(name.endswith("_bias") for name in tensors):  # as with qkv_bias=False
        for block in [name.removesuffix("qkv.weight") for name in tensors if name.endswith(".qkv.weight")]:
            width = tensors[f"{block}qkv.weight"].shape[1]
            tensors |= {f"{block}{part}_bias": torch.zeros(width) for part in "qv"}
    if "mask_token" in tensors:
        tensors["mask_token"] = tensors["mask_token"].view(1, 1, -1)
    # A bias on keys cancels in the softmax.
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".k_bias")}


def daformer_names(tensors: Tensors) -> Tensors:
    """HRDA wraps DAFormer's head, and the wrapper may keep a classifier that nothing uses."""
    if "decode_head.head.conv_seg.weight" in tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("decode_head.conv_seg.")}
    return rename(tensors, DAFORMER_RULES)


def mit_names(tensors: Tensors) -> Tensors:
    tensors = rename(tensors, MIT_RULES)
    _stack(tensors, "kv", ".weight")
    _stack(tensors, "kv", ".bias")
    return tensors
