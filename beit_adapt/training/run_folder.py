"""The run folder: whose it is, which settings it was started with, and its log."""

import fcntl
import json
from dataclasses import asdict
from typing import IO, Any

import yaml

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.files import published
from beit_adapt.training.settings import FREE_SETTINGS, RunSettings
from beit_adapt.training.states import States


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


class RunFolder:
    """Only the first rank writes."""

    def __init__(self, settings: RunSettings) -> None:
        self.path = settings.out
        self.settings: dict[str, Any] = json.loads(json.dumps(asdict(settings), default=str))
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.model, self.results = self.path / "model", self.path / "results.json"
        self.states = States(self.path / "state")
        self.lock: IO[str] | None = None

    def check(self) -> None:
        """Refuse a folder that holds something else, or progress made under other settings."""
        if not self.config.exists():
            if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UserError(f"--out: {self.path} holds files that are not a run's. Choose another folder.")
        elif self.states.steps() or self.model.exists():
            before, now = _flatten(yaml.safe_load(self.config.read_bytes())), _flatten(self.settings)
            # A setting that the earlier start did not know came with a later release.
            changed = [key for key in before if key not in FREE_SETTINGS and before[key] != now.get(key)]
            if changed:
                lines = "".join(f"\n  {key}: {before[key]} then, {now.get(key)} now" for key in changed)
                raise UserError(
                    f"{self.path} holds a run with other settings:{lines}\n"
                    f"Choose another --out, or continue that run with --config {self.config}."
                )

    def claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock = (self.path / ".lock").open("w")
        try:
            # Unlike flock, this is not inherited by loader processes, which may outlive a killed trainer.
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --out.") from None
        self.check()
        with published(self.config) as draft:
            draft.write_text(yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
        self.states.folder.mkdir(exist_ok=True)

    def close(self) -> None:
        if self.lock:
            self.lock.close()

    def rewind(self) -> int | None:
        """The step to resume from. Log lines after it go, since those steps will be taken again."""
        step = self.states.newest_whole()
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        with published(self.metrics) as draft:
            whole = (line for line in lines if line.endswith("}\n") and line.count('"step"') == 1)
            draft.write_text("".join(line for line in whole if json.loads(line)["step"] <= (step or 0)))
        return step

    def log(self, step: int, values: dict[str, Any]) -> None:
        try:
            with self.metrics.open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
        except OSError as error:
            say(f"Could not log step {step} ({error}).")
