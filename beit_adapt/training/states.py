"""Resume states: published whole or not at all, checked when read, and pruned."""

import errno
import os
import shutil
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from beit_adapt.console import say
from beit_adapt.digests import checksum
from beit_adapt.errors import UserError
from beit_adapt.files import read_json, require_version
from beit_adapt.models.checkpoints import read_tensors
from beit_adapt.models.folder import write_tensors
from beit_adapt.publishing import published, write_json

FORMAT_VERSION = 1
MANIFEST_FILE = "state.json"
TENSORS_FILE = "state.safetensors"
NO_ROOM = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)  # safetensors passes on the words alone


class State(NamedTuple):
    step: int
    data_identity: str
    parts: dict[str, dict[str, Tensor]]


class States:
    def __init__(self, folder: Path) -> None:
        self.folder, self.may_make_room = folder, True

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}"

    def steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self.folder.glob("step-" + "[0-9]" * 9))

    def _write(self, state: State) -> None:
        tensors = {f"{part}/{name}": tensor for part, named in state.parts.items() for name, tensor in named.items()}
        with published(self.path(state.step)) as draft:
            draft.mkdir()
            write_tensors(draft / TENSORS_FILE, tensors)
            manifest = {"step": state.step, "data": state.data_identity, "sha256": checksum(draft / TENSORS_FILE)}
            write_json(draft / MANIFEST_FILE, {"format_version": FORMAT_VERSION, **manifest})

    def save(self, state: State) -> bool:
        """A failure is reported. On a full disk, the state before the newest makes room."""
        try:
            self._write(state)
        except OSError as error:
            steps = self.steps()
            if self.may_make_room and len(steps) > 1 and any(words in str(error) for words in NO_ROOM):
                say(f"The disk is full, so the state of step {steps[-2]} makes room for that of step {state.step}.")
                self._delete(steps[-2])
                self.may_make_room = False  # if that does not help, something else is filling the disk
                return self.save(state)
            earlier = f"step {steps[-1]}" if steps else "the beginning"
            say(f"Could not save step {state.step} ({error}). A restart would fall back to {earlier}.")
            return False
        self.may_make_room = True
        return True

    def _delete(self, step: int) -> None:
        """Out of sight first, so that a kill cannot leave half a state under a state's name."""
        shutil.rmtree(self.path(step).rename(self.folder / f".partial-pruned-{step}"), ignore_errors=True)

    def prune(self, newest: int, milestones: int = 0, run_length: int = 1) -> None:
        """A run can diverge long before it fails, so the first state of each of its latest tenths may stay too."""
        steps = self.steps()
        firsts = [next(tenth) for _, tenth in groupby(steps, lambda step: 10 * step // run_length)]
        for step in set(steps[:-newest]) - set(firsts[::-1][:milestones]):
            self._delete(step)

    def is_whole(self, step: int) -> bool:
        path = self.path(step)
        try:
            manifest = read_json(path / MANIFEST_FILE)
            version = manifest["format_version"]
        except (FileNotFoundError, UserError, KeyError, TypeError):
            return False
        require_version(version, FORMAT_VERSION, path)
        tensors = path / TENSORS_FILE
        return manifest.get("step") == step and tensors.exists() and manifest.get("sha256") == checksum(tensors)

    def newest_whole(self) -> int | None:
        """Damaged states after it are set aside, not deleted."""
        for leftover in self.folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)  # NFS keeps a file that another node has open
        steps = self.steps()
        whole = next((step for step in reversed(steps) if self.is_whole(step)), None)
        if steps and whole is None:
            raise UserError(f"Every state in {self.folder} is damaged. Restore one, or delete them to start again.")
        for step in steps:
            if whole is not None and step > whole:
                aside = self.folder / f"damaged-{step:09d}"
                shutil.rmtree(aside, ignore_errors=True)
                self.path(step).rename(aside)
                say(f"The state of step {step} is damaged and was moved to {aside}. Falling back to step {whole}.")
        return whole

    def data_identity(self, step: int) -> str:
        return read_json(self.path(step) / MANIFEST_FILE)["data"]

    def load(self, step: int) -> State:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in read_tensors(self.path(step) / TENSORS_FILE).items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        return State(step, self.data_identity(step), parts)
