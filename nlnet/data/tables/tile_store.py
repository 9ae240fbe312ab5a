"""Keeps decoded tiles and slices on disk, so that shuffling them decodes each file only once."""

import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import IO, NamedTuple

import numpy as np

from nlnet.data.tables.base import Row
from nlnet.data.tables.mask_formats import Tile
from nlnet.errors import UserError


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    image_start: int
    ids_start: int
    end: int


class TileStore:
    """An anonymous temporary file, which the system frees however the process ends.

    An image is decoded when one of its tiles is first needed. Only one is decoded at a time, so
    memory does not grow with the number of images or threads.
    """

    def __init__(self, cut: Callable[[Row], Iterable[Tile]]) -> None:
        self._cut = cut
        self._decoding = threading.Lock()
        self._entries: dict[str, list[_Entry] | str] = {}  # or an error's message
        self._folder = _scratch_folder()
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def image(self, row: Row) -> np.ndarray:
        entry = self._entry(row)
        content = self._read(entry.image_start, entry.ids_start)
        return np.frombuffer(content, np.uint8).reshape(entry.shape)

    def ids(self, row: Row) -> np.ndarray:
        entry = self._entry(row)
        content = zlib.decompress(self._read(entry.ids_start, entry.end))
        return np.frombuffer(content, np.int16).reshape(entry.shape[:2])

    def _entry(self, row: Row) -> _Entry:
        if row.image not in self._entries:
            with self._decoding:
                if row.image not in self._entries:
                    self._entries[row.image] = self._decode(row)
        entries = self._entries[row.image]
        if isinstance(entries, str):
            raise UserError(entries)
        return entries[row.tile or 0]

    def _decode(self, row: Row) -> list[_Entry] | str:
        try:
            return [self._append(image, ids) for image, ids in self._cut(row)]
        except UserError as error:
            return str(error)  # The exception itself would keep the decoded sheet alive.

    def _append(self, image: np.ndarray, ids: np.ndarray) -> _Entry:
        start = self._file.tell()
        content = memoryview(image.tobytes() + zlib.compress(ids.tobytes(), 1))
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise UserError(
                f"Cannot keep the decoded images in {self._folder}: {error.strerror}. "
                "Set TMPDIR to a folder on a disk with room for them uncompressed."
            ) from error
        return _Entry(image.shape, start, start + image.size, self._file.tell())

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)


def _scratch_folder() -> str:
    """Prefers /var/tmp, since many systems keep /tmp in memory."""
    if not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()
