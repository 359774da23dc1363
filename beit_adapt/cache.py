"""What is worked out or fetched once, and shared by all runs."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from beit_adapt.digests import digest
from beit_adapt.errors import UserError
from beit_adapt.publishing import published

Arrays = dict[str, np.ndarray]


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "beit-adapt"
    folder = Path(os.environ.get("BEIT_ADAPT_CACHE") or default) / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"The cache cannot be made ({error}). Set $BEIT_ADAPT_CACHE to another folder.") from None
    return folder


def cached_arrays(kind: str, key: Iterable[object], compute: Callable[[], Arrays]) -> Arrays:
    """Compute once for each key. Other processes that want the same arrays wait for them."""
    path = cache_folder(kind) / f"{digest(key)}.npz"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            arrays: dict[str, Any] = compute()
            with published(path, by_any_node=True) as draft:
                np.savez(draft, **arrays)
    with np.load(path) as stored:
        return dict(stored)
