"""`beit-adapt visda`: from a model or from submission files to the leaderboard's figures."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.class_sets import imagenet_wnids
from beit_adapt.data.spot_check import spot_check
from beit_adapt.errors import UserError, some
from beit_adapt.files import beside
from beit_adapt.hardware import inferring, pick_device
from beit_adapt.models.loading import load_kind
from beit_adapt.models.networks import Classifier
from beit_adapt.reports.writing import keep_other_results, write_results
from beit_adapt.run_layout import RESULTS_FILE
from beit_adapt.signing import require_replaceable, signed
from beit_adapt.training.run_folder import stored_results
from openset_eval.adaptation import adapt
from openset_eval.features import known_head
from openset_eval.folders import contradictions, read_folder
from openset_eval.lists import Targets, plain_path, read_list, require_class_numbers
from openset_eval.metrics import score_curves, score_submission, separation
from openset_eval.overview import SHEET_FILE, TABLE_FILE, draw_along_the_score, write_table
from openset_eval.predictions import predict
from openset_eval.scores import FeatureScores
from openset_eval.settings import VisdaSettings
from openset_eval.source_statistics import source_statistics
from openset_eval.submissions import FILE_NAMES, Submission, read_submission, write_submission
from openset_eval.tables import show_results

IMAGENET_CLASSES = 1000


def _report(
    targets: Targets,
    submissions: dict[str, Submission],
    scores: dict[str, np.ndarray],
    results: dict[str, Any],
    out: Path,
) -> None:
    """The top-level figures are the adapted model's, if there is one."""
    headline = {"acc": None, "auroc": None}
    unknown = None if targets.labels is None else targets.labels >= results["known_classes"]
    if unknown is None:
        say("The images have no labels, so there is nothing to score.")
    else:
        for name, submission in submissions.items():
            results[name] = score_submission(targets, submission, results["known_classes"])
            headline = {figure: results[name][figure] for figure in headline}
        if "score" in results:  # one was chosen among a model's several
            results["scores"] = {name: separation(unknown, values) for name, values in scores.items()}
        show_results(results)
    results["remarks"] = targets.remarks + contradictions(targets, results["class_names"])
    for remark in results["remarks"]:
        say(remark)
    results["curves"] = {name: score_curves(unknown, values) for name, values in scores.items()}
    write_results(out, headline | results)


def _score_files(path: Path, settings: VisdaSettings) -> None:
    if path.is_dir():
        files = {name: path / file for name, file in FILE_NAMES.items() if (path / file).exists()}
    else:
        files = {"adapted" if path.name == FILE_NAMES["adapted"] else "source_only": path}
    if not files:
        raise UserError(f"--submission: {path} holds neither {' nor '.join(FILE_NAMES.values())}.")
    names = stored_results(path if path.is_dir() else beside(path, RESULTS_FILE)).get("class_names", [])
    known = settings.known_classes or len(names) or IMAGENET_CLASSES
    if not (settings.known_classes or names):
        say(f"Labels from {known:,} on count as unknown, as in VisDA. --known_classes changes that.")
    if not settings.list.is_dir():
        targets = read_list(settings.list, settings.root)
        if settings.known_classes is None:
            require_class_numbers(targets, names, settings.list)
    elif known in (len(names), IMAGENET_CLASSES):
        targets = read_folder(settings.list, names if known == len(names) else imagenet_wnids(), settings.all_unknown)
    else:
        raise UserError("--list: only a model knows which class a folder's name stands for. Give a list file.")
    if targets.labels is None:
        raise UserError(f"--list: {settings.list} has no labels to score the submission against.")
    submissions = {name: read_submission(file, targets, known) for name, file in files.items()}
    scores = {name: submission.scores for name, submission in submissions.items()}
    results = {"submission": str(path), "list": str(settings.list), "known_classes": known, "class_names": names}
    _report(targets, submissions, scores, results, settings.out)


def _require_files(targets: Targets) -> None:
    if missing := [file for file in map(targets.file, range(len(targets.paths))) if not file.exists()]:
        raise UserError(f"{len(missing)} of the list's images are missing: {some(missing, 3)}. Is --root right?")


def _score_model(name: str, settings: VisdaSettings) -> None:
    if not settings.adapt and (stale := settings.out / FILE_NAMES["adapted"]).exists():
        raise UserError(f"--out: {stale} would pass as this run's. Add --adapt true, or choose another folder.")
    listed = None if settings.list.is_dir() else read_list(settings.list, settings.root)
    if listed is not None:
        _require_files(listed)
    ranks.join(pick_device())
    model = load_kind(name, Classifier)
    known = len(model.class_names)
    if settings.known_classes not in (None, known):
        raise UserError(f"--known_classes is {settings.known_classes}, but the model has {known} classes.")
    score = settings.score or ("mahalanobis" if settings.source else "max_softmax")
    if score == "unknown_class" and not model.head_config.unknown_class:
        raise UserError(f"--score unknown_class: {name} was not trained with the unknown class.")
    if listed is not None and settings.known_classes is None:
        require_class_numbers(listed, model.class_names, settings.list)
    targets = listed or read_folder(settings.list, model.class_names, settings.all_unknown)
    images = replace(targets, labels=None)  # all that prediction and adaptation get to see
    spot_check(targets.root, list(map(plain_path, targets.paths)))

    results: dict[str, Any] = {"model": name, "list": str(settings.list), "score": score}
    results |= {"known_classes": known, "class_names": model.class_names}
    with inferring(model, settings.precision):
        head = known_head(model)
        source = None if settings.source is None else source_statistics(model, settings.source, settings)
        if source and (absent := list(compress(model.class_names, (source.class_counts == 0).tolist()))):
            say(f"The source has no image of {some(absent)}, so the feature scores take those classes for unknown.")
        before = predict(model, images, settings, source and FeatureScores(source, *head))
    submissions = {"source_only": Submission(before.classes, before.scores[score])}
    if before.features is not None:
        classes, results["adaptation"] = adapt(before.features, *head, *submissions["source_only"], settings.adaptation)
        submissions["adapted"] = Submission(classes, before.scores[score])

    def finish() -> None:
        for entry, submission in submissions.items():
            write_submission(settings.out / FILE_NAMES[entry], targets, submission)
            say(f"Wrote {settings.out / FILE_NAMES[entry]}.")
        final = submissions.get("adapted", submissions["source_only"])
        with signed(settings.out / TABLE_FILE) as table:
            write_table(table, targets, final, model.class_names)
        say(f"{table} names each image's class, with the least familiar images first.")
        draw_along_the_score(settings.out / SHEET_FILE, targets, final.scores)
        results["predicted"] = np.bincount(final.classes, minlength=known).tolist()
        _report(targets, submissions, before.scores, results, settings.out)

    ranks.from_first(finish)


def run(settings: VisdaSettings) -> None:
    if settings.model is not None:
        keep_other_results(settings.out, "score", *FILE_NAMES.values(), SHEET_FILE)
        require_replaceable(settings.out / TABLE_FILE)
        _score_model(settings.model, settings)
    elif settings.submission is not None:
        keep_other_results(settings.out, "submission")
        _score_files(settings.submission, settings)
