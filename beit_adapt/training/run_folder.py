"""The run folder: whose it is, and which settings it was started with."""

import json
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.files import read_json
from beit_adapt.models.folder import WEIGHTS_FILE, read_folder
from beit_adapt.publishing import published, write_json
from beit_adapt.run_layout import MODEL_FOLDER, RESULTS_FILE, RUN_RECORD_FILE, SETTINGS_FILE, STATES_FOLDER
from beit_adapt.training.fingerprints import fingerprint
from beit_adapt.training.metrics_log import METRICS_FILE, MetricsLog, flatten
from beit_adapt.training.ownership import Ownership
from beit_adapt.training.settings import BRANCH_SETTINGS, FREE_SETTINGS, RunSettings
from beit_adapt.training.states import States

FINGERPRINTS_FILE = ".fingerprints.json"


def _record_of(run: Path) -> Path:
    return record if (record := run / RUN_RECORD_FILE).exists() else run / SETTINGS_FILE  # a copy may lack hidden files


def stored_settings(run: Path) -> dict[str, Any]:
    """Those that it ran with, by dotted name. Empty for a folder that is no run."""
    if not (record := _record_of(run)).is_file():
        return {}
    with suppress(yaml.YAMLError):
        if isinstance(settings := yaml.safe_load(record.read_bytes()), dict):
            return flatten(settings)
    raise UserError(f"{record} does not hold a run's settings as valid YAML.")


def stored_results(folder: Path) -> dict[str, Any]:
    results = read_json(folder / RESULTS_FILE) if (folder / RESULTS_FILE).is_file() else None
    return results if isinstance(results, dict) else {}


def run_of(model: Path) -> Path:
    return real.parent if (real := model.resolve()).name == MODEL_FOLDER else model


def _paths_in(settings: dict[str, Any]) -> dict[str, Path]:
    return {key: Path(value) for key, value in settings.items() if isinstance(value, str) and value.startswith("/")}


def _links_followed(settings: dict[str, Any]) -> dict[str, Any]:
    """So that another name for the same data is no change, and a link that now points elsewhere is one."""
    return settings | {key: str(path.resolve()) for key, path in _paths_in(settings).items()}


class RunFolder:
    """Only the first rank writes."""

    def __init__(self, settings: RunSettings) -> None:
        self.path = settings.out
        self.settings: dict[str, Any] = json.loads(json.dumps(asdict(settings), default=str))
        self.config, self.results = self.path / SETTINGS_FILE, self.path / RESULTS_FILE
        self.model = self.path / MODEL_FOLDER
        self.states, self.log = States(self.path / STATES_FOLDER), MetricsLog(self.path)
        self.record = self.path / RUN_RECORD_FILE
        self.ownership, self.branch_from = Ownership(self.path), settings.branch_from

    def _fingerprints(self) -> dict[str, str]:
        return {key: fingerprint(path) for key, path in _paths_in(self.settings).items() if key not in FREE_SETTINGS}

    def _moved(self, run: Path, before: dict[str, Any]) -> set[str]:
        """Inputs that are gone from their old place and look the same in the new one, as on a job's scratch disk."""
        gone = {key for key, path in _paths_in(before).items() if not os.path.lexists(path)}
        if not (gone and States(run / STATES_FOLDER).steps() and (run / FINGERPRINTS_FILE).exists()):
            return set()
        earlier = read_json(run / FINGERPRINTS_FILE)
        return {key for key, mark in self._fingerprints().items() if key in gone and earlier.get(key) == mark}

    def _changes_since(self, run: Path, also_free: Iterable[str] = ()) -> str:
        """A line for each. A setting that `run` did not know came with a later release."""
        before, now = map(_links_followed, (stored_settings(run), flatten(self.settings)))
        free = FREE_SETTINGS.union(also_free, self._moved(run, before))
        changed = [key for key in before if key not in free and before[key] != now.get(key)]
        return "".join(f"\n  {key}: {before[key]} then, {now.get(key)} now" for key in changed)

    def _has_progress(self) -> bool:
        return bool(self.states.steps()) or (self.model / WEIGHTS_FILE).exists()

    def _branch_point(self) -> tuple[States, int] | None:
        """Once a branch has a state of its own, the one that it began with may go."""
        if (state := self.branch_from) is None or self._has_progress():
            return None
        states, run = States(state.parent), state.parent.parent
        step = next((step for step in states.steps() if states.path(step) == state), None)
        if step is None or not _record_of(run).exists():
            raise UserError(f"--branch_from: {state} is not a run's state. Give one such as RUN/state/step-000005000.")
        if not states.is_whole(step):
            raise UserError(f"--branch_from: {state} is damaged. Choose another state.")
        if changes := self._changes_since(run, ("branch_from", *BRANCH_SETTINGS)):
            raise UserError(
                f"--branch_from: {run} has other settings:{changes}\n"
                "A branch may change only the learning rates, the clipping, the precision and the seed."
            )
        return states, step

    def _require_own_folder(self) -> None:
        """Refuse a folder that holds something else, or progress made under other settings."""
        record = _record_of(self.path)
        if record.exists() and self._has_progress():
            if changes := self._changes_since(self.path):
                raise UserError(
                    f"{self.path} holds a run with other settings:{changes}\n"
                    f"Choose another --out, or continue that run with --config {record} --out {self.path}."
                )
        elif not self.record.exists() and any(self.path.glob("[!.]*")):
            raise UserError(f"--out: {self.path} holds files that are not a run's. Choose another folder.")

    def check(self) -> None:
        """Refuses early what `claim` would, and writes nothing."""
        self._require_own_folder()
        self._branch_point()

    def _copy(self, states: States, step: int) -> None:
        """The state goes last, since it marks the branch as begun."""
        say(f"Branching from {states.path(step)}.")
        with suppress(FileNotFoundError):
            shutil.copyfile(states.folder.parent / METRICS_FILE, self.log.path)
        with published(self.states.path(step)) as draft:
            shutil.copytree(states.path(step), draft, copy_function=shutil.copyfile)

    def claim(self, data_identity: str) -> int | None:
        """Returns the step to resume from."""
        self.ownership.lock()
        self._require_own_folder()
        states, step = self._branch_point() or (self.states, self.states.newest_whole())
        if step is not None and states.data_identity(step) != data_identity:
            raise UserError(
                f"The training data has changed since {states.folder.parent} was saved: images were added, removed or "
                "renamed, or a mask, the class file or the tokenizer was changed. Put it back, or choose another --out."
            )
        self.ownership.sign()
        for path, settings in ((self.record, _links_followed(self.settings)), (self.config, self.settings)):
            with published(path) as draft:
                draft.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
        write_json(self.path / FINGERPRINTS_FILE, self._fingerprints())
        self.states.folder.mkdir(exist_ok=True)
        if step is not None and states is not self.states:
            self._copy(states, step)
        if step is not None or not self.model.exists():  # a finished run whose states were deleted keeps its log
            self.log.rewind(step or 0)
        if step is None and not self.model.exists():
            self.results.unlink(missing_ok=True)
        return step

    def close(self) -> None:
        self.ownership.close()

    def holds(self, model: Any) -> bool:
        """A model folder with other weights or a cut file, as after a broken copy, is set aside."""
        if not self.model.exists():
            return False
        with suppress(UserError, FileNotFoundError, KeyError):
            stored, weights = read_folder(self.model, type(model.config))[1], model.state_dict()
            if all(torch.equal(stored[name], tensor.cpu()) for name, tensor in weights.items()):
                return True
        aside = self.model.rename(self.path / f"model-set-aside-{time.time_ns()}")
        say(f"{self.model} was damaged or held other weights. It was moved to {aside}, and is written anew.")
        return False

    def results_of(self, weights: str) -> dict[str, Any]:
        """Scores that these weights earned earlier. A finished run keeps them when it is run again without --val."""
        stored = stored_results(self.path)
        return stored if stored.get("weights") == weights and "split" in stored and not self.settings["val"] else {}
