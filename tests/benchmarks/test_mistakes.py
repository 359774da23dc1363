import pytest

from benchmarks import kills, scaling, shifts, speed
from tests.support import words

SHIFTS = "--models beit_tiny --source objects/day --list"


def refusal_of(benchmark, flags, out, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", words("benchmark", flags, "--out", out))
    with pytest.raises(SystemExit) as caught:
        benchmark.main()
    assert caught.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(("benchmark", "flags"), [(speed, ""), (kills, ""), (scaling, ""), (shifts, f"{SHIFTS} list")])
def test_earlier_figures_are_not_replaced(benchmark, flags, tmp_path, monkeypatch, capsys):
    (tmp_path / "figures.json").touch()
    assert "is not empty" in refusal_of(benchmark, flags, tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("benchmark", "flags", "cause"),
    [
        (kills, "--kills -5", "at least 1"),
        (scaling, "--samples 25000", "multiples of 12800"),
        (shifts, f"{SHIFTS} objects/dusk", "a list file with labels"),
        (shifts, f"{SHIFTS} objects/dusk.txt --sizes 1000", "to the list's"),
    ],
)
def test_what_cannot_be_measured_is_refused(benchmark, flags, cause, world, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(world)
    assert cause in refusal_of(benchmark, flags, tmp_path, monkeypatch, capsys)
