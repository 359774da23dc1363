"""Opening whatever names a model: a run, a model folder, a checkpoint, a Hugging Face name or an architecture."""

from pathlib import Path
from typing import TypeVar

import torch

from beit_adapt.checks import at_home, is_hub_name
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ARCHITECTURES, ModelConfig, ViTConfig
from beit_adapt.models.folder import Weights, find_folder, load_strictly, read_folder
from beit_adapt.models.importing import import_weights
from beit_adapt.models.networks import Network, build_network
from beit_adapt.models.stated import CONFIG_FILES, WEIGHT_FILES

Kind = TypeVar("Kind", bound=Network)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        for weights in WEIGHT_FILES:  # one at a time, so that a repository with both is not fetched twice
            folder = Path(snapshot_download(name, allow_patterns=[*CONFIG_FILES, weights]))
            if (folder / weights).exists():
                break
    except PermissionError as error:
        raise UserError(f"{name} cannot be stored ({error}). Set $HF_HOME to a folder that you can write.") from None
    except Exception as error:  # the hub's client has no common base class
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is not a path here, and Hugging Face did not serve it: {cause}") from None
    return folder


def open_weights(name: str) -> Weights:
    if name in ARCHITECTURES:
        shape = ARCHITECTURES[name]
        side = shape.grid[0] * shape.patch_size if isinstance(shape, ViTConfig) else 224
        return Weights(ModelConfig(shape, (side, side)), None)
    path = at_home(name)
    if not path.exists():
        if not is_hub_name(name):
            raise UserError(f"{name} does not exist.")
        path = _download(name)
    folder = find_folder(path)
    return Weights(*read_folder(folder, ModelConfig)) if folder else import_weights(path)


def load_model(name: str) -> Network:
    config, tensors = open_weights(name)
    if tensors is None:
        raise UserError(f"{name} is an architecture without weights. Give a trained model.")
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers alone
        network = build_network(config)
    load_strictly(network, tensors, name)
    return network.eval()


def load_kind(name: str, kind: type[Kind]) -> Kind:
    network = load_model(name)
    if not isinstance(network, kind):
        held = network.config.kind.replace("_", " ")
        raise UserError(f"{name} holds a {held}, but a {kind.__name__.lower()} is needed here.")
    return network
