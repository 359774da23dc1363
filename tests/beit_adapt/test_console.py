from types import SimpleNamespace

from beit_adapt import console


def test_the_time_left_follows_a_change_of_pace(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    with console.Progress("Step", 2000, done=100) as progress:
        for seconds in [1] * 900 + [30] * 400:
            clock.now += seconds
            progress.advance()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Step 130/2000, 1/s, 0:31:10 left"
    assert lines[-1] == "Step 1400/2000, 0.0333/s, 5:00:00 left"
