"""How an image and its mask are decoded, and cut into tiles or slices."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from typing import IO, Any, ClassVar

import numpy as np

from nlnet.data.decoding.images import read_header, read_image
from nlnet.data.decoding.inspection import ImageInfo, inspect
from nlnet.data.decoding.mask_files import StoredMask, read_mask
from nlnet.data.decoding.masks import MaskEncoding
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.source import IGNORED
from nlnet.data.tables.base import Row
from nlnet.data.tables.mask_options import MaskOptions
from nlnet.errors import UserError

Tile = tuple[np.ndarray, np.ndarray]  # pixels and class ids

MAX_TILES = 512 * 512


@dataclasses.dataclass(frozen=True)
class MaskFormat(abc.ABC):
    """Loads what the rows of a MaskTable refer to."""

    options: MaskOptions
    encoding: MaskEncoding | None = None  # None until the table has worked it out
    first_page: bool = False  # of each TIFF
    has_final_ids: ClassVar[bool] = False  # `ids` draws them, so there is nothing to work out.

    @property
    @abc.abstractmethod
    def tile_word(self) -> str:
        """What messages call a tile; empty if images are used whole."""

    @abc.abstractmethod
    def inspect(self, path: str, file: IO[bytes]) -> Any:
        """Reads an image's header."""

    @abc.abstractmethod
    def count_tiles(self, row: Row, header: Any) -> int:
        """Checks that the mask fits the image with this header, and counts the tiles."""

    @abc.abstractmethod
    def stored(self, row: Row) -> Iterator[StoredMask | np.ndarray]:
        """The mask's raw values, one plane at a time."""

    @abc.abstractmethod
    def tiles(self, row: Row, pixels: PixelReader) -> Iterator[Tile]:
        """Decodes the pair, and yields all its tiles."""

    def ids(self, row: Row) -> Iterator[np.ndarray]:
        """The mask's class ids, one plane at a time."""
        assert self.encoding
        for plane in self.stored(row):
            yield self.encoding.to_ids(plane, row.target)


class ImageFormat(MaskFormat):
    """Images whose masks are image files too."""

    @property
    def tile_word(self) -> str:
        return "tile" if self.options.tile_size else ""

    def inspect(self, path: str, file: IO[bytes]) -> ImageInfo:
        return inspect(path, file, self.first_page)

    def check_mask(self, row: Row, header: ImageInfo) -> None:
        """Refuses a mask that does not fit the image with this header."""
        mask = read_header(row.target, first_page=self.first_page)
        _require_same_size(row, (header.width, header.height), (mask.width, mask.height))

    def count_tiles(self, row: Row, header: ImageInfo) -> int:
        self.check_mask(row, header)
        size = self.options.tile_size or max(header.height, header.width)
        count = math.ceil(header.height / size) * math.ceil(header.width / size)
        if count > MAX_TILES:
            raise UserError(
                f"{row.image} would give {count:,} tiles, and the limit is {MAX_TILES:,} for one "
                "image. Raise data.tile_size."
            )
        return count

    def stored(self, row: Row) -> Iterator[StoredMask | np.ndarray]:
        mask = read_mask(row.target, first_page=self.first_page)
        if self.options.kind != "format1":
            yield mask
        elif mask.is_lossy:  # Format 1 refused only JPEG.
            yield dataclasses.replace(mask, is_lossy=read_header(row.target).format != "WEBP")
        elif self.options.colors and mask.values.ndim == 2:
            # It looked up the colours of a palette with its transparency laid over white.
            yield read_image(row.target, first_page=self.first_page)
        else:
            yield mask

    def tiles(self, row: Row, pixels: PixelReader) -> Iterator[Tile]:
        image = pixels.read(row.image)
        [ids] = self.ids(row)
        return cut_tiles(image, ids, self.options.tile_size)


def cut_tiles(image: np.ndarray, ids: np.ndarray, size: int) -> Iterator[Tile]:
    """Cuts square tiles, row by row, so that each pixel is labelled exactly once.

    A tile that would cross the edge moves back inside, so that the network sees real context, and
    its overlap with its neighbours is ignored. Only an image smaller than a tile is padded.
    """
    height, width = ids.shape
    for top in range(0, height, size):
        for left in range(0, width, size):
            y, x = max(min(top, height - size), 0), max(min(left, width - size), 0)
            pixels, own = image[y : y + size, x : x + size], ids[top : y + size, left : x + size]
            tile = np.zeros((size, size, image.shape[-1]), np.uint8)
            tile[: pixels.shape[0], : pixels.shape[1]] = pixels
            labels = np.full((size, size), IGNORED, np.int16)
            labels[top - y : pixels.shape[0], left - x : pixels.shape[1]] = own
            yield tile, labels


def _require_same_size(row: Row, image: tuple[int, ...], mask: tuple[int, ...]) -> None:
    if image != mask:
        image_size, mask_size = ("×".join(map(str, shape)) for shape in (image, mask))
        raise UserError(
            f"The mask {row.target} is {mask_size}, but {row.image} is {image_size}. "
            "They must have one size."
        )
