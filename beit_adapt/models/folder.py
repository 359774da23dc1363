"""Model folders: `config.json` and `model.safetensors`. They are all that passes between stages."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from beit_adapt.errors import UserError, some
from beit_adapt.files import aliases, beside, read_json, require_version
from beit_adapt.models.architectures import ModelConfig
from beit_adapt.models.checkpoints import read_tensors
from beit_adapt.publishing import published, write_json
from beit_adapt.run_layout import MODEL_FOLDER, SETTINGS_FILE, STATES_FOLDER

Config = TypeVar("Config")

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


class Weights(NamedTuple):
    """A model at rest. `tensors` is None for a bare architecture."""

    config: ModelConfig
    tensors: dict[str, Tensor] | None


def weights_digest(module: nn.Module) -> str:
    hashed = hashlib.sha256()
    for tensor in module.state_dict().values():
        hashed.update(tensor.cpu().numpy().tobytes())
    return hashed.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(on_host, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone


def write_folder(folder: Path, config: Any, tensors: Mapping[str, Tensor]) -> None:
    """`config` is a dataclass with a `kind`."""
    with published(folder) as draft:
        write_json(draft / CONFIG_FILE, {"format_version": FORMAT_VERSION, "kind": config.kind, **asdict(config)})
        write_tensors(draft / WEIGHTS_FILE, tensors)


def find_folder(path: Path) -> Path | None:
    """The model folder that `path` is or, being a run, holds. None if it is something else."""
    if any(place.name == WEIGHTS_FILE for place in aliases(path)):
        path = beside(path, CONFIG_FILE)
    for folder in (path, path / MODEL_FOLDER):
        if (folder / CONFIG_FILE).is_file() and "format_version" in read_json(folder / CONFIG_FILE):
            return folder
    if (path / SETTINGS_FILE).is_file() and (path / STATES_FOLDER).is_dir():
        raise UserError(f"The run {path} has no model yet. Run its command again to finish it.")
    return None


def read_folder(folder: Path, config_type: type[Config]) -> tuple[Config, dict[str, Tensor]]:
    stored = read_json(folder / CONFIG_FILE)
    require_version(stored.get("format_version"), FORMAT_VERSION, folder)
    if (stored.get("kind") == "tokenizer") == (config_type is ModelConfig):
        wanted = "a model" if config_type is ModelConfig else "a tokenizer"
        raise UserError(f"{folder} holds a {stored.get('kind')}, but {wanted} is needed here.")
    try:
        config = TypeAdapter(config_type).validate_python(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{folder / CONFIG_FILE}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    return config, read_tensors(folder / WEIGHTS_FILE)


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Every tensor must be there with its shape, and none may be left over."""
    expected = module.state_dict()
    problems = {
        "lacks": [name for name in expected if name not in tensors],
        "has no place for": [name for name in tensors if name not in expected],
        "has the wrong shape for": [
            name for name in tensors if name in expected and tensors[name].shape != expected[name].shape
        ],
    }
    if found := [f"{verb} {some(names, 3)}" for verb, names in problems.items() if names]:
        raise UserError(f"{source} does not fit its architecture: it {'; it '.join(found)}.")
    module.load_state_dict(tensors)
