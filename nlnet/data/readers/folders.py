"""Images in class folders: {train,val,test}/<class>/*, <class>/*, or as data.images says."""

import collections
import os
import sys

from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers import class_layouts, classes, listing, pairing, patterns, split_lists
from nlnet.data.readers.choices import LayoutError, choose, flags
from nlnet.data.readers.tree import Folder
from nlnet.data.tables.base import UNKNOWN_CLASS, Reader, ReadOptions, Row
from nlnet.data.tables.labels import LabelTable

_UNREADABLE = "are in a format that classification cannot read. Convert them to PNG or TIFF."


def read(path: str, options: ReadOptions) -> LabelTable:
    inside = patterns.relative(path, options.layout.images)
    folder = os.path.join(path, inside) if inside else path
    if options.resuming and not (options.layout.layout or inside):
        return LabelTable(_list_again(path, options.class_names), options.class_names, options)
    everything = listing.list_names(path)
    masks = pairing.masks_beside_images(everything, ("mask",))
    options.faults.add_unused((os.path.join(path, name) for name in masks), "masks")
    names = [name for name in everything if listing.is_picture(name) and name not in masks]
    if everything and not names:
        raise LayoutError(f"{os.path.join(path, everything[0])} and all others {_UNREADABLE}")
    if not listing.is_folder(folder):
        return _read_pattern(
            path, patterns.match(path, inside, names, resuming=options.resuming), options
        )

    top = Folder.of(name for name in names if name.startswith(os.path.join(inside, "")))
    if options.resuming:
        return _read_again(path, folder, top, options)
    readings, problem = class_layouts.guess(top, path, options.class_names)
    if problem:
        raise choose(problem, ((what, flags(images=text)) for text, what in readings.items()))
    [text] = readings
    _refuse_other_formats(path, text, everything)
    has_val = listing.has_empty_val(folder) and text != os.path.join(inside, "*/**")
    table = _read_pattern(path, patterns.Pattern(text, names), options, has_val)
    if options.unsplit and len(set(table.locations.tolist())) > 1:
        example = listing.find_splits(path).get("val", "its validation folder")
        raise LayoutError(f"{path} holds splits. Give one of them, such as {example}.")
    return table


def _read_pattern(
    root: str, pattern: patterns.Pattern, options: ReadOptions, has_val: bool = False
) -> LabelTable:
    depths = _class_depths(root, pattern)
    # Folders that `**` matches inside a class say nothing about the split.
    last = max(
        (n for n in range(pattern.in_folders) if pattern.wildcards[n] != "**/"), default=None
    )
    around = []
    for name, depth in depths.items():
        parts = name.split("/")
        end = depth if last is None else pattern.depth(name, last)
        around.append("/".join([*parts[:depth], *parts[depth + 1 : end + 1], ""]))
    files = collections.defaultdict(list)
    for (name, depth), split in zip(depths.items(), listing.splits_of(around), strict=True):
        inner = name.split("/", depth)[-1]
        files[split].append((inner.partition("/")[0], name, inner))
    names = options.class_names or tuple(
        sorted({normalize_name(label) for label, _, _ in files["train"]})
    )
    if not options.class_names:
        if "test" in files and not {normalize_name(each[0]) for each in files["test"]} & {*names}:
            unlabelled = (os.path.join(root, name) for _, name, _ in files.pop("test"))
            options.faults.add_unused(unlabelled, "test images without labels")
        classes.check_count(len(names), root, f"{class_layouts.ADVICE}.")
    splits: dict[str, list[Row]] = {"val": []} if has_val else {}
    for split, entries in files.items():
        labels = sorted({label for label, _, _ in entries})
        where = root if len(files) == 1 else f"In {root}, {split}"
        found = classes.ids_by_name(labels, names, where, options.resuming)
        ids = dict(zip(labels, found, strict=True))
        splits[split] = [
            _row(os.path.join(root, name), ids[label], inner)
            for label, name, inner in sorted(entries)
        ]
    return LabelTable(split_lists.apply(root, splits, options), names, options)


def _class_depths(root: str, pattern: patterns.Pattern) -> dict[str, int]:
    """Which part of each path is its class: the last folder with a wildcard, or else the last."""
    for wildcard in reversed(range(pattern.in_folders)):
        if pattern.wildcards[wildcard] != "**/":
            depths = {name: pattern.depth(name, wildcard) for name in pattern.matches}
            if not all(map(listing.split_of, {name.split("/")[n] for name, n in depths.items()})):
                return depths
    for name in pattern.matches:
        if "/" not in name:
            stray = os.path.join(root, name)
            raise LayoutError(f"{stray} is in no class folder. {class_layouts.ADVICE}.")
    return {name: name.count("/") - 1 for name in pattern.matches}


def _refuse_other_formats(root: str, text: str, names: list[str]) -> None:
    """Refuses DICOM files and the like in class folders, unless they have a converted copy."""
    if others := [name for name in names if not listing.is_picture(name)]:
        stems = {listing.split_suffix(name)[0] for name in names if listing.is_picture(name)}
        others = [name for name in others if listing.split_suffix(name)[0] not in stems]
        if lost := [name for name in patterns.Pattern(text, others).matches if "/" in name]:
            raise choose(
                f"{len(lost):,} labelled images, such as {os.path.join(root, lost[0])}, "
                + _UNREADABLE,
                [("To leave them out", flags(images=text))],
            )


def _read_again(root: str, folder: str, top: Folder, options: ReadOptions) -> LabelTable:
    """Reads a run's own data in whichever way finds more examples of its classes."""
    names, usable = options.class_names, {os.path.join(root, name) for name in top.all_files()}
    splits = _list_again(folder, names)
    splits = {split: [row for row in rows if row.image in usable] for split, rows in splits.items()}
    tables = [LabelTable(split_lists.apply(root, splits, options), names, options)]
    for text in list(class_layouts.guess(top, root, names).readings)[:1]:
        tables.append(_read_pattern(root, patterns.Pattern(text, top.all_files()), options))
    return max(tables, key=lambda table: (table.labels() != UNKNOWN_CLASS).sum())


def _list_again(path: str, names: tuple[str, ...]) -> dict[str, list[Row]]:
    """Lists plain class folders. Misplaced files are no fault, as the run may recognise them."""
    folders, inside = _split_folders(path, names), listing.list_folders(path)
    classes_inside = {at for name, at in inside.items() if normalize_name(name) in names}
    if classes_inside - set(folders.values()) and folders.get("train") in (None, *classes_inside):
        # The class folders are at the top, so one named like a split is still a class.
        folders = {split: at for split, at in folders.items() if at not in classes_inside}
    splits = {}
    for split, folder in ({"train": path} | folders).items():
        found = listing.list_folders(folder).items()
        inner = {name: at for name, at in found if at not in folders.values()}
        ids = classes.ids_by_name(inner, names, folder, allow_unknown=True)
        images = [*map(listing.list_images, inner.values()), listing.list_images(folder, False)]
        splits[split] = [
            _row(image, label, image[len(folder) :].lstrip("/"))
            for paths, label in zip(images, [*ids, UNKNOWN_CLASS], strict=True)
            for image in paths
        ]
    return splits


def _split_folders(path: str, names: tuple[str, ...]) -> dict[str, str]:
    """Empty for the unsplit form, where a class may also be called "train" or "valid"."""
    splits = listing.find_splits(path)
    others = set(listing.list_folders(path).values()) - set(splits.values())
    inner = {split: _folders_with_images(at) for split, at in splits.items()}
    if not any(inner.values()) and any(map(listing.any_image, others)):
        return {}
    if "test" in splits and len(inner["test"]) < 2 and not inner["test"] & set(names):
        del splits["test"]  # Test images may come without labels.
    return splits


def _folders_with_images(folder: str) -> set[str]:
    inner = listing.list_folders(folder).items()
    return {normalize_name(name) for name, at in inner if listing.any_image(at)}


def _row(image: str, label: int, inside: str) -> Row:
    name, suffix = os.path.splitext(inside)
    return Row(image, label, name, sys.intern(suffix))


READER = Reader(read, accepts=listing.is_folder)
