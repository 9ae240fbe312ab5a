"""Inria Aerial Image Labeling, which validates on the first five sheets of each city."""

import re

from nlnet.data.readers import pairing
from nlnet.data.tables.base import Reader, ReadOptions, Row
from nlnet.data.tables.masks import MaskTable

CLASS_NAMES = ("background", "building")


def read(path: str, options: ReadOptions) -> MaskTable:
    roots = pairing.find_roots(path, "images", "gt")
    root = pairing.only_root(roots, path, "train/images and train/gt")
    images, masks = pairing.subfolder(root, "images"), pairing.subfolder(root, "gt")
    splits: dict[str, list[Row]] = {"train": [], "val": []}
    for row in pairing.pair_folders(images, masks, options.faults):
        splits["val" if re.fullmatch(r"\D+[1-5]", row.name) else "train"].append(row)
    return MaskTable(splits, options, CLASS_NAMES)


READER = Reader(read, class_names=CLASS_NAMES)
