"""A small summary of an image's values, from which a value range is measured or checked."""

import math
from typing import NamedTuple

import numpy as np

from nlnet.data.preprocess import is_data

_SAMPLE_VALUES, _MIN_SAMPLE_PIXELS = 1 << 15, 256  # of one image
_GROUND = (0.05, 0.95)  # The values between these quantiles are the ground on which objects lie.
_MAX_SHARPNESS = 10  # A pixel that stands out this many times more than a neighbour is a hot one.


class Sample(NamedTuple):
    """What `sample` finds in one image or volume."""

    pixels: np.ndarray  # [pixels, channels], with a declared no-data value masked
    objects: np.ndarray  # [2, channels]: the darkest and brightest small object, or NaN
    noise: np.ndarray  # [channels]: the usual difference between neighbours


def sample(values: np.ndarray, no_data: float | None = None) -> Sample:
    """Summarises [..., height, width, channels].

    Args:
        values: An image or a volume, as stored.
        no_data: The value that the file declares to be no measurement.

    Returns:
        Some of its pixels, and what only their neighbours can show.

    Example:
        >>> sample(stars).objects[1]
        array([31250.])
    """
    pixels = sample_pixels(values, no_data)
    pairs = [values[..., 1:, :], values[..., :-1, :]] if values.shape[-2] > 1 else [values] * 2
    with np.errstate(all="ignore"):  # No-data values may overflow.
        steps = np.subtract(*map(sample_pixels, pairs), dtype=np.float64)
        noise = [np.median(data_of(each)) for each in np.abs(steps).T]
        objects = [_objects(values[..., n], each, no_data) for n, each in enumerate(pixels.T)]
    return Sample(pixels, np.transpose(objects), np.array(noise))


def sample_pixels(values: np.ndarray, no_data: float | None = None) -> np.ndarray:
    """A bounded [pixels, channels] sample of [..., channels]. `no_data` is masked."""
    count = math.prod(values.shape[:-1])
    wanted = max(_SAMPLE_VALUES // values.shape[-1], _MIN_SAMPLE_PIXELS)
    # Not evenly spaced, which could meet one column only.
    random = np.random.RandomState(0)
    places = random.randint(count, size=wanted) if count > wanted else np.arange(count)
    pixels = values[np.unravel_index(places, values.shape[:-1])]
    return pixels if no_data is None else np.ma.masked_array(pixels, pixels == no_data)


def data_of(pixels: np.ndarray) -> np.ndarray:
    """The values that do not stand for no data, as flat float64. One 0 if there are none."""
    values = np.ma.compressed(pixels).astype(np.float64)
    values = values[is_data(values)]
    return values if len(values) else np.zeros(1)


def ground(values: np.ndarray) -> np.ndarray:
    """The two ends of most of these values."""
    return np.quantile(values, _GROUND)


def _objects(channel: np.ndarray, pixels: np.ndarray, no_data: float | None) -> list[float]:
    """The extremes that stand out from the ground with their four neighbours, unlike hot pixels."""
    low, high = ground(data_of(pixels))
    middle, reach = float(low + high) / 2, float(high - low)
    found = [math.nan]
    for plane in channel if channel.ndim == 3 else [np.atleast_2d(channel)]:
        inner = plane[1:-1, 1:-1]
        y, x = np.nonzero((inner > middle + reach) | (inner < middle - reach))
        values = inner[y, x].astype(np.float64)
        heights = np.abs(values - middle)
        is_object = is_data(values) & (values != (math.nan if no_data is None else no_data))
        for down, across in (0, 1), (2, 1), (1, 0), (1, 2):
            beside = np.sign(values - middle) * (plane[y + down, x + across] - middle)
            is_object &= beside > np.maximum(reach, heights / _MAX_SHARPNESS)
        if is_object.any():
            found += values[is_object].min(), values[is_object].max()
    return [np.fmin.reduce(found), np.fmax.reduce(found)]
