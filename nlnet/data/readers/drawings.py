"""Collects the shapes that an annotation format lists, and draws each mask when it is needed."""

import collections
import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nlnet.data.decoding import shapes
from nlnet.data.decoding.images import check_size, exif_orientation, open_file, read_header
from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers import choices
from nlnet.data.readers.references import ImageIndex, MissingImageError
from nlnet.data.source import IGNORED
from nlnet.data.tables.base import ReadOptions, Row
from nlnet.data.tables.mask_formats import ImageFormat
from nlnet.data.tables.masks import MaskTable
from nlnet.errors import UserError

IGNORE = "__ignore__"
NO_OUTLINE = "Objects without an outline, whose boxes are ignored"
NO_AREA = "Lines and points, which have no area and are left out"

_LOG = logging.getLogger(__name__)
# For each EXIF orientation that swaps the sides, a view of an upright array as it is stored.
_AS_STORED: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    5: np.transpose,
    6: np.rot90,
    7: lambda ids: ids[::-1, ::-1].T,
    8: lambda ids: np.rot90(ids, -1),
}


class Shape(NamedTuple):
    label: str
    region: Any  # a `shapes.Region`


@dataclasses.dataclass(slots=True, eq=False)
class Drawing:
    """One image's annotations."""

    source: str  # the file that they come from
    in_order: bool = False  # Later shapes cover earlier ones. Otherwise smaller ones cover larger.
    may_be_turned: bool = True  # The tool may have ignored the photo's EXIF orientation.
    size: tuple[int, int] | None = None  # the height and width that the source states
    shapes: list[Shape] = dataclasses.field(default_factory=list)
    unknown: list[Shape] = dataclasses.field(default_factory=list)  # ignored, under the shapes
    ids: Mapping[str, int] = dataclasses.field(default_factory=dict)  # by label; "" is background
    keep_alive: object = None  # a temporary folder that holds the image

    def __str__(self) -> str:
        return self.source

    def state_size(self, height: Any, width: Any) -> None:
        if height and width:
            self.size = int(float(height)), int(float(width))
            check_size("Its image", *self.size)

    def draw(self, image: str, height: int, width: int) -> np.ndarray:
        """int16 [height, width] for the upright image."""
        ids = np.full((height, width), self.ids[""], np.int16)
        canvas = _AS_STORED[turn](ids) if (turn := self.check(image, height, width)) else ids
        ordered = self.shapes
        if not self.in_order:
            ordered = sorted(ordered, key=lambda shape: -shape.region.area())
        try:
            for shape in self.unknown:
                shape.region.paint(canvas, IGNORED)
            for shape in ordered:
                shape.region.paint(canvas, self.ids[shape.label])
        except UserError as error:
            raise UserError(f"{self.source}, for {image}: {error}") from None
        return ids

    def check(self, image: str, height: int, width: int) -> int | None:
        """Refuses another size than the image's. Returns its orientation if the tool ignored it."""
        regions = [shape.region for shape in self.shapes + self.unknown]
        sizes = {(each.height, each.width) for each in regions if isinstance(each, shapes.Runs)}
        sizes |= {self.size} if self.size else set()
        if sizes <= {(height, width)}:
            return None
        fix = "Use the image that was annotated, or export the annotations again."
        if sizes == {(width, height)} and (turn := _orientation(image)) in _AS_STORED:
            if self.may_be_turned:
                return turn
            fix = "The photo is turned by its EXIF tag. Save it upright, and annotate that."
        other = max(sizes - {(height, width)})
        raise UserError(
            f"{self.source} is drawn for {other[1]}×{other[0]} pixels, but {image} is "
            f"{width}×{height}. {fix}"
        )


class DrawnFormat(ImageFormat):
    """Images whose rows' targets are drawings."""

    has_final_ids = True

    def check_mask(self, row: Row, header: Any) -> None:
        row.target.check(row.image, header.height, header.width)

    def ids(self, row: Row) -> Iterator[np.ndarray]:
        header = read_header(row.image)
        yield row.target.draw(row.image, header.height, header.width)


class Drawings:
    """What a reader has found so far."""

    def __init__(self, index: ImageIndex, options: ReadOptions) -> None:
        self.index, self.options = index, options
        self.class_names: list[str] = []  # the data's own table, in order; repeats are merged
        self.skipped: collections.Counter[str] = collections.Counter()
        self._rows: dict[str, tuple[str | None, Row]] = {}

    def add(self, image: str, split: str | None, drawing: Drawing, name: str = "") -> None:
        """`name` is the path under data.path that stands for an image that is elsewhere."""
        if image in self._rows:
            other_split, other = self._rows[image]
            if other_split != split:
                raise MissingImageError(
                    f"{image} is in both {other_split} and {split}. Keep it in one."
                )
            raise MissingImageError(
                f"{image} is annotated twice, also in {other.target}. Remove one, or choose a "
                "file with data.labels."
            )
        self._rows[image] = split, self.index.row(name or image, drawing)._replace(image=image)

    def labels(self) -> set[str]:
        """The classes that have a shape."""
        rows = self._rows.values()
        return {shape.label for _, row in rows for shape in row.target.shapes} - {IGNORE}

    def table(self) -> MaskTable:
        root, faults, used = self.index.root, self.options.faults, self.labels()
        if not used and not self.options.unsplit:
            faults.raise_any()
            raise UserError(
                f"The annotations in {root} have no shape with an area: boxes, lines and points "
                "cannot train segmentation. Export the data for segmentation."
            )
        for what, count in self.skipped.items():
            _LOG.warning("%s: %s in %s.", what, f"{count:,}", root)
        unused = (path for path in self.index.paths if path not in self._rows)
        faults.add_unused(unused, "without annotations")
        names, ids = self._classes(used)
        splits: dict[str, list[Row]] = collections.defaultdict(list)
        is_split = len({split for split, _ in self._rows.values()}) > 1
        by_folder = {} if is_split else self.index.splits_by_folder(self._rows)
        for split, row in sorted(
            self._rows.values(), key=lambda each: (each[1].name, each[1].suffix)
        ):
            if is_split and not split and not (self.options.resuming or self.options.unsplit):
                faults.add(f"{row.target} is in no split's folder, unlike others. Move it to one.")
            row.target.ids = ids
            splits[split if is_split and split else by_folder.get(row.image, "train")].append(row)
        return MaskTable(splits, self.options, names, DrawnFormat)

    def _classes(self, used: set[str]) -> tuple[tuple[str, ...], dict[str, int]]:
        """The class names, and each label's id. Those of a run or of data.class_names lead."""
        assert self.options.masks
        backgrounds = [name for name in self.class_names if _is_background(name)]
        others = dict.fromkeys(n for n in self.class_names if n != IGNORE and n not in backgrounds)
        own = (next(iter(backgrounds), "background"), *others)
        given = tuple(self.options.masks.names)
        names = self.options.class_names or given or own
        ids = {normalize_name(name): id_ for id_, name in enumerate(names)}
        unknown = sorted(used - set(ids) - set(backgrounds))
        keeps_places = all(ids.get(name, id_) == id_ for id_, name in enumerate(own))
        if unknown and len(given) == len(own) and keeps_places:  # It renames them.
            ids, unknown = {name: id_ for id_, name in enumerate(own)}, []
        background = next((id_ for name, id_ in ids.items() if _is_background(name)), 0)
        if given and (unknown or (names[background] in others)):
            raise choices.choose(
                "data.class_names must name the background and each annotated class, in any "
                "order, or else give a new name for each of them in this order.",
                [("The data's own", choices.flags(class_names=",".join(own)))],
            )
        if unknown and not self.options.resuming:
            raise UserError(
                f"{self.index.root} has the class {unknown[0]!r}, which is not among those of the "
                f"training data ({', '.join(names[:20])}). Rename or remove it."
            )
        if unknown:
            _LOG.warning("The run lacks the classes %s, so their pixels are ignored.", unknown)
        if not self.options.class_names:
            self.options.masks.class_names(names)  # refuses too many, or another data.num_classes
        ids |= dict.fromkeys(["", *backgrounds], background)
        return names, ids | dict.fromkeys([IGNORE, *unknown], IGNORED)


def clean_label(name: Any) -> str:
    if not isinstance(name, str | int) or not str(name).strip():
        raise UserError("A class has no name. Give it one.")
    return sys.intern(normalize_name(str(name).strip()))


def _is_background(name: str) -> bool:
    return name.strip("_").lower() == "background"


def _orientation(path: str) -> int:
    with contextlib.suppress(OSError), open_file(path) as file:  # Pillow opens not every TIFF.
        return exif_orientation(Image.open(file))
    return 1
