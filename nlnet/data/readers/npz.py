"""Arrays in an .npz file, read one at a time and never through pickle."""

import contextlib
import math
import threading
import zipfile
from collections.abc import Iterator

import numpy as np

from nlnet.data.decoding.images import open_file
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote

MAX_BYTES = 64 * 10**9


class Archive:
    """Knows each array's shape and type at once, and loads its values when first asked."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._arrays: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        with self._opened() as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            self._headers = {name.removesuffix(".npy"): _header(archive, name) for name in names}

    def keys(self) -> list[str]:
        return list(self._headers)

    def __contains__(self, key: str) -> bool:
        return key in self._headers

    def where(self, key: str) -> str:
        return f"{key} in {self.path}"

    def header(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        shape, dtype = self._headers[key]
        if dtype.hasobject:
            raise UserError(
                f"{self.where(key)} holds Python objects, and loading them could run code. "
                "Save it as a plain array of numbers or text."
            )
        if math.prod(shape) * dtype.itemsize > MAX_BYTES:
            raise UserError(
                f"{self.where(key)} is over the limit of {MAX_BYTES // 10**9} GB for one array. "
                "Use folders or a TFDS data set."
            )
        return shape, dtype

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._arrays:
            self.header(key)
            with self._lock, self._opened() as archive, archive.open(key + ".npy") as file:
                if key not in self._arrays:
                    self._arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
        return self._arrays[key]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        # In a bucket, open_file would download the whole file for each array.
        opening = as_path(self.path).open("rb") if is_remote(self.path) else open_file(self.path)
        try:
            with opening as file, zipfile.ZipFile(file) as archive:
                yield archive
        except MemoryError as error:
            raise UserError(f"{self.path} does not fit in memory. Use folders.") from error
        except Exception as error:  # zipfile, zlib and NumPy each raise their own kinds.
            raise UserError(
                f"Cannot read {self.path} as an .npz file: {error}. Save it with numpy.savez."
            ) from error


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    with archive.open(name) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype
