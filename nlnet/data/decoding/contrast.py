"""The value range of volumes: one that all share, as in CT, or each volume's own, as in MRI."""

import contextlib
import random
from collections.abc import Sequence

import numpy as np

from nlnet.data import ranges
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.decoding.volumes import Volume, is_nifti, open_volume
from nlnet.data.preprocess import DTYPE, PER_FILE, ValueRange, own_range, to_8_bits
from nlnet.errors import UserError

LUNG_WINDOW = (-1250.0, 250.0)  # Hounsfield units

_AIR = -1024.0  # Lower values only pad the scanner's circle. Raw counts start here.
_BYTES = (0.0, 255.0)
# Volumes whose ranges differ by more than this factor have no common scale. An MRI's scale is
# arbitrary, while a microscope's stack may just be dim.
_SCAN_SPREAD, _HELD_OUT_SPREAD, _STACK_SPREAD = 1.5, 4, 16
_MISFIT = 100  # A range this many times wider or narrower than a scan's leaves no picture.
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
    samples, is_uint8 = _sample_volumes(paths, channels)
    are_scans = any(map(is_nifti, paths))
    if not samples or (all(is_uint8) and not are_scans):
        return DTYPE
    if lung_window and all(map(_lung_window, samples)):
        return LUNG_WINDOW
    in_hounsfield_units = list(map(_is_hounsfield, samples))
    if any(in_hounsfield_units) and all(map(_may_be_hounsfield, samples)):
        return ranges.measure([np.maximum(sample, _AIR) for sample in samples])
    if any(in_hounsfield_units) or _differ(samples, _SCAN_SPREAD if are_scans else _STACK_SPREAD):
        return PER_FILE
    if are_scans and _differ(samples + _sample_volumes(held_out, channels)[0], _HELD_OUT_SPREAD):
        return PER_FILE
    if any(is_uint8):  # A range leaves these as they are.
        return _BYTES if all(is_uint8) or all(map(_is_bytes, samples)) else PER_FILE
    return ranges.measure(samples)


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
            "Give volumes that all have the same channels."
        )


def _sample_volumes(paths: Sequence[str], channels: int) -> tuple[list[np.ndarray], list[bool]]:
    """A sample of each volume that is not blank, and whether that volume is uint8."""
    samples, is_uint8, decoded = [], [], 0
    for path in random.Random(0).sample(sorted(paths), min(len(paths), _MAX_VOLUMES)):
        with contextlib.suppress(UserError):  # It is reported when the file is used.
            values = open_volume(path).read()
            decoded += values.size
            if values.shape[-1] == channels and np.ptp(_finite(sample := ranges.sample(values))):
                samples.append(sample.astype(np.float32))
                is_uint8.append(values.dtype == np.uint8)
        if len(samples) >= _MIN_VOLUMES and decoded > _MAX_VALUES:
            break
    return samples, is_uint8


def _differ(samples: Sequence[np.ndarray], spread: float) -> bool:
    """Whether, in some channel, all the samples span more than `spread` times what one does."""
    limits = np.reshape([own_range(sample) for sample in samples], (len(samples), -1, 2))
    return bool((np.ptp(limits, axis=(0, 2)) > spread * np.ptp(limits, axis=2).min(0)).any())


def _limits(values: np.ndarray, value_range: ValueRange, name: str) -> ValueRange:
    """The range to apply to one volume."""
    if value_range == DTYPE:
        return _by_sign(values, name) if is_nifti(name) else DTYPE
    if value_range == PER_FILE:
        return own_range(values)
    sample = ranges.sample(values)
    if value_range == LUNG_WINDOW:
        return _lung_window(sample) or _by_sign(values, name)
    if is_nifti(name) and values.dtype != np.uint8:
        low, high = own_range(sample.reshape(-1, 1))
        ratio = (high - low) / np.ptp(value_range)
        limit = np.inf if _may_be_hounsfield(sample) else _MISFIT  # CT windows may be narrow.
        if value_range == _BYTES:  # This is the range of 8-bit training scans, and no window.
            limit = _SCAN_SPREAD
        if low < high and not 1 / _MISFIT < ratio < limit:
            raise UserError(
                f"{name} runs from {low:g} to {high:g}, so data.value_range="
                f"{','.join(f'{end:g}' for end in value_range)} would leave it no contrast. "
                "Save it on that scale, or train with --config.data.value_range=per_file."
            )
    return value_range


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


def _lung_window(sample: np.ndarray) -> tuple[float, float] | None:
    """The lung window in a chest CT's own unit, or None if that is unknown."""
    values = _finite(sample)
    if _is_hounsfield(values):
        return LUNG_WINDOW
    if _is_bytes(values):  # already windowed
        return _BYTES
    if values.min() >= 0 and values.max() <= 1:
        return 0, 1
    dense = values[values > 500] + _AIR
    if len(dense) and abs(np.median(dense)) < 150:  # Soft tissue is near 0 in Hounsfield units.
        return LUNG_WINDOW[0] - _AIR, LUNG_WINDOW[1] - _AIR
    return None


def _is_hounsfield(sample: np.ndarray) -> bool:
    """Whether there is air or lung below -200, and little that is as dense as bone."""
    values = _finite(sample)
    return bool(np.mean((values > -1500) & (values < -200)) > 0.005 and np.mean(values > 700) < 0.1)


def _may_be_hounsfield(sample: np.ndarray) -> bool:
    """Whether there is fat or air, if little. Raw counts have no such values."""
    return bool(((sample > -1500) & (sample < -20)).any())


def _is_bytes(sample: np.ndarray) -> bool:
    values = _finite(sample)
    return bool(values.min() >= 0 and 2 < values.max() < 256)


def _finite(sample: np.ndarray) -> np.ndarray:
    values = sample[np.isfinite(sample)]
    return values if len(values) else np.zeros(1)
