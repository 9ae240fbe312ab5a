"""Images with a black-and-white mask for each object: `X_mask`, `X_mask_1` and so on."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from nlnet.data.decoding.inspection import ImageInfo
from nlnet.data.decoding.mask_files import StoredMask, read_mask
from nlnet.data.decoding.masks import MaskEncoding
from nlnet.data.tables.base import Row
from nlnet.data.tables.mask_formats import ImageFormat
from nlnet.errors import UserError

_MAX_OVERLAP = 0.5  # intersection over union. Above it, two masks outline the same object.
_ADVICE = "Keep one mask for each image, or choose them with data.images and data.masks."


class UnitedFormat(ImageFormat):
    """Adds the objects in a row's `more_masks` to its mask."""

    def check_mask(self, row: Row, header: ImageInfo) -> None:
        for part in _parts(row):
            super().check_mask(part, header)
        objects = {path: _foreground(path) for path in row.masks} if row.more_masks else {}
        for (path, one), (other_path, other) in itertools.combinations(objects.items(), 2):
            if _MAX_OVERLAP * (one | other).sum() < (one & other).sum() < (one | other).sum():
                raise UserError(f"{path} and {other_path} outline the same object. {_ADVICE}")

    def stored(self, row: Row) -> Iterator[StoredMask | np.ndarray]:
        for part in _parts(row):
            yield from super().stored(part)

    def ids(self, row: Row) -> Iterator[np.ndarray]:
        yield functools.reduce(lambda ids, more: np.where(more > 0, more, ids), super().ids(row))


def _parts(row: Row) -> list[Row]:
    return [row._replace(target=path) for path in row.masks]


def _foreground(path: str) -> np.ndarray:
    mask = read_mask(path)
    try:
        return MaskEncoding("binary", 2).to_ids(mask, path) > 0
    except UserError:
        raise UserError(
            f"{path} is not black and white, so it cannot be united with its image's other masks. "
            + _ADVICE
        ) from None
