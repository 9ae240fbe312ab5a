"""Polygons and run-length masks as COCO defines them, drawn by pycocotools.

Its C code trusts its input, and crashes on far coordinates or damaged runs. So both are checked.
"""

import array
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from pycocotools import mask as coco_mask

from nlnet.data.decoding.images import MAX_PIXELS
from nlnet.errors import UserError

MAX_POINTS = 100_000
MAX_OUTLINE = 1_000_000  # pixels, for a polygon's length and its distance from the origin
_BLOCK = 1024
_COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,5}[0-O])++")


class Region(Protocol):
    """A part of an image."""

    def paint(self, ids: np.ndarray, value: int) -> None:
        """Sets its pixels in a [height, width] array."""


class Polygons(NamedTuple):
    """One object's outlines, each as x, y, x, y... A pixel counts if its centre is inside."""

    outlines: tuple[Sequence[float], ...]
    relative: bool = False  # whether 1 is the image's width or height

    def area(self) -> float:
        corners = (np.reshape(outline, (-1, 2)).T for outline in self.outlines)
        return sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in corners)

    def paint(self, ids: np.ndarray, value: int) -> None:
        size = ids.shape[::-1]
        for outline in self.outlines:
            points = np.reshape(outline, (-1, 2)) * (size if self.relative else 1)
            _check_length(points)
            # Rounded as pycocotools will, so that moving the origin changes no pixel.
            points = np.where(points > 0, np.floor(points * 5 + 0.5) / 5, points)
            # Only the blocks that it touches are drawn, as an aerial sheet has many objects.
            start = (points.min(0).clip(0) // _BLOCK * _BLOCK).astype(int)
            width, height = (np.minimum(points.max(0) + 2, size).astype(int) - start).tolist()
            if width > 0 and height > 0:
                [runs] = coco_mask.frPyObjects([(points - start).ravel().tolist()], height, width)
                _paint_runs(ids[start[1] :, start[0] :], runs, value)


class Runs(NamedTuple):
    """A run-length mask in the compressed form."""

    height: int
    width: int
    counts: str

    @classmethod
    def parse(cls, rle: dict[str, Any]) -> "Runs":
        """Takes either form: `counts` is a list of lengths, or the compressed text."""
        (height, width), counts = map(int, rle["size"]), rle["counts"]
        if min(height, width) < 1 or height * width > MAX_PIXELS:
            raise UserError(f"Its mask is {width}×{height}. The limit is {MAX_PIXELS:,} pixels.")
        is_text = isinstance(counts, str)
        lengths = _run_lengths(counts) if is_text else np.array(counts, np.int64).ravel()
        if lengths.sum() != height * width or not 0 <= lengths.min() <= lengths.max() <= MAX_PIXELS:
            raise UserError(
                f"Its run-length mask is damaged: the runs do not add up to {width}×{height} "
                "pixels. Export it again."
            )
        if not is_text:
            rle = {"size": [height, width], "counts": lengths}
            counts = coco_mask.frPyObjects(rle, height, width)["counts"].decode()
        return cls(height, width, counts)

    def area(self) -> float:
        return float(coco_mask.area(self._rle()))

    def paint(self, ids: np.ndarray, value: int) -> None:
        _paint_runs(ids, self._rle(), value)

    def _rle(self) -> dict[str, Any]:
        return {"size": [self.height, self.width], "counts": self.counts}


def coordinates(values: Iterable[Any]) -> Sequence[float]:
    """Checks x, y, x, y..., which may be written as text, and stores them compactly."""
    numbers = array.array("d", map(float, values))
    if len(numbers) > 2 * MAX_POINTS:
        raise UserError(
            f"A polygon has {len(numbers) // 2:,} points, and the limit is {MAX_POINTS:,}. "
            "Simplify it."
        )
    if len(numbers) % 2:
        raise UserError(f"Its {len(numbers)} coordinates are not pairs of x and y. Correct them.")
    reach = math.hypot(*numbers)  # a quick bound, which NaN fails too
    if not reach * len(numbers) <= MAX_OUTLINE:
        _check_length(np.reshape(numbers, (-1, 2)))
    return numbers


def box(left: float, top: float, width: float, height: float) -> Sequence[float]:
    right, bottom = left + width, top + height
    return coordinates((left, top, right, top, right, bottom, left, bottom))


def _check_length(points: np.ndarray) -> None:
    if not np.isfinite(points).all():
        raise UserError("A coordinate is NaN or infinite. Correct it.")
    if np.abs(points).max() > MAX_OUTLINE or (
        np.abs(np.diff(points, axis=0)).max(1).sum() > MAX_OUTLINE
    ):
        raise UserError(
            f"A shape's coordinates or length pass the limit of {MAX_OUTLINE:,} pixels. Correct it."
        )


def _paint_runs(ids: np.ndarray, rle: dict[str, Any], value: int) -> None:
    left, top, width, height = coco_mask.toBbox(rle).astype(int)
    window = np.s_[top : top + height, left : left + width]
    np.copyto(ids[window], value, where=coco_mask.decode(rle)[window].view(bool))


def _run_lengths(text: str) -> np.ndarray:
    """The lengths in compressed runs, only to check them; none if the text has another form.

    pycocotools does not tell them, and decodes too few runs to whatever was in memory. A number is
    five bits a letter, signed, and from the fourth on is the difference from the last but one.
    """
    if not _COMPRESSED_RUNS.fullmatch(text):
        return np.zeros(0, np.int64)
    letters = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    is_last = letters < 32
    starts = np.flatnonzero(np.roll(is_last, 1))
    places = np.arange(len(letters)) - starts[np.cumsum(is_last) - is_last]
    digits = np.where(is_last & (letters >= 16), letters - 32, letters % 32)
    lengths = np.add.reduceat(digits * 32**places, starts)
    for first in (1, 2):
        lengths[first::2] = np.cumsum(lengths[first::2])
    return lengths
