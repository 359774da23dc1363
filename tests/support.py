"""Helpers that several test files share."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from beit_adapt.cli import COMMANDS, run_command
from beit_adapt.errors import UserError

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def words(*parts):
    """Strings are split at spaces; paths and the items of lists are not."""
    split = (part.split() if isinstance(part, str) else part if isinstance(part, list) else [part] for part in parts)
    return [str(word) for part in split for word in part]


def cli(*parts):
    run_command(words(*parts))


def refusal(*parts):
    with pytest.raises(UserError) as caught:
        cli(*parts)
    return str(caught.value)


def settings_for(*parts):
    name, *arguments = words(*parts)
    return COMMANDS[name].parse(name, arguments)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def metrics(run):
    return [line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "loss" in line]


def last_state(run):
    """Weights, teacher and optimiser moments."""
    return load_file(max((run / "state").glob("step-*")) / "state.safetensors")


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def randomized(module, std=0.1):
    """Every parameter matters, position tables and biases included."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * std)
    return module.eval()


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def save(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Payload:
    """Unpickling this creates a file."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")
