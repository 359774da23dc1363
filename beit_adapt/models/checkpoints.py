"""Reading tensors from checkpoint files. Pickles are opened only under an allow-list."""

import argparse
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.files import has_suffix
from beit_adapt.models.architectures import IMAGENET_MEAN, IMAGENET_STD

MAX_CHECKPOINT_BYTES = 64 << 30
AVERAGES = ("state_dict_ema", "model_ema")
CONTAINERS = ("state_dict", "model_state_dict", "model", "module", *AVERAGES)

# Plain values that training scripts store beside their weights.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int64")),
]


def _require_binary(path: Path) -> None:
    if path.stat().st_size > MAX_CHECKPOINT_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_CHECKPOINT_BYTES >> 30} GiB for a checkpoint.")
    with path.open("rb") as file:
        start = file.read(60)
    if re.fullmatch(rb"[\s!-~]{8}[^\0]*", start) or not start:
        raise UserError(
            f"{path} holds text, not weights: it starts with {start.decode(errors='replace')!r}. "
            "A failed download often leaves a web page or a log. Download it again."
        )


def unpickle(path: Path, allowed: Sequence[Any] = ()) -> Any:
    _require_binary(path)
    try:
        with torch.serialization.safe_globals([*HARMLESS, *allowed]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle fails in a dozen ways
        if isinstance(error, pickle.UnpicklingError) and (asked := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} asks to run {asked[1]}, which is not on the allow-list, so it was not opened. "
                "Save its state_dict alone."
            ) from None
        raise UserError(
            f"{path} is cut short, or torch.save did not write it with its default options. Download or copy it again."
        ) from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Of a safetensors file."""
    _require_binary(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from None


def _training_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """What timm's and Microsoft's training scripts store about the model, under the keys of timm's config.json."""
    flags = vars(content["args"]) if isinstance(content.get("args"), argparse.Namespace) else {}
    found = {key: flags.get(key) for key in ("mean", "std", "img_size", "input_size", "crop_pct")}
    if "imagenet_default_mean_and_std" in flags:
        usual = flags["imagenet_default_mean_and_std"]
        found |= {"mean": IMAGENET_MEAN if usual else 0.5, "std": IMAGENET_STD if usual else 0.5}
    found |= {"architecture": content.get("arch"), "model_args": flags.get("model_kwargs")}
    return {key: value for key, value in (found | {"global_pool": flags.get("gp")}).items() if value}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The named tensors, out of whatever container they are nested in, and any settings that lie beside them."""
    if has_suffix(path, ".safetensors"):
        return read_tensors(path), {}
    content = top = unpickle(path)
    while isinstance(content, Mapping) and (key := next((key for key in CONTAINERS if key in content), None)):
        if key not in AVERAGES and any(map(content.get, AVERAGES)):
            say(f"Taking the weights under '{key}' from {path.name}, and not their moving average.")
        content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    if tensors := {name: value for name, value in items if isinstance(value, Tensor)}:
        return tensors, _training_settings(top)
    raise UserError(f"{path} holds no weights, at its top level or under {', '.join(CONTAINERS)}.")
