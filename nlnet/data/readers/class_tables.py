"""The files in which annotation tools and data sets name their masks' classes."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nlnet.data.decoding.mask_files import GREY, WHITE
from nlnet.data.decoding.masks import MAX_CLASSES
from nlnet.data.readers.annotation_files import read_text
from nlnet.data.tables.mask_options import ClassTable
from nlnet.errors import UserError
from nlnet.runs.storage import as_path

MAX_BYTES = 16 << 20  # A Decathlon's dataset.json also lists the files.
_MAX_FOLDERS = 16
_MAX_UNNAMED_IDS = 32  # With more gaps, a table's ids are grey levels.
_BACKGROUND = re.compile(r"_*(background|bg|unlabell?ed|ignore)_*", re.IGNORECASE)
_COLUMNS = {
    "id": r"(class|label|pixel)?(id|index|idx|value|number)",
    "name": r"(class|label|category)?names?|class(es)?|labels?|category",
    "color": r"(hex|rgb)?colou?r(hex|rgb|code)?|hex|rgb(values?)?",
    "r": "r|red",
    "g": "g|green",
    "b": "b|blue",
}


class _Entry(NamedTuple):
    id: int
    name: str
    color: int | None = None


def find(root: str, masks: Iterable[str] = ()) -> ClassTable | None:
    """The class table in `root`, or in a folder on the way from there to one of the masks.

    Args:
        root: The data's folder.
        masks: Paths of masks inside it, such as one of each split.

    Returns:
        None if there is no table. Tables that disagree raise a UserError.

    Example:
        find("export", ["export/train/a_mask.png"]).names  # from export/train/_classes.csv
    """
    root = root.rstrip("/") or root
    folders = {root: None}
    for mask in masks:
        while (mask := os.path.dirname(mask)).startswith(f"{root}/") and mask != f"{root}/":
            folders[mask] = None
    paths = [
        os.path.join(folder, name)
        for folder in list(folders)[:_MAX_FOLDERS]
        for name in sorted(_file_names(folder))
        if _parser(name)
    ]
    tables = [table for path in paths if (table := read(path))]
    if len({table.names for table in tables}) > 1 or len({t.colors for t in tables} - {()}) > 1:
        raise UserError(
            f"The class tables {', '.join(table.path for table in tables)} disagree. "
            "Remove those that are wrong."
        )
    return max(tables, key=lambda table: len(table.colors), default=None)


def read(path: str) -> ClassTable | None:
    """A file's table, or None if its content is something else, such as labels of images."""
    parse = _parser(os.path.basename(path))
    if not parse or as_path(path).stat().length > MAX_BYTES:
        return None
    text = read_text(path)
    try:
        entries = parse(unicodedata.normalize("NFC", text))
        return _table(path, entries) if entries else None
    except (ValueError, RecursionError, csv.Error) as error:
        raise UserError(
            f"Cannot read the class table {path}: {error}. Correct or remove it."
        ) from error


def _file_names(folder: str) -> list[str]:
    path = as_path(folder)
    return [each.name for each in path.iterdir()] if path.is_dir() else []


def _parser(file_name: str) -> Callable[[str], list[_Entry]] | None:
    if not file_name.lower().endswith((".txt", ".csv", ".tsv", ".json")) or file_name[0] == ".":
        return None
    parsers = {
        r"class_?names\.txt": _names,
        r"(classes|labels)\.txt": _names_from_background,
        r"label_?(map|colou?rs)\.txt": _colored_names,
        r"(dataset|id2label)\.json": _json_labels,
        r"(.*[-_ ])?(classes|class_?(dict|names|map)|label_?map|colou?r(s|_?map)).*sv": _columns,
    }
    return next((p for key, p in parsers.items() if re.fullmatch(key, file_name.lower())), None)


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]


def _names(text: str) -> list[_Entry]:
    """One name a line. LabelMe's first, __ignore__, has the id -1."""
    return [_Entry(*each) for each in enumerate(n for n in _lines(text) if n != "__ignore__")]


def _names_from_background(text: str) -> list[_Entry]:
    """Tools for boxes write such a file without a background, and its ids are then unknown."""
    entries = _names(text)
    return entries if entries and _BACKGROUND.fullmatch(entries[0].name) else []


def _colored_names(text: str) -> list[_Entry]:
    """CVAT's "name:r,g,b:parts:actions", or CamVid's "r g b name"."""
    rgb = r"(?P<color>\d+[ ,\t]+\d+[ ,\t]+\d+)"
    cvat, camvid = re.compile(rf"(?P<name>.+?): *{rgb}"), re.compile(rf"{rgb}\s+(?P<name>.+)")
    matches = [(line, cvat.match(line) or camvid.match(line)) for line in _lines(text)]
    found = [match for _, match in matches if match]
    if found and (wrong := [line for line, match in matches if not match]):
        raise ValueError(f"the line {wrong[0][:80]!r} has no name and colour")
    return [_Entry(id_, each["name"], _color(each["color"])) for id_, each in enumerate(found)]


def _json_labels(text: str) -> list[_Entry]:
    """The Decathlon's {"0": "background"}, or nnU-Net's {"background": 0}."""
    if not re.search(r'"(labels|[01])"\s*:', text):  # Other data is saved under such names too.
        return []
    content = json.loads(text)
    labels = content.get("labels", content) if isinstance(content, dict) else None
    if not isinstance(labels, dict):
        return []
    if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
        return [_Entry(int(key), name.strip()) for key, name in labels.items()]
    # nnU-Net's regions are lists of ids, and name no single one.
    if "labels" in content and all(str(id_).isdecimal() for id_ in labels.values()):
        return [_Entry(int(id_), name.strip()) for name, id_ in labels.items()]
    return []


def _columns(text: str) -> list[_Entry]:
    """A column of names, with one of ids, one of colours, or r, g and b."""
    for delimiter in ",;\t":
        table = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        rows = [cells for row in table if any(cells := [cell.strip() for cell in row])]
        for start, header in enumerate(rows[:5], 1):  # There may be a title above it.
            words = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
            columns = {
                key: index
                for key, pattern in _COLUMNS.items()
                for index, word in reversed(list(enumerate(words)))
                if re.fullmatch(pattern, word)
            }
            if "name" in columns and columns.keys() & {"id", "color", "r"}:
                return [_row(id_, row, columns) for id_, row in enumerate(rows[start:])]
    return []


def _row(position: int, row: list[str], columns: dict[str, int]) -> _Entry:
    cells = {key: row[index] if index < len(row) else "" for key, index in columns.items()}
    id_ = cells.get("id", str(position))
    if not all(cells.values()) or not re.fullmatch(r"-?\d+([.,]0+)?", id_):
        raise ValueError(f"the row {', '.join(row)[:80]!r} lacks a name, a whole id or a colour")
    color = cells.get("color") or " ".join(cells[key] for key in "rgb" if key in cells)
    return _Entry(int(re.split("[.,]", id_)[0]), cells["name"], _color(color) if color else None)


def _color(text: str) -> int:
    if re.fullmatch("#?[0-9a-fA-F]{6}", text):
        return int(text[-6:], 16)
    parts = [int(part) for part in re.findall(r"(\d+)(?:\.0+)?", text)]
    if len(parts) != 3 or max(parts) > WHITE:
        raise ValueError(f"{text[:80]!r} is not a colour")
    return int.from_bytes(bytes(parts), "big")


def _table(path: str, entries: list[_Entry]) -> ClassTable:
    ignore_label = WHITE
    if path.lower().endswith(".json"):  # nnU-Net reserves this name.
        ignore_label = next((each.id for each in entries if each.name == "ignore"), WHITE)
    entries = sorted((each for each in entries if each.id >= 0), key=lambda each: each.id)
    for field in _Entry._fields:
        values = [value for each in entries if (value := getattr(each, field)) is not None]
        if len(set(values)) < len(values):
            raise ValueError(f"two classes have one {field.replace('color', 'colour')}")
    classes = [each for each in entries if each.id != ignore_label]
    gaps = classes[-1].id + 1 - len(classes) if classes else 0
    if len(classes) < 2 or gaps > _MAX_UNNAMED_IDS:  # as in 0 and 255, or 0, 128 and 255
        classes = entries
        if len(classes) > 1 and classes[0].color is None and classes[-1].id <= WHITE:
            classes = [each._replace(color=each.id * GREY) for each in classes]
    elif gaps and classes[0].color is None:  # Ids without a name keep their places.
        named = {each.id: each for each in classes}
        classes = [named.get(id_, _Entry(id_, str(id_))) for id_ in range(classes[-1].id + 1)]
    elif gaps and classes[0].id == 1 and 0 not in (each.color for each in classes):
        classes = [_Entry(0, "0", 0), *classes]
    if len(classes) == 1 and not _BACKGROUND.fullmatch(classes[0].name):
        classes = [_Entry(0, "background", None if classes[0].color is None else 0), *classes]
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"it has {len(classes):,} classes, and masks can have 2 to {MAX_CLASSES}")
    colors = tuple(each.color for each in classes if each.color is not None)
    return ClassTable(path, tuple(each.name for each in classes), colors, ignore_label)
