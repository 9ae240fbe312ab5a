"""Pairs of files as examples: each pair whole, or each of its tiles or slices."""

import re

import numpy as np

from nlnet.data.decoding.images import read_image
from nlnet.data.readers.segmentation.formats import Format
from nlnet.data.readers.segmentation.pairs import Pair
from nlnet.data.readers.segmentation.store import PieceStore
from nlnet.data.source import Examples


class WholePairs(Examples):
    def __init__(self, pairs: list[Pair], format: Format) -> None:
        self._pairs, self._format = pairs, format

    def __len__(self) -> int:
        return len(self._pairs)

    def name(self, index: int) -> str:
        return self._pairs[index].image

    def image(self, index: int) -> np.ndarray:
        return read_image(self._pairs[index].image, self._format.channels)

    def target(self, index: int) -> np.ndarray:
        return next(self._format.ids(self._pairs[index]))


class Pieces(Examples):
    def __init__(self, pairs: list[Pair], store: PieceStore, word: str) -> None:
        self._places = [(pair, piece) for pair in pairs for piece in pair.pieces]
        self._store, self._word = store, word

    def __len__(self) -> int:
        return len(self._places)

    def name(self, index: int) -> str:
        pair, piece = self._places[index]
        return f"{pair.image} ({self._word} {piece})"

    def image(self, index: int) -> np.ndarray:
        return self._store.image(*self._places[index])

    def target(self, index: int) -> np.ndarray:
        return self._store.ids(*self._places[index])


def file_of(name: str) -> str:
    """An example's name without its tile or slice."""
    return re.sub(r" \((tile|slice) \d+\)$", "", name)
