"""Measures the value range that gives data of more than 8 bits its contrast."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from nlnet.data.preprocess import DTYPE, FILL_VALUES, FULL_16_BITS, HUGE, TAIL, ValueRange
from nlnet.data.samples import Sample, ground
from nlnet.errors import UserError

MAX_IMAGES = 256  # that are decoded to measure a data set
_MARGIN = 0.25  # how far the range reaches into the tails, relative to the rest
_MIN_FILL = 0.5  # A range suits the channels that fill this share of it.
_USUAL_RANGES = ((0.0, 1.0), (0.0, 255.0), FULL_16_BITS)
_LARGE_FILL_VALUE = 9999  # From here on, any highest value may stand for no data.
_OTHER_SCALE = 50  # Floats this many times smaller than the integers beside them are refused.
# One image in 20 may be an outlier, if it lies three times the others' range beyond that range.
_IMAGES_PER_OUTLIER, _OUTLIER_DISTANCE, _MIN_IMAGES_FOR_OUTLIERS = 20, 3, 5
# A ground is no picture if it spans at most 20 times its noise, or a 20th of its objects' height.
_PLAIN_GROUND = 20


def choose(samples: Mapping[str, Sample]) -> ValueRange:
    """A data set's `data.value_range`, from the `sample` of named images of more than 8 bits.

    It is "dtype" if there are none, if they are 8-bit pixels in a wider type, or if they fill their
    types' ranges and have no gaps.
    """
    if all(holds_8_bits(each.pixels) for each in samples.values()) and not _has_wide_objects(
        samples
    ):
        return DTYPE  # They must match 8-bit files in `predict`.
    floats = {name: each for name, each in samples.items() if each.pixels.dtype.kind == "f"}
    integers = {name: each for name, each in samples.items() if name not in floats}
    kinds = [(floats, _USUAL_RANGES[0]), (integers, FULL_16_BITS)]
    found = [(measure(list(kind.values())), usual, kind) for kind, usual in kinds if kind]
    if all(
        limits == usual and all(_lies_within(each.pixels, usual) for each in kind.values())
        for limits, usual, kind in found
    ):
        return DTYPE
    if len(found) == 1:
        return found[0][0]
    if max(map(abs, found[0][0])) * _OTHER_SCALE < max(map(abs, found[1][0])):
        raise UserError(
            f"{min(integers)} holds integers and {min(floats)} far smaller floats, so no one range "
            "suits both. Save all images on one scale, or scale each by itself with "
            "--config.data.value_range=per_file."
        )
    return measure(list(samples.values()))


def holds_8_bits(values: np.ndarray) -> bool:
    """Whether these are 8-bit pixels that were divided by 255, or stretched to 16 bits."""
    is_float = values.dtype.kind == "f"
    if not _lies_within(values, _USUAL_RANGES[0] if is_float else FULL_16_BITS):
        return False
    pixels = values.astype(np.float32) * 255 if is_float else values / 257
    return np.allclose(pixels, np.rint(pixels), rtol=1e-3 * is_float, atol=0)


def spread(total: int, count: int = MAX_IMAGES) -> list[int]:
    """At most `count` evenly spaced indices below `total`."""
    count = min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def measure(samples: Sequence[Sample]) -> tuple[float, ...]:
    """The value range of some images, whatever their order.

    Args:
        samples: The `sample` of each image. Grey ones count for every channel.

    Returns:
        LOW,HIGH if one pair leaves every channel half of its grey levels, and else a pair for
        each. Data that fills 0 to 1, 255 or 65535 gets just that.

    Example:
        >>> measure([sample(np.arange(700, 1701, dtype=np.uint16)[None, :, None])])
        (700.0, 1700.0)
    """
    count = max(each.pixels.shape[-1] for each in samples)
    channels = np.array([_measure_channel(samples, index) for index in range(count)])
    known = channels[~np.isnan(channels[:, 0])]
    if not len(known):
        return _USUAL_RANGES[0]
    spans = known[:, 2] - known[:, 1]
    shared = _rounded(known[:, 0].min(), known[:, 3].max())
    for low, high in (*_USUAL_RANGES, shared):
        slack = (high - low) / 50  # Resampling overshoots a little.
        holds_all = low - slack <= known[:, 1].min() and known[:, 2].max() <= high + slack
        if holds_all and spans.any() and spans[spans > 0].min() >= _MIN_FILL * (high - low):
            return low, high
    pairs = [_rounded(low, high) if low < high else shared for low, _, _, high in channels]
    return pairs[0] if len(set(pairs)) == 1 else tuple(limit for pair in pairs for limit in pair)


def _has_wide_objects(samples: Mapping[str, Sample]) -> bool:
    """Whether objects that the sampled pixels may have missed need more than 8 bits."""
    objects = (
        each.objects[~np.isnan(each.objects)].astype(each.pixels.dtype) for each in samples.values()
    )
    return not all(map(holds_8_bits, objects))


def _lies_within(values: np.ndarray, limits: tuple[float, float]) -> bool:
    is_usual_type = values.dtype.kind in "uf" and not np.ma.is_masked(values)
    return is_usual_type and bool(((limits[0] <= values) & (values <= limits[1])).all())


def _measure_channel(samples: Sequence[Sample], index: int) -> tuple[float, ...]:
    """LOW, the two ends of the bulk of the values, and HIGH."""
    samples = [Sample(*(part[..., index % part.shape[-1]] for part in each)) for each in samples]
    images = [np.ma.filled(each.pixels.astype(np.float64), np.nan) for each in samples]
    images = [np.sort(each[np.abs(each) < HUGE]) for each in images]  # This drops NaN too.
    values = np.sort(np.concatenate(images))
    if not len(values):
        return (math.nan,) * 4
    fills = _fill_values(values)
    images = [data for each in images if len(data := each[~np.isin(each, fills)])]
    data = np.sort(np.concatenate(_without_outliers(images)))
    start, end = _bulk(data)
    if start == end:  # Nearly all is background, so the rest is the picture.
        rest = data[data != start]
        start, end = np.sort([start, *_bulk(rest)])[::2] if len(rest) else (start, end)
    darkest, brightest = _object_range(samples, data, fills)
    start, end = min(start, darkest), max(end, brightest)
    margin = _MARGIN * (end - start)
    low, high = np.clip([values[0], values[-1]], [start - margin, end], [start, end + margin])
    return low, start, end, high


def _object_range(samples: Sequence[Sample], data: np.ndarray, fills: list[float]) -> np.ndarray:
    """The range of small objects if they are the picture, and not a picture's glints or roofs."""
    middle, width = np.median(data), np.ptp(ground(data))
    objects = np.array([each.objects for each in samples])
    objects[np.isnan(objects) | np.isin(objects, fills)] = middle
    heights = np.sort((objects - middle) * [-1, 1], axis=0).clip(min=0)
    if len(samples) >= _MIN_IMAGES_FOR_OUTLIERS:
        usual = heights[-1 - math.ceil(len(samples) / _IMAGES_PER_OUTLIER)]
        heights[heights > (1 + _OUTLIER_DISTANCE) * usual] = 0
    highest, noise = heights.max(0), np.median([each.noise for each in samples])
    is_plain = (width <= _PLAIN_GROUND * noise) | (_PLAIN_GROUND * width <= highest)
    return middle + highest * is_plain * [-1, 1]


def _bulk(values: np.ndarray) -> tuple[float, float]:
    tail = int(len(values) * TAIL)
    return values[tail], values[-1 - tail]


def _fill_values(values: np.ndarray) -> list[float]:
    """The undeclared no-data values, such as -9999, 0 or 65535: they lie far from the rest."""
    lowest, highest = values[0], values[-1]
    is_flat_top = highest >= _LARGE_FILL_VALUE and highest in values[-2:-1]
    others = [(lowest, lowest < 0), (0, highest > 1), (highest, is_flat_top)]
    suspects = [*FILL_VALUES, *(value for value, is_suspect in others if is_suspect)]
    rest = values[~np.isin(values, suspects)]
    if not len(rest):
        return []
    start, end = _bulk(rest)
    return [value for value in suspects if max(start - value, value - end) > end - start > 0]


def _without_outliers(images: list[np.ndarray]) -> list[np.ndarray]:
    """Drops the few images on a far larger scale, which would leave the others no contrast."""
    if len(images) < _MIN_IMAGES_FOR_OUTLIERS:
        return images
    starts, ends = np.transpose([_bulk(each) for each in images])
    spare = math.ceil(len(images) / _IMAGES_PER_OUTLIER)
    start, end = np.sort(starts)[spare], np.sort(ends)[-1 - spare]
    reach = _OUTLIER_DISTANCE * (end - start) or math.inf
    return list(itertools.compress(images, (starts >= start - reach) & (ends <= end + reach)))


def _rounded(low: float, high: float) -> tuple[float, float]:
    """To digits that matter, since users read these numbers."""
    if low == high:
        low, high = min(low, 0.0), max(high, 0.0) if high else 1.0
    digits = 3 - math.floor(math.log10(high - low))
    return round(float(low), digits), round(float(high), digits)
