"""TIFF files as they describe themselves: bands, pages of channels, overviews and stacks."""

import contextlib
import logging
import math
from typing import IO, Any

import numpy as np

from nlnet.support.extras import import_extra

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, RGB = 0, 2  # photometric interpretations

_PLANAR = 2
_CHANNEL_AXES = "CSE"  # tifffile's letters for channels, samples and wavelengths
_MAX_UNNAMED_CHANNELS = 16
_OVERVIEW = 0.75  # A page whose sides are below this share of the largest page's is a preview.
NO_DATA_TAG = 42113
_ORIENTATION = 274

# tifffile would warn at each decode of a no-data value that is beyond the pixels' type.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


class Tiff:
    """The main image of a TIFF file, which is not decoded until `read`.

    Args:
        file: The open file.
        first_page: Whether to take only the first page, as it is stored.

    Attributes:
        shape: (slices, height, width, channels). Only a stack has more than one slice: pages of
            depth, of time or of no stated meaning. Overviews and thumbnails do not count.
        page: tifffile's first page of that image.
    """

    def __init__(self, file: IO[bytes], first_page: bool = False) -> None:
        file.seek(0)
        tiff = import_extra("tifffile", "geo").TiffFile(file, _multifile=False)
        series = [tiff.pages.first] if first_page else tiff.series
        images = [each for each in series if not each.keyframe.is_mask]
        largest = max((each.keyframe for each in images), key=lambda page: page.size)
        self._series = [each for each in images if not _is_preview(each.keyframe, largest)]
        first = self._series[0]
        self.page, self.dtype, axes = first.keyframe, first.dtype, first.axes
        # This is how tifffile stores a [height, width, bands] array unless it is told more.
        if axes == "QYX" and first.shape[2] < min(*first.shape[:2], _MAX_UNNAMED_CHANNELS + 1):
            axes = "YXC"
        orientation = 1 if first_page else self.page.tags.valueof(_ORIENTATION, 1)
        self._flips: Any = {2: 2, 3: (1, 2), 4: 1, 6: 2, 7: (1, 2), 8: 1}.get(orientation, ())
        plane = {"Y": 2, "X": 1} if orientation in (5, 6, 7, 8) else {"Y": 1, "X": 2}
        ranks = [plane.get(axis, 3 * (axis in _CHANNEL_AXES)) for axis in axes]
        self._order = np.argsort(ranks, kind="stable")
        slices, height, width, channels = (
            math.prod(size for size, rank in zip(first.shape, ranks, strict=True) if rank == each)
            for each in range(4)
        )
        self.no_data = no_data(self.page.tags.valueof(NO_DATA_TAG))
        self.shape = (slices * len(self._series), height, width, channels)

    @property
    def is_one_page(self) -> bool:
        """Whether the image is all in the file's first page, which is what Pillow reads."""
        return self.page.index == 0 and self.page.size == math.prod(self.shape)

    @property
    def has_alpha(self) -> bool:
        """Whether the last band is marked as alpha, as infrared often is too."""
        return self.shape[3] in (2, 4) and tuple(self.page.extrasamples) in ((1,), (2,))

    @property
    def may_be_slices(self) -> bool:
        """Whether it is planar RGB, as tifffile saves an array of three or four slices."""
        return self.page.photometric == RGB and self.page.planarconfig == _PLANAR

    def read(self, as_shown: bool = False) -> np.ndarray:
        """The stored values, upright and in `shape`. `as_shown` makes black the lowest."""
        if len({each.shape for each in self._series}) > 1:
            raise ValueError("its pages differ in size")
        parts = [each.asarray().transpose(self._order) for each in self._series]
        values = parts[0] if len(parts) == 1 else np.stack(parts)
        if as_shown and self.page.photometric == WHITE_IS_ZERO and self.dtype.kind in "ub":
            values = values ^ self.dtype.type(2**self.page.bitspersample - 1)
        return np.flip(values.reshape(self.shape), self._flips)


def no_data(text: Any) -> float | None:
    """The value that a GeoTIFF's NO_DATA_TAG declares to be no measurement."""
    with contextlib.suppress(TypeError, ValueError):
        return float(text)
    return None


def _is_preview(page: Any, largest: Any) -> bool:
    sides = (page.imagelength / largest.imagelength, page.imagewidth / largest.imagewidth)
    return page is not largest and (page.is_reduced or max(sides) < _OVERVIEW)
