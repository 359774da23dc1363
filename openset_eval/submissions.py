"""The challenge's submission files: one `path class score` a line, a higher score meaning more likely unknown."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from beit_adapt.errors import UserError, some
from beit_adapt.publishing import published
from openset_eval.lists import Targets, class_number, path_key, rows

FILE_NAMES = {"source_only": "source_only_pred.txt", "adapted": "adapt_pred.txt"}


class Submission(NamedTuple):
    """In the order of the targets."""

    classes: np.ndarray
    scores: np.ndarray


def write_submission(file: Path, targets: Targets, submission: Submission) -> None:
    lines = zip(targets.paths, submission.classes.tolist(), submission.scores.tolist(), strict=True)
    with published(file) as draft, draft.open("w", encoding="utf-8", errors="surrogateescape") as stream:
        stream.writelines(f"{path} {index} {score!r}\n" for path, index, score in lines)


def _score(text: str, where: str) -> float:
    try:
        if math.isfinite(score := float(text)):
            return score
    except ValueError:
        pass
    raise UserError(f"{where}: the score '{text}' is not a finite number.")


def read_submission(file: Path, targets: Targets, known_classes: int) -> Submission:
    """Lines are joined to the targets by path, so their order does not matter."""
    positions = {path_key(path): index for index, path in enumerate(targets.paths)}
    lines, classes = np.zeros((2, len(positions)), dtype=np.int64)
    scores = np.zeros(len(positions))
    for number, path, fields in rows(file, "path class score"):
        where = f"{file}, line {number}"
        if len(fields) != 2:
            raise UserError(f"{where}: expected 'path class score', with a point for decimals, but found {fields}.")
        if (index := positions.get(path_key(path))) is None:
            raise UserError(f"{where}: {path} is not in the list.")
        if lines[index]:
            raise UserError(f"{where}: {path} is already on line {lines[index]}.")
        lines[index], classes[index], scores[index] = number, class_number(fields[0], where), _score(fields[1], where)
        if classes[index] >= known_classes:
            raise UserError(f"{where}: class {fields[0]} is not one of the {known_classes} known classes.")
    if len(missing := np.flatnonzero(lines == 0)):
        first = [f"{targets.paths[index]} (image {index + 1})" for index in missing[:3]]
        raise UserError(f"{file} is missing {len(missing)} of the list's lines, first {some(first)}.")
    return Submission(classes, scores)
