"""What `predict` labels and how many at a time. Bad files are refused before any work."""

import os
from pathlib import Path
from typing import NamedTuple

from etils import epath

from nlnet.config import Config
from nlnet.data.decoding.images import read_header
from nlnet.data.decoding.volumes import read_shape
from nlnet.data.readers.listing import is_clutter, list_images
from nlnet.errors import UserError

VOLUME = "NIfTI"
_VOLUME_SUFFIXES = (".nii", ".nii.gz")
_BATCH_PIXELS, _LARGEST_BATCH = 1 << 19, 64


class Input(NamedTuple):
    path: str
    name: str  # the path inside the input folder
    format: str  # VOLUME, or Pillow's name


def find_inputs(source: epath.PathLike, out: epath.PathLike, volumes: bool) -> list[Input]:
    """The file, or what the folder holds at any depth, without earlier output that lies in it."""
    top = os.fspath(epath.Path(source).expanduser())
    if not epath.Path(top).exists():
        raise UserError(f"There is no file or folder {top}. Check --input.")
    if _is_inside(top, out):
        raise UserError(f"The input {top} is inside --out, where it could be overwritten.")
    if not epath.Path(top).is_dir():
        return [_checked(top, os.path.basename(top), volumes)]
    paths = list_images(top) + (_list_volumes(top) if volumes else [])
    if _is_inside(out, top):
        paths = [path for path in paths if not _is_inside(path, out)]
    elif linked := next((path for path in paths if _is_inside(path, out)), None):
        raise UserError(f"The input {linked} links into --out, where it could be overwritten.")
    if not paths:
        raise UserError(f"There are no images in {top}. Check --input.")
    return [_checked(path, os.path.relpath(path, top), volumes) for path in paths]


def _checked(path: str, name: str, volumes: bool) -> Input:
    if volumes and path.endswith(_VOLUME_SUFFIXES):
        read_shape(path)
        return Input(path, name, VOLUME)
    return Input(path, name, read_header(path).format)


def _list_volumes(top: str) -> list[str]:
    return sorted(
        str(path)
        for suffix in _VOLUME_SUFFIXES
        for path in Path(top).rglob(f"*{suffix}")
        if path.is_file() and not any(map(is_clutter, path.relative_to(top).parts))
    )


def _is_inside(path: epath.PathLike, folder: epath.PathLike) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def default_batch_size(config: Config) -> int:
    return min(-(-_BATCH_PIXELS // config.data.image_size**2), _LARGEST_BATCH)
