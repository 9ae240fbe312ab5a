"""Finds the folders of a download, and pairs images with masks."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers.annotation_files import read_lines
from nlnet.data.readers.listing import (
    existing_folder,
    is_picture,
    list_folders,
    list_images,
    plain_split,
    split_suffix,
    splits_of,
)
from nlnet.data.readers.tree import Folder
from nlnet.data.tables.base import Faults, Row
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote

_MASK_WORDS = ("mask", "seg", "segmentation", "label", "labels", "gt")
_MASK_ENDING = re.compile(rf"[_. -]({'|'.join(_MASK_WORDS)}|l)$", re.IGNORECASE)
_NUMBER = re.compile(r"[_. -]?[0-9]+$")
_FIRST_CHANNEL = "_0000"  # nnU-Net adds it to an image's name
_SEARCH_DEPTH = 3


def pair_folders(images: str, masks: str, faults: Faults) -> list[Row]:
    """Pairs files by their path inside each folder, without the suffix. A folder may be ""."""
    named = [with_names(at, list_images(at) if at else []) for at in (images, masks)]
    return pair_by_name(named[0], named[1], masks, faults, unite=False)


def pair_by_name(
    images: Iterable[tuple[str, str]],
    masks: Iterable[tuple[str, str]],
    mask_folder: str,
    faults: Faults,
    unite: bool = True,
) -> list[Row]:
    """Pairs (name, path) entries. A mask's name may end in a word such as `_mask`.

    With `unite`, `X_mask_1` and so on become the `more_masks` of `X_mask`.
    """
    found: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    masks = list(masks)
    mask_names = {name for name, _ in masks}
    for name, path in images:
        case = name.removesuffix(_FIRST_CHANNEL)
        found[case if case in mask_names and name not in mask_names else name][0].append(path)
    image_names, more = set(found), collections.defaultdict[str, tuple[str, ...]](tuple)
    for name, path in masks:
        first = _NUMBER.sub("", name)
        is_numbered = first != name and first in mask_names and _MASK_ENDING.search(first)
        if name in image_names:
            found[name][1].append(path)
        elif unite and is_numbered and is_picture(path):
            more[_MASK_ENDING.sub("", first)] += (path,)
        else:
            found[_MASK_ENDING.sub("", name)][1].append(path)
    rows = []
    for name, (image_paths, mask_paths) in sorted(found.items()):
        if not mask_paths:
            for path in image_paths:
                faults.add_unpaired(f"{path} has no mask of its name in {mask_folder}.")
        elif not image_paths:
            for path in mask_paths:
                faults.add_unpaired(f"The mask {path} has no image of its name.")
        # A run that resumes can tell a converted copy of an image from its original.
        elif len(mask_paths) > 1 or (len(image_paths) > 1 and not faults.resuming):
            files = ", ".join(image_paths + mask_paths)
            faults.add_unpaired(
                f"More than one image or mask is named {name}: {files}. Keep one pair."
            )
        else:
            rows += [
                Row(path, mask_paths[0], name, split_suffix(path)[1], more_masks=more[name])
                for path in image_paths
            ]
    return rows


def pair_with_splits(
    root: str, images: Sequence[tuple[str, str]], masks: Sequence[tuple[str, str]], faults: Faults
) -> dict[str, list[Row]]:
    """Pairs (key, path relative to `root`) entries, and takes the splits from the paths."""
    split_of_file: dict[str, str] = {}
    for side in (images, masks):
        names = [name for _, name in side]
        paths = (os.path.join(root, name) for name in names)
        split_of_file |= dict(zip(paths, splits_of(names), strict=True))
    keyed = [
        [(_plain_key(key), os.path.join(root, name)) for key, name in side]
        for side in (images, masks)
    ]
    tests = [each for each in keyed[0] if split_of_file[each[1]] == "test"]
    if tests and not pair_by_name(tests, keyed[1], root, Faults()):
        faults.add_unused((path for _, path in tests), "test images without masks")
        keyed[0] = [each for each in keyed[0] if split_of_file[each[1]] != "test"]
    splits: dict[str, list[Row]] = {"train": []}
    for row in pair_by_name(keyed[0], keyed[1], root, faults):
        split = split_of_file[row.image]
        split = split_of_file[row.target] if split == "train" else split
        *folders, stem = row.name.split("/")
        name = "/".join([*(each for each in folders if not plain_split(each)), stem])
        splits.setdefault(split, []).append(row._replace(name=name))
    return splits


def _plain_key(key: str) -> str:
    """Makes "valid/x" and "val/x" equal."""
    *folders, stem = key.split("/")
    return "/".join([*(plain_split(each) or each for each in folders), stem])


def masks_beside_images(names: Sequence[str], words: Iterable[str] = _MASK_WORDS) -> set[str]:
    """The files that are named as another one plus `_mask`, `_mask_1` or the like."""
    ending = re.compile(rf"[_. -]({'|'.join(words)})([_. -]?[0-9]+)?(?=\.[^/]*$)", re.IGNORECASE)
    found = {name: name[: match.start()] for name in names if (match := ending.search(name))}
    stems = {normalize_name(split_suffix(name)[0]) for name in names} if found else set()
    return {name for name, stem in found.items() if normalize_name(stem) in stems}


def with_names(folder: str, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each path with its name: the part after `folder`, without the suffix."""
    start = len(os.path.join(folder, ""))
    return ((normalize_name(split_suffix(path[start:])[0]), path) for path in paths)


def named_files(root: str, folder: Folder) -> list[tuple[str, str]]:
    """`with_names` for all the files of a folder under `root`."""
    paths = (os.path.join(root, name) for name in folder.all_files())
    return list(with_names(os.path.join(root, folder.path), paths))


def subfolder(folder: str, *names: str) -> str:
    """The subfolder with the first of these names, in any case; empty if there is none."""
    inside = {name.lower(): path for name, path in list_folders(folder).items()}
    return next((inside[name.lower()] for name in names if name.lower() in inside), "")


def find_roots(path: str, *subfolders: str) -> list[str]:
    """The folders that have all these subfolders: `path`, its parent, or some below it."""
    parent, name = os.path.split(path.rstrip("/") if is_remote(path) else os.path.normpath(path))
    wanted = {each.lower() for each in subfolders}
    level, roots = [existing_folder(path)], []
    if name.lower() in wanted and all(subfolder(parent or os.curdir, each) for each in subfolders):
        return [parent or os.curdir]
    for _ in range(_SEARCH_DEPTH + 1):
        folders, level = level, []
        for folder in folders:
            inside = list_folders(folder)
            if wanted <= {name.lower() for name in inside}:
                roots.append(folder)
            else:
                level += inside.values()
    return roots


def only_root(roots: list[str], path: str, expected: str) -> str:
    if not roots:
        raise not_found(path, expected)
    if len(roots) > 1:
        raise UserError(f"Both {roots[0]} and {roots[1]} hold {expected}. Give one as data.path.")
    return roots[0]


def not_found(path: str, expected: str) -> UserError:
    return UserError(f"Found no {expected} in {path}. Check the path, and unpack any archives.")


def read_split_lists(folder: str, faults: Faults) -> dict[str, list[str]]:
    """The sorted names in train.txt, and in val.txt and test.txt where those exist."""
    paths = {split: os.path.join(folder, f"{split}.txt") for split in ("train", "val", "test")}
    lists = {
        split: sorted(read_lines(path))
        for split, path in paths.items()
        if split == "train" or as_path(path).exists()
    }
    if faults.resuming:  # A run that resumes knows which split each name belongs to.
        return lists
    if not lists["train"]:
        faults.add(f"{paths['train']} is empty, so there is nothing to train on.")
    first: dict[str, str] = {}
    for split, names in lists.items():
        for name in names:
            if first.setdefault(name, split) != split:
                faults.add(f"{name} is in both {paths[first[name]]} and {paths[split]}.")
    return lists
