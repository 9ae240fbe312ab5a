"""Finds the folders of a download, and pairs images with masks."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nlnet.data.decoding.images import open_file
from nlnet.data.readers.listing import existing_folder, list_folders, list_images
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote

_MASK_ENDING = re.compile(r"[_. -](mask|seg|segmentation|label|labels|gt|l)$", re.IGNORECASE)
_SEARCH_DEPTH = 3


class Pair(NamedTuple):
    """An image or a volume, and its mask."""

    image: str
    mask: str
    group: str  # Pairs of one group stay on one side of a split that is made here.
    pieces: tuple[int, ...] = ()  # the tiles that belong to the split; empty for all


def pair_folders(images: str, masks: str, faults: list[str]) -> list[Pair]:
    """Pairs by the path inside each folder, without its suffix. That name is also the group."""
    return pair_names(
        named(images, list_images(images)), named(masks, list_images(masks)), masks, faults
    )


def pair_names(
    images: Iterable[tuple[str, str]],
    masks: Iterable[tuple[str, str]],
    mask_folder: str,
    faults: list[str],
) -> list[Pair]:
    """Pairs (name, path) entries. A mask's name may end in such a word as `_mask`."""
    found: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for name, path in images:
        found[name][0].append(path)
    image_names = set(found)
    for name, path in masks:
        found[name if name in image_names else _MASK_ENDING.sub("", name)][1].append(path)
    pairs = []
    for name, (its_images, its_masks) in sorted(found.items()):
        if not its_masks:
            faults += [f"{path} has no mask of its name in {mask_folder}." for path in its_images]
        elif not its_images:
            faults += [f"The mask {path} has no image of its name." for path in its_masks]
        elif len(its_images) > 1 or len(its_masks) > 1:
            files = ", ".join(its_images + its_masks)
            faults.append(f"More than one image or mask is named {name}: {files}. Keep one pair.")
        else:
            pairs.append(Pair(its_images[0], its_masks[0], name))
    return pairs


def named(folder: str, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each path with its name: the part after `folder`, without the suffix."""
    start = len(os.path.join(folder, ""))
    for path in paths:
        name = os.path.splitext(path[start:].removesuffix(".gz"))[0]
        yield unicodedata.normalize("NFC", name), path  # macOS stores accents decomposed.


def child(folder: str, *names: str) -> str:
    """The folder inside that has the first of these names, in any case; empty if none has."""
    inside = {name.lower(): path for name, path in list_folders(folder).items()}
    return next((inside[name.lower()] for name in names if name.lower() in inside), "")


def find_roots(path: str, *marks: str) -> list[str]:
    """The folders that hold all the `marks` folders: `path`, its parent, or some below it."""
    parent, name = os.path.split(path.rstrip("/") if is_remote(path) else os.path.normpath(path))
    wanted = {mark.lower() for mark in marks}
    level, roots = [existing_folder(path)], []
    if name.lower() in wanted and all(child(parent or os.curdir, mark) for mark in marks):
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


def read_lines(path: str) -> list[str]:
    """The lines of a split list or table that are not blank, stripped, each once."""
    with open_file(path) as file:
        text = file.read().decode("utf-8-sig", errors="replace")
    return list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
