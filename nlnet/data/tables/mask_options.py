"""The settings for masks, and how they combine with what the data states or shows."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from nlnet.config import Config
from nlnet.data.decoding.mask_files import WHITE
from nlnet.data.decoding.masks import (
    BINARY_KINDS,
    MAX_CLASSES,
    MaskEncoding,
    hex_color,
    listed,
)
from nlnet.data.tables import mask_scan
from nlnet.errors import UserError


class ClassTable(NamedTuple):
    """The classes that a file states, in the order of their ids."""

    path: str
    names: tuple[str, ...]
    colors: tuple[int, ...] = ()  # 0xrrggbb for each class, if the file gives them
    ignore_label: int = WHITE


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    """The config's fields for masks."""

    kind: str | None = None  # data.mask_encoding
    num_classes: int | None = None
    names: tuple[str, ...] = ()
    ignore_label: int = WHITE
    colors: tuple[int, ...] = ()  # as 0xrrggbb
    tile_size: int = 0
    flip: bool | None = None
    table_colors: tuple[int, ...] = ()  # Unlike `colors`, they apply only if the masks show them.

    @classmethod
    def from_config(cls, config: Config) -> "MaskOptions":
        data, kind = config.data, config.data.mask_encoding
        if wrong := [each for each in data.colors if not re.fullmatch("#?[0-9a-fA-F]{6}", each)]:
            raise UserError(f"Each of data.colors must be written as #rrggbb, not {wrong[0]!r}.")
        if data.colors and kind in ("ids", *BINARY_KINDS):
            raise UserError(f"data.colors does not apply with data.mask_encoding={kind}.")
        colors = tuple(int(each[-6:], 16) for each in data.colors)
        names = tuple(data.class_names)
        return cls(
            kind, data.num_classes, names, data.ignore_label, colors, data.tile_size, data.flip
        )

    def class_names(self, known: tuple[str, ...] = ()) -> tuple[str, ...]:
        """The config's names, else the reader's, else the ids. Empty if nothing gives a number."""
        names = self.names or known
        count = len(known) or self.num_classes or len(names) or len(self.colors)
        if self.num_classes not in (None, count):
            raise UserError(
                f"This data set has {count} classes, so leave data.num_classes at None."
            )
        if names and not len(names) == len(set(names)) == count:
            raise UserError(f"data.class_names must give {count} different names, one for each id.")
        if count == 1 or count > MAX_CLASSES:
            raise UserError(
                f"Masks can have 2 to {MAX_CLASSES} classes, the background included, not {count}."
            )
        spare = len(self.colors) - count
        if self.colors and (len(set(self.colors)) < len(self.colors) or spare not in (0, 1)):
            raise UserError(
                f"data.colors must give {count} different colours, one for each class, and may "
                "end with one more for the ignored pixels."
            )
        return names or numbered(count)

    def with_table(self, table: ClassTable) -> "MaskOptions":
        """Fills in what the settings leave open from a class table, and refuses a conflict."""
        given = self.num_classes or len(self.names)
        if self.colors and table.colors:
            by_color = dict(zip(table.colors, table.names, strict=True))
            names = tuple(by_color.get(color, "") for color in self.colors[: given or None])
            return self if self.names or "" in names else dataclasses.replace(self, names=names)
        ignore_label = table.ignore_label if self.ignore_label == WHITE else self.ignore_label
        names, given = table.names, given or len(self.colors)
        if ignore_label == len(names) - 1 and given != len(names):
            names = names[:-1]
        if given not in (0, len(names)) or _moved(self.names, names):
            if self.kind:
                return self
            kind = "colors" if self.colors else "ids"
            raise UserError(
                f"{table.path} gives the {len(names)} classes {listed(names)}, and "
                "data.num_classes, data.class_names or data.colors gives others. Leave those "
                f"out, or disregard the file with --config.data.mask_encoding={kind}."
            )
        return dataclasses.replace(
            self, names=self.names or names, ignore_label=ignore_label, table_colors=table.colors
        )

    def encoding(self, count: int, scan: Callable[[], mask_scan.MaskScan]) -> MaskEncoding:
        """The encoding of `count` classes, or of as many as the masks show if that is 0.

        `scan` is called only if the settings leave something open.
        """
        kind, colors = self.kind, self.colors
        if kind in BINARY_KINDS:
            if count > 2:
                raise UserError(f"data.mask_encoding={kind} is for two classes, not for {count}.")
            return MaskEncoding(kind, 2, self.ignore_label)
        if not (kind or colors):
            return mask_scan.choose_encoding(scan(), count, self.ignore_label, self.table_colors)
        if kind in ("colors", "palette") and not (colors := colors or self.table_colors):
            raise UserError(f"data.mask_encoding={kind} needs data.colors.")
        count = count or mask_scan.plain_count(scan(), self.ignore_label)
        return MaskEncoding(kind or "colors", count, self.ignore_label, colors)

    def settings(self, encoding: MaskEncoding) -> dict[str, object]:
        """The config fields that a run must add to these to get the encoding back."""
        fields = {
            "data.mask_encoding": (self.kind, encoding.kind),
            "data.num_classes": (self.num_classes, encoding.num_classes),
            "data.ignore_label": (self.ignore_label, encoding.ignore_label),
            "data.colors": [tuple(map(hex_color, each.colors)) for each in (self, encoding)],
        }
        return {name: found for name, (given, found) in fields.items() if found != given}


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def follow_run(encoding: MaskEncoding, table: ClassTable, names: tuple[str, ...]) -> MaskEncoding:
    """A run's encoding for data whose table gives its classes other ids or colours."""
    colors = table.colors if encoding.kind == "colors" else ()
    if colors:
        own = dict(zip(names, encoding.colors, strict=False))
        pairs = zip(table.names, colors, strict=True)
        differs = any(own.get(name, color) != color for name, color in pairs)
    else:
        differs = encoding.kind in ("ids", "palette") and _moved(table.names, names)
    if not differs:
        return encoding
    if unknown := [name for name in table.names if name not in names]:
        raise UserError(f"{table.path} has classes that the run lacks: {listed(unknown)}.")
    order = tuple(map(names.index, table.names))
    kind = "colors" if colors else "ids"
    return MaskEncoding(kind, len(order), encoding.ignore_label, colors, order)


def _moved(names: tuple[str, ...], others: tuple[str, ...]) -> bool:
    """Whether a name that both have stands for different ids."""
    return any(name in others and others.index(name) != id_ for id_, name in enumerate(names))
