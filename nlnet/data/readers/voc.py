"""PASCAL VOC 2012 with the splits of its own lists, and the exports that copy its folders."""

import os

from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers import listing, pairing, patterns
from nlnet.data.readers.annotation_files import read_lines
from nlnet.data.readers.choices import choose, flags
from nlnet.data.readers.listing import list_images
from nlnet.data.readers.tree import Folder
from nlnet.data.tables.base import Faults, Reader, ReadOptions, Row
from nlnet.data.tables.masks import MaskTable

CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_FOLDERS = ("JPEGImages", "SegmentationClass", "ImageSets")


def read(path: str, options: ReadOptions) -> MaskTable:
    roots = pairing.find_roots(path, *_FOLDERS)
    roots = [root for root in roots if root.endswith("VOC2012")] or roots  # VOC2007 is often there.
    root = pairing.only_root(roots, path, "JPEGImages, SegmentationClass and ImageSets")
    image_folder, mask_folder, sets = (pairing.subfolder(root, name) for name in _FOLDERS)
    lists = pairing.read_split_lists(os.path.join(sets, "Segmentation"), options.faults)
    lists.pop("test", None)  # Its masks are not public.
    images, masks = _by_name(image_folder, ".jpg"), _by_name(mask_folder, ".png")
    splits: dict[str, list[Row]] = {split: [] for split in lists}
    for split, names in lists.items():
        for name in names:
            if name in images and name in masks:
                suffix = listing.split_suffix(images[name])[1]
                splits[split].append(Row(images[name], masks[name], name, suffix))
            else:
                file = (
                    f"{mask_folder}/{name}.png" if name in images else f"{image_folder}/{name}.jpg"
                )
                options.faults.add_unpaired(f"{split}.txt lists {name}, but there is no {file}.")
    return MaskTable(splits, options, CLASS_NAMES)


def read_export(root: str, top: Folder, options: ReadOptions) -> dict[str, list[Row]] | None:
    """The pairs of a CVAT or LabelMe export under `root`, or None if there is none."""
    exports = [folder for folder in top.walk() if _mask_folder(folder)]
    if not exports:
        return None
    own_splits = listing.splits_of([folder.path for folder in exports])
    if len(set(own_splits)) < len(exports) and not options.resuming:
        raise choose(
            f"{root} holds several exports.",
            ((f"For {each.path}", flags(path=os.path.join(root, each.path))) for each in exports),
        )
    splits: dict[str, list[Row]] = {}
    for export, own_split in zip(exports, own_splits, strict=True):
        for split, row in _export_rows(root, export, options):
            splits.setdefault(split or own_split, []).append(row)
    return splits


def _mask_folder(export: Folder) -> str | None:
    # Older versions of LabelMe keep arrays in SegmentationClass, and add PNG to the name.
    names = (name for name in (_FOLDERS[1], f"{_FOLDERS[1]}PNG") if name in export.folders)
    return next(names, None) if _FOLDERS[0] in export.folders else None


def _export_rows(root: str, export: Folder, options: ReadOptions) -> list[tuple[str | None, Row]]:
    faults = options.faults
    folders = [export.folders[name] for name in (_FOLDERS[0], _mask_folder(export)) if name]
    images, masks = (pairing.named_files(root, each) for each in folders)
    listed = _listed_splits(os.path.join(root, export.path, "ImageSets", "Segmentation"), faults)
    if listed:
        labelled = {name for name, _ in masks}
        needed = labelled | {name for name, split in listed.items() if split != "test"}
        faults.add_unused((path for name, path in images if name not in needed), "without a mask")
        images = [(name, path) for name, path in images if name in needed]
    rows = pairing.pair_by_name(images, masks, os.path.join(root, folders[1].path), faults)
    unlisted = [row.image for row in rows if row.name not in listed]
    if unlisted and any(listed.values()) and not faults.resuming:
        texts = [patterns.escape(each.path[:-1]) for each in folders]
        raise choose(
            f"{len(unlisted):,} images with masks, such as {unlisted[0]}, are in no list in "
            "ImageSets/Segmentation. Add them to one.",
            [("To read the two folders as they are", flags(images=texts[0], masks=texts[1]))],
        )
    return [(listed.get(row.name), row) for row in rows]


def _listed_splits(folder: str, faults: Faults) -> dict[str, str | None]:
    """The split of each listed name, or None if its lists, such as default.txt, name none."""
    listed: dict[str, str | None] = {}
    for path in listing.list_files(folder, (".txt",)) if listing.is_folder(folder) else ():
        split = listing.split_of(os.path.basename(path))
        for name in map(normalize_name, read_lines(path)):
            if split and listed.get(name) not in (None, split) and not faults.resuming:
                faults.add(f"{name} is listed for both {listed[name]} and {split} in {folder}.")
            listed[name] = listed.get(name) or split
    is_one = len(set(listed.values())) == 1
    return dict.fromkeys(listed) if is_one else listed


def _by_name(folder: str, usual_suffix: str) -> dict[str, str]:
    paths = sorted(list_images(folder), key=lambda path: path.endswith(usual_suffix))
    return dict(pairing.with_names(folder, paths))


READER = Reader(read, class_names=CLASS_NAMES)
