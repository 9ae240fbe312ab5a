"""Finds images and split folders among clutter, on a disk or in a bucket.

Paths are plain strings, which are ten times as quick as Path objects for a million files.
"""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from nlnet.data.decoding.images import Location, is_image
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote

# Includes phone formats that cannot be decoded, so that they are reported and not skipped.
_IMAGE_SUFFIXES = frozenset(
    "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
)
# Not worth opening, or (overviews, thumbnails and backups) a copy of the image beside them.
_SIDECAR_SUFFIXES = frozenset("bak csv db json md msk ovr tfw thm txt xml xmp".split())  # noqa: SIM905
_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})
_SPLIT_OF_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def list_images(folder: Location) -> list[str]:
    """Every image at any depth, sorted. Each path begins with `folder` as it was given."""
    return sorted(_images(existing_folder(folder)))


def any_image(folder: str, deep: bool = True) -> str | None:
    """The first image that turns up, at any depth or else directly inside."""
    return next(_images(folder, deep), None)


def some_images(folder: str, count: int) -> list[str]:
    return list(itertools.islice(_images(folder), count))


def list_folders(folder: Location) -> dict[str, str]:
    """The path of each folder directly inside, sorted by name, without clutter."""
    folder = existing_folder(folder)
    try:
        if is_remote(folder):
            names = [name.rstrip("/") for name in next(epath.Path(folder).walk())[1]]
        else:
            above = _self_and_parents(folder)
            entries = [entry for entry in os.scandir(folder) if _is_folder(entry)]
            names = [entry.name for entry in entries if os.path.realpath(entry) not in above]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error}") from error
    return {name: os.path.join(folder, name) for name in sorted(names) if not is_clutter(name)}


def find_splits(folder: Location) -> dict[str, str]:
    """The paths of "train", "val" and "test" where they exist, under any of their usual names."""
    splits: dict[str, str] = {}
    for name, path in list_folders(folder).items():
        split = _SPLIT_OF_FOLDER.get(name.lower())
        if split in splits:
            raise UserError(f"Both {splits[split]} and {path} are the {split} split. Keep one.")
        if split:
            splits[split] = path
    return splits


def existing_folder(folder: Location) -> str:
    path = os.fspath(folder)
    if not path or not epath.Path(path).is_dir():
        raise UserError(f"There is no folder {path!r}. Check the path.")
    return path


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _images(folder: str, deep: bool = True) -> Iterator[str]:
    walk = _walk_bucket if is_remote(folder) else _walk_disk
    try:
        for name, path in walk(folder, deep):
            if is_clutter(name) or name.endswith("~"):
                continue
            suffix = name.rpartition(".")[2].lower()
            if suffix in _IMAGE_SUFFIXES or (suffix not in _SIDECAR_SUFFIXES and is_image(path)):
                yield path
    except OSError as error:
        raise UserError(f"Cannot list the images in {folder}: {error}") from error


def _walk_disk(top: str, deep: bool) -> Iterator[tuple[str, str]]:
    """Each file's name and path. Follows links, but into no folder twice or that holds `top`."""
    seen = _self_and_parents(top)
    folders, links = [top], list[str]()
    while folders or links:
        # Links come last, so that a folder is listed under its own name.
        folder = (folders or links).pop()
        real = os.path.realpath(folder)
        if real in seen and folder != top:
            continue
        seen.add(real)
        inner = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if not _is_folder(entry):
                    yield entry.name, entry.path
                elif deep and not is_clutter(entry.name):
                    inner.append(entry)
        for entry in sorted(inner, key=os.fspath):
            (links if entry.is_symlink() else folders).append(entry.path)


def _walk_bucket(top: str, deep: bool) -> Iterator[tuple[str, str]]:
    root = epath.Path(top)
    for folder, _, names in itertools.islice(root.walk(), None if deep else 1):
        inside = folder.relative_to(root).parts
        if not any(map(is_clutter, inside)):
            yield from ((name, os.path.join(top, *inside, name)) for name in names)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises on a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _self_and_parents(folder: str) -> set[str]:
    paths = (Path(os.path.abspath(folder)), Path(folder).resolve())
    return {os.path.realpath(each) for path in paths for each in (path, *path.parents)}
