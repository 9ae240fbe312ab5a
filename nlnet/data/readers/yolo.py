"""YOLO polygons: a YAML file with the classes and splits, and a text file for each image."""

import os
import re
from typing import Any

import yaml

from nlnet.data.decoding import shapes
from nlnet.data.readers import annotation_files, choices, listing, references
from nlnet.data.readers.annotation_files import reporting
from nlnet.data.readers.drawings import (
    IGNORE,
    NO_AREA,
    NO_OUTLINE,
    Drawing,
    Drawings,
    Shape,
    clean_label,
)
from nlnet.data.source import MAX_CLASSES
from nlnet.data.tables.base import Reader, ReadOptions, Table
from nlnet.errors import UserError
from nlnet.runs.storage import as_path

MAX_YAML_BYTES = 1 << 18
_SUFFIXES = (".yaml", ".yml")
_CLASSES_KEY = re.compile(r"""\b(names|nc)["']?\s*:""")
_SPLIT_KEY = re.compile(r"""\b(train|val|valid|validation|test)["']?\s*:""", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(^|/)labels/(?!(.*/)?classes\.txt$)")
_MARGIN = 0.5  # Tools let points stray outside the image. Farther ones are in pixels.


def accepts(path: str) -> bool:
    return bool(_find(path))


def read(path: str, options: ReadOptions) -> Table:
    index = references.ImageIndex(path, options)
    files = annotation_files.select(index, options, _SUFFIXES, lambda: _find(path))
    if not files:
        raise UserError(f"There is no data.yaml in {path}. Name it with data.labels.")
    if len(files) > 1:
        raise choices.choose(
            "Several YAML files describe the data.", references.one_of(files, index)
        )
    [file] = files
    content = _read_yaml(file)
    names = _class_names(content, file)
    drawings = Drawings(index, options)
    drawings.class_names = list(names.values())
    texts = set(listing.list_files(path, (".txt",), deep=True))

    splits, has_lists = _images_by_split(content, file, drawings)
    for split, images in splits.items():
        sources = [_label_file(image, index.root, texts) for image in images]
        if images and not any(sources):
            if split != "test":  # Test images may be there to be predicted.
                raise _missing_folder(
                    f"No {split} image of {file} has a label file. That of images/a.jpg is "
                    "labels/a.txt.",
                    options,
                )
            continue
        for image, source in zip(images, sources, strict=True):
            with reporting(source or file, options.faults):
                drawing = _drawing(source, names, drawings) if source else Drawing(file)
                drawings.add(image, split, drawing)
    if not has_lists and not options.layout.images:  # Those choose a part on purpose.
        _report_unused_labels(file, texts, splits, drawings)
    table = drawings.table()
    table.settings |= annotation_files.as_setting(files, index, options)
    return table


def _find(path: str) -> list[str]:
    files = [file for files in annotation_files.by_folder(path, _SUFFIXES) for file in files]
    texts = zip(files, map(annotation_files.peek, files), strict=True)
    return [file for file, text in texts if _CLASSES_KEY.search(text) and _SPLIT_KEY.search(text)]


def _read_yaml(file: str) -> dict[str, Any]:
    try:
        # This loader builds only text, lists and dicts: it runs nothing, and `no` stays a name.
        content = yaml.load(annotation_files.read_text(file, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must give train, val and names.")
    if "kpt_shape" in content:
        raise UserError(f"{file} describes keypoints. Export the data for segmentation.")
    return content


def _class_names(content: dict[str, Any], file: str) -> dict[str, str]:
    """The names by their number in the label files, in order."""
    names, count = content.get("names"), content.get("nc")
    if not names and isinstance(count, str) and re.fullmatch("[0-9]{1,5}", count):
        names = [str(number) for number in range(min(int(count), MAX_CLASSES))]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        number.isdecimal() and isinstance(name, str) and name for number, name in names.items()
    ):
        raise UserError(f"In {file}, names must be a list of names, or a name for each number.")
    numbers = sorted(names, key=lambda number: (len(number), number))
    return {references.plain_number(number): clean_label(names[number]) for number in numbers}


def _images_by_split(
    content: dict[str, Any], file: str, drawings: Drawings
) -> tuple[dict[str, list[str]], bool]:
    """Each split's images, and whether any come from a list file."""
    splits: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    index, has_lists = drawings.index, False
    base, known = content.get("path"), set(index.paths)
    for key, value in content.items():
        split = listing.split_of(key) if len(listing.words(key)) == 1 else None
        entries = value if isinstance(value, list) else [value]
        if split and not all(isinstance(entry, str) for entry in entries):
            raise UserError(f"In {file}, {key} must be a folder, a text file or a list of them.")
        for entry in dict.fromkeys(filter(None, entries) if split else ()):
            place = _locate(entry, base if isinstance(base, str) else "", file, index.root)
            if not place:
                if split == "train" and not drawings.options.unsplit:
                    problem = f"{file} has {key}: {entry}, which is not in {index.root}."
                    raise _missing_folder(problem, drawings.options)
            elif listing.is_folder(place):
                images = listing.list_images(place)
                splits[str(split)] += [i for i in images if i in known or index.relative(i) == i]
            else:
                has_lists = True
                splits[str(split)] += _listed_images(place, str(split), drawings)
    for split, other in (("test", "val"), ("test", "train"), ("val", "train")):
        # Data without a validation part repeats its training folder, as YOLO requires both keys.
        if splits[split] == splits[other]:
            splits[split] = []
    return {split: list(dict.fromkeys(images)) for split, images in splits.items()}, has_lists


def _missing_folder(problem: str, options: ReadOptions) -> UserError:
    return UserError(f"{problem} {choices.RENAME_BACK}" if options.resuming else problem)


def _locate(entry: str, base: str, file: str, root: str) -> str | None:
    """Where a split's folder or list is now. The paths are often those of another machine."""
    entry, base = (text.replace("\\", "/") for text in (entry, base))
    parts = os.path.normpath(os.path.join(base, entry)).split("/")
    folders = os.path.dirname(file), root
    inside = [
        os.path.join(folder, *parts[start:]) if parts != ["."] else folder
        for start in range(max(len(parts) - 16, 0), len(parts))
        for folder in folders
        if parts[start] not in ("", "..")
    ]
    literal = os.path.normpath(os.path.join(folders[0], *parts) if parts[0] else "/".join(parts))
    found = next((place for place in inside if as_path(place).exists()), None)
    return found or (literal if os.path.exists(literal) else None)


def _listed_images(file: str, split: str, drawings: Drawings) -> list[str]:
    images = []
    for number, line in enumerate(annotation_files.read_text(file).splitlines(), 1):
        with reporting(f"{file}, line {number}", drawings.options.faults):
            if line.strip():
                images.append(drawings.index.find(line, file, split))
    return images


def _label_file(image: str, root: str, texts: set[str]) -> str | None:
    """The text file at the same place under labels/ as the image under images/, or beside it."""
    beside = os.path.splitext(image)[0] + ".txt"
    places = [
        f"{before}/{labels}/{after}"[1:]
        for images, labels in (("images", "labels"), ("Images", "Labels"), ("Images", "labels"))
        for before, found, after in [f"/{beside}".rpartition(f"/{images}/")]
        if found
    ]
    exists = texts.__contains__ if image.startswith(os.path.join(root, "")) else os.path.isfile
    return next(filter(exists, [*places, beside]), None)


def _drawing(file: str, names: dict[str, str], drawings: Drawings) -> Drawing:
    drawing = Drawing(file)
    for number, line in enumerate(annotation_files.read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        with reporting(f"{file}, line {number}", drawings.options.faults):
            class_, *words = line.split()
            if (name := names.get(references.plain_number(class_))) is None:
                raise UserError(f"The YAML file names no class {class_[:20]}. Add it to names.")
            points = shapes.coordinates(words)
            if points and not -_MARGIN <= min(points) <= max(points) <= 1 + _MARGIN:
                raise UserError("Its coordinates must be shares of the image's size, from 0 to 1.")
            if len(points) > 4:
                drawing.shapes.append(Shape(name, shapes.Polygons((points,), relative=True)))
            elif len(points) == 4:
                x, y, width, height = points
                box = shapes.box(x - width / 2, y - height / 2, width, height)
                drawing.unknown.append(Shape(IGNORE, shapes.Polygons((box,), relative=True)))
                drawings.skipped[NO_OUTLINE] += 1
            else:
                drawings.skipped[NO_AREA] += 1
    return drawing


def _report_unused_labels(
    file: str, texts: set[str], splits: dict[str, list[str]], drawings: Drawings
) -> None:
    index, faults = drawings.index, drawings.options.faults
    used = {image for images in splits.values() for image in images}
    owners = {_label_file(image, index.root, texts): image for image in index.paths}
    folders = {os.path.dirname(text) for text in owners if text}  # Others hold predictions.
    for text in sorted(texts):
        if text in owners and owners[text] not in used:
            faults.add_unpaired(
                f"{owners[text]} has labels, but is in no split of {file}. Add its folder there."
            )
        elif (
            text not in owners
            and os.path.dirname(text) in folders
            and _LABEL_FILE.search(index.relative(text))
        ):
            faults.add_unpaired(f"{text} has no image of its name. Add one, or remove it.")


READER = Reader(read, accepts)
