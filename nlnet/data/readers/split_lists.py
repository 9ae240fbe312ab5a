"""Splits files as a download's lists say: train.txt, val.txt and test.txt, in any folder."""

import collections
import logging
import os
import re

from nlnet.data.fingerprints import normalize_name
from nlnet.data.manifest import SPLITS
from nlnet.data.readers import annotation_files, listing
from nlnet.data.readers.choices import LayoutError, choose, flags
from nlnet.data.tables.base import ReadOptions, Row

logger = logging.getLogger(__name__)

_FIRST_FILE = re.compile(r"(\.[A-Za-z]+)[\s,;].*")  # Names may hold spaces.

_Splits = dict[str, list[Row]]
_Lists = dict[str, list[list[int]]]  # for each list's path, the rows that each of its lines names


def apply(root: str, splits: _Splits, options: ReadOptions) -> _Splits:
    """Moves the training rows that a list holds out. Without such a list, nothing changes."""
    rows = splits.get("train", [])
    if not _is_wanted(splits, options) or not (found := _find(root, rows, options)):
        return splits
    lists, listed = found[0], _split_of_rows(found[0], rows, options)
    folder = os.path.dirname(next(iter(lists)))
    has_train = "train" in listed.values()
    if not options.resuming:
        for other in found[1:]:
            if _split_of_rows(other, rows, options) != listed:
                raise _refusal(
                    f"{min(lists)} and {min(other)} split the images differently.", options
                )
        if has_train and 2 * len(listed) <= len(rows):
            raise _refusal(
                f"The lists in {folder} name {len(listed):,} of {len(rows):,} images.", options
            )
        if missing := sum(not named for lines in lists.values() for named in lines):
            logger.warning("Lines that name no labelled image: %s in %s.", f"{missing:,}", folder)
    result = {split: [] if split == "train" else [*each] for split, each in splits.items()}
    for index, row in enumerate(rows):
        if index in listed or not has_train:
            result.setdefault(listed.get(index, "train"), []).append(row)
        else:
            options.faults.add_unused(row.files, "in no split's list")
    return result


def _is_wanted(splits: _Splits, options: ReadOptions) -> bool:
    if "val" in splits or options.unsplit or options.layout.split_column == "":
        return False
    if not options.resuming:
        return True
    # A run began with lists if its data had a split that the folders do not give.
    before = options.manifest.records["location"] if options.manifest else ()
    return any(SPLITS.index(split) in before for split in {"val", "test"} - splits.keys())


def _find(root: str, rows: list[Row], options: ReadOptions) -> list[_Lists]:
    """The lists of each folder in which they hold out some of the rows."""
    folders = annotation_files.by_folder(root, (".txt",))
    if not any(_split_of(path) for paths in folders for path in paths):
        return []
    wanted = set(SPLITS) - _splits_elsewhere(root, rows)
    index, found = _RowIndex(root, rows), []
    for paths in folders:
        # A text file of an image's name is its caption or its boxes.
        lists = {
            path: [index.named(line) for line in annotation_files.read_lines(path, lenient=True)]
            for path in paths
            if _split_of(path) in wanted
            and listing.split_suffix(os.path.basename(path))[0] not in index.by_ending
        }
        lines = [named for each in lists.values() for named in each]
        holds_out = any(any(each) for path, each in lists.items() if _split_of(path) != "train")
        if holds_out and 2 * sum(map(bool, lines)) > min(len(lines), len(rows)):
            found.append((all(lines), lists))
        elif not options.resuming and (val := [x for x in lists if _split_of(x) == "val"]):
            logger.warning("%s is not used, as its lines do not name the images.", val[0])
    # Lists for other tasks name other images too.
    return [lists for is_exact, lists in found if is_exact] or [lists for _, lists in found]


def _splits_elsewhere(root: str, rows: list[Row]) -> set[str | None]:
    """Held-out splits with a folder of their own, whose files may have the rows' names."""
    files = {path for row in rows for path in row.files}
    others = (name for name in listing.list_names(root) if os.path.join(root, name) not in files)
    return set(map(listing.split_of_path, others)) - {"train"}


def _split_of_rows(lists: _Lists, rows: list[Row], options: ReadOptions) -> dict[int, str]:
    """A row that is listed for both val and test validates."""
    first: dict[int, str] = {}
    for path in sorted(lists, key=lambda path: SPLITS.index(_split_of(path))):
        for index in (index for named in lists[path] for index in named):
            other = first.setdefault(index, path)
            if _split_of(other) == "train" != _split_of(path) and not options.resuming:
                raise _refusal(f"{rows[index].image} is in both {other} and {path}.", options)
    return {index: _split_of(path) for index, path in first.items()}


class _RowIndex:
    """The rows by their names, and by every ending of their files' paths without the suffix."""

    def __init__(self, root: str, rows: list[Row]) -> None:
        self.by_ending: dict[str, list[int]] = collections.defaultdict(list)
        self._folders: set[str] = set()
        start = os.path.join(root, "")
        for number, row in enumerate(rows):
            stems = [listing.split_suffix(path.removeprefix(start))[0] for path in row.files]
            self._folders.update(*(stem.split("/")[:-1] for stem in stems))
            for ending in {row.name}.union(*map(_endings, stems)):
                self.by_ending[ending].append(number)

    def named(self, line: str) -> list[int]:
        """The rows of a line, which may go on with a mask's path or a label."""
        line = line.replace("\\", "/")
        for path in (_FIRST_FILE.sub(r"\1", line), re.split(r"[\s,;]", line)[0]):
            for text in (path, listing.split_suffix(path)[0]):
                for above, ending in zip(["/", *text.split("/")], _endings(text), strict=False):
                    # A missing cats/1 is not dogs/1.
                    if ending in self.by_ending and above not in self._folders:
                        return self.by_ending[ending]
        return []


def _endings(path: str) -> list[str]:
    """The longest first."""
    parts = normalize_name(path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _split_of(path: str) -> str:
    return listing.split_of(os.path.basename(path)) or ""


def _refusal(problem: str, options: ReadOptions) -> LayoutError:
    return choose(
        f"{problem} Keep one set of lists, which names each image once, or move them away.",
        [] if options.masks else [("To ignore the lists", flags(split_column=""))],
    )
