"""Finds images and split folders among clutter, on a disk or in a bucket.

Paths are plain strings, which are ten times faster than Path objects for a million files.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nlnet.data.decoding.images import Location, is_image
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote

# Includes phone formats that cannot be decoded, so that they are reported and not skipped.
_IMAGE_SUFFIXES = frozenset(
    "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
)
# Either not images, or copies of the image beside them: overviews, thumbnails and backups.
_SIDECAR_SUFFIXES = frozenset(
    "7z bak csv db gz json md msk npz ovr rar tar tfw tgz thm txt xml xmp yaml yml zip".split()  # noqa: SIM905
)
_VOLUME_SUFFIXES = (".nii", ".nii.gz")
# Images that no decoder here reads. They are listed so that they cannot vanish.
_OTHER_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "cr3 czi dcm dicom exr ima jxl mha mhd nd2 npy nrrd raf raw".split()  # noqa: SIM905
)
_MASK_WORD = re.compile(r"masks?|labels?|ann(ot(ations?)?)?|gt|seg(mentations?)?|truth")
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
_SPLIT_OF_WORD = _SPLIT_OF_FOLDER | dict.fromkeys(("eval", "evaluation", "dev"), "val")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\W\d_]+")


def list_images(folder: Location, deep: bool = True) -> list[str]:
    """Every image, sorted. Each path begins with `folder` as it was given."""
    return sorted(_images(existing_folder(folder), deep))


def list_names(root: str) -> list[str]:
    """The sorted paths, relative to `root`, of all images and volumes, readable or not."""
    start = len(os.path.join(root, ""))
    # Each folder at the top is walked on its own, since splits may link to the same files.
    walks = [_files(root, False), *(_files(at, True) for at in list_folders(root).values())]
    return sorted(
        path[start:]
        for name, path in itertools.chain(*walks)
        if not is_picture(name) or _holds_image(name, path)
    )


def is_picture(name: str) -> bool:
    """Whether a file of `list_names` is neither a volume nor of a format that cannot be read."""
    return not name.lower().endswith(_VOLUME_SUFFIXES + _OTHER_SUFFIXES)


def is_decodable(name: str) -> bool:
    return not name.lower().endswith(_OTHER_SUFFIXES)


def split_suffix(path: str) -> tuple[str, str]:
    """Like os.path.splitext, but .nii.gz is one suffix."""
    stem = os.path.splitext(path.removesuffix(".gz"))[0]
    return stem, path[len(stem) :]


def list_files(folder: str, suffixes: tuple[str, ...], deep: bool = False) -> list[str]:
    """The files with these lower-case suffixes directly inside or, with `deep`, at any depth."""
    return sorted(path for name, path in _files(folder, deep) if name.lower().endswith(suffixes))


def words(name: str) -> list[str]:
    """A name's words and numbers in lower case: "segTrain_01" gives seg, train and 01."""
    return [word.lower() for word in _WORD.findall(name)]


def names_masks(name: str) -> bool:
    """Whether a name has a word such as "mask" or "labels"."""
    return any(map(_MASK_WORD.fullmatch, words(name)))


def plain_split(name: str) -> str | None:
    """The split of a folder that is called just "train", "Valid" or the like."""
    return _SPLIT_OF_FOLDER.get(name.lower())


def has_empty_val(folder: str) -> bool:
    """Whether there is a validation folder without images, which turns the automatic split off."""
    inside = list_folders(folder).items()
    return any(plain_split(name) == "val" and not any_image(at) for name, at in inside)


@functools.lru_cache(4096)
def split_of(name: str) -> str | None:
    """The split that a name such as "Valid", "seg_train" or "val2017" stands for, if any."""
    if name in ("imagesTr", "imagesTs"):  # as nnU-Net names them
        return "train" if name.endswith("r") else "test"
    found = {_SPLIT_OF_WORD[word] for word in words(name) if word in _SPLIT_OF_WORD}
    return found.pop() if len(found) == 1 else None


def split_of_path(relative: str) -> str | None:
    """The split that the last such folder in a file's path stands for, if any."""
    return next(filter(None, map(split_of, reversed(relative.split("/")[:-1]))), None)


def splits_of(names: Sequence[str]) -> list[str]:
    """Each file's split, by its folders. All files train if those name only one split.

    A name such as "test_tube" counts only beside "train", or if every file has a split.
    """
    splits = [split_of_path(name) for name in names]
    if not all(splits):
        folders = (reversed(name.split("/")[:-1]) for name in names)
        plain = [next(filter(None, map(plain_split, each)), None) for each in folders]
        splits = splits if "train" in plain else plain
    is_one = len(set(splits)) == 1
    return ["train" if is_one else split or "train" for split in splits]


def any_image(folder: str, deep: bool = True) -> str | None:
    """The first image found, at any depth or, without `deep`, directly inside."""
    return next(_images(folder, deep), None)


def list_folders(folder: Location) -> dict[str, str]:
    """The path of each folder directly inside, sorted by name, without clutter."""
    folder = existing_folder(folder)
    try:
        if is_remote(folder):
            names = next(as_path(folder).walk())[1]
        else:
            above = _self_and_parents(folder)
            entries = [entry for entry in os.scandir(folder) if _leads_to_folder(entry)]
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
    if not path or not is_folder(path):
        raise UserError(f"There is no folder {path!r}. Check the path.")
    return path


def is_folder(path: str) -> bool:
    return as_path(path).is_dir() if is_remote(path) else os.path.isdir(path)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _images(folder: str, deep: bool = True) -> Iterator[str]:
    return (path for name, path in _files(folder, deep) if _holds_image(name, path))


def _holds_image(name: str, path: str) -> bool:
    suffix = name.rpartition(".")[2].lower()
    return suffix in _IMAGE_SUFFIXES or (suffix not in _SIDECAR_SUFFIXES and is_image(path))


def _files(folder: str, deep: bool) -> Iterator[tuple[str, str]]:
    """The name and path of each file that is not clutter."""
    walk = _walk_bucket if is_remote(folder) else _walk_disk
    try:
        for name, path in walk(folder, deep):
            if not is_clutter(name) and not name.endswith("~"):
                yield name, path
    except OSError as error:
        raise UserError(f"Cannot list the files in {folder}: {error}") from error


def _walk_disk(top: str, deep: bool) -> Iterator[tuple[str, str]]:
    """Follows links, but never into a folder twice or into a parent of `top`."""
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
                if not _leads_to_folder(entry):
                    if not _is_special(entry):
                        yield entry.name, entry.path
                elif deep and not is_clutter(entry.name):
                    inner.append(entry)
        for entry in sorted(inner, key=os.fspath):
            (links if entry.is_symlink() else folders).append(entry.path)


def _walk_bucket(top: str, deep: bool) -> Iterator[tuple[str, str]]:
    root = as_path(top)
    for folder, inner, names in root.walk():
        inner[:] = [name for name in inner if deep and not is_clutter(name)]
        inside = folder.parts[len(root.parts) :]
        yield from ((name, os.path.join(top, *inside, name)) for name in names)


def _is_special(entry: os.DirEntry[str]) -> bool:
    """Pipes, sockets and devices are no files. A broken link counts, so that it is reported."""
    if entry.is_symlink():
        return os.path.exists(entry) and not os.path.isfile(entry)
    return not entry.is_file()


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises on a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _self_and_parents(folder: str) -> set[str]:
    paths = (Path(os.path.abspath(folder)), Path(folder).resolve())
    return {os.path.realpath(each) for path in paths for each in (path, *path.parents)}
