"""What a report is made of: the files that a run, `evaluate` or `visda` left in its folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import unique_everseen

from beit_adapt.errors import UserError
from beit_adapt.run_layout import RESULTS_FILE, SETTINGS_FILE
from beit_adapt.training.metrics_log import METRICS_FILE, is_evaluation, read_log
from beit_adapt.training.run_folder import stored_results, stored_settings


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
    if not ((folder / SETTINGS_FILE).is_file() or (folder / RESULTS_FILE).is_file()):
        raise UserError(f"{folder} is not a run, nor the --out of `evaluate` or `visda`.")
    log = read_log(folder / METRICS_FILE)
    latest: dict[str, Any] = next(filter(is_evaluation, reversed(log)), {})
    final = stored_results(folder) or latest
    same_split = [line for line in log if line.get("split") in (None, final.get("split"))]  # --val may have changed
    once_each = {(line["step"], is_evaluation(line)): line for line in same_split}  # a step may be scored again
    return Record(name, folder, stored_settings(folder), list(once_each.values()), final)


def short_names(paths: Sequence[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    return [str(path.absolute().relative_to(shared)) for path in paths]


def read_records(folders: Sequence[Path]) -> list[Record]:
    folders = list(unique_everseen(folders, Path.resolve))
    return list(map(_read, short_names(folders) if folders[1:] else [""], folders))
