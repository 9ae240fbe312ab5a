"""Classification from a CSV of files and labels, and perhaps splits and groups."""

import collections
import contextlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from nlnet.data.readers import annotation_files, choices, classes, references
from nlnet.data.readers.csv_columns import Sheet, find_columns, may_add_to, parse
from nlnet.data.tables.base import Reader, ReadOptions, Row, Table
from nlnet.data.tables.labels import LabelTable
from nlnet.errors import UserError

_SUFFIXES = (".csv", ".tsv")
_MAX_FILES = 20  # that are tried where data.labels names none
_BLANK = frozenset({"", "NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null"})
_FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_FEW = 16  # images, which may each have a class of their own
_LIST_SEPARATORS = "|;, "


class _Entry(NamedTuple):
    label: str
    split: str | None
    group: str | None
    line: str  # for messages


def accepts(path: str) -> bool:
    return bool(_candidates(path) and _find(references.ImageIndex(path, ReadOptions(None))))


def read(path: str, options: ReadOptions) -> Table:
    index = references.ImageIndex(path, options)
    files = annotation_files.select(index, options, (*_SUFFIXES, ".txt"), lambda: _find(index))
    if not files:
        raise UserError(f"No CSV in {path} names its images. Give one as data.labels.")
    own_splits = set(map(index.split_of_labels, files)) - {None}
    if max(len(own_splits), 1) < len(files) and not options.layout.labels:
        raise choices.choose("Several files name the images.", references.readings(files, index))
    splits_of_files = references.splits_of_files(files, index, bool(options.layout.labels))
    sheets = _read_sheets(splits_of_files, index, options)
    entries: dict[str, _Entry] = {}
    for sheet, split in sheets:
        _add_entries(entries, sheet, split if len(sheets) > 1 else None, index, options)
    if options.layout.split_column is None and not any(each.split for each in entries.values()):
        for image, split in index.splits_by_folder(entries).items():
            entries[image] = entries[image]._replace(split=split)
    _check_groups(entries, options)
    options.faults.add_unused(
        (image for image in index.paths if image not in entries), "without a label"
    )

    ids, names = _classes(entries, files[0], options)
    splits: dict[str, list[Row]] = collections.defaultdict(list)
    for image, entry in sorted(entries.items()):  # The order of the lines changes nothing.
        splits[entry.split or "train"].append(index.row(image, ids[entry.label], entry.group))
    table = LabelTable(splits, names, options)
    table.settings |= annotation_files.as_setting([each.path for each, _ in sheets], index, options)
    settings = [sheet.settings() for sheet, _ in sheets]
    if settings.count(settings[0]) == len(settings):
        table.settings |= settings[0]
    return table


def may_add(path: str, known: Mapping[str, object]) -> bool:
    """Whether files that `read` refuses may tell more than each image's `known` class."""
    index = references.ImageIndex(path, ReadOptions(None))
    return any(may_add_to(parse(file, index, lenient=True), index, known) for file in _find(index))


def _candidates(path: str) -> list[str]:
    folders = annotation_files.by_folder(path, _SUFFIXES)
    return [file for files in folders for file in files][:_MAX_FILES]


def _find(index: references.ImageIndex) -> list[str]:
    """The files that name images and may label them, unlike a competition's sample answers."""
    found = []
    for file in _candidates(index.root):
        with contextlib.suppress(UserError):
            sheet = parse(file, index, lenient=True)
            varying = [at for at in range(len(sheet.header)) if len(set(sheet.values(at))) > 1]
            is_needed = index.split_of_labels(file) in ("train", "val")
            found.append((file, len(varying) > 1 or is_needed))
    return [file for file, has_labels in found if has_labels] or [file for file, _ in found]


def _read_sheets(
    splits: dict[str, str], index: references.ImageIndex, options: ReadOptions
) -> list[tuple[Sheet, str]]:
    """Each file with its split. A test file that lacks the others' labels is left out."""
    sheets: list[tuple[Sheet, str]] = []
    for file in sorted(splits, key=lambda file: splits[file] == "test"):
        sheet = parse(file, index)
        if splits[file] == "test" and sheets and set(sheet.header) < set(sheets[0][0].header):
            first = sheets[0][0]
            if first.header[first.label] not in sheet.header and not first.is_one_hot:
                continue
        sheets.append((find_columns(sheet, index, options), splits[file]))
    return sheets


def _add_entries(
    entries: dict[str, _Entry],
    sheet: Sheet,
    file_split: str | None,
    index: references.ImageIndex,
    options: ReadOptions,
) -> None:
    labels = {cells[sheet.label] for _, cells in sheet.rows} - _BLANK
    if not (sheet.is_one_hot or options.resuming):
        _refuse_lists(labels, sheet, bool(options.layout.label_column))
    spellings, own_split = _as_whole_numbers(labels), index.split_of_labels(sheet.path)
    for number, cells in sheet.rows:
        if (label := cells[sheet.label]) in _BLANK:
            continue
        with annotation_files.reporting(line := f"{sheet.path}, line {number}", options.faults):
            if any(cells[len(sheet.header) :]):
                raise UserError("It has more cells than the header. Put quotes around its text.")
            if _FORMULA_ERROR.fullmatch(label):
                raise UserError(f"Its label is the spreadsheet's error {label}. Correct it.")
            split = sheet.split_of(cells) or file_split
            image = index.find(cells[sheet.file], sheet.path, split or own_split)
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
        if (
            2 * len(labels) > max(len(entries), _FEW)
            and all(map(_DECIMAL.fullmatch, labels))
            and any("." in x for x in labels)
        ):
            raise UserError(
                f"The labels in {file}, such as {labels[-1]}, are measurements and no classes. "
                "Sort them into classes, or choose another data.label_column."
            )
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
