"""Helpers that several test files share."""

import http.server
import io
import json
import os
import signal
import socket
import sys
import tarfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from beit_adapt.cli import COMMANDS, run_command
from beit_adapt.errors import Stopped, UserError
from beit_adapt.processes import kill_family
from beit_adapt.training.loop import Trainer

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
PATIENCE = 600  # seconds; it only catches a hang, so a slow, busy machine must stay well within it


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


def joined(state, ending=""):
    return torch.cat(
        [value.flatten() for name, value in state.items() if name.endswith(ending) and value.is_floating_point()]
    )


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


def write_cityscapes(root):
    for seed, split in enumerate(["train", "val", "val", "test"]):
        ids = np.random.default_rng(seed).integers(0, 4 if split == "test" else 30, (6, 12), dtype=np.uint8)
        stem = f"{split}/town/town_00000{seed}_000019"
        save(noise(6, 12, seed).repeat(8, 0).repeat(8, 1), root / f"leftImg8bit/{stem}_leftImg8bit.png")
        save(ids.repeat(8, 0).repeat(8, 1), root / f"gtFine/{stem}_gtFine_labelIds.png")
    return root


def png(shade):
    encoded = io.BytesIO()
    Image.new("L", (8, 8), shade).save(encoded, "PNG")
    return encoded.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def labelled(numbers):
    return {
        f"{n}.{ending}": content for n in numbers for ending, content in (("png", png(n)), ("cls", b"%d" % (n % 2)))
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launched(*commands, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    processes = [psutil.Popen(words(*command), env=environment | variables, cwd=ROOT) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            if process.is_running():
                kill_family(process.pid)


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_until(step, monkeypatch, *arguments, number=signal.SIGTERM, message=None):
    """Sends this process a real signal during the given step."""
    take_step = Trainer.take_step

    def signalling(trainer, *rest):
        if trainer.step + 1 == step:
            os.kill(os.getpid(), number)
        take_step(trainer, *rest)

    with (
        monkeypatch.context() as patch,
        pytest.raises(Stopped, match=message or f"Stopped at step {step}, which was saved"),
    ):
        patch.setattr(Trainer, "take_step", signalling)
        cli(*arguments)


@contextmanager
def served(folder):
    """The URL of a folder, on a server of the test's own."""
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Payload:
    """Unpickling this creates a file."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")
