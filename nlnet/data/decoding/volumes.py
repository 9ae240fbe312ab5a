"""CT scans and their masks in NIfTI files, as axial slices."""

import contextlib
import gzip
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from nlnet.data.decoding.images import Location, open_file
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote
from nlnet.support.extras import import_extra

MAX_VOXELS = 1 << 30
LUNG_WINDOW = (-1250, 250)  # Hounsfield units

# Slices run towards the head, rows to the back and columns to the patient's left, as radiologists
# view them. Scanners store any of 48 orders, and a mirrored one would swap the lungs.
_AXES = "SPL"
_NIFTI_2_HEADER_BYTES = 540


def read_volume(path: Location) -> tuple[np.ndarray, Any]:
    """uint8 [slices, height, width, 1] and the nibabel image. `as_stored` turns slices back."""
    volume = _open(path)
    values = _slices(path, volume, _reorientation(volume))
    lowest, highest = values.min(), values.max()
    if not (np.isfinite([lowest, highest]).all() and (lowest < 0 or highest < 256)):
        raise UserError(
            f"{path} holds values from {lowest} to {highest}. A CT scan must be in Hounsfield "
            "units, or already scaled to 0–255."
        )
    low, high = LUNG_WINDOW if lowest < 0 else (0, 255)  # Air is at −1000 in Hounsfield units.
    slices = np.empty((*values.shape, 1), np.uint8)
    for index, plane in enumerate(values):
        scaled = (plane.astype(np.float32) - low) * (255 / (high - low))
        slices[index, ..., 0] = np.rint(scaled.clip(0, 255))
    return slices, volume


def read_mask(path: Location, scan: Location) -> np.ndarray:
    """A mask's values, oriented by its scan: tools often save masks without the affine."""
    return _slices(path, _open(path), _reorientation(_open(scan)))


def read_shape(path: Location) -> tuple[tuple[int, ...], int]:
    """From the header alone: the shape as it is stored, and the number of slices."""
    volume = _open(path)
    return volume.shape[:3], volume.shape[np.argmin(_reorientation(volume)[:, 0])]


def as_stored(slices: np.ndarray, volume: Any) -> np.ndarray:
    """[slices, height, width] in the axes of the nibabel image, so that its affine fits them."""
    orientations = _nibabel().orientations
    back = orientations.ornt_transform(
        orientations.axcodes2ornt(_AXES), orientations.io_orientation(volume.affine)
    )
    return orientations.apply_orientation(slices, back)


def _slices(path: Location, volume: Any, reorientation: np.ndarray) -> np.ndarray:
    with _reading(path):
        values = np.asanyarray(volume.dataobj).reshape(volume.shape[:3])
    return _nibabel().apply_orientation(values, reorientation)


def _reorientation(volume: Any) -> np.ndarray:
    orientations = _nibabel().orientations
    return orientations.ornt_transform(
        orientations.io_orientation(volume.affine), orientations.axcodes2ornt(_AXES)
    )


def _open(path: Location) -> Any:
    with _reading(path):
        volume = _load(path)
        _reorientation(volume)  # fails on an affine that gives an axis no direction
    if len(volume.shape) < 3 or math.prod(volume.shape[3:]) != 1 or 0 in volume.shape:
        raise UserError(f"{path} has the shape {volume.shape}, but a scan has three axes.")
    if math.prod(volume.shape) > MAX_VOXELS:
        raise UserError(
            f"{path} has {math.prod(volume.shape):,} voxels, and the limit is {MAX_VOXELS:,}. "
            "Cut it into parts."
        )
    return volume


def _load(path: Location) -> Any:
    nibabel, file = _nibabel(), open_file(path)
    if not is_remote(os.fspath(path)):
        file.close()  # nibabel opens it again when the voxels are needed.
        return nibabel.load(path, mmap=False)
    stream = gzip.open(file) if os.fspath(path).lower().endswith(".gz") else file  # noqa: SIM115
    is_version_2 = nibabel.Nifti2Header.may_contain_header(stream.read(_NIFTI_2_HEADER_BYTES))
    return (nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image).from_stream(stream)


@contextlib.contextmanager
def _reading(path: Location) -> Iterator[None]:
    nibabel = _nibabel()
    nibabel_errors = (
        nibabel.filebasedimages.ImageFileError,
        nibabel.spatialimages.HeaderDataError,
        nibabel.wrapstruct.WrapStructError,
    )
    try:
        yield
    except UserError:
        raise
    except (OSError, EOFError, ValueError, zlib.error, *nibabel_errors) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} cannot be read as a NIfTI volume: {cause}") from error


def _nibabel() -> Any:
    return import_extra("nibabel", "medical")
