"""What a model made of the target, for people: a table by name, and pictures along the unknown score."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ImageOps

from beit_adapt.data.images import read_image
from beit_adapt.pictures import save_sheet
from beit_adapt.spreadsheets import csv_rows, spreadsheet_path, spreadsheet_text
from openset_eval.lists import Targets
from openset_eval.submissions import Submission

TABLE_FILE, SHEET_FILE = "by_unknown_score.csv", "along_the_score.png"
COLUMNS, ROWS = 8, 3
THUMBNAIL = 224, 224


def write_table(file: Path, targets: Targets, submission: Submission, class_names: Sequence[str]) -> None:
    """The least familiar image comes first."""
    names = list(map(spreadsheet_text, class_names))
    classes, scores = submission.classes.tolist(), submission.scores.tolist()
    with csv_rows(file, ["path", "class", "name", "unknown_score"]) as rows:
        for index in np.argsort(-submission.scores, kind="stable").tolist():
            rows.writerow(
                [spreadsheet_path(targets.paths[index]), classes[index], names[classes[index]], scores[index]]
            )


def draw_along_the_score(file: Path, targets: Targets, scores: np.ndarray) -> None:
    """Each column holds images of about one score, so that a user without labels can see where the unknown begin."""
    rows = min(ROWS, max(1, len(scores) // COLUMNS))
    ranked = np.argsort(scores, kind="stable")
    starts = np.linspace(0, len(scores) - rows, min(COLUMNS, len(scores)), dtype=int)
    captions = [f"{np.median(scores[ranked[start : start + rows]]):.4g}" for start in starts]
    paths = [map(targets.file, ranked[starts + row]) for row in range(rows)]
    save_sheet(file, captions, [[ImageOps.fit(read_image(path), THUMBNAIL) for path in row] for row in paths])
