"""How a run reads image files: with its channel count and value range, both found in its data."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from nlnet.data import ranges
from nlnet.data.decoding import images
from nlnet.data.decoding.bands import Values, check_bands
from nlnet.data.decoding.images import Location
from nlnet.data.decoding.inspection import ImageInfo, inspect, inspect_all
from nlnet.data.preprocess import DTYPE, ValueRange
from nlnet.errors import UserError

Inspect = Callable[[str], ImageInfo]

_MAX_VALUES, _MIN_FILES = 10**9, 4  # that are decoded to measure the data


@dataclasses.dataclass(frozen=True)
class PixelReader:
    """Decodes files to the pixels that a run's network sees, before any crop or resize.

    Args:
        channels: The network's.
        value_range: The run's `data.value_range`.
        first_page: Whether to read only the first page of a TIFF.
        trusts_alpha: Whether a band that a TIFF marks as alpha is transparency, whatever it holds.

    Example:
        >>> PixelReader(13, (0, 10_000)).read("sentinel.tif").shape
        (64, 64, 13)
    """

    channels: int = 3
    value_range: ValueRange = DTYPE
    first_page: bool = False
    trusts_alpha: bool = False

    @classmethod
    def measure(
        cls,
        training_paths: Sequence[str],
        channels: int,
        value_range: ValueRange | None,
        inspect: Inspect = inspect,
        legacy_tiff: bool = False,
    ) -> "PixelReader":
        """Keeps a given range, and else measures it. 8-bit data gets "dtype"."""
        if value_range is None:
            deep = {p: info for p, info in _infos(training_paths, inspect) if not info.is_8_bit}
            samples = {}
            for path, values in _decode_some(deep, legacy_tiff):
                if (sample := values.sample(channels)).pixels.shape[-1] in (1, channels):
                    samples[path] = sample
            value_range = ranges.choose(samples)
        return cls(channels, value_range, legacy_tiff, legacy_tiff)

    def read(self, path: Location, file: IO[bytes] | None = None) -> np.ndarray:
        """uint8 [height, width, channels]. Pass `file` if the path is already open."""
        name = os.fspath(path)
        with images.opened(path, file) as file, images.naming_errors(name):
            image = images.decode(file, name, self.first_page)
            if isinstance(image, Values):
                image = image._replace(may_be_data=image.may_be_data and not self.trusts_alpha)
            return images.to_pixels(image, name, self.channels, self.value_range)

    def check(self, path: str, info: ImageInfo) -> None:
        """From its header alone, refuses a file that `read` would refuse for its bands."""
        check_bands(path, info.bands, info.has_alpha, self.channels)

    def misfits(self, paths: Sequence[str], inspect: Inspect = inspect) -> Iterator[str]:
        """The errors of `check`."""
        for path, info in _infos(paths, inspect):
            try:
                self.check(path, info)
            except UserError as error:
                yield str(error)


def count_channels(
    paths: Sequence[str], inspect: Inspect = inspect, first_page: bool = False
) -> int:
    """3 for pictures, grey or not, and else the number of bands. Refuses a mix of numbers."""
    infos = dict(_infos(paths, inspect))
    # Infrared is often marked as alpha, so only the values show what that band is.
    marked = {path: info for path, info in infos.items() if info.has_alpha}
    is_data = not all(values.is_transparent for _, values in _decode_some(marked, first_page))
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


def _decode_some(infos: dict[str, ImageInfo], first_page: bool) -> Iterator[tuple[str, Values]]:
    """Decodes all the files, or as many as the bounds allow, spread evenly over their names."""
    paths = sorted(infos)
    total = sum(info.height * info.width * info.bands for info in infos.values())
    count = max(_MAX_VALUES * len(paths) // (total or 1), _MIN_FILES)
    for index in ranges.spread(len(paths), min(count, ranges.MAX_IMAGES)):
        with contextlib.suppress(UserError):
            yield paths[index], images.read_values(paths[index], first_page=first_page)
