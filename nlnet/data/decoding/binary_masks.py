"""Tells black-and-white masks, soft or compressed ones included, from masks of more classes."""

import dataclasses
import functools

import numpy as np

from nlnet.data.decoding.mask_files import WHITE, StoredMask, count_values

THRESHOLD = 128
DARK = 32  # Compression moves black and white by less than this.
_NOISE = 3  # It may leave a few flat blocks this far from them,
_MIN_AREA = 0.02  # but not this share of all blocks.
_MAX_TINT = 24  # between the bands of a grey that was compressed as colour
_MIN_EDGE_STEP = 12  # Across 3 pixels, an edge changes by more than this, and an area does not.
_MAX_SMOOTH_SHARE = 0.1
_MIN_SLOPE_SHARE = 0.25
_MIN_MIDDLE_SHARE = 0.05  # Below this share of all greys, the middle ones are peaks of noise.


def without_ignored(mask: StoredMask, ignore_label: int) -> tuple[StoredMask, np.ndarray | None]:
    """The mask with its ignored pixels at 0, and where they are. White is never ignored."""
    if ignore_label == WHITE or mask.is_lossy:
        return mask, None
    ignored = mask.values == ignore_label
    if ignored.ndim == 3:
        ignored = ignored[..., :1]
    if not ignored.any():
        return mask, None
    values = np.where(ignored, 0, mask.values)
    return dataclasses.replace(mask, values=values), ignored.reshape(values.shape[:2])


def brightness(mask: StoredMask, use_alpha: bool = False) -> np.ndarray | None:
    """uint8 [height, width] of the greys that a viewer shows, or None if it is not grey.

    A mask of one colour is drawn in its alpha band, if at all. `use_alpha` prefers that band.
    """
    bands = np.atleast_3d(mask.values)
    if mask.palette is not None:
        used = mask.palette[list(count_values(mask.values))]
        merges_ids = len(np.unique(used, axis=0)) < len(used)
        if merges_ids or (_is_tinted(used[None, :, :3]) and used.shape[-1] == 3):
            return None
        bands = mask.palette[mask.values]
    if bands.shape[-1] > 4:
        return None
    if bands.shape[-1] in (2, 4):
        bands, alpha = bands[..., :-1], bands[..., -1:]
        if use_alpha and mask.palette is None:
            bands = alpha
        elif alpha.min() < WHITE and (bands == bands[0, 0]).all():
            if alpha.any() and not bands.any() and mask.palette is None:
                return None  # This is black ink, or else an empty mask with a margin of no data.
            bands = alpha
    if bands.dtype != np.uint8:
        high = bands.max()
        if not (bands.min() >= 0 and high < 2**16):
            return None
        if high > WHITE:
            bands = np.maximum(bands // 256, bands > 0)  # Small ids must not pass for black.
        elif bands.dtype.kind == "f" and high <= 1:
            bands = np.rint(bands * WHITE) if (bands % 1).any() else bands
        bands = bands.astype(np.uint8)
    if bands.shape[-1] == 1:
        return bands[..., 0]
    return None if _is_tinted(bands) else functools.reduce(np.maximum, np.moveaxis(bands, -1, 0))


def ink(mask: StoredMask) -> tuple[int, ...] | None:
    """The colour of the visible pixels, if the mask has an alpha band and they have only one."""
    if not mask.has_alpha:
        return None
    visible = mask.values[mask.values[..., -1] > 0][:, :-1]
    is_flat = visible.size and (visible == visible[0]).all()
    return tuple(np.resize(visible[0], 3).tolist()) if is_flat else None


def is_black_and_white(grey: np.ndarray, is_lossy: bool) -> bool:
    """Whether any other grey is only an edge or noise. A class of its own would be an area."""
    levels = count_values(grey)
    between = levels.keys() - {0, WHITE}
    if not between or (max(levels) == 1 and not is_lossy):
        return True
    if max(between) < DARK and not is_lossy:  # These are ids, since blurring leaves higher ones.
        return False
    low, high = _block_ranges(grey, 8)
    areas, blocks = np.unique(low[low == high], return_counts=True)
    is_noise = ((areas <= _NOISE) | (areas >= WHITE - _NOISE)) & (blocks < _MIN_AREA * low.size)
    areas = areas[~is_noise]
    if (areas < DARK).sum() > 1 or (areas > WHITE - DARK).sum() > 1 or _is_middle(areas).any():
        return False
    middle = sum(count for level, count in levels.items() if DARK <= level <= WHITE - DARK)
    low, high = _block_ranges(grey, 3)
    smooth = 9 * np.count_nonzero(_is_middle(low) & (high - low <= _MIN_EDGE_STEP))
    if smooth > _MAX_SMOOTH_SHARE * middle or middle > grey.size / 2:
        return False
    is_noisy = is_lossy or middle < _MIN_MIDDLE_SHARE * sum(levels[level] for level in between)
    return is_noisy or _count_slopes(grey) >= _MIN_SLOPE_SHARE * middle


def _count_slopes(grey: np.ndarray) -> int:
    """Middle greys with a lighter neighbour. Edges have one, and a class of thin lines has not."""
    padded = np.pad(grey, 1)
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return int(
        np.count_nonzero(_is_middle(grey) & (functools.reduce(np.maximum, neighbours) > grey))
    )


def _is_middle(levels: np.ndarray) -> np.ndarray:
    return (levels >= DARK) & (levels <= WHITE - DARK)


def _is_tinted(bands: np.ndarray) -> bool:
    return any(
        np.abs(bands[..., index].astype(np.int16) - bands[..., 0]).max() > _MAX_TINT
        for index in (1, 2)
    )


def _block_ranges(grey: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value in each whole square of this side."""
    rows, columns = grey.shape[0] // side, grey.shape[1] // side
    blocks = grey[: rows * side, : columns * side].reshape(rows, side, columns, side)
    pixels = blocks.transpose(1, 3, 0, 2).reshape(side * side, rows, columns)
    return pixels.min(0), pixels.max(0)
