"""Where a user's own folders, and each of the paper's data sets, keep their pairs and splits.

A layout adds what is wrong with single files to `faults`, so that all can be reported at once.
"""

import collections
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from etils import epath

from nlnet.data.readers.listing import find_splits, is_clutter, list_folders, list_images
from nlnet.data.readers.segmentation import formats
from nlnet.data.readers.segmentation.pairs import (
    Pair,
    child,
    find_roots,
    named,
    not_found,
    only_root,
    pair_folders,
    pair_names,
    read_lines,
)
from nlnet.errors import UserError

Splits = dict[str, list[Pair]]

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "gt")


class Layout(NamedTuple):
    """A kind of data set. Where `find` gives no "val", some groups of "train" are held out."""

    find: Callable[[str, list[str]], Splits]
    class_names: tuple[str, ...] = ()
    format: type[formats.Format] = formats.Pictures
    tile_size: int | None = None  # the only data.tile_size that it can be read with


def own_folders(path: str, faults: list[str]) -> Splits:
    splits = {"train": path} | find_splits(path)
    if "test" in splits and not child(splits["test"], *_MASK_FOLDERS):
        del splits["test"]  # Such images are there to be predicted.
    if len(splits) == 1:  # The splits may be one level down: images/train and masks/train.
        both = _images_and_masks(splits["train"])
        images, masks = map(find_splits, both)
        if "train" in images and "train" in masks:
            if ("val" in images) != ("val" in masks):
                raise UserError(f"Only one of {both[0]} and {both[1]} has a validation folder.")
            return {
                split: pair_folders(images[split], masks[split], faults)
                for split in images
                if split in masks
            }
    return {
        split: [] if _is_empty(folder) else pair_folders(*_images_and_masks(folder), faults)
        for split, folder in splits.items()
    }


def unsplit_layout(source: str, path: str) -> Layout:
    """How to read other data for a run that was trained from this source."""
    if source in LAYOUTS and source != "auto" and not child(path, *_IMAGE_FOLDERS):
        return LAYOUTS[source]
    return Layout(_unsplit_folder)


def _unsplit_folder(path: str, faults: list[str]) -> Splits:
    return {"val": pair_folders(*_images_and_masks(path), faults)}


def _is_empty(folder: str) -> bool:
    return not list_folders(folder) and not list_images(folder)


def _images_and_masks(folder: str) -> tuple[str, str]:
    images, masks = child(folder, *_IMAGE_FOLDERS), child(folder, *_MASK_FOLDERS)
    if not (images and masks):
        raise UserError(
            f"{folder} has no {'masks' if images else 'images'} folder. Segmentation data is "
            "images/ and masks/ side by side; for training, they may be inside train/ and val/."
        )
    return images, masks


def _voc(path: str, faults: list[str]) -> Splits:
    roots = find_roots(path, "JPEGImages", "SegmentationClass", "ImageSets")
    roots = [root for root in roots if root.endswith("VOC2012")] or roots  # VOC2007 is often there.
    root = only_root(roots, path, "JPEGImages, SegmentationClass and ImageSets")
    images, masks = child(root, "JPEGImages"), child(root, "SegmentationClass")
    lists = _split_lists(os.path.join(child(root, "ImageSets"), "Segmentation"), faults)
    lists.pop("test", None)  # Its masks are not public.
    return {
        split: [
            Pair(os.path.join(images, f"{id_}.jpg"), os.path.join(masks, f"{id_}.png"), id_)
            for id_ in ids
        ]
        for split, ids in lists.items()
    }


def _carla(path: str, faults: list[str]) -> Splits:
    roots = find_roots(path, "CameraRGB", "CameraSeg")
    if not roots:
        raise not_found(path, "CameraRGB and CameraSeg")
    frames = [
        pair
        for root in roots
        for pair in pair_folders(child(root, "CameraRGB"), child(root, "CameraSeg"), faults)
    ]
    # The subsets show the same drives. Frames that have only a number count as one drive.
    return {
        "train": [pair._replace(group=re.sub(r"[_-].*|^\d+$", "", pair.group)) for pair in frames]
    }


def _inria(path: str, faults: list[str]) -> Splits:
    root = only_root(find_roots(path, "images", "gt"), path, "train/images and train/gt")
    splits: Splits = {"train": [], "val": []}
    for pair in pair_folders(child(root, "images"), child(root, "gt"), faults):
        splits["val" if re.fullmatch(r"\D+[1-5]", pair.group) else "train"].append(pair)
    return splits


def _landcoverai(path: str, faults: list[str]) -> Splits:
    root = only_root(find_roots(path, "images", "masks"), path, "images and masks")
    pairs = pair_folders(child(root, "images"), child(root, "masks"), faults)
    sheets = {pair.group: pair for pair in pairs}
    splits = {}
    for split, tiles in _split_lists(root, faults).items():
        numbers = collections.defaultdict(list)
        for tile in tiles:
            if match := re.fullmatch(r"(.+)_([0-9]{1,9})", tile):
                numbers[match[1]].append(int(match[2]))
            else:
                faults.append(f"{split}.txt in {root} lists {tile!r}, not a <sheet>_<number>.")
        faults += [
            f"{split}.txt lists tiles of {name}, but {root} has no image and mask of that name."
            for name in numbers
            if name not in sheets
        ]
        splits[split] = [
            pair._replace(pieces=tuple(sorted(numbers[name])))
            for name, pair in sheets.items()
            if name in numbers
        ]
    return splits


def _split_lists(folder: str, faults: list[str]) -> dict[str, list[str]]:
    paths = {split: os.path.join(folder, f"{split}.txt") for split in ("train", "val", "test")}
    lists = {
        split: sorted(read_lines(path))
        for split, path in paths.items()
        if split == "train" or epath.Path(path).exists()
    }
    if not lists["train"]:
        faults.append(f"{paths['train']} is empty, so there is nothing to train on.")
    first: dict[str, str] = {}
    for split, names in lists.items():
        for name in names:
            if first.setdefault(name, split) != split:
                faults.append(f"{name} is in both {paths[first[name]]} and {paths[split]}.")
    return lists


def _covid_ct(path: str, faults: list[str]) -> Splits:
    zenodo, kaggle, truth = "COVID-19-CT-Seg_20cases", "ct_scans", "Lung_and_Infection_Mask"
    roots = find_roots(path, zenodo, truth) or find_roots(path, kaggle, truth)
    root = only_root(roots, path, f"{zenodo} or {kaggle} beside {truth}")
    scan_folder, mask_folder = child(root, zenodo, kaggle), child(root, truth)
    scans = _volumes(scan_folder)
    if not child(root, zenodo):
        table = os.path.join(root, "metadata.csv")
        mask_names = _kaggle_mask_names(table)
        faults += [
            f"{table} names no mask for {at}." for name, at in scans if name not in mask_names
        ]
        scans = [(mask_names[name], at) for name, at in scans if name in mask_names]
    pairs = pair_names(scans, _volumes(mask_folder), mask_folder, faults)
    # Radiopaedia's scans are named <patient>_<study>_<series>.
    return {
        "train": [
            pair._replace(group=re.sub(r"^(radiopaedia_\d+)_.*", r"\1", pair.group))
            for pair in pairs
        ]
    }


def _volumes(folder: str) -> list[tuple[str, str]]:
    names = sorted(entry.name for entry in epath.Path(folder).iterdir())
    names = [name for name in names if name.endswith((".nii", ".nii.gz")) and not is_clutter(name)]
    return list(named(folder, (os.path.join(folder, name) for name in names)))


def _kaggle_mask_names(table: str) -> dict[str, str]:
    """Each cell is a path on Kaggle's own machines, whose last folder says what it is."""
    cell = r"\b{}[/\\]([^/\\]+?)\.nii"
    names = {}
    for row in read_lines(table):
        scan = re.search(cell.format("ct_scans"), row)
        mask = re.search(cell.format("lung_and_infection_mask"), row)
        if scan and mask:
            names[scan[1]] = mask[1]
    return names


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split(", "))


LAYOUTS = {
    "auto": Layout(own_folders),
    "voc": Layout(
        _voc,
        _names(
            "background, aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, "
            "diningtable, dog, horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor"
        ),
    ),
    "carla": Layout(
        _carla,
        _names(
            "unlabeled, building, fence, other, pedestrian, pole, road line, road, sidewalk, "
            "vegetation, car, wall, traffic sign"
        ),
        formats.RedChannelPictures,
    ),
    "inria": Layout(_inria, _names("background, building")),
    "landcoverai": Layout(
        _landcoverai, _names("background, building, woodland, water, road"), tile_size=512
    ),
    "covid_ct": Layout(
        _covid_ct,
        _names("background, left lung, right lung, infection"),
        formats.Volumes,
        tile_size=0,
    ),
}
