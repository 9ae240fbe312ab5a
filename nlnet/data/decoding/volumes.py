"""NIfTI volumes and TIFF stacks, as slices with the values that they store."""

import abc
import contextlib
import gzip
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nlnet.data.decoding.images import Location, open_file, read_header
from nlnet.data.decoding.tiff import RGB, WHITE_IS_ZERO, Tiff
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote
from nlnet.support.extras import import_extra

NIFTI_SUFFIXES = (".nii", ".nii.gz")
MAX_VOXELS = 1 << 30  # channels included

_TIFF_SUFFIXES = (".tif", ".tiff")
_IMAGEJ_SCALE = ("spacing", "unit", "finterval")
_NIFTI_2_HEADER_BYTES = 540
# The directions of slices, rows and columns in axial, coronal and sagittal views, as radiologists
# see them. Scanners store any of 48 orders, and a mirrored one would swap left and right.
_VIEWS = ("SPL", "PIL", "LIP")
_THICK = 2  # Voxels this many times longer on one axis were scanned as slices across it.
_TOLERANCE = 0.4  # voxels by which a mask's grid may be off
_DEFAULT_AFFINES = (np.eye(4), np.diag([-1.0, -1, 1, 1]))  # of a bare array, in nibabel and ITK


class Volume(abc.ABC):
    """A file of slices. Only its header is read until `read` is called."""

    path: str
    shape: tuple[int, ...]  # as stored, without the channels
    channels: int
    is_rgb: bool
    white_is_zero = False  # It stores one bit a voxel, and `read` inverts that.
    slice_count: int
    slice_size: tuple[int, ...]  # height, width

    @abc.abstractmethod
    def read(self) -> np.ndarray:
        """The values, unscaled, as [slices, height, width, channels]."""

    @abc.abstractmethod
    def as_stored(self, slices: np.ndarray) -> np.ndarray:
        """Turns [slices, height, width, ...] back into [*self.shape, ...]."""

    @abc.abstractmethod
    def open_mask(self, path: str) -> "Volume":
        """Opens a mask so that its slices lie on this volume's, or refuses it."""

    @abc.abstractmethod
    def write_mask(self, ids: np.ndarray, stem: Path) -> None:
        """Writes uint8 [slices, height, width] in this kind of file, adding the suffix."""

    def _check_size(self) -> None:
        voxels = math.prod(self.shape) * self.channels
        if not voxels:
            raise UserError(f"{self.path} has no voxels. Replace or remove it.")
        if voxels > MAX_VOXELS:
            raise UserError(
                f"{self.path} has {voxels:,} voxels, and the limit is {MAX_VOXELS:,}. "
                "Cut it into parts."
            )

    def _check_is_mask(self) -> None:
        if self.channels > 1 and not self.is_rgb:
            raise UserError(
                f"The mask {self.path} has {self.channels} channels, but a mask holds one class id "
                "a voxel. Merge them or, if they are a TIFF's slices, save it with the axes ZYX."
            )

    def _other_size(self, mask: "Volume") -> UserError:
        size, mask_size = ("×".join(map(str, volume.shape)) for volume in (self, mask))
        return UserError(
            f"The mask {mask.path} is {mask_size}, but {self.path} is {size}. "
            "They must have one size."
        )


def is_nifti(path: Location) -> bool:
    return os.fspath(path).lower().endswith(NIFTI_SUFFIXES)


def is_volume(path: Location, first_page: bool = False) -> bool:
    """Whether this is a NIfTI file, or a TIFF with more than one slice."""
    if os.fspath(path).lower().endswith(_TIFF_SUFFIXES):
        with contextlib.suppress(UserError):  # Reading it as a picture says what is wrong.
            return read_header(path, first_page=first_page).slices > 1
    return is_nifti(path)


def slices_hint(path: str) -> str:
    """For an error about a file's colours or channels: a sentence if they may be slices."""
    with contextlib.suppress(UserError):
        if path.lower().endswith(_TIFF_SUFFIXES):
            with _reading(path, "TIFF"), open_file(path) as file:
                if Tiff(file).may_be_slices:
                    return (
                        " It may be a stack of three or four slices, which tifffile saves as RGB. "
                        "If so, save such stacks and their masks with photometric='minisblack'."
                    )
    return ""


def open_volume(path: Location, format1: bool = False) -> Volume:
    """Reads the header of a NIfTI file or a TIFF stack.

    Args:
        path: A local or gs:// file.
        format1: Whether to read NIfTI as runs of format 1 did: in axial slices always, and with
            masks taken as stored.

    Returns:
        The volume.

    Example:
        >>> open_volume("ct.nii.gz").read().shape
        (301, 512, 512, 1)
    """
    name = os.fspath(path)
    volume = Nifti(name, format1) if is_nifti(name) else TiffStack(name)
    volume._check_size()
    return volume


class Nifti(Volume):
    """The first three axes are space, and any others are channels."""

    def __init__(self, path: str, format1: bool) -> None:
        self.path, self._format1 = path, format1
        orientations = _nibabel().orientations
        with _reading(path, "NIfTI volume"):
            self._image = image = _load_nifti(path)
            self.shape, self._grid = image.shape[:3], (*image.shape, 1, 1)[:3]
            directions = orientations.io_orientation(image.affine)
            view = orientations.axcodes2ornt(_VIEWS[0] if format1 else self._view(directions))
            self._turn(orientations.ornt_transform(directions, view))
        dtype = image.get_data_dtype()
        if dtype.kind == "c":
            raise UserError(f"{path} holds complex numbers. Save their magnitudes.")
        self.is_rgb = bool(dtype.names)
        self.channels = math.prod(image.shape[3:]) * len(dtype.names or "1")

    def read(self) -> np.ndarray:
        with _reading(self.path, "NIfTI volume"):
            values = np.asanyarray(self._image.dataobj)
        if values.dtype.names:  # RGB
            values = np.stack([values[name] for name in values.dtype.names], -1)
        return _nibabel().apply_orientation(values.reshape(*self._grid, -1), self._to_slices)

    def as_stored(self, slices: np.ndarray) -> np.ndarray:
        orientations = _nibabel().orientations
        back = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self._to_slices)
        return orientations.apply_orientation(slices, back).reshape(self.shape + slices.shape[3:])

    def open_mask(self, path: str) -> Volume:
        mask = open_volume(path)
        mask._check_is_mask()
        if not isinstance(mask, Nifti):
            raise UserError(f"{self.path} is a NIfTI file, so its mask {path} must be one too.")
        if not self._format1 and self._has_affine() and mask._has_affine():
            if (turn := self._align(mask)) is not None:
                mask._turn(turn)
                return mask
            if sorted(mask._grid) == sorted(self._grid) and not mask._has_default_affine():
                raise UserError(
                    f"By their affines, the voxels of the mask {path} do not lie on those of "
                    f"{self.path}. Resample the mask to the scan (nibabel.processing."
                    "resample_from_to with order=0) or, if only its header is wrong, save it with "
                    "the scan's affine."
                )
        if mask._grid != self._grid:
            raise self._other_size(mask)
        mask._turn(self._to_slices)
        return mask

    def write_mask(self, ids: np.ndarray, stem: Path) -> None:
        image = self._image
        mask = type(image)(self.as_stored(ids), image.affine, image.header, dtype=np.uint8)
        mask.header.set_intent("label")
        mask.header["cal_min"] = mask.header["cal_max"] = 0  # the scan's display range
        mask.to_filename(f"{stem}.nii.gz")

    def _view(self, directions: np.ndarray) -> str:
        """Axial, unless the volume is one slice, or thick slices, across another axis."""
        spacing = _nibabel().affines.voxel_sizes(self._image.affine)
        if 1 in self._grid:
            axis = 2 - self._grid[::-1].index(1)
        elif spacing.max() >= _THICK * np.median(spacing):
            axis = int(spacing.argmax())
        else:
            return _VIEWS[0]
        return _VIEWS[2 - int(directions[axis, 0])]

    def _turn(self, to_slices: np.ndarray) -> None:
        """Sets the nibabel orientation that takes the stored axes to slices, rows and columns."""
        self._to_slices = to_slices
        count, *size = (self._grid[axis] for axis in np.argsort(to_slices[:, 0]))
        self.slice_count, self.slice_size = count, tuple(size)

    def _align(self, mask: "Nifti") -> np.ndarray | None:
        """What turns the mask into this volume's slices, or None if it is on another grid."""
        orientations = _nibabel().orientations
        to_scan = np.linalg.solve(self._image.affine, mask._image.affine)
        turn = orientations.io_orientation(to_scan)
        axes = turn[:, 0].astype(int)
        if tuple(self._grid[axis] for axis in axes) != mask._grid:
            return None
        corners = np.array(list(itertools.product(*((0, n - 1) for n in self._grid), [1]))).T
        moved = to_scan @ orientations.inv_ornt_aff(turn, mask._grid) @ corners
        if np.abs(moved - corners).max() > _TOLERANCE:
            return None
        return np.stack([self._to_slices[axes, 0], self._to_slices[axes, 1] * turn[:, 1]], 1)

    def _has_affine(self) -> bool:
        return bool(self._image.header["sform_code"] or self._image.header["qform_code"])

    def _has_default_affine(self) -> bool:
        return any(np.allclose(self._image.affine, affine) for affine in _DEFAULT_AFFINES)


class TiffStack(Volume):
    """Depth, time and undescribed pages are slices. A single page is a stack of one."""

    def __init__(self, path: str, holds_ids: bool = False) -> None:
        self.path, self._holds_ids = path, holds_ids
        with _reading(path, "TIFF stack"), open_file(path) as file:
            tiff = Tiff(file)
            series, self._resolution = tiff.page.parent.series[0], tiff.page.resolution
            self._metadata = tiff.page.parent.imagej_metadata or {}
        self.slice_count, self.slice_size = tiff.shape[0], tiff.shape[1:3]
        self.channels, self.is_rgb = tiff.shape[3], tiff.page.photometric == RGB
        self.white_is_zero = tiff.dtype == bool and tiff.page.photometric == WHITE_IS_ZERO
        sizes = zip(series.axes, series.shape, strict=True)
        axes = {axis: size for axis, size in sizes if axis in "TZ"}
        if math.prod(axes.values()) != self.slice_count:
            axes = {"Z": self.slice_count}
        self._axes, self.shape = "".join(axes) + "YX", (*axes.values(), *self.slice_size)

    def read(self) -> np.ndarray:
        with _reading(self.path, "TIFF stack"), open_file(self.path) as file:
            return Tiff(file).read(as_shown=self.white_is_zero or not self._holds_ids)

    def as_stored(self, slices: np.ndarray) -> np.ndarray:
        return slices.reshape(self.shape + slices.shape[3:])

    def open_mask(self, path: str) -> Volume:
        if not path.lower().endswith(_TIFF_SUFFIXES):
            raise UserError(
                f"{self.path} is read as a stack of {self.slice_count} slices, so its mask {path} "
                "must be a TIFF with as many. If its pages are channels, save it with the axes CYX."
            )
        mask = TiffStack(path, holds_ids=True)
        mask._check_is_mask()
        if mask.shape not in (self.shape, (self.slice_count, *self.slice_size)):
            raise self._other_size(mask)
        return mask

    def write_mask(self, ids: np.ndarray, stem: Path) -> None:
        """An ImageJ stack, with the voxel size if the input is one too."""
        kept = {key: value for key, value in self._metadata.items() if key in _IMAGEJ_SCALE}
        import_extra("tifffile", "geo").imwrite(
            f"{stem}.tif",
            self.as_stored(ids),
            imagej=self._axes != "ZTYX",  # ImageJ has no such order.
            photometric="minisblack",
            compression="zlib",
            resolution=self._resolution,
            metadata={"axes": self._axes, **kept},
        )


def _load_nifti(path: str) -> Any:
    nibabel, file = _nibabel(), open_file(path)
    if not is_remote(path):
        file.close()  # nibabel opens it again when the voxels are needed.
        return nibabel.load(path, mmap=False)
    stream = gzip.open(file) if path.lower().endswith(".gz") else file  # noqa: SIM115
    is_version_2 = nibabel.Nifti2Header.may_contain_header(stream.read(_NIFTI_2_HEADER_BYTES))
    return (nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image).from_stream(stream)


@contextlib.contextmanager
def _reading(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Decoders raise nearly every kind on damaged files.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"{path} cannot be read as a {kind}: {cause}") from error


def _nibabel() -> Any:
    return import_extra("nibabel", "medical")
