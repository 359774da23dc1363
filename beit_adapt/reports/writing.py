"""Writing one folder's report, and `beit-adapt compare`."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.publishing import write_json
from beit_adapt.reports.page import write_page
from beit_adapt.reports.record import read_records
from beit_adapt.reports.sections import SECTIONS
from beit_adapt.run_layout import REPORT_FILE, RESULTS_FILE
from beit_adapt.settings import CompareSettings
from beit_adapt.signing import signed
from beit_adapt.training.run_folder import stored_results


def _write(path: Path, title: str, folders: Sequence[Path], status: str = "", live: bool = False) -> None:
    records = read_records(folders)
    note = f"{status} Written on {datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}."
    write_page(path, title, note, [section(records) for section in SECTIONS], live)


def write_report(folder: Path, status: str = "", live: bool = False) -> None:
    _write(folder / REPORT_FILE, folder.name, [folder], status, live)


def keep_other_results(folder: Path, own_key: str, *other_outputs: str) -> None:
    """A command replaces its own earlier results, which it knows by this key, and no other's."""
    if (results := stored_results(folder)) and own_key not in results:
        raise UserError(f"--out: {folder} holds results of another kind, which would be lost. Choose another folder.")
    if not results and (theirs := [name for name in (REPORT_FILE, *other_outputs) if (folder / name).exists()]):
        raise UserError(f"--out: {folder / theirs[0]} would be lost. Move it, or choose another folder.")


def write_results(folder: Path, results: dict[str, Any]) -> None:
    """For commands that only evaluate."""
    write_json(folder / RESULTS_FILE, results)
    write_report(folder)
    say(f"The report is {folder / REPORT_FILE}.")


def compare(settings: CompareSettings) -> None:
    with signed(settings.out / "comparison.html") as path:
        _write(path, f"{len(set(map(Path.resolve, settings.runs)))} runs compared", settings.runs)
    say(f"Wrote {path}.")
