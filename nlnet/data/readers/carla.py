"""The CARLA frames of Kaggle's lyft-udacity-challenge, split by drive."""

import re
from collections.abc import Iterator

import numpy as np

from nlnet.data.decoding.images import read_image
from nlnet.data.readers import pairing
from nlnet.data.tables.base import Reader, ReadOptions, Row
from nlnet.data.tables.mask_formats import ImageFormat
from nlnet.data.tables.masks import MaskTable

CLASS_NAMES = (
    *("unlabeled", "building", "fence", "other", "pedestrian", "pole", "road line", "road"),
    *("sidewalk", "vegetation", "car", "wall", "traffic sign"),
)
_FOLDERS = ("CameraRGB", "CameraSeg")


class _RedChannelFormat(ImageFormat):
    """CARLA keeps the id in a mask's red channel."""

    def stored(self, row: Row) -> Iterator[np.ndarray]:
        yield read_image(row.target)[..., 0]


def read(path: str, options: ReadOptions) -> MaskTable:
    if not (roots := pairing.find_roots(path, *_FOLDERS)):
        raise pairing.not_found(path, " and ".join(_FOLDERS))
    rows = []
    for root in roots:
        images, masks = (pairing.subfolder(root, name) for name in _FOLDERS)
        rows += pairing.pair_folders(images, masks, options.faults)
    # All subsets show the same drives. Frames whose name is only a number count as one drive.
    rows = [row._replace(group=re.sub(r"[_-].*|^\d+$", "", row.name)) for row in rows]
    return MaskTable({"train": rows}, options, CLASS_NAMES, _RedChannelFormat)


READER = Reader(read, class_names=CLASS_NAMES)
