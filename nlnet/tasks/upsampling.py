"""Brings logits to a mask's own size on the host: bilinear, between pixel centres."""

from collections.abc import Iterator, Sequence

import numpy as np

_BAND_VALUES = 1 << 18  # small enough to stay in the processor's cache


def bands(logits: np.ndarray, size: Sequence[int]) -> Iterator[tuple[slice, np.ndarray]]:
    """Logits [h, w, classes] at size (H, W), a few rows at a time, as [classes, rows, W]."""
    height, width = size
    planes = np.moveaxis(logits, -1, 0)
    across, down = _positions(planes.shape[2], width), _positions(planes.shape[1], height)
    band_height = max(_BAND_VALUES // (len(planes) * width), 1)
    source, widened = None, planes
    for top in range(0, height, band_height):
        rows = slice(top, top + band_height)
        # Only the rows that this band reads are widened, and the next band often reads the same.
        needed = slice(int(down[rows][0]), int(down[rows][-1]) + 2)
        if needed != source:
            source, widened = needed, _interpolate(planes[:, needed], across, axis=2)
        yield rows, _interpolate(widened, down[rows, None] - needed.start, axis=1)


def upsample(logits: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.moveaxis(np.concatenate([band for _, band in bands(logits, size)], axis=1), 0, -1)


def _positions(inputs: int, outputs: int) -> np.ndarray:
    return np.clip((np.arange(outputs) + 0.5) * inputs / outputs - 0.5, 0, inputs - 1)


def _interpolate(values: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    """`positions` is shaped to broadcast along the axis."""
    share, before = np.modf(positions)
    indices = before.astype(np.intp).ravel()
    result = values.take(indices, axis)
    if share.any():
        result += (values.take(indices + 1, axis, mode="clip") - result) * share.astype(np.float32)
    return result
