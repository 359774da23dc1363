"""What a checkpoint's tensors cannot tell, as the files beside it state it."""

import re
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from beit_adapt.errors import UserError, some
from beit_adapt.files import aliases, read_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILES = ("config.json", "preprocessor_config.json")
# timm's options that show in the tensors, are read below, or do not change what a trained model computes.
KNOWN_OPTIONS = (
    r"img_size|patch_size|in_chans|embed_dim|depth|mlp_ratio|qkv_bias|init_values|class_token|reg_tokens|fc_norm|"
    r"no_embed_class|use_abs_pos_emb|use_\w*rel_pos_bias|num_classes|num_heads|global_pool|dynamic_img_\w+|"
    r"\w*drop\w*_rate|\w*init\w*"
)
USUAL_LAYERS = {"act_layer": "gelu", "norm_layer": "layernorm"}
Colours = tuple[float, float, float]
Spreads = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _for_each_colour(given: Any) -> Any:
    values = list(given) if isinstance(given, list | tuple) else [given]
    return values * 3 if len(values) == 1 else values


def _under(*keys: str) -> Any:
    return Field(validation_alias=AliasChoices(*keys))


class Stated(BaseModel):
    """timm and transformers each have their own keys."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    heads: Annotated[PositiveInt | tuple[PositiveInt, ...] | None, _under("num_attention_heads", "num_heads")] = None
    size: Annotated[
        int | tuple[int, int] | tuple[int, int, int] | None, _under("image_size", "img_size", "input_size")
    ] = None
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu"] = "gelu"
    strides: tuple[Literal[4], Literal[2], Literal[2], Literal[2]] = (4, 2, 2, 2)
    model_type: str = ""
    global_pool: str = ""
    crop_pct: PositiveFloat | None = None
    crop_mode: str = ""
    label_names: tuple[str, ...] | dict[int, str] = ()
    id2label: dict[int, str] = {}
    unknown_class: bool = False
    mean: Annotated[Colours | None, BeforeValidator(_for_each_colour), _under("image_mean", "mean")] = None
    std: Annotated[Spreads | None, BeforeValidator(_for_each_colour), _under("image_std", "std")] = None
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255

    def given(self) -> dict[str, Any]:
        """What one file states. As in mmseg's recipes, its mean and std may be for pixels up to 255."""
        keys = self.model_dump(exclude_unset=True)
        statistics = {name: keys[name] for name in ("mean", "std") if name in keys}
        if max(map(max, statistics.values()), default=0) > 1 and not keys.keys() & {"do_rescale", "rescale_factor"}:
            keys |= {name: tuple(value / 255 for value in values) for name, values in statistics.items()}
        return keys

    def normalisation(self, usual_mean: Colours, usual_std: Colours) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Mean and std for pixels in [0, 1]."""
        mean, std = (self.mean or usual_mean, self.std or usual_std) if self.do_normalize else ((0,) * 3, (1,) * 3)
        white = 255 * self.rescale_factor if self.do_rescale else 255
        return tuple(value / white for value in mean), tuple(value / white for value in std)


def _from_timm(name: str, options: dict[str, Any], file: Path) -> dict[str, Any]:
    """timm keeps an architecture's settings in its code, so it is built, without weights."""
    import timm  # slow to import

    name = name.rpartition("/")[2]  # of hf-hub:timm/name
    if not timm.is_model(name) or not re.search("vit|beit|deit|eva", name):
        return {}
    with torch.device("meta"):
        model = timm.create_model(name if name in timm.list_pretrained() else name.partition(".")[0])
    usual = {key: option.default for key, option in signature(type(model)).parameters.items()} | USUAL_LAYERS
    changed = [key for key, value in options.items() if value not in (usual.get(key), None)]
    if odd := [key for key in changed if not re.fullmatch(KNOWN_OPTIONS, key)]:
        raise UserError(f"{file} was made with timm's {some(odd)}, which is not supported.")
    try:
        block = model.blocks[0]
        found = {
            "num_heads": block.attn.num_heads,
            "layer_norm_eps": block.norm1.eps,
            "global_pool": model.global_pool,
        }
        is_plain = type(block).__name__ in ("Block", "EvaBlock") and type(block.mlp.act).__name__ == "GELU"
    except AttributeError:
        is_plain = False
    if not is_plain or getattr(model, "rope", None) is not None:
        raise UserError(f"{file} is timm's {name}, whose blocks, activation or rotary positions are not supported.")
    return {key: model.pretrained_cfg.get(key) for key in ("mean", "std", "crop_pct", "crop_mode")} | found


def read_stated(file: Path, inside: dict[str, Any]) -> Stated:
    """`inside` is what the checkpoint itself holds. A file of the user's, `<checkpoint>.json`, has the last word."""
    places = aliases(file)
    configs = [place.with_name(name) for place in places if place.name in WEIGHT_FILES for name in CONFIG_FILES]
    corrections = [place.with_name(f"{place.name}.json") for place in places]
    paths = [path for path in dict.fromkeys(configs + corrections) if path.is_file()]
    keys: dict[str, Any] = {}
    for path, content in [(file, inside), *((path, read_json(path)) for path in paths)]:
        if not isinstance(content, dict):
            raise UserError(f'{path} should hold keys and values, such as {{"mean": [0.5, 0.5, 0.5]}}.')
        options = content.get("model_args") or {}
        if "architecture" in content:
            options = _from_timm(str(content["architecture"]), options, file) | options
        content = options | content.get("pretrained_cfg", {}) | content
        content = {key: value for key, value in content.items() if value is not None}
        try:
            keys |= Stated.model_validate(content).given()
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise UserError(f"{path}: {key} is {content[key]!r}, which is not supported.") from None
    return Stated.model_construct(**keys)
