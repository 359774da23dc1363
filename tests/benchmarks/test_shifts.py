import json

import pytest

from benchmarks import shifts
from tests.support import cli, results


def test_the_undisturbed_row_is_the_commands_own_result(classifier, world, tmp_path):
    data = ["--source", str(world / "objects/day"), "--list", str(world / "objects/dusk.txt")]
    shifts.main([*data, "--models", str(classifier), "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "shifts.json").read_text())[str(classifier)]
    cli("visda --adapt true --model", classifier, data, "--out", tmp_path / "visda")
    expected = [results(tmp_path / "visda")[entry]["acc"] for entry in ("source_only", "adapted")]
    assert rows["none"][:2] == pytest.approx(expected)
    assert list(rows) == list(shifts.DISTURBANCES) and rows["lines"] != rows["none"]
