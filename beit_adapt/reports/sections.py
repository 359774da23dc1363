"""A report's sections. Each shows whatever the records hold for it, side by side."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from pathlib import Path
from typing import Any

from beit_adapt.console import percent, with_interval
from beit_adapt.pictures import colour_of, sheet_classes
from beit_adapt.reports.charts import histogram, line_chart
from beit_adapt.reports.page import Cell, Picture, Section, Table
from beit_adapt.reports.record import Record

Records = Sequence[Record]
SHEETS = {
    "reconstructions.png": "Reconstructions",
    "filling_in.png": "Masked patches, filled in",
    "strips.png": "Images, labels and predictions",
    "along_the_score.png": "Images by their unknown score, from the most familiar to the least",
}
BY_CLASS = {"iou": "IoU by class", "pseudo_label_shares": "Each class's share of the pseudo-labels"}
MAX_CLASS_LINES, CLASSES_PICKED = 20, 10
CHECKSUM_DIGITS = 8


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _shown(value: Any) -> str:
    return percent(value) if value is None or isinstance(value, float) else str(value)


def figures(records: Records) -> Section:
    plain = [
        {name: _shown(value) for name, value in record.results.items() if not isinstance(value, dict | list)}
        for record in records
    ]
    rows = [
        [name, *(values.get(name, "")[: CHECKSUM_DIGITS if name == "weights" else None] for values in plain)]
        for name in _union(plain)
    ]
    return Section("Results", [Table("", ["figure", *(record.name for record in records)], rows)])


def _remarks_on(record: Record) -> Iterator[str]:
    yield from record.results.get("remarks", ())
    if adaptation := record.results.get("adaptation"):
        if adaptation["used"]:
            yield f"Adaptation changed {adaptation['changed']:,} predictions."
        else:
            yield f"Adaptation was not used, because {adaptation['reason']}."
    if collapsed := next((line.get("collapsed") for line in reversed(record.log) if "loss" in line), None):
        yield f"These classes have collapsed in the pseudo-labels: {', '.join(collapsed)}."


def remarks(records: Records) -> Section:
    rows = [[record.titled(remark)] for record in records for remark in _remarks_on(record)]
    return Section("Remarks", [Table("", [], rows)])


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


def _fall(points: list[tuple[int, float]]) -> float:
    """The share of its peak that a curve has lost."""
    values = [value for _, value in points if math.isfinite(value)]
    return 1 - values[-1] / max(values) if any(values) else 0.0


def _class_chart(caption: str, lines: list[tuple[int, dict[str, Any]]], scale: str) -> Picture:
    found = _series(lines)
    classes = {name: found.get(name, []) for name in lines[0][1]}
    if len(classes) > MAX_CLASS_LINES:  # the others stay as empty lines, so that each class keeps its colour
        picked = nlargest(CLASSES_PICKED, classes, key=lambda name: _fall(classes[name]))
        classes = {name: points if name in picked else [] for name, points in classes.items()}
        caption += f": the {CLASSES_PICKED} that fell most"
    return line_chart(caption, classes, xlabel="step", yscale=scale)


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
                charts.append(_class_chart(record.titled(caption), lines, "linear" if key == "iou" else "log"))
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
    results, keys = record.results, ("acc", "auroc", "fpr95")
    subsets = [
        [subset, entry.replace("_", " "), str(found["images"]), str(found["unknown"])]
        + [with_interval(found, key) for key in keys]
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


def _open_set_classes(record: Record) -> Table:
    results = record.results
    columns = {"predicted": {str(number): str(images) for number, images in enumerate(results.get("predicted", ()))}}
    for entry in ("adapted", "source_only"):
        accuracies = results.get(entry, {}).get("class_acc", {})
        columns[f"ACC, {entry.replace('_', ' ')}"] = {number: percent(acc) for number, acc in accuracies.items()}
    columns = {heading: cells for heading, cells in columns.items() if cells}
    names = {str(number): name for number, name in enumerate(results["class_names"])}
    rows = [
        [names.get(number, number), *(cells.get(number, "") for cells in columns.values())]
        for number in _union(columns.values())
    ]
    return Table(record.name, ["class", *columns], rows)


def by_class(records: Records) -> Section:
    tables = [_open_set_classes(record) for record in records if "curves" in record.results]
    return Section("By class", tables, folded=any(len(table.rows) > MAX_CLASS_LINES for table in tables))


def open_set(records: Records) -> Section:
    """Of several runs, only the score that each submitted is drawn."""
    scored = [record for record in records if "curves" in record.results]
    plots = {
        record.titled(name): found
        for record in scored
        for name, found in record.results["curves"].items()
        if len(scored) == 1 or name == record.results.get("score", name)
    }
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


SECTIONS = figures, remarks, open_set, by_class, curves, classes, sheets, settings
