"""The value range of volumes: one that all share, as in CT, or each volume's own, as in MRI."""

import contextlib
import random
from collections.abc import Sequence

import numpy as np

from nlnet.data import ranges
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.decoding.volumes import Volume, is_nifti, open_volume, slices_hint
from nlnet.data.preprocess import DTYPE, PER_FILE, TAIL, ValueRange, own_range, to_8_bits
from nlnet.data.samples import Sample, data_of, ground, sample, sample_pixels
from nlnet.errors import UserError

LUNG_WINDOW = (-1250.0, 250.0)  # Hounsfield units

_AIR = -1024.0  # Lower values only pad the scanner's circle. Raw counts start here.
_FAT, _DENSE = (
    -20,
    500,
)  # Fat is below the first in Hounsfield units; raw tissue is above the second.
_BYTES = (0.0, 255.0)
# Volumes whose ranges differ by more than this factor have no common scale. An MRI's scale is
# arbitrary, while a microscope's stack may just be dim.
_SCAN_SPREAD, _HELD_OUT_SPREAD, _STACK_SPREAD = 1.5, 4, 16
_GROUND_SPREAD = 4  # Stacks whose grounds agree within this factor have one after all.
_MIN_GREYS = 8  # A scan that would get fewer is on another scale,
_BLANK = 8  # unless it spans no more than this many times its noise.
# Bounds on what is decoded to measure the range.
_MIN_VOLUMES, _MAX_VOLUMES, _MAX_VALUES = 16, 256, 10**9


def measure_range(
    paths: Sequence[str], channels: int, held_out: Sequence[str] = (), lung_window: bool = False
) -> ValueRange:
    """The `data.value_range` that suits some training volumes.

    Args:
        paths: The volumes.
        channels: The network's. Volumes with another number are left out.
        held_out: The other splits' volumes. They change no limit, but may show that the scans
            have no common scale, and that the training scans agree by chance.
        lung_window: Whether to take LUNG_WINDOW if they are all CT in a known unit.

    Returns:
        LOW,HIGH (once, or for each channel) if they have a common scale, or else "per_file".

    Example:
        >>> measure_range(["mri_1.nii.gz", "mri_2.nii.gz"], channels=1)
        'per_file'
    """
    found = _sample_volumes(paths, channels)
    samples = [each.pixels.astype(np.float32) for each in found]
    is_uint8 = [each.pixels.dtype == np.uint8 for each in found]
    are_scans = any(map(is_nifti, paths))
    if not samples or (all(is_uint8) and not are_scans):
        return DTYPE
    if lung_window and all(map(_lung_window, samples)):
        return LUNG_WINDOW
    in_hounsfield_units = list(map(_is_hounsfield, samples))
    if any(in_hounsfield_units) and all(map(_may_be_hounsfield, samples)):
        # Metal and dense bone must not cost the soft tissue its contrast, so they are no objects.
        return ranges.measure(
            [
                Sample(each.pixels.astype(np.float32).clip(_AIR), each.objects * np.nan, each.noise)
                for each in found
            ]
        )
    if any(in_hounsfield_units) or (are_scans and _differ(samples, _SCAN_SPREAD)):
        return PER_FILE
    # Stacks on one ground have one scale, however many bright objects each holds.
    if _differ(samples, _STACK_SPREAD) and not _share_a_ground(samples):
        return PER_FILE
    others = [each.pixels for each in _sample_volumes(held_out if are_scans else (), channels)]
    if others and _differ(samples + others, _HELD_OUT_SPREAD):
        return PER_FILE
    if any(is_uint8):  # A range leaves these as they are.
        return _BYTES if all(is_uint8) or all(map(_is_bytes, samples)) else PER_FILE
    return ranges.measure(found)


def read_slices(volume: Volume, pixels: PixelReader) -> np.ndarray:
    """Decodes a volume to the pixels that a run's network sees, before any resize.

    Args:
        volume: What `open_volume` gave.
        pixels: The run's channel count and value range.

    Returns:
        uint8 [slices, height, width, channels]. NaN becomes black.

    Example:
        >>> read_slices(open_volume("mri.nii.gz"), PixelReader(1, "per_file")).shape
        (35, 51, 35, 1)
    """
    check_channels(volume.path, volume.channels, pixels.channels)
    values = volume.read()
    limits = _limits(values, pixels.value_range, volume.path)
    slices = np.empty((*values.shape[:3], pixels.channels), np.uint8)
    for index, plane in enumerate(values):
        if pixels.value_range == PER_FILE:
            plane = plane.astype(np.float32)  # so that uint8 is scaled too
        slices[index] = to_8_bits(plane, volume.path, limits)
    return slices


def check_channels(path: str, count: int, channels: int) -> None:
    """Refuses a volume that a network with these channels cannot take. Grey suits RGB."""
    if count != channels and (count, channels) != (1, 3):
        raise UserError(
            f"{path} has {count} channels, but the network takes {channels}. "
            "Give volumes that all have the same channels." + slices_hint(path)
        )


def _sample_volumes(paths: Sequence[str], channels: int) -> list[Sample]:
    """A sample of each volume that is not blank."""
    samples, decoded = [], 0
    for path in random.Random(0).sample(sorted(paths), min(len(paths), _MAX_VOLUMES)):
        with contextlib.suppress(UserError):  # It is reported when the file is used.
            values = open_volume(path).read()
            decoded += values.size
            if values.shape[-1] == channels and np.ptp(_finite((found := sample(values)).pixels)):
                samples.append(found)
        if len(samples) >= _MIN_VOLUMES and decoded > _MAX_VALUES:
            break
    return samples


def _differ(samples: Sequence[np.ndarray], spread: float) -> bool:
    """Whether, in some channel, all the samples span more than `spread` times what one does."""
    limits = np.reshape([own_range(pixels) for pixels in samples], (len(samples), -1, 2))
    return bool((np.ptp(limits, axis=(0, 2)) > spread * np.ptp(limits, axis=2).min(0)).any())


def _share_a_ground(samples: Sequence[np.ndarray]) -> bool:
    ends = np.array([ground(data_of(pixels)) for pixels in samples])
    return bool(np.ptp(ends) < _GROUND_SPREAD * np.ptp(ends, axis=1).min())


def _limits(values: np.ndarray, value_range: ValueRange, name: str) -> ValueRange:
    """The range to apply to one volume."""
    if value_range == DTYPE:
        return _by_sign(values, name) if is_nifti(name) else DTYPE
    if value_range == PER_FILE:
        return own_range(values)
    if value_range == LUNG_WINDOW:
        return _lung_window(sample_pixels(values)) or _by_sign(values, name)
    if is_nifti(name) and values.dtype != np.uint8:
        _check_scan(sample(values), name, np.array(value_range))
    return value_range


def _check_scan(scan: Sample, name: str, limits: np.ndarray) -> None:
    """Refuses a scan that is on another scale than a shared range."""
    values, value_range = data_of(scan.pixels), tuple(limits)
    has_fat = np.mean((values > -1500) & (values < _FAT)) > TAIL
    is_raw = not has_fat and _is_raw_counts(values) and np.mean(values > _DENSE) > 0.1
    if is_raw and limits.min() < _FAT:
        raise UserError(
            f"{name} seems to hold a CT's raw counts, with soft tissue near 1024, but this run's "
            "data.value_range is in Hounsfield units. Subtract 1024 from it."
        )
    # CT windows may be narrow.
    is_clipped = not _may_be_hounsfield(values) and _is_washed_out(
        values, limits.min(), limits.max()
    )
    extent = np.ptp(_finite(np.append(values, scan.objects))) / np.ptp(limits)
    is_blank = np.ptp(ground(values)) <= _BLANK * scan.noise.max()
    # 0 to 255 is the range of 8-bit training scans, and no window.
    is_wide = value_range == _BYTES and np.ptp(own_range(values[:, None])) > _SCAN_SPREAD * 255
    is_fraction = (
        0 <= values.min() < values.max() <= 1 and (values % 1).any() and np.ptp(limits) >= 100
    )
    if is_wide or is_clipped or is_fraction or (255 * extent < _MIN_GREYS and not is_blank):
        raise UserError(
            f"{name} runs from {values.min():g} to {values.max():g}, so data.value_range="
            f"{','.join(f'{end:g}' for end in value_range)} would leave it no contrast. Save it on "
            "that scale, or train with a wider range or with --config.data.value_range=per_file."
        )


def _is_washed_out(values: np.ndarray, low: float, high: float) -> bool:
    """Whether nine tenths of a scan, its dark background aside, lie above the range."""
    kept = np.mean((values > low + (high - low) / 10) & (values <= high))
    clipped = np.mean(values > high)
    return bool(clipped >= 9 * kept and clipped >= 0.1)


def _by_sign(values: np.ndarray, name: str) -> tuple[float, float]:
    """A scan with negative values is in Hounsfield units, and any other runs from 0 to 255."""
    lowest, highest = np.fmin.reduce(values, None), np.fmax.reduce(values, None)  # without NaN
    if lowest >= 0 and highest >= 256:
        raise UserError(
            f"{name} holds values from {lowest} to {highest}, but this run's data.value_range "
            "takes CT in Hounsfield units, or scans that run from 0 to 255. Convert it, or train "
            "a new run on such scans without that setting."
        )
    return LUNG_WINDOW if lowest < 0 else _BYTES


def _lung_window(pixels: np.ndarray) -> tuple[float, float] | None:
    """The lung window in a chest CT's own unit, or None if that is unknown."""
    values = _finite(pixels)
    if _is_hounsfield(values):
        return LUNG_WINDOW
    if _is_bytes(values):  # already windowed
        return _BYTES
    if values.min() >= 0 and values.max() <= 1:
        return 0, 1
    return (LUNG_WINDOW[0] - _AIR, LUNG_WINDOW[1] - _AIR) if _is_raw_counts(values) else None


def _is_raw_counts(values: np.ndarray) -> bool:
    """Whether soft tissue, which is near 0 in Hounsfield units, is near 1024."""
    dense = values[values > _DENSE] + _AIR
    return bool(len(dense) and abs(np.median(dense)) < 150)


def _is_hounsfield(pixels: np.ndarray) -> bool:
    """Whether there is air or lung below -200, and little that is as dense as bone."""
    values = _finite(pixels)
    return bool(np.mean((values > -1500) & (values < -200)) > 0.005 and np.mean(values > 700) < 0.1)


def _may_be_hounsfield(pixels: np.ndarray) -> bool:
    """Whether there is fat or air, if little. Raw counts have no such values."""
    return bool(((pixels > -1500) & (pixels < _FAT)).any())


def _is_bytes(pixels: np.ndarray) -> bool:
    values = _finite(pixels)
    return bool(values.min() >= 0 and 2 < values.max() < 256)


def _finite(pixels: np.ndarray) -> np.ndarray:
    values = pixels[np.isfinite(pixels)]
    return values if len(values) else np.zeros(1)
