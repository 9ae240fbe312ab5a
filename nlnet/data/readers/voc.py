"""PASCAL VOC 2012, with the splits of its own lists."""

import os

from nlnet.data.readers import pairing
from nlnet.data.readers.listing import list_images
from nlnet.data.tables.base import Reader, ReadOptions, Row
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
                suffix = pairing.split_suffix(images[name])[1]
                splits[split].append(Row(images[name], masks[name], name, suffix))
            else:
                file = (
                    f"{mask_folder}/{name}.png" if name in images else f"{image_folder}/{name}.jpg"
                )
                options.faults.add_unpaired(f"{split}.txt lists {name}, but there is no {file}.")
    return MaskTable(splits, options, CLASS_NAMES)


def _by_name(folder: str, usual_suffix: str) -> dict[str, str]:
    paths = sorted(list_images(folder), key=lambda path: path.endswith(usual_suffix))
    return dict(pairing.with_names(folder, paths))


READER = Reader(read, class_names=CLASS_NAMES)
