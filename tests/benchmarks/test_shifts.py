import json

import pytest

from benchmarks import shifts
from tests.support import cli, results


def test_the_undisturbed_row_is_the_commands_own_result(classifier, world, tmp_path, monkeypatch):
    monkeypatch.setattr(shifts, "DRAWS", 1)
    data = ["--source", str(world / "objects/day"), "--list", str(world / "objects/dusk.txt")]
    whole = str(len((world / "objects/dusk.txt").read_text().splitlines()))
    shifts.main([*data, "--models", str(classifier), "--sizes", whole, "--out", str(tmp_path)])
    rows, gains = json.loads((tmp_path / "shifts.json").read_text())[str(classifier)].values()
    cli("visda --adapt true --adaptation.min_images 1 --model", classifier, data, "--out", tmp_path / "visda")
    before, after = (results(tmp_path / "visda")[entry]["acc"] for entry in ("source_only", "adapted"))
    assert rows["none"][:2] == pytest.approx([before, before])  # by default the list is too short to adapt to
    assert gains[whole][0] == pytest.approx(after - before)
    assert list(rows) == list(shifts.DISTURBANCES) and rows["lines"] != rows["none"]
