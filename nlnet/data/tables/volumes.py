"""NIfTI volumes and TIFF stacks with their masks, as slices."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np

from nlnet.data.decoding import contrast
from nlnet.data.decoding.mask_files import StoredMask
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.decoding.volumes import Volume, is_volume, open_volume
from nlnet.data.preprocess import ValueRange
from nlnet.data.tables.base import Row
from nlnet.data.tables.mask_formats import MaskFormat, Tile, cut_tiles
from nlnet.errors import UserError

_SAMPLE_FILES = 32
_ROUNDING = 0.05


class VolumeFormat(MaskFormat):
    """Each slice is an example or, with a tile size, each tile of each slice."""

    @property
    def tile_word(self) -> str:
        return "tile" if self.options.tile_size else "slice"

    def inspect(self, path: str, file: IO[bytes]) -> int:
        """The number of channels."""
        return self._open(path).channels

    def count_tiles(self, row: Row, header: int) -> int:
        mask = self._open_mask(row)
        size = self.options.tile_size or max(mask.slice_size)
        return mask.slice_count * math.prod(math.ceil(side / size) for side in mask.slice_size)

    def stored(self, row: Row) -> Iterator[StoredMask | np.ndarray]:
        mask = self._open_mask(row)
        values = mask.read()
        for plane in values[..., 0] if values.shape[-1] == 1 else values:
            if mask.white_is_zero:
                yield StoredMask.white_is_zero(plane)
            else:
                yield _whole(plane) if plane.dtype.kind == "f" else plane

    def tiles(self, row: Row, pixels: PixelReader) -> Iterator[Tile]:
        slices, size = contrast.read_slices(self._open(row.image), pixels), self.options.tile_size
        for image, ids in zip(slices, self.ids(row), strict=True):
            yield from cut_tiles(image, ids, size) if size else [(image, ids)]

    def measure_range(
        self, paths: Sequence[str], channels: int, held_out: Sequence[str]
    ) -> ValueRange:
        return contrast.measure_range(paths, channels, held_out)

    def _open(self, path: str) -> Volume:
        return open_volume(path, format1=self.options.kind == "format1")

    def _open_mask(self, row: Row) -> Volume:
        return self._open(row.image).open_mask(row.target)


def has_volumes(rows: Sequence[Row], first_page: bool = False) -> bool:
    """Whether a sample of the rows has a NIfTI file or a TIFF stack as its image."""
    sample = rows[:: len(rows) // _SAMPLE_FILES + 1]
    return any(is_volume(row.image, first_page) for row in sample)


def count_channels(paths: Sequence[str], inspect: Callable[[str], int]) -> int:
    """The commonest count. `misfits` reports the other files."""
    return max(statistics.multimode(count for _, count in _channels(paths, inspect)), default=1)


def misfits(paths: Sequence[str], inspect: Callable[[str], int], channels: int) -> Iterator[str]:
    """From the headers alone, the errors that decoding would raise for the number of channels."""
    for path, count in _channels(paths, inspect):
        try:
            contrast.check_channels(path, count, channels)
        except UserError as error:
            yield str(error)


def _whole(plane: np.ndarray) -> np.ndarray:
    """NaN is background. Ids that were saved with a scan's header are scaled, and a little off."""
    plane = np.nan_to_num(plane)
    rounded = np.rint(plane)
    return rounded if np.abs(plane - rounded).max() < _ROUNDING else plane


def _channels(paths: Sequence[str], inspect: Callable[[str], int]) -> Iterator[tuple[str, int]]:
    for path in paths:
        with contextlib.suppress(UserError):  # It is reported when the pairs are checked.
            yield path, inspect(path)
