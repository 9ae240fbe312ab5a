"""Segments an image of any size with overlapping windows of the training tiles' size."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from nlnet.support.threads import read_ahead
from nlnet.tasks import upsampling
from nlnet.tasks.answers.base import THREADS, Network

Bands = Iterator[tuple[slice, np.ndarray]]  # rows of an image, and their [classes, rows, W] logits

_BAND_HEIGHT = 8


def sliding_window(network: Network, image: np.ndarray, tile: int, num_classes: int) -> Bands:
    """The blended logits of a uint8 [H, W, C] image, from top to bottom.

    Only one row of windows is held at a time, so memory does not grow with the height.
    """
    height, width, _ = image.shape
    if min(height, width) < tile:  # Training pads with black too.
        image = np.pad(image, ((0, max(tile - height, 0)), (0, max(tile - width, 0)), (0, 0)))
    tops, lefts = (_starts(length, tile) for length in image.shape[:2])
    row_weights, column_weights = _weights(tops, tile), _weights(lefts, tile)

    def cut(window: tuple[int, ...]) -> tuple[tuple[int, ...], np.ndarray]:
        top, left = tops[window[0]], lefts[window[1]]
        return window, image[top : top + tile, left : left + tile]

    def weigh(result: tuple[tuple[int, ...], list[np.ndarray]]) -> np.ndarray:
        (row, column), (logits,) = result
        planes = np.moveaxis(upsampling.upsample(logits, (tile, tile)), -1, 0)
        planes *= np.outer(row_weights[row], column_weights[column])
        return planes

    results = network.run(cut, np.ndindex(len(tops), len(lefts)))
    weighted = read_ahead(weigh, results, THREADS, THREADS)
    sums = np.zeros((num_classes, tile, image.shape[1]), np.float32)
    for top, next_top in itertools.pairwise([*tops, height]):
        for left in lefts:
            sums[..., left : left + tile] += next(weighted)
        finished = next_top - top  # No later window reaches these rows.
        for start in range(0, finished, _BAND_HEIGHT):
            stop = min(start + _BAND_HEIGHT, finished)
            yield slice(top + start, top + stop), sums[:, start:stop, :width].copy()
        for plane in sums:
            plane[: tile - finished] = plane[finished:]
            plane[tile - finished :] = 0


def _starts(length: int, tile: int) -> list[int]:
    """Evenly spaced from edge to edge, at most half a tile apart."""
    count = math.ceil((length - tile) / max(tile // 2, 1)) + 1
    return np.linspace(0, length - tile, count).round().astype(int).tolist()


def _weights(starts: list[int], tile: int) -> np.ndarray:
    """Along one axis, each window's [tile] weights, which add up to 1 at every pixel.

    A window's centre has the most context, so they follow a Gaussian with sigma = tile / 8.
    """
    gaussian = np.exp(-0.5 * ((np.arange(tile) - (tile - 1) / 2) / (tile / 8)) ** 2)
    pixels = np.add.outer(starts, np.arange(tile))
    totals = np.bincount(pixels.ravel(), np.tile(gaussian, len(starts)))
    return (gaussian / totals[pixels]).astype(np.float32)
