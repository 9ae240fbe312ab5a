"""Classification from a CSV of files and labels, and perhaps splits and groups."""

import collections
import os
import re
from typing import NamedTuple

from nlnet.data.readers import annotation_files, choices, classes, references
from nlnet.data.readers.csv_columns import Sheet, read_sheet
from nlnet.data.tables.base import Reader, ReadOptions, Row, Table
from nlnet.data.tables.labels import LabelTable
from nlnet.errors import UserError

_SUFFIXES = (".csv", ".tsv")
_MAX_FILES = 20  # that are tried where data.labels names none
_BLANK = frozenset({"", "NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null"})
_FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_LIST_SEPARATORS = "|;, "


class _Entry(NamedTuple):
    label: str
    split: str | None
    group: str | None
    line: str  # for messages


def accepts(path: str) -> bool:
    return bool(_candidates(path) and _find(references.ImageIndex(path, ReadOptions(None))))


def read(path: str, options: ReadOptions) -> Table:
    index, labels = references.ImageIndex(path, options), options.layout.labels
    files = annotation_files.named(path, labels, (*_SUFFIXES, ".txt")) if labels else _find(index)
    if not files:
        raise UserError(f"No CSV in {path} names its images. Give one as data.labels.")
    if len(files) > 1 and not labels:
        raise choices.choose(
            "Several files name the images. Choose one, or give a pattern for those of the splits.",
            references.one_of(files, index),
        )
    entries: dict[str, _Entry] = {}
    for file, split in references.splits_of_files(files, index).items():
        sheet = read_sheet(file, index, options)
        _add_entries(entries, sheet, split if len(files) > 1 else None, index, options)
    if options.layout.split_column is None:
        entries = _split_by_folders(entries, index)
    _check_groups(entries, options)
    options.faults.add_unused(
        (image for image in index.paths if image not in entries), f"without a label in {files[0]}"
    )

    ids, names = _classes(entries, files[0], options)
    splits: dict[str, list[Row]] = collections.defaultdict(list)
    for image, entry in sorted(entries.items()):  # The order of the lines changes nothing.
        splits[entry.split or "train"].append(index.row(image, ids[entry.label], entry.group))
    table = LabelTable(splits, names, options)
    if len(files) == 1:  # Columns that are added later then make nothing ambiguous.
        table.settings["data.file_column"] = sheet.setting(sheet.file)
        table.settings["data.label_column"] = sheet.setting(sheet.label)
    return table


def _candidates(path: str) -> list[str]:
    folders = annotation_files.by_folder(path, _SUFFIXES)
    return [file for files in folders for file in files][:_MAX_FILES]


def _find(index: references.ImageIndex) -> list[str]:
    """The files with a column that names images."""
    found = []
    for file in _candidates(index.root):
        try:
            read_sheet(file, index, ReadOptions(None))
        except choices.LayoutError:  # It has one, but its columns are ambiguous.
            pass
        except UserError:
            continue
        found.append(file)
    return found


def _add_entries(
    entries: dict[str, _Entry],
    sheet: Sheet,
    file_split: str | None,
    index: references.ImageIndex,
    options: ReadOptions,
) -> None:
    labels = {cells[sheet.label] for _, cells in sheet.rows} - _BLANK
    _refuse_lists(labels, sheet, bool(options.layout.label_column))
    spellings = _as_whole_numbers(labels)
    for number, cells in sheet.rows:
        if (label := cells[sheet.label]) in _BLANK:
            continue
        with annotation_files.reporting(line := f"{sheet.path}, line {number}", options.faults):
            if any(cells[len(sheet.header) :]):
                raise UserError("It has more cells than the header. Put quotes around its text.")
            if _FORMULA_ERROR.fullmatch(label):
                raise UserError(f"Its label is the spreadsheet's error {label}. Correct it.")
            split = sheet.split_of(cells) or file_split
            image = index.find(cells[sheet.file], sheet.path, split)
            group = "" if sheet.group is None else references.plain_number(cells[sheet.group])
            label = spellings.get(label, label)
            entry = _Entry(label, split, None if group in _BLANK else group, line)
            first = entries.setdefault(image, entry)
            for field, one, other in zip(_Entry._fields[:3], first, entry, strict=False):
                if one != other:
                    raise UserError(
                        f"{image} has the {field} {other!r} here, and {one!r} in {first.line}. "
                        "An image can have only one: remove the other line."
                    )


def _as_whole_numbers(labels: set[str]) -> dict[str, str]:
    """Spreadsheets save 1 as 1.0 or 1E+00. Empty unless every label is a whole number."""
    try:
        numbers = {label: float(label) for label in labels}
    except ValueError:
        return {}
    if not all(number.is_integer() for number in numbers.values()):
        return {}
    return {x: str(int(n)) for x, n in numbers.items() if not (x.isascii() and x.isdecimal())}


def _split_by_folders(
    entries: dict[str, _Entry], index: references.ImageIndex
) -> dict[str, _Entry]:
    """Where the file gives no splits, but every image is in a split's folder, those hold."""
    splits = {image: entry.split or index.split_of(image) for image, entry in entries.items()}
    if None in splits.values() or "train" not in splits.values():
        return entries
    return {image: entry._replace(split=splits[image]) for image, entry in entries.items()}


def _check_groups(entries: dict[str, _Entry], options: ReadOptions) -> None:
    if options.resuming or options.unsplit:  # The run's own split holds, or none does.
        return
    firsts: dict[str, _Entry] = {}
    for entry in entries.values():
        if entry.group and (first := firsts.setdefault(entry.group, entry)).split != entry.split:
            raise choices.choose(
                f"The group {entry.group!r} is in {first.split} ({first.line}) and in "
                f"{entry.split} ({entry.line}), which would flatter the scores. Move it to one.",
                [
                    ("Or split anew, by group", choices.flags(split_column="")),
                    ("Or use no groups", choices.flags(group_column="")),
                ],
            )


def _classes(
    entries: dict[str, _Entry], file: str, options: ReadOptions
) -> tuple[dict[str, int], tuple[str, ...]]:
    """Each label's id, and the class names."""
    labels, names = sorted({entry.label for entry in entries.values()}), options.class_names
    if not names:
        spellings: dict[str, str] = {}
        for label in labels:
            # Single letters may well be classes in both cases.
            if (other := spellings.setdefault(label.lower(), label)) != label and len(label) > 1:
                options.faults.add(f"{file} has both {other!r} and {label!r}. Spell it one way.")
        trained = {entry.label for entry in entries.values() if entry.split in (None, "train")}
        if len(trained) < 2:
            options.faults.raise_any()
        classes.check_count(len(trained), f"the training part of {os.path.basename(file)}")
        by_number = all(label.isdecimal() for label in trained)
        names = tuple(sorted(trained, key=lambda label: (len(label) * by_number, label)))
    ids = classes.ids_by_name(labels, names, file, allow_unknown=options.resuming)
    return dict(zip(labels, ids, strict=True)), names


def _refuse_lists(labels: set[str], sheet: Sheet, is_named: bool) -> None:
    """Refuses several labels in a cell. Names such as "great white shark" are no lists."""
    for separator in _LIST_SEPARATORS:
        parts = {
            label: frozenset(part.strip(" []'\"") for part in label.split(separator)) - {""}
            for label in sorted(labels)
        }
        known = set(parts.values())
        lists = [label for label in parts if len(parts[label]) > 1]
        # Lists show in that their items also come in shorter lists, or alone.
        nested = [x for x in lists if any(parts[x] - {part} in known for part in parts[x])]
        plain = [x for x in lists if all(frozenset({part}) in known for part in parts[x])]
        is_sure = 2 * len(plain) > len(lists)
        is_likely = lists and (
            separator in "|;" or lists[0][0] == "[" or 2 * len(nested) > max(len(lists), 2)
        )
        if is_sure or (is_likely and not is_named):
            column = sheet.header[sheet.label]
            readings = [("If each cell is one name", choices.flags(label_column=column))]
            raise choices.choose(
                f"The column {column!r} of {sheet.path} holds lists of labels, such as "
                f"{(plain or nested or lists)[0]!r}. Classification takes one label an image.",
                [] if is_sure else readings,
            )


READER = Reader(read, accepts)
