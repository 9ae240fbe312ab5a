"""Memory for decoded examples. It fills once and then stays as it is.

Every epoch has a new order, so replacing what was least recently used would gain nothing.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

BYTES_PER_ENTRY = 500  # for the key and the array objects, which count with tiny images


class Cache:
    """Keeps tuples of arrays up to a total size. Safe to share between threads and splits."""

    def __init__(self, gigabytes: float) -> None:
        self._free_bytes = gigabytes * 1e9
        self._entries: dict[Hashable, tuple[Any, ...]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Returns the cached entry, or calls `make` and caches the result if there is room."""
        if key in self._entries:
            return self._entries[key]
        entry = make()
        size = BYTES_PER_ENTRY + sum(np.asarray(part).nbytes for part in entry)
        with self._lock:
            if size <= self._free_bytes and key not in self._entries:
                self._free_bytes -= size
                # A slice would keep all of the array that it was cut from.
                self._entries[key] = tuple(np.array(part) for part in entry)
        return entry
