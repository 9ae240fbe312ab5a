"""Images in class folders: {train,val,test}/<class>/* or <class>/*."""

import os
import sys

from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers import classes, listing
from nlnet.data.tables.base import UNKNOWN_CLASS, Reader, ReadOptions, Row
from nlnet.data.tables.labels import LabelTable
from nlnet.errors import UserError

_LAYOUT = "Put each class's images in a folder of its own"


def read(path: str, options: ReadOptions) -> LabelTable:
    if options.resuming:
        return _read_again(path, options)
    folders = _split_folders(path)
    if folders and "train" not in folders:
        raise UserError(f"{path} has a {' and a '.join(folders)} folder, but none named train.")
    if folders and options.unsplit:
        example = folders.get("val", folders["train"])
        raise UserError(f"{path} holds splits. Give one of them, such as {example}.")
    folders = folders or {"train": path}
    found = {split: _class_folders(folder) for split, folder in folders.items()}
    if not found["train"]:
        kind = "images" if options.unsplit else "training images"
        raise UserError(f"There are no {kind} in {folders['train']}. {_LAYOUT}.")
    names = options.class_names
    if not names:
        classes.check_count(len(found["train"]), folders["train"])
        names = tuple(sorted(set(map(normalize_name, found["train"]))))
    return LabelTable(
        {split: _rows(folders[split], found[split], names) for split in found}, names, options
    )


def _read_again(path: str, options: ReadOptions) -> LabelTable:
    """Lists a run's own data. Misplaced files are no fault, as the run may recognise them."""
    names = options.class_names
    folders, inside = _split_folders(path), listing.list_folders(path)
    classes_inside = {at for name, at in inside.items() if normalize_name(name) in names}
    if classes_inside - set(folders.values()) and folders.get("train") in (None, *classes_inside):
        # The class folders are at the top, so one named like a split is still a class.
        folders = {split: at for split, at in folders.items() if at not in classes_inside}
    splits = {}
    for split, folder in ({"train": path} | folders).items():
        found = listing.list_folders(folder).items()
        found_classes = {name: at for name, at in found if at not in folders.values()}
        splits[split] = _rows(folder, found_classes, names, allow_unknown=True)
        strays = listing.list_images(folder, deep=False)
        splits[split] += [_row(folder, image, UNKNOWN_CLASS) for image in strays]
    return LabelTable(splits, names, options)


def _split_folders(path: str) -> dict[str, str]:
    """Empty for the unsplit form, where a class may also be called "train" or "valid"."""
    splits = listing.find_splits(path)
    others = set(listing.list_folders(path).values()) - set(splits.values())
    if not any(map(_has_classes, splits.values())) and any(map(listing.any_image, others)):
        return {}
    if "test" in splits and not _has_classes(splits["test"]):
        del splits["test"]  # Test images may come without labels.
    return splits


def _has_classes(folder: str) -> bool:
    return any(map(listing.any_image, listing.list_folders(folder).values()))


def _class_folders(folder: str) -> dict[str, str]:
    if stray := listing.any_image(folder, deep=False):
        raise UserError(f"{stray} is in no class folder. {_LAYOUT}, or remove it.")
    inner = listing.list_folders(folder)
    return {name: path for name, path in inner.items() if listing.any_image(path)}


def _rows(
    root: str, class_folders: dict[str, str], names: tuple[str, ...], allow_unknown: bool = False
) -> list[Row]:
    ids = classes.ids_by_name(class_folders, names, root, allow_unknown)
    return [
        _row(root, image, label)
        for folder, label in zip(class_folders.values(), ids, strict=True)
        for image in listing.list_images(folder)
    ]


def _row(root: str, image: str, label: int) -> Row:
    name, suffix = os.path.splitext(image[len(root) :].lstrip("/"))
    return Row(image, label, name, sys.intern(suffix))


READER = Reader(read, accepts=listing.is_folder)
