from benchmarks.scaling import measure


def test_a_peak_is_the_works_own_and_not_the_benchmarks():
    held = b"1" * 1_500_000_000
    _, peak = measure("import time; started = time.monotonic(); b'1' * int(9e8)")
    assert 0.9 < peak < len(held) / 1e9
