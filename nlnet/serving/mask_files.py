"""Writes masks in the kind of file that their input came in, and overlays to look at."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from nlnet import pictures
from nlnet.data.decoding.images import open_file
from nlnet.data.decoding.volumes import as_stored
from nlnet.errors import UserError
from nlnet.support.extras import import_extra

OVERLAYS = "overlays"
_LARGEST_OVERLAY = 2048  # pixels a side
_ORIENTATION = 274
# Pixel scale, tie points, transformation, the three of the key directory, and a sensor model.
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)


def distinct_stems(names: Sequence[str]) -> list[str]:
    """Each name without its suffix, or with it where two would then be one, in any case."""
    stems = [str(PurePath(name.removesuffix(".gz")).with_suffix("")) for name in names]
    counts = collections.Counter(stem.casefold() for stem in stems)
    taken = set(counts)
    for index, name in enumerate(names):
        if counts[stems[index].casefold()] > 1:
            while name.casefold() in taken:
                name += "_"
            stems[index] = name
            taken.add(name.casefold())
    return stems


def georeferencing(path: str) -> list[tuple[Any, ...]]:
    """The tags that place a TIFF on the earth, if it has any."""
    with open_file(path) as file, import_extra("tifffile", "geo").TiffFile(file) as tiff:
        tags = tiff.pages.first.tags
        found = [tags[code] for code in _GEO_TAGS if code in tags]
        if found and tags.valueof(_ORIENTATION, 1) != 1:
            raise UserError(
                f"{path} is georeferenced but stored turned or mirrored, so its mask would lie "
                "elsewhere on the map. Remove its Orientation tag."
            )
        # Text keeps its bytes, which other tags index. Numbers do not keep their byte order.
        return [
            tag.astuple()
            if tag.dtype.name == "ASCII"
            else (tag.code, tag.dtype, tag.count, tag.value)
            for tag in found
        ]


def for_overlay(plane: np.ndarray) -> np.ndarray:
    """An image or a mask, thinned out if it is very large."""
    step = math.ceil(max(plane.shape[:2]) / _LARGEST_OVERLAY)
    return np.ascontiguousarray(plane[::step, ::step])


@dataclasses.dataclass(frozen=True)
class MaskFiles:
    """Where one input's mask and overlay go."""

    folder: Path
    stem: str
    geo_tags: list[tuple[Any, ...]]

    def write_picture(self, mask: np.ndarray, backdrop: np.ndarray) -> None:
        """`backdrop` is the image after `for_overlay`."""
        if self.geo_tags:
            import_extra("tifffile", "geo").imwrite(
                self._path(".tif"),
                mask,
                photometric="palette",
                colormap=pictures.PALETTE.T.astype(np.uint16) * 257,
                compression="zlib",
                metadata=None,
                extratags=self.geo_tags,
            )
        else:
            pictures.palette_image(mask).save(self._path(".png"))
        self._write_overlay(mask, backdrop)

    def write_volume(self, masks: np.ndarray, slices: np.ndarray, volume: Any) -> None:
        """The overlay shows the slice with the most pixels outside class 0."""
        ids = as_stored(masks, volume).reshape(volume.shape)
        result = type(volume)(ids, volume.affine, volume.header, dtype=np.uint8)
        result.header.set_intent("label")
        result.header["cal_min"] = result.header["cal_max"] = 0  # the scan's display range
        result.to_filename(self._path(".nii.gz"))
        fullest = np.argmax([np.count_nonzero(mask) for mask in masks])
        self._write_overlay(masks[fullest], for_overlay(slices[fullest]))

    def _write_overlay(self, mask: np.ndarray, backdrop: np.ndarray) -> None:
        pictures.overlay(backdrop, for_overlay(mask)).save(self._path(".jpg", OVERLAYS), quality=90)

    def _path(self, suffix: str, subfolder: str = "") -> Path:
        path = self.folder / subfolder / (self.stem + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
