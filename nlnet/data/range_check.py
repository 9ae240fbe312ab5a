"""Finds pictures that are on another scale than a run's value range."""

import numpy as np

from nlnet.data.preprocess import ValueRange
from nlnet.data.samples import data_of, ground
from nlnet.errors import UserError

_WASHED_OUT = 0.9  # the share of a picture that must be clipped for it to be refused
_IMAGE_DISTANCE = 3  # An image must also lie this many times the range's width beyond it.


def check_fit(
    pixels: np.ndarray, name: str, value_range: ValueRange, is_scan: bool = False
) -> None:
    """Refuses a picture on so different a scale that a shared range leaves next to nothing of it.

    Args:
        pixels: Its `sample_pixels`. Blank, dim and 8-bit ones pass.
        name: What the error calls it.
        value_range: A run's `data.value_range`.
        is_scan: Whether clipping alone shows another scale. An image may be of cloud or snow, so it
            must also lie far beyond the range.
    """
    if isinstance(value_range, str) or pixels.dtype in (np.uint8, bool):
        return
    pairs = np.reshape(value_range, (-1, 2))
    if len(pairs) > 1 and pixels.shape[-1] not in (1, len(pairs)):
        return  # `to_8_bits` refuses it.
    distance = 0 if is_scan else _IMAGE_DISTANCE
    if all(
        _is_washed_out(data_of(pixels[:, n % pixels.shape[-1]]), pairs[n % len(pairs)], distance)
        for n in range(max(len(pairs), pixels.shape[-1]))
    ):
        raise misfit(pixels, name, value_range)


def misfit(pixels: np.ndarray, name: str, value_range: ValueRange) -> UserError:
    """The error for a picture that is on another scale than the run's range."""
    values = data_of(pixels)
    return UserError(
        f"{name} runs from {values.min():g} to {values.max():g}, so data.value_range="
        f"{','.join(f'{end:g}' for end in value_range)} would leave it no contrast. Save it on "
        "that scale, or train with a wider range or with --config.data.value_range=per_file."
    )


def _is_washed_out(values: np.ndarray, limits: np.ndarray, distance: float) -> bool:
    low, high = limits
    span = high - low
    if 0 <= values.min() < values.max() <= 1 and (values % 1).any() and span >= 100:
        return True  # These are fractions, and the range is one of counts.
    # The range's darkest tenth may hold a background, which is dark on any scale.
    kept = np.count_nonzero((values > low + span / 10) & (values <= high))
    for clipped in values[values > high], values[values < low]:
        is_most = len(clipped) >= max(_WASHED_OUT * (len(clipped) + kept), len(values) / 10)
        if is_most and np.ptp(ground(clipped)) > span / 2:  # It is not blank.
            middle = np.median(clipped)
            if max(middle - high, low - middle) > distance * span:
                return True
    return False
