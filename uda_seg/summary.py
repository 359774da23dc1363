"""`beit-adapt summarize`: several runs as mean and spread per class."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from beit_adapt.console import percent, show_table
from beit_adapt.errors import UserError
from beit_adapt.files import read_json, write_json
from uda_seg.settings import SummarySettings


def _read_results(run: Path) -> dict[str, Any]:
    path = run if run.is_file() else run / "results.json"
    if not path.exists() or "iou" not in (results := read_json(path)):
        raise UserError(f"{run} has no segmentation results. Finish it with --val, or give the --out of `evaluate`.")
    return results


def _spread(values: list[float | None]) -> dict[str, Any]:
    defined = [value for value in values if value is not None]
    return {
        "mean": fmean(defined) if defined else None,
        "std": stdev(defined) if defined[1:] else None,
        "runs": len(defined),
    }


def run(settings: SummarySettings) -> None:
    runs = list(dict.fromkeys(settings.runs))  # one that is named twice would shrink the spread
    results = [_read_results(run) for run in runs]
    protocols = [(result["split"], result["class_set"], list(result["iou"])) for result in results]
    for run, protocol in zip(runs, protocols, strict=True):
        if protocol != protocols[0]:
            raise UserError(f"{run} and {runs[0]} were scored on different images or classes.")
    split, class_set, names = protocols[0]
    classes = {name: _spread([result["iou"][name] for result in results]) for name in names}
    overall = _spread([result["miou"] for result in results])
    rows = [
        [name, percent(row["mean"]), percent(row["std"]), str(row["runs"])]
        for name, row in [*classes.items(), ("mIoU", overall)]
    ]
    show_table(f"{split}, {class_set}", ["class", "mean", "sample std", "runs"], rows)
    if settings.out is not None:
        write_json(
            settings.out / "summary.json", {"split": split, "class_set": class_set, "miou": overall, "iou": classes}
        )
