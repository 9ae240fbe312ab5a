"""LabelMe's JSON files, one for each image. The masks are those of LabelMe's own export."""

import base64
import functools
import io
import itertools
import math
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from nlnet.data.decoding import shapes
from nlnet.data.decoding.images import read_image
from nlnet.data.readers import annotation_files, listing, references
from nlnet.data.readers.drawings import NO_AREA, Drawing, Drawings, Shape, clean_label
from nlnet.data.tables.base import Reader, ReadOptions, Table
from nlnet.errors import UserError

_SHAPES_KEY = re.compile(r'"shapes"\s*:\s*\[')
_SAMPLE = 10  # files of each folder that tell its format
_WITHOUT_AREA = ("line", "linestrip", "point", "points")
_POLYGONS = ("polygon", "rectangle", "oriented_rectangle", "rotation")


class Figure(NamedTuple):
    """A polygon, or a circle by its centre and a point on it. Its edge belongs to it."""

    points: Sequence[float]
    is_circle: bool = False

    def paint(self, ids: np.ndarray, value: int) -> None:
        points = np.reshape(self.points, (-1, 2))
        if self.is_circle:
            radius = math.dist(*points)
            points = np.array([points[0] - radius, points[0] + radius])
        left, top = points.min(0).clip(0).astype(int)
        right, bottom = points.max(0).clip(0).astype(int) + 1
        window = ids[top:bottom, left:right]
        if not window.size:
            return
        picture = Image.new("1", window.shape[::-1])
        pen = ImageDraw.Draw(picture)
        draw = pen.ellipse if self.is_circle else pen.polygon
        draw((points - (left, top)).ravel().tolist(), fill=1, outline=1)
        window[np.asarray(picture)] = value


class Patch(NamedTuple):
    """A mask in a PNG, with the place of its top left corner."""

    left: int
    top: int
    png: bytes

    def paint(self, ids: np.ndarray, value: int) -> None:
        mask = read_image("a shape's mask", 1, io.BytesIO(self.png))[..., 0] > 0
        mask = mask[max(-self.top, 0) :, max(-self.left, 0) :]
        window = ids[max(self.top, 0) :, max(self.left, 0) :][: mask.shape[0], : mask.shape[1]]
        window[mask[: window.shape[0], : window.shape[1]]] = value


def accepts(path: str) -> bool:
    return bool(_find(path))


def read(path: str, options: ReadOptions) -> Table:
    drawings = Drawings(references.ImageIndex(path, options), options)
    # Called only if some image exists nowhere but in its JSON file.
    scratch = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="nlnet-labelme-"))
    for file in sorted(_find(path), key=len):  # An original comes before "a (copy).json".
        with annotation_files.reporting(file, options.faults):
            content = annotation_files.read_json(file)
            if not isinstance(content, dict) or "shapes" not in content:
                continue
            drawing = Drawing(file, in_order=True)
            drawing.state_size(content.get("imageHeight"), content.get("imageWidth"))
            for number, entry in enumerate(content["shapes"], 1):
                with annotation_files.reporting(f"{file}, shape number {number}", options.faults):
                    if region := _region(entry):
                        drawing.shapes.append(Shape(clean_label(entry["label"]), region))
                    else:
                        drawings.skipped[NO_AREA] += 1
            try:
                image = name = _image(file, content, drawings.index)
            except references.MissingImageError:
                if not content.get("imageData"):
                    raise
                drawing.keep_alive, name = scratch(), file
                image = _extract(content, drawings.index.relative(file), scratch().name)
            split = drawings.index.split_of(file) or drawings.index.split_of(name)
            drawings.add(image, split, drawing, name)
    drawings.class_names = _listed_classes(path, drawings.labels()) or sorted(drawings.labels())
    return drawings.table()


def _find(path: str) -> list[str]:
    folders = annotation_files.by_folder(path, (".json",))
    return [file for files in folders if any(map(_is_labelme, files[:_SAMPLE])) for file in files]


def _is_labelme(file: str) -> bool:
    text = annotation_files.peek(file)
    return bool(_SHAPES_KEY.search(text)) and ('"imagePath"' in text or '"points"' in text)


def _image(file: str, content: dict[str, Any], index: references.ImageIndex) -> str:
    """The image beside the file comes first, since renaming both leaves imagePath behind."""
    stem, stated = os.path.splitext(os.path.basename(file))[0], content.get("imagePath") or ""
    split = index.split_of(file)
    for name in (stem + os.path.splitext(stated)[1], stem):
        found = index.candidates(name, file, split)
        if len(found) == 1 and os.path.dirname(found[0]) == os.path.dirname(file):
            return found[0]
    is_stale = not stated or (len(found) == 1 and not index.candidates(stated, file, split))
    image = index.find(stem if is_stale else stated, file, split)
    if split and index.split_of(image) not in (None, split):
        raise references.MissingImageError(f"Its image is not in {split}. Add it there.")
    return image


def _extract(content: dict[str, Any], relative: str, folder: str) -> str:
    path = os.path.join(folder, f"{relative}.imageData")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(base64.b64decode(content["imageData"]))
    return path


def _region(entry: dict[str, Any]) -> shapes.Region | None:
    """None for a shape without an area."""
    kind = entry.get("shape_type") or "polygon"
    if kind in _WITHOUT_AREA:
        return None
    points = shapes.coordinates(itertools.chain.from_iterable(entry["points"]))
    if kind == "mask":
        return Patch(int(points[0]), int(points[1]), base64.b64decode(entry["mask"]))
    if kind == "circle":
        return Figure(points[:4], is_circle=True) if len(points) >= 4 else None
    if kind not in _POLYGONS:
        raise UserError(f"Its shape_type {kind!r} is unknown. Draw it as a polygon.")
    if kind == "rectangle" and len(points) == 4:
        left, top, right, bottom = points
        return Figure((left, top, right, top, right, bottom, left, bottom))
    return Figure(points) if len(points) > 4 else None


def _listed_classes(path: str, labels: set[str]) -> list[str]:
    """The lines of the labels.txt that LabelMe is started with, if they cover the labels."""
    for file in listing.list_files(path, ("labels.txt", "class_names.txt", "classes.txt")):
        names = list(map(clean_label, annotation_files.read_lines(file)))
        if labels <= set(names):
            return names
    return []


READER = Reader(read, accepts)
