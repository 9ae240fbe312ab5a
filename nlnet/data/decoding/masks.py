"""From the values that a mask stores to class ids."""

import re
from collections.abc import Iterable

import numpy as np

from nlnet.config import Config
from nlnet.data.source import IGNORED
from nlnet.errors import UserError

MAX_CLASSES = 256  # Predicted masks have one byte a pixel.
BINARY_SETTINGS = "--config.data.num_classes=2 --config.data.ignore_label=-1"
WHITE = 255
_ENOUGH_MASKS = 1000  # This many masks of only 0 and 255 settle that the set is black and white.
_SHOWN = 16  # ids or colours in a message
_CHUNK_PIXELS = 1 << 20  # Colours are looked up in chunks, to bound the memory for large masks.


def class_names(config: Config, known: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The config's names, else the reader's own, else the ids. Empty if nothing gives a number."""
    data = config.data
    names = data.class_names or known
    count = len(known) or data.num_classes or len(names) or len(data.colors)
    if data.num_classes not in (None, count):
        raise UserError(f"This data set has {count} classes, so leave data.num_classes at None.")
    if names and not len(names) == len(set(names)) == count:
        raise UserError(f"data.class_names must give {count} different names, one for each id.")
    if count == 1 or count > MAX_CLASSES:
        raise UserError(
            f"Masks can have 2 to {MAX_CLASSES} classes, the background included, not {count}."
        )
    if data.colors:
        _color_table(config, count)
    return names or tuple(str(id_) for id_ in range(count))


def to_ids(stored: np.ndarray, config: Config, num_classes: int, name: str) -> np.ndarray:
    """int16 [height, width] with IGNORED, from [height, width] or [height, width, channels]."""
    if config.data.colors:
        return _ids_of_colors(stored, _color_table(config, num_classes), name)
    values = _one_channel(stored, name)
    ignored = values == config.data.ignore_label
    stray = ((values < 0) | (values >= num_classes)) & ~ignored
    if stray.any():
        found = np.unique(values[stray])
        if num_classes != 2 or found.tolist() != [WHITE] or (values == 1).any():
            raise UserError(
                f"{name} holds the ids {listed(found)}, but data.num_classes={num_classes} allows "
                f"0 to {num_classes - 1}. Raise it, or set data.ignore_label to an id that is no "
                "class. Masks that were resized or drawn with smooth edges must be made again."
            )
        values = np.minimum(values, 1)  # Black and white, and white is not the ignored label.
    ids = values.astype(np.int16)
    ids[ignored] = IGNORED
    return ids


def stored_ids(stored: np.ndarray, name: str) -> set[int]:
    """The ids in a mask that is not colour-coded, the ignored label among them."""
    return {int(value) for value in np.unique(_one_channel(stored, name))}


def check_foreground(masks: Iterable[tuple[str, np.ndarray]], config: Config) -> None:
    """Refuses a set of (name, stored values) whose only foreground is the ignored label.

    One such mask proves nothing, so this reads on until it meets a class other than 0.
    """
    if config.data.colors or config.data.ignore_label != WHITE:
        return
    white = []
    for name, stored in masks:
        ids = stored_ids(stored, name)
        if ids - {0, WHITE}:
            return
        if WHITE in ids:
            white.append(name)
        if len(white) == _ENOUGH_MASKS:
            break
    if white:
        raise UserError(
            f"The masks, such as {white[0]}, hold only 0 and 255, and 255 is data.ignore_label, so "
            f"their foreground would be ignored. To make it class 1, train with {BINARY_SETTINGS}."
        )


def listed(values: Iterable[object]) -> str:
    """The first few values, for a message."""
    words = [str(value) for value in values]
    more = f" and {len(words) - _SHOWN} more" if len(words) > _SHOWN else ""
    return ", ".join(words[:_SHOWN]) + more


def _one_channel(stored: np.ndarray, name: str) -> np.ndarray:
    if stored.ndim == 3:
        if stored.shape[-1] > 4:
            raise UserError(f"{name} has {stored.shape[-1]} channels. Store one id for each pixel.")
        if stored.shape[-1] >= 3 and (stored[..., 1:3] != stored[..., :1]).any():
            raise UserError(
                f"{name} is colour-coded, with the colours {_hex(_packed(stored))}. "
                "Set data.colors to each class's colour, in the order of the ids."
            )
        if stored.shape[-1] in (2, 4) and np.ptp(stored[..., -1]) and not np.ptp(stored[..., 0]):
            raise UserError(f"{name} is drawn in its transparency alone. Store ids as grey values.")
        stored = stored[..., 0]
    if stored.dtype.kind == "f" and (stored != np.rint(stored)).any():
        raise UserError(f"{name} holds fractions, but a mask needs a whole class id at each pixel.")
    return stored.view(np.uint8).clip(max=1) if stored.dtype == bool else stored


def _color_table(config: Config, num_classes: int) -> dict[int, int]:
    colors = config.data.colors
    if wrong := [color for color in colors if not re.fullmatch("#?[0-9a-fA-F]{6}", color)]:
        raise UserError(f"Each of data.colors must be written as #rrggbb, not {wrong[0]!r}.")
    codes = [int(color[-6:], 16) for color in colors]
    if len(set(codes)) != len(codes) or len(codes) - num_classes not in (0, 1):
        raise UserError(
            f"data.colors must give {num_classes} different colours, one for each class, and may "
            "end with one more for the ignored pixels."
        )
    return dict(zip(codes, [*range(num_classes), IGNORED], strict=False))


def _ids_of_colors(stored: np.ndarray, table: dict[int, int], name: str) -> np.ndarray:
    codes = np.array(sorted(table), np.int32)
    classes = np.array([table[code] for code in sorted(table)], np.int16)
    ids = np.empty(stored.shape[:2], np.int16)
    rows = max(_CHUNK_PIXELS // stored.shape[1], 1)
    for top in range(0, len(ids), rows):
        packed = _packed(stored[top : top + rows])
        places = np.searchsorted(codes, packed).clip(max=len(codes) - 1)
        if (stray := codes[places] != packed).any():
            raise UserError(f"{name} has colours that data.colors lacks: {_hex(packed[stray])}.")
        ids[top : top + rows] = classes[places]
    return ids


def _packed(stored: np.ndarray) -> np.ndarray:
    """Each pixel's colour as 0xrrggbb."""
    stored = np.atleast_3d(stored)
    red, green, blue = (0, 1, 2) if stored.shape[-1] >= 3 else (0, 0, 0)
    packed = stored[..., red].astype(np.int32)
    for channel in (green, blue):
        packed <<= 8
        packed |= stored[..., channel].astype(np.int32)
    return packed


def _hex(packed: np.ndarray) -> str:
    """The colours, the most frequent first."""
    codes, counts = np.unique(packed, return_counts=True)
    return listed(f"#{code:06x}" for code in codes[np.argsort(-counts, kind="stable")])
