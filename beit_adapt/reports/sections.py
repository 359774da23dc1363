"""A report's sections. Each shows whatever the records hold for it, side by side."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from beit_adapt.console import percent
from beit_adapt.pictures import colour_of, sheet_classes
from beit_adapt.reports.charts import histogram, line_chart
from beit_adapt.reports.page import Cell, Picture, Section, Table
from beit_adapt.reports.record import Record

Records = Sequence[Record]
SHEETS = {
    "reconstructions.png": "Reconstructions",
    "filling_in.png": "Masked patches, filled in",
    "strips.png": "Images, labels and predictions",
}
BY_CLASS = {"iou": "IoU by class", "pseudo_label_shares": "Each class's share of the pseudo-labels"}


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _shown(value: Any) -> str:
    return percent(value) if value is None or isinstance(value, float) else str(value)


def figures(records: Records) -> Section:
    plain = [
        {name: _shown(value) for name, value in record.results.items() if not isinstance(value, dict | list)}
        for record in records
    ]
    rows = [[name, *(values.get(name, "") for values in plain)] for name in _union(plain)]
    return Section("Results", [Table("", ["figure", *(record.name for record in records)], rows)])


def _series(lines: Iterable[tuple[int, dict[str, Any]]]) -> dict[str, list[tuple[int, float]]]:
    """A value that was not finite is logged as None, and leaves a gap."""
    series = defaultdict(list)
    for step, values in lines:
        for name, value in values.items():
            if value is None or isinstance(value, float):
                series[name].append((step, value))
    return {
        name: [(step, math.nan if value is None else value) for step, value in points]
        for name, points in series.items()
        if any(value is not None for _, value in points)
    }


def _logged_series(log: list[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Of the whole numbers, only skipped steps make a curve, and only where there are some."""
    skipped = [(line["step"], line["skipped_steps"]) for line in log if "skipped_steps" in line]
    series = _series((line["step"], line) for line in log)
    return series | {"skipped_steps": skipped} if any(count for _, count in skipped) else series


def curves(records: Records) -> Section:
    series = {record.name: _logged_series(record.log) for record in records}
    charts = [
        line_chart(name, {run: found.get(name, []) for run, found in series.items()}, xlabel="step")
        for name in sorted(_union(series.values()), key=lambda name: name not in ("loss", "skipped_steps"))
        if any(len(found.get(name, [])) > 1 for found in series.values())
    ]
    for record in records:
        for key, caption in BY_CLASS.items():
            lines = [(line["step"], line[key]) for line in record.log if isinstance(line.get(key), dict)]
            if lines[1:]:
                found, scale = _series(lines), "linear" if key == "iou" else "log"
                classes = {name: found.get(name, []) for name in lines[0][1]}
                charts.append(line_chart(record.titled(caption), classes, xlabel="step", yscale=scale))
    return Section("Curves", pictures=charts)


def _confusion(record: Record) -> Table:
    names, rows = list(record.results["iou"]), []
    for name, counts in zip(names, record.results["confusion"], strict=True):
        total = max(1, sum(counts))
        shares = (count / total for count in counts)
        rows.append([name, *(Cell(f"{100 * share:.0f}", shade=share) if share >= 0.005 else "" for share in shares)])
    return Table(record.titled("Confusion, in % of each true class"), ["true \\ predicted", *names], rows, matrix=True)


def classes(records: Records) -> Section:
    scored = [record for record in records if "confusion" in record.results]
    ious = [record.results["iou"] for record in scored]
    rows = [
        [
            Cell(name, swatch=colour_of(index)),
            *(Cell(percent(iou[name]), bar=(iou[name] or 0) / 100) if name in iou else "" for iou in ious),
        ]
        for index, name in enumerate(_union(ious))
    ]
    return Section("Classes", [Table("IoU", ["class", *(run.name for run in scored)], rows), *map(_confusion, scored)])


def _open_set_tables(record: Record) -> list[Table]:
    results, keys = record.results, ("images", "unknown", "acc", "auroc", "fpr95")
    subsets = [
        [subset, entry.replace("_", " "), *(_shown(found[key]) for key in keys)]
        for entry in ("adapted", "source_only")
        if entry in results
        for subset, found in [("all", results[entry]), *results[entry]["subsets"].items()]
    ]
    scores = [[name, *(_shown(found[key]) for key in keys[-2:])] for name, found in results.get("scores", {}).items()]
    figure_names = ["ACC", "AUROC", "FPR at 95% TPR"]
    return [
        Table(record.titled("By subset"), ["subset", "model", "images", "unknown", *figure_names], subsets),
        Table(record.titled("Unknown scores"), ["score", *figure_names[1:]], scores),
    ]


def open_set(records: Records) -> Section:
    scored = [record for record in records if "curves" in record.results]
    plots = {record.titled(name): found for record in scored for name, found in record.results["curves"].items()}
    charts = [
        histogram(name, plot["edges"], plot["counts"], xlabel="unknown score", ylabel="% of the group")
        for name, plot in plots.items()
    ]
    if rocs := {name: plot["roc"] for name, plot in plots.items() if "roc" in plot}:
        charts.insert(0, line_chart("ROC", rocs, xlabel="% of known images flagged", ylabel="% of unknown ones"))
    return Section("Open set", [table for record in scored for table in _open_set_tables(record)], charts)


def sheet(caption: str, path: Path) -> Picture:
    legend = [(name, colour_of(index)) for index, name in enumerate(sheet_classes(path)) if name]
    return Picture(caption, path.read_bytes(), "image/png", legend)


def sheets(records: Records) -> Section:
    files = ((record.titled(caption), record.folder / name) for record in records for name, caption in SHEETS.items())
    return Section("Pictures", pictures=[sheet(caption, path) for caption, path in files if path.exists()])


def settings(records: Records) -> Section:
    """Of several runs, only those that differ."""
    runs = [record for record in records if record.settings]
    rows = [[key, *(str(run.settings.get(key, "")) for run in runs)] for key in _union(run.settings for run in runs)]
    table = Table("", ["setting", *(run.name for run in runs)], rows)
    if runs[1:]:
        return Section("Settings that differ", [table._replace(rows=[row for row in rows if len(set(row[1:])) > 1])])
    return Section("Settings", [table], folded=True)


SECTIONS = figures, open_set, curves, classes, sheets, settings
