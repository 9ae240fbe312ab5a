"""LandCover.ai version 1, whose lists assign single tiles of each sheet to the splits."""

import collections
import re

from nlnet.data.readers import pairing
from nlnet.data.tables.base import Reader, ReadOptions
from nlnet.data.tables.masks import MaskTable

CLASS_NAMES = ("background", "building", "woodland", "water", "road")


def read(path: str, options: ReadOptions) -> MaskTable:
    faults = options.faults
    root = pairing.only_root(pairing.find_roots(path, "images", "masks"), path, "images and masks")
    images, masks = pairing.subfolder(root, "images"), pairing.subfolder(root, "masks")
    sheets = {row.name: row for row in pairing.pair_folders(images, masks, faults)}
    splits = {}
    for split, lines in pairing.read_split_lists(root, faults).items():
        tiles = collections.defaultdict(list)
        for line in lines:
            if match := re.fullmatch(r"(.+)_([0-9]{1,9})", line):
                tiles[match[1]].append(int(match[2]))
            else:
                faults.add(f"{split}.txt in {root} lists {line!r}, not a <sheet>_<number>.")
        for name in sorted(tiles.keys() - sheets.keys()):
            faults.add_unpaired(
                f"{split}.txt lists tiles of {name}, but {root} has no image and mask of that name."
            )
        splits[split] = [
            sheet._replace(name=f"{name}_{tile}", group=name, tile=tile)
            for name, sheet in sheets.items()
            for tile in sorted(tiles[name])
        ]
    return MaskTable(splits, options, CLASS_NAMES)


READER = Reader(read, class_names=CLASS_NAMES, tile_size=512)
