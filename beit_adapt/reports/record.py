"""What a report is made of: the files that a run, `evaluate` or `visda` left in its folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from beit_adapt.errors import UserError
from beit_adapt.files import read_json
from beit_adapt.training.metrics_log import METRICS_FILE, read_log
from beit_adapt.training.run_folder import CONFIG_FILE, RESULTS_FILE, stored_settings


class Record(NamedTuple):
    name: str
    """Empty when it is the only one on its page."""
    folder: Path
    settings: dict[str, Any]
    log: list[dict[str, Any]]
    results: dict[str, Any]
    """The final ones or, until then, the latest evaluation's."""

    def titled(self, caption: str) -> str:
        return f"{self.name}: {caption}" if self.name else caption


def _read(name: str, folder: Path) -> Record:
    config, results = folder / CONFIG_FILE, folder / RESULTS_FILE
    if not (config.is_file() or results.is_file()):
        raise UserError(f"{folder} is not a run, nor the --out of `evaluate` or `visda`.")
    log = read_log(folder / METRICS_FILE)
    latest: dict[str, Any] = next((line for line in reversed(log) if "loss" not in line), {})
    settings = stored_settings(config) if config.exists() else {}
    return Record(name, folder, settings, log, read_json(results) if results.exists() else latest)


def read_records(folders: Sequence[Path]) -> list[Record]:
    """Each is named by the part of its path that tells it from the others."""
    folders = list(dict.fromkeys(folders))
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [_read(str(folder.relative_to(shared)) if folders[1:] else "", folder) for folder in folders]
