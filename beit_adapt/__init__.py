"""From unlabelled images to a vision transformer that works in a new domain."""

from __future__ import annotations

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from beit_adapt.models.networks import Network

__all__ = ["load_model"]


def load_model(model: str | PathLike[str]) -> Network:
    """Open a run, a model folder, a checkpoint file or a Hugging Face name, in evaluation mode on the CPU.

    The module takes RGB images of shape (batch, 3, height, width), as uint8 or as floats in [0, 1], and normalises
    them itself. Its `class_names` name the channels of its logits.
    """
    # Imported on use, so that `--help` does not wait for torch.
    network = import_module("beit_adapt.models.loading").load_model(str(model))
    network.register_forward_pre_hook(import_module("beit_adapt.models.input_check").check_images, with_kwargs=True)
    return network
