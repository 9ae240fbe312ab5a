"""How a run reads image files: with its channel count and value range, both found in its data."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from nlnet.data import ranges
from nlnet.data.decoding import images
from nlnet.data.decoding.images import Location
from nlnet.data.decoding.inspection import ImageInfo, inspect, inspect_all
from nlnet.data.preprocess import DTYPE, ValueRange
from nlnet.errors import UserError

Inspect = Callable[[str], ImageInfo]

# Bounds on what is decoded to measure the data.
_MAX_FILES, _MIN_FILES, _MAX_VALUES = 256, 4, 10**9


@dataclasses.dataclass(frozen=True)
class PixelReader:
    """Decodes files to the pixels that a run's network sees, before any crop or resize.

    Args:
        channels: The network's.
        value_range: The run's `data.value_range`.

    Example:
        >>> PixelReader(13, (0, 10_000)).read("sentinel.tif").shape
        (64, 64, 13)
    """

    channels: int = 3
    value_range: ValueRange = DTYPE

    @classmethod
    def measure(
        cls,
        training_paths: Sequence[str],
        channels: int,
        value_range: ValueRange | None,
        inspect: Inspect = inspect,
    ) -> "PixelReader":
        """Keeps a given range, and else measures it. 8-bit data gets "dtype"."""
        if value_range is None:
            deep = {p: info for p, info in _infos(training_paths, inspect) if not info.is_8_bit}
            samples = {}
            for path, values in _decode_some(deep):
                if (sample := values.sample(channels)).shape[-1] in (1, channels):
                    samples[path] = values.bands.dtype, sample
            value_range = _common_range(samples) if samples else DTYPE
        return cls(channels, value_range)

    def read(self, path: Location, file: IO[bytes] | None = None) -> np.ndarray:
        """uint8 [height, width, channels]. Pass `file` if the path is already open."""
        return images.read_image(path, self.channels, file, self.value_range)

    def misfits(self, paths: Sequence[str], inspect: Inspect = inspect) -> Iterator[str]:
        """From the headers alone, the errors that `read` would raise for the number of bands."""
        for path, info in _infos(paths, inspect):
            try:
                images.check_bands(path, info.bands, info.has_alpha, self.channels)
            except UserError as error:
                yield str(error)


def count_channels(paths: Sequence[str], inspect: Inspect = inspect) -> int:
    """3 for pictures, grey or not, and else the number of bands. Refuses a mix of numbers."""
    infos = dict(_infos(paths, inspect))
    # Infrared is often marked as alpha, so only the values show what that band is.
    marked = {path: info for path, info in infos.items() if info.has_alpha}
    is_data = not all(values.is_transparent for _, values in _decode_some(marked))
    files = collections.defaultdict(list)
    for path, info in infos.items():
        files[3 if info.has_alpha and not is_data else info.bands].append(path)
    if len(files) > 1:
        kinds = (
            f"{len(each):,} with {n}, such as {min(each)}" for n, each in sorted(files.items())
        )
        raise UserError(
            f"The images differ in their number of channels: {'; '.join(kinds)}. "
            "Remove the odd ones, or save all with the same bands."
        )
    return next(iter(files), 3)


def _infos(paths: Iterable[str], inspect: Inspect) -> Iterator[tuple[str, ImageInfo]]:
    """Leaves out damaged files, which are reported when the files are checked."""

    def attempt(path: str) -> ImageInfo | None:
        try:
            return inspect(path)
        except UserError:
            return None

    unique = list(dict.fromkeys(paths))
    pairs = zip(unique, inspect_all(unique, attempt), strict=True)
    return ((path, info) for path, info in pairs if info)


def _decode_some(infos: dict[str, ImageInfo]) -> Iterator[tuple[str, images.Values]]:
    """Decodes all the files, or as many as the bounds allow, spread evenly over their names."""
    paths = sorted(infos)
    total = sum(info.height * info.width * info.bands for info in infos.values())
    count = min(max(_MAX_VALUES * len(paths) // (total or 1), _MIN_FILES), _MAX_FILES, len(paths))
    for index in range(count):
        path = paths[math.floor((index + 0.5) * len(paths) / count)]
        with contextlib.suppress(UserError):
            yield path, images.read_values(path)


def _common_range(samples: dict[str, tuple[np.dtype, np.ndarray]]) -> ValueRange:
    """One range cannot suit both integers and floats that are scaled to 1."""
    integers = {path: each for path, (dtype, each) in samples.items() if dtype.kind != "f"}
    floats = {path: each for path, (dtype, each) in samples.items() if dtype.kind == "f"}
    if integers and floats:
        wide, narrow = (ranges.measure(list(kind.values())) for kind in (integers, floats))
        if (wide, narrow) == ((0, 65535), (0, 1)):
            return DTYPE
        if 0 < max(map(abs, narrow)) <= 2 and max(wide) > 100:
            raise UserError(
                f"{min(integers)} holds integers and {min(floats)} small fractions, so no one "
                "range suits both. Save all images on one scale, or scale each by itself with "
                "--config.data.value_range=per_file."
            )
    return ranges.measure([each for _, each in samples.values()])
