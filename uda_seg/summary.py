"""`beit-adapt summarize`: several runs as mean and spread per class."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from beit_adapt.console import percent, say, show_table
from beit_adapt.errors import UserError, some
from beit_adapt.files import read_json
from beit_adapt.publishing import write_json
from beit_adapt.run_layout import RESULTS_FILE, STATES_FOLDER
from beit_adapt.signing import signed
from beit_adapt.training.run_folder import stored_settings
from beit_adapt.training.settings import FREE_SETTINGS
from uda_seg.settings import SummarySettings

MEANS = {"miou": "mIoU", "miou_16": "mIoU over SYNTHIA's 16"}
# A cluster may hold the data elsewhere, so only their last parts are compared.
PATH_SETTINGS = ("source", "target", "classes")


def _read_results(run: Path) -> dict[str, Any]:
    """With `recipe`, the settings that the model was trained with, and `path`."""
    path = run if run.is_file() else run / RESULTS_FILE
    if not path.exists() or "iou" not in (results := read_json(path)):
        raise UserError(f"{run} has no segmentation results. Finish it with --val, or give the --out of `evaluate`.")
    return {"recipe": stored_settings(path.parent), "path": run} | results


def _scored_on(results: dict[str, Any]) -> tuple[str, int, str, list[str]]:
    return results["split"], results["images"], results["class_set"], list(results["iou"])


def _require_one_protocol(results: list[dict[str, Any]]) -> None:
    first = results[0]["path"]
    for result in results:
        run = result["path"]
        if _scored_on(result) != _scored_on(results[0]):
            raise UserError(f"{run} and {first} were scored on different images or classes.")
        if keys := [key for key in ("size", "inference") if result.get(key) != results[0].get(key)]:
            raise UserError(f"{run} and {first} were scored with different --{' and --'.join(keys)}.")


def _each_model_once(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One that is named twice, or beside its own evaluation, would shrink the spread."""
    firsts: dict[object, dict[str, Any]] = {}
    for result in results:
        first = firsts.setdefault(result.get("weights", result["path"]), result)
        if first["miou"] != result["miou"]:
            both = f"{first['path']} and {result['path']}"
            raise UserError(f"{both} are different scores of one model, not two seeds. Leave one out.")
    return list(firsts.values())


def _require_separate_runs(results: list[dict[str, Any]]) -> None:
    seen: dict[Path, Path] = {}
    for result in results:
        state = result["recipe"].get("branch_from")
        origin = (Path(state).parent if state else result["path"] / STATES_FOLDER).resolve()
        if (first := seen.setdefault(origin, result["path"])) != result["path"]:
            raise UserError(f"{first} and {result['path']} began as one run, so they are not two seeds.")


def _require_one_recipe(results: list[dict[str, Any]]) -> None:
    recipes = {result["path"]: result["recipe"] for result in results if result["recipe"]}
    if results[1:] and (unknown := [result["path"] for result in results if not result["recipe"]]):
        say(f"The recipes behind {some(unknown)} are not known, so check that they are the same.")
    for recipe in recipes.values():
        recipe |= {key: Path(recipe[key]).name for key in PATH_SETTINGS if recipe.get(key)}
    for (first, ours), (second, theirs) in pairwise(recipes.items()):
        differing = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
        if keys := sorted(differing - FREE_SETTINGS - {"train.seed", "backbone", "branch_from"}):
            raise UserError(
                f"{first} and {second} differ in {some(keys)}, so they are not seeds of one recipe. To see them side "
                "by side, use `beit-adapt compare`."
            )
        if "backbone" in differing:  # each seed may have been pretrained on its own
            say(f"{first} and {second} start from different backbones.")


def _spread(values: list[float | None]) -> dict[str, Any]:
    defined = [value for value in values if value is not None]
    return {
        "mean": fmean(defined) if defined else None,
        "std": stdev(defined) if defined[1:] else None,
        "runs": len(defined),
    }


def run(settings: SummarySettings) -> None:
    results = [_read_results(run) for run in settings.runs]
    _require_one_protocol(results)
    results = _each_model_once(results)
    _require_separate_runs(results)
    _require_one_recipe(results)
    split, _, class_set, names = _scored_on(results[0])
    classes = {name: _spread([result["iou"][name] for result in results]) for name in names}
    means = {key: _spread([result[key] for result in results]) for key in MEANS if key in results[0]}
    rows = [
        [name, percent(row["mean"]), percent(row["std"]), str(row["runs"])]
        for name, row in [*classes.items(), *((MEANS[key], row) for key, row in means.items())]
    ]
    show_table(f"{split}, {class_set}", ["class", "mean", "sample std", "runs"], rows)
    if settings.out is not None:
        with signed(settings.out / "summary.json") as path:
            write_json(path, {"split": split, "class_set": class_set, **means, "iou": classes})
