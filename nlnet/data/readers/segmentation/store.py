"""Keeps decoded tiles and slices on disk, so that any order costs one decoding of each file."""

import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import IO, NamedTuple

import numpy as np

from nlnet.data.readers.segmentation.formats import Piece
from nlnet.data.readers.segmentation.pairs import Pair
from nlnet.errors import UserError


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    image_at: int
    ids_at: int
    end: int


class PieceStore:
    """One file without a name, which the system frees however the process ends.

    A pair is decoded when a piece of it is first asked for, and one pair at a time, so that memory
    depends neither on the number of pairs nor on that of threads.
    """

    def __init__(self, cut: Callable[[Pair], Iterable[Piece]]) -> None:
        self._cut = cut
        self._decoding = threading.Lock()
        self._entries: dict[str, list[_Entry] | str] = {}  # or why the pair cannot be read
        self._folder = _scratch_folder()
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def image(self, pair: Pair, piece: int) -> np.ndarray:
        entry = self._entry(pair, piece)
        return np.frombuffer(self._read(entry.image_at, entry.ids_at), np.uint8).reshape(
            entry.shape
        )

    def ids(self, pair: Pair, piece: int) -> np.ndarray:
        entry = self._entry(pair, piece)
        content = zlib.decompress(self._read(entry.ids_at, entry.end))
        return np.frombuffer(content, np.int16).reshape(entry.shape[:2])

    def _entry(self, pair: Pair, piece: int) -> _Entry:
        if pair.image not in self._entries:
            with self._decoding:
                if pair.image not in self._entries:
                    self._entries[pair.image] = self._decode(pair)
        entries = self._entries[pair.image]
        if isinstance(entries, str):
            raise UserError(entries)
        return entries[piece]

    def _decode(self, pair: Pair) -> list[_Entry] | str:
        try:
            return [self._append(image, ids) for image, ids in self._cut(pair)]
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
    """/tmp is the second choice, as many systems keep it in memory."""
    if not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()
