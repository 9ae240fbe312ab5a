"""Tables whose images are files."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from nlnet.data import fingerprints
from nlnet.data.decoding.images import open_file, read_image
from nlnet.data.decoding.inspection import inspect, inspect_all
from nlnet.data.decoding.pixels import PixelReader, count_channels
from nlnet.data.preprocess import PER_FILE
from nlnet.data.tables.base import ReadOptions, Row, Table
from nlnet.errors import UserError

_MAX_THUMBNAIL_PIXELS = 16_000_000  # Aerial sheets take seconds to decode.


class FileScanner:
    """Opens each file once, for both its header and its fingerprint."""

    def __init__(self, read_info: Callable[[str, IO[bytes]], Any] = inspect) -> None:
        self._read_info = read_info
        self._scans: dict[str, tuple[int, Any]] = {}  # The info may be an error's message.

    def info(self, path: str) -> Any:
        """What `read_info` returns for the file. Raises a UserError if it is damaged."""
        info = self._scan(path)[1]
        if isinstance(info, str):
            raise UserError(info)
        return info

    def fingerprint(self, path: str) -> int:
        return self._scan(path)[0]

    def _scan(self, path: str) -> tuple[int, Any]:
        if path not in self._scans:
            fingerprint = None
            try:
                with open_file(path) as file:
                    fingerprint = fingerprints.hash_file(file)
                    info = self._read_info(path, file)
            except UserError as error:
                info = str(error)
            except OSError as error:
                info = f"Cannot read {path}: {error}. Replace or remove it."
            self._scans[path] = fingerprint or fingerprints.hash_name(path), info
        return self._scans[path]


class FileTable(Table):
    """Rows whose `image` is a path."""

    def __init__(
        self,
        splits: Mapping[str, Sequence[Row]],
        class_names: tuple[str, ...],
        options: ReadOptions,
    ) -> None:
        super().__init__(splits, class_names)
        self.options = options
        self.scanner = FileScanner(functools.partial(inspect, first_page=options.legacy_tiff))

    def paths(self, indices: np.ndarray) -> list[str]:
        return [self.rows[index].image for index in indices.tolist()]

    def mask_folders(self) -> np.ndarray:
        start = os.path.join(self.options.root, "")
        paths = (row.target.removeprefix(start) for row in self.rows if isinstance(row.target, str))
        folders = sorted({path[: path.rfind("/") + 1] for path in paths})
        return np.fromiter(map(fingerprints.hash_name, folders), np.uint64)

    def fingerprints(self, indices: np.ndarray) -> np.ndarray:
        hashes = np.array(inspect_all(self.paths(indices), self.scanner.fingerprint), np.uint64)
        return hashes + np.fromiter((self.rows[i].tile or 0 for i in indices.tolist()), np.uint64)

    def count_channels(self, indices: np.ndarray) -> int:
        return count_channels(self.paths(indices), self.scanner.info, self.options.legacy_tiff)

    def pixel_reader(self, indices: Mapping[str, np.ndarray], channels: int) -> PixelReader:
        """Measures the value range on "train" unless it is given, and reports misfit bands."""
        training = self.paths(indices["train"]) if "train" in indices else []
        pixels = PixelReader.measure(
            training,
            channels,
            self.options.value_range,
            self.scanner.info,
            self.options.legacy_tiff,
        )
        self.settings["data.value_range"] = pixels.value_range
        for rows in indices.values():
            for message in pixels.misfits(self.paths(rows), self.scanner.info):
                self.options.faults.add(message)
        return pixels

    def thumbnail(self, index: int, channels: int) -> np.ndarray | None:
        path = self.rows[index].image
        with contextlib.suppress(UserError):  # It is reported when the file is used.
            info = self.scanner.info(path)
            if info.height * info.width <= _MAX_THUMBNAIL_PIXELS:
                return fingerprints.thumbnail(read_image(path, channels, value_range=PER_FILE))
        return None
