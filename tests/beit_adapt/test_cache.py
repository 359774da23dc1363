import platform
from contextlib import nullcontext

import numpy as np

from beit_adapt import cache


def test_two_nodes_may_fill_the_cache_at_once_where_locks_do_not_part_them(monkeypatch):
    savez = np.savez

    def cached():
        return cache.cached_arrays("test", ["two nodes"], lambda: {"values": np.arange(3)})["values"].tolist()

    def interrupted_by_another_node(path, **arrays):
        savez(path, **arrays)
        monkeypatch.setattr(np, "savez", savez)
        monkeypatch.setattr(platform, "node", lambda: "another")
        assert cached() == [0, 1, 2]

    monkeypatch.setattr(cache, "FileLock", nullcontext)
    monkeypatch.setattr(np, "savez", interrupted_by_another_node)
    assert cached() == [0, 1, 2]
