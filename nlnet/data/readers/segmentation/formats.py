"""How a pair of files is decoded, and cut into tiles or slices."""

import abc
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from nlnet.config import Config
from nlnet.data.decoding import volumes
from nlnet.data.decoding.images import count_channels, read_header, read_image, read_stored
from nlnet.data.decoding.inspection import inspect
from nlnet.data.decoding.masks import to_ids
from nlnet.data.readers.segmentation.pairs import Pair
from nlnet.data.source import IGNORED
from nlnet.errors import UserError

Piece = tuple[np.ndarray, np.ndarray]  # an image and its ids

MAX_TILES = 512 * 512


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    config: Config
    num_classes: int
    channels: int

    @staticmethod
    @abc.abstractmethod
    def channels_of(pairs: list[Pair]) -> int: ...

    @property
    @abc.abstractmethod
    def piece_word(self) -> str:
        """What a piece is called; empty if a pair is one example."""

    @abc.abstractmethod
    def count(self, pair: Pair) -> int:
        """Checks the headers, and gives the number of pieces."""

    @abc.abstractmethod
    def stored(self, pair: Pair) -> Iterator[np.ndarray]:
        """The mask's own values, a plane at a time."""

    @abc.abstractmethod
    def pieces(self, pair: Pair) -> Iterator[Piece]: ...

    def ids(self, pair: Pair) -> Iterator[np.ndarray]:
        for plane in self.stored(pair):
            yield to_ids(plane, self.config, self.num_classes, pair.mask)


class Pictures(Format):
    """Whole images, or their tiles row by row."""

    @staticmethod
    def channels_of(pairs: list[Pair]) -> int:
        return count_channels([pair.image for pair in pairs])

    @property
    def piece_word(self) -> str:
        return "tile" if self.config.data.tile_size else ""

    def count(self, pair: Pair) -> int:
        image, mask = inspect(pair.image), read_header(pair.mask)
        if mask.format in ("JPEG", "MPO"):
            read_stored(pair.mask)  # refuses it, and says why
        _require_same_size(pair, (image.width, image.height), (mask.width, mask.height))
        size = self.config.data.tile_size or max(image.height, image.width)
        count = math.ceil(image.height / size) * math.ceil(image.width / size)
        if count > MAX_TILES:
            raise UserError(
                f"{pair.image} would give {count:,} tiles, and the limit is {MAX_TILES:,} for one "
                "image. Raise data.tile_size."
            )
        return count

    def stored(self, pair: Pair) -> Iterator[np.ndarray]:
        values = read_stored(pair.mask)
        # With a colour table, it is a palette's colours that count and not their order.
        yield read_image(pair.mask) if self.config.data.colors and values.ndim == 2 else values

    def pieces(self, pair: Pair) -> Iterator[Piece]:
        image = read_image(pair.image, self.channels)
        [ids] = self.ids(pair)
        return tiles(image, ids, self.config.data.tile_size)


class RedChannelPictures(Pictures):
    """CARLA keeps the id in a mask's red channel."""

    def stored(self, pair: Pair) -> Iterator[np.ndarray]:
        yield read_image(pair.mask)[..., 0]


class Volumes(Format):
    """The axial slices of CT scans."""

    @staticmethod
    def channels_of(pairs: list[Pair]) -> int:
        return 1

    @property
    def piece_word(self) -> str:
        return "slice"

    def count(self, pair: Pair) -> int:
        shape, slices = volumes.read_shape(pair.image)
        _require_same_size(pair, shape, volumes.read_shape(pair.mask)[0])
        return slices

    def stored(self, pair: Pair) -> Iterator[np.ndarray]:
        return iter(volumes.read_mask(pair.mask, pair.image))

    def pieces(self, pair: Pair) -> Iterator[Piece]:
        return zip(volumes.read_volume(pair.image)[0], self.ids(pair), strict=True)


def tiles(image: np.ndarray, ids: np.ndarray, size: int) -> Iterator[Piece]:
    """Squares, row by row, in which each pixel is labelled exactly once.

    A tile that would cross the edge moves back inside, so that the network sees real context, and
    what it then shares with its neighbours is ignored. Only an image below `size` is padded.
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


def _require_same_size(pair: Pair, image: tuple[int, ...], mask: tuple[int, ...]) -> None:
    if image != mask:
        image_size, mask_size = ("×".join(map(str, shape)) for shape in (image, mask))
        raise UserError(
            f"The mask {pair.mask} is {mask_size}, but {pair.image} is {image_size}. "
            "They must have one size."
        )
