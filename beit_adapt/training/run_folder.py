"""The run folder: whose it is, and which settings it was started with."""

import fcntl
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import yaml

from beit_adapt.errors import UserError
from beit_adapt.files import RUN_RECORD_FILE, published, read_json, write_json
from beit_adapt.models.folder import WEIGHTS_FILE
from beit_adapt.training.fingerprints import fingerprint
from beit_adapt.training.metrics_log import MetricsLog, flatten
from beit_adapt.training.settings import FREE_SETTINGS, RunSettings
from beit_adapt.training.states import States

CONFIG_FILE = "config.yaml"
RESULTS_FILE = "results.json"
FINGERPRINTS_FILE = ".fingerprints.json"


def _record_of(run: Path) -> Path:
    return record if (record := run / RUN_RECORD_FILE).exists() else run / CONFIG_FILE  # a copy may lack hidden files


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
    return real.parent if (real := model.resolve()).name == "model" else model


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
        self.config, self.model, self.results = self.path / CONFIG_FILE, self.path / "model", self.path / RESULTS_FILE
        self.states, self.log = States(self.path / "state"), MetricsLog(self.path)
        self.record = self.path / RUN_RECORD_FILE
        self.lock: IO[str] | None = None

    def _fingerprints(self) -> dict[str, str]:
        return {key: fingerprint(path) for key, path in _paths_in(self.settings).items() if key not in FREE_SETTINGS}

    def _moved(self, before: dict[str, Any]) -> set[str]:
        """Inputs that are gone from their old place and look the same in the new one, as on a job's scratch disk."""
        gone = {key for key, path in _paths_in(before).items() if not os.path.lexists(path)}
        if not (gone and self.states.steps() and (self.path / FINGERPRINTS_FILE).exists()):
            return set()
        earlier = read_json(self.path / FINGERPRINTS_FILE)
        return {key for key, mark in self._fingerprints().items() if key in gone and earlier.get(key) == mark}

    def check(self) -> None:
        """Refuse a folder that holds something else, or progress made under other settings."""
        record = _record_of(self.path)
        if record.exists() and (self.states.steps() or (self.model / WEIGHTS_FILE).exists()):
            before, now = map(_links_followed, (stored_settings(self.path), flatten(self.settings)))
            free = FREE_SETTINGS | self._moved(before)
            # A setting that the earlier start did not know came with a later release.
            if changed := [key for key in before if key not in free and before[key] != now.get(key)]:
                lines = "".join(f"\n  {key}: {before[key]} then, {now.get(key)} now" for key in changed)
                raise UserError(
                    f"{self.path} holds a run with other settings:{lines}\n"
                    f"Choose another --out, or continue that run with --config {record} --out {self.path}."
                )
        elif not self.record.exists() and any(self.path.glob("[!.]*")):
            raise UserError(f"--out: {self.path} holds files that are not a run's. Choose another folder.")

    def _lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock = (self.path / ".lock").open("w")
        try:
            # Unlike flock, this is not inherited by loader processes, which may outlive a killed trainer.
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"--out: {self.path} cannot be locked ({error}). Choose a disk that has locks.") from None

    def claim(self, data_identity: str) -> int | None:
        """Returns the step to resume from."""
        self._lock()
        self.check()
        step = self.states.newest_whole()
        if step is not None and self.states.data_identity(step) != data_identity:
            raise UserError(
                f"The training data has changed since {self.path} was saved: images were added, removed or "
                "renamed, or a mask, the class file or the tokenizer was changed. Put it back, or choose another --out."
            )
        for path, settings in ((self.record, _links_followed(self.settings)), (self.config, self.settings)):
            with published(path) as draft:
                draft.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
        write_json(self.path / FINGERPRINTS_FILE, self._fingerprints())
        self.states.folder.mkdir(exist_ok=True)
        if step is not None or not self.model.exists():  # a finished run whose states were deleted keeps its log
            self.log.rewind(step or 0)
        if step is None and not self.model.exists():
            self.results.unlink(missing_ok=True)
        return step

    def close(self) -> None:
        if self.lock:
            self.lock.close()

    def results_of(self, weights: str) -> dict[str, Any]:
        """Scores that these weights earned earlier. A finished run keeps them when it is run again without --val."""
        stored = stored_results(self.path)
        return stored if stored.get("weights") == weights and "split" in stored and not self.settings["val"] else {}
