"""Works out which folders of a download are splits and which are classes."""

import collections
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers import listing
from nlnet.data.readers.patterns import any_of, escape
from nlnet.data.readers.tree import Folder

ADVICE = "Put each class's images in a folder of its own, or give a CSV file as data.labels"
_MAX_NAMED = 4


class Guess(NamedTuple):
    """The ways to read class folders, the likeliest first. Without a problem there is one."""

    readings: dict[str, str]  # a value for data.images -> what it does
    problem: str = ""


def guess(top: Folder, root: str, known: Collection[str] = ()) -> Guess:
    """`root` is data.path, and `known` are an existing run's classes."""
    if not any(map(listing.plain_split, top.folders)):
        top = _unwrap(top, known, keep_splits=True)
    splits = {name: split for name in top.folders if (split := listing.split_of(name))}
    deep = {name for name in splits if top.folders[name].folders}
    has_classes = any(
        listing.plain_split(name) or (splits[name] == "train" and _class_names(top.folders[name]))
        for name in deep
    )
    # train_images and test_images are splits, while train_station and test_tube are classes.
    rests = {
        tuple(w for w in listing.words(name) if w.isalpha() and not listing.split_of(w))
        for name in splits
    }
    are_alike = len(rests) == 1 or (
        len(splits) == len(top.folders) and any(map(listing.plain_split, splits))
    )
    are_most = "train" in splits.values() and 2 * len(splits) > len(top.folders) and are_alike
    if set(top.folders) <= set(known) or not (has_classes or are_most):
        return _guess_classes([top], root)
    return _guess_splits(top, splits, root, known)


def _guess_splits(top: Folder, splits: dict[str, str], root: str, known: Collection[str]) -> Guess:
    where = os.path.join(root, top.path)
    as_classes = {}
    if len(top.folders) > 1:
        as_classes[f"{escape(top.path)}*/**"] = f"To take {_listed(top.folders)} as the classes"
    trains = [name for name, split in splits.items() if split == "train"]
    if not trains:
        problem = (
            f"{where} has no training images: of its folders with images ({_listed(top.folders)}) "
            "there is none named train."
        )
        only = {_pattern([top.folders[name]]): f"To read only {name}" for name in splits}
        if others := [
            name for name in top.folders if name not in splits and _class_names(top.folders[name])
        ]:
            folders = [top.folders[name] for name in (*others, *splits)]
            only = {
                _pattern(
                    [each for each in folders if each.folders]
                ): f"To train on {_listed(others)}"
            } | only
        return Guess(only | as_classes, problem)
    main = max(trains, key=lambda name: (len(_class_names(top.folders[name])), -len(name)))
    names = {*known, *map(normalize_name, _unwrap(top.folders[main], known).folders)}
    inner = {name: _unwrap(folder, names) for name, folder in top.folders.items()}
    if not inner[main].folders:
        stray = os.path.join(root, inner[main].files[0])
        return Guess(as_classes, f"{stray} is in no class folder. {ADVICE}.")

    has_class = {name for name in inner if names & set(map(normalize_name, inner[name].folders))}
    labelled = {
        name
        for name, folder in top.folders.items()
        if normalize_name(name) in names
        or (name in splits and len(inner[name].folders) > 1)
        or any(names.intersection(map(normalize_name, each.folders)) for each in folder.walk())
    }
    used: dict[str, str] = {}
    for name in sorted(splits, key=lambda name: (name != main, not listing.plain_split(name))):
        is_plain = listing.plain_split(name) and (splits[name] == "val" or name in labelled)
        if name in has_class or is_plain:
            used.setdefault(splits[name], name)
    usable = [name for name in used.values() if name in has_class]
    readings = {_pattern([inner[name] for name in usable]): f"To read only {_listed(usable)}"}

    for name in set(used.values()) - has_class:
        found = next(iter(inner[name].folders), None)
        detail = f" {where}{name} has the class {found!r}, which {main} lacks." if found else ""
        return Guess(readings, f"{where}{name} is not sorted by class.{detail} {ADVICE}.")
    others = [name for name in top.folders if name not in used.values()]
    if len(splits) == 1 and others and not has_class & set(others):
        problem = f"In {where}, {main} may be a class or the training split."
        return Guess(readings | as_classes, problem)
    if unused := [name for name in others if name in labelled]:
        if extra := [name for name in unused if name in has_class]:
            roles = ", ".join(f"{name} as {splits.get(name, 'train')}" for name in extra)
            readings[_pattern([inner[name] for name in usable + extra])] = f"To add {roles}"
        problem = (
            f"The labelled images in {where}{any_of(unused)} would go unused. The splits are "
            "one folder each of the names train, val and test."
        )
        return Guess(readings, problem)
    return _guess_classes([inner[name] for name in usable], root)


def _guess_classes(folders: list[Folder], root: str) -> Guess:
    """Each of `folders` holds class folders, the first those to train on."""
    start, classes = _start(folders), folders[0].folders
    where = os.path.join(root, folders[0].path)
    plain = {f"{start}*/**": f"To take {_listed(classes)} as the classes"} if classes else {}
    for folder in folders:
        if folder.files:
            stray = os.path.join(root, folder.files[0])
            return Guess(plain, f"{stray} is in no class folder. {ADVICE}.")
    if not classes:
        return Guess({}, f"There are no training images in {where}. {ADVICE}.")
    for name, folder in classes.items():
        if len(_unwrap(folder, classes).folders.keys() & classes.keys() - {name}) > 1:
            others = any_of(other for other in classes if other != name)
            without = {f"{start}{others}/**": f"To leave out {name}"}
            return Guess(without | plain, f"{where}{name} holds the class folders once more.")
    counts = collections.Counter(name for folder in classes.values() for name in folder.folders)
    shared = sorted(name for name, count in counts.items() if count == len(classes))
    if counts and 2 * min(counts.values()) > len(classes):  # A few patients lack one class.
        shared = sorted(counts)
    if len(folders) == 1 and (sets := [f.path for f in classes.values() if _holds_splits(f)]):
        whole = {path[:-1]: f"To read only {path[:-1]}" for path in sets[:_MAX_NAMED]}
        if len(sets) == len(classes) > 1:
            whole |= {
                f"{start}*/*/*/**": "To join them all",
                f"{start}*/*/**": f"To take {_listed(classes)} as classes that hold splits",
            }
        return Guess(whole | plain, f"{os.path.join(root, sets[0])} holds splits of its own.")
    has_files = any(folder.files for folder in classes.values())
    are_batches = _are_numbered(shared) and not _are_numbered(classes)
    is_doubtful = (len(folders) == 1 and not are_batches) or any(map(listing.names_masks, shared))
    if len(classes) > 1 and len(shared) > 1 and is_doubtful and not has_files:
        role = "splits" if all(map(listing.split_of, shared)) else "classes"
        readings = plain | {f"{start}*/*/**": f"To take {_listed(shared)} as the {role}"}
        if len(shared) <= _MAX_NAMED:
            readings |= {f"{start}*/{escape(name)}/**": f"To read only {name}" for name in shared}
        if len(classes) <= _MAX_NAMED and role == "classes":
            names = (name for name, folder in classes.items() if len(folder.folders) > 1)
            readings |= {f"{start}{escape(name)}/*/**": f"To read only {name}" for name in names}
        return Guess(readings, f"Each folder in {where} holds {_listed(shared)}.")
    return Guess(plain)


def _holds_splits(folder: Folder) -> bool:
    """Whether it is a data set of its own, with class folders in several split folders."""
    inner = _unwrap(folder, (), keep_splits=True).folders.items()
    splits = {listing.plain_split(name): at for name, at in inner if listing.plain_split(name)}
    return len(splits) > 1 and "train" in splits and bool(_class_names(splits["train"]))


def _are_numbered(names: Collection[str]) -> bool:
    """Whether the names are like part1 and part2, or years. Small numbers alone may be labels."""
    shapes = {re.sub("[0-9]+", "0", name) for name in names}
    return len(shapes) == 1 and not any(name.isdigit() and len(name) < 4 for name in names)


def _unwrap(folder: Folder, classes: Collection[str], keep_splits: bool = False) -> Folder:
    """Goes down through folders that hold just one, as unpacking an archive often leaves them."""
    while len(folder.folders) == 1:
        [(name, inner)] = folder.folders.items()
        if not inner.folders or normalize_name(name) in classes:
            break
        if keep_splits and listing.plain_split(name):
            break
        folder = inner
    return folder


def _class_names(folder: Folder) -> list[str]:
    """The folders inside, if there are enough of them to be classes."""
    names = list(_unwrap(folder, ()).folders)
    return names if len(names) > 1 else []


def _start(folders: list[Folder]) -> str:
    return f"{any_of(folder.path[:-1] for folder in folders)}/".lstrip("/")


def _pattern(folders: list[Folder]) -> str:
    return f"{_start(folders)}*/**"


def _listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:_MAX_NAMED]) + ", ..." * (len(names) > _MAX_NAMED)
