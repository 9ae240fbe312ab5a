"""Finds and parses the text files that hold annotations, within limits."""

import collections
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from nlnet.data.decoding.images import open_file
from nlnet.data.readers import listing, patterns
from nlnet.data.readers.references import ImageIndex, MissingImageError
from nlnet.data.tables.base import Faults, ReadOptions
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote

MAX_BYTES = 1 << 30
_PEEK_BYTES = 1 << 16


def select(
    index: ImageIndex,
    options: ReadOptions,
    suffixes: tuple[str, ...],
    find: Callable[[], list[str]],
) -> list[str]:
    """The files that data.labels names, or else those that `find` recognises by their content."""
    root, labels = index.root, options.layout.labels
    if not labels:
        return find()
    path = labels if is_remote(labels) else os.path.join(root, os.path.expanduser(labels))
    if as_path(path).is_file():
        return [path]
    names = [index.relative(file) for file in listing.list_files(root, suffixes, deep=True)]
    matches = patterns.Pattern(patterns.relative(root, labels), names).matches
    files = [os.path.join(root, name) for name in matches]
    if options.resuming and len(files) <= labels.count(","):  # One of {a,b} has been renamed.
        taken = set(map(index.split_of_labels, files))
        files += [file for file in find() if index.split_of_labels(file) not in taken]
    if not files:
        hint = f" It has {', '.join(names[:5])}." if names else ""
        raise UserError(f"data.labels is {labels!r}, but {root} has no such file.{hint}")
    return files


def as_setting(files: list[str], index: ImageIndex, options: ReadOptions) -> dict[str, str]:
    """What a run stores of files that were found, so that others added later are not read."""
    pattern = patterns.any_of(map(index.relative, files))
    return {} if options.layout.labels else {"data.labels": pattern}


def by_folder(root: str, suffixes: tuple[str, ...]) -> list[list[str]]:
    """The files with these suffixes at any depth: a list for each folder."""
    folders = collections.defaultdict(list)
    for file in listing.list_files(root, suffixes, deep=True) if listing.is_folder(root) else ():
        folders[os.path.dirname(file)].append(file)
    return list(folders.values())


def peek(path: str) -> str:
    """The start and the end of a file, to tell its format by ASCII keys. Empty if unreadable."""
    with contextlib.suppress(UserError), open_file(path) as file:
        start = file.read(_PEEK_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _PEEK_BYTES, len(start)))
        return (start + file.read()).replace(b"\0", b"").decode("latin-1")
    return ""


def read_text(path: str, max_bytes: int = MAX_BYTES, lenient: bool = False) -> str:
    """UTF-8, or the UTF-16 of a spreadsheet's "Unicode text".

    With `lenient`, anything else is taken as Windows' cp1252: good enough to see what a file lists.
    """
    content = _read_bytes(path, max_bytes)
    with contextlib.suppress(UnicodeDecodeError) if lenient else _decoding(path):
        return content.decode(json.detect_encoding(content))
    return content.decode("cp1252", "replace")


def read_lines(path: str, lenient: bool = False) -> list[str]:
    """The distinct, non-blank lines of a text file, stripped."""
    lines = read_text(path, lenient=lenient).splitlines()
    return list(dict.fromkeys(filter(None, map(str.strip, lines))))


def read_json(path: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    with _decoding(path):
        return json.loads(_read_bytes(path, MAX_BYTES), object_hook=object_hook)


@contextlib.contextmanager
def reporting(where: str, faults: Faults) -> Iterator[None]:
    """Turns what is wrong with one entry of a file into a fault, so that all are listed."""
    try:
        yield
    except MissingImageError as error:
        faults.add_unpaired(f"{where}: {error}")
    except UserError as error:
        faults.add(str(error) if str(error).startswith(where) else f"{where}: {error}")
    except KeyError as error:
        faults.add(f"{where} has no {error}. Correct or remove it.")
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        faults.add(f"{where} is malformed ({str(error)[:200]}). Correct or remove it.")


def _read_bytes(path: str, max_bytes: int) -> bytes:
    with open_file(path) as file:
        if (size := file.seek(0, os.SEEK_END)) > max_bytes:
            raise UserError(
                f"{path} has {size:,} bytes, and the limit for such a file is {max_bytes:,}. "
                "Split it into several."
            )
        file.seek(0)
        return file.read()


@contextlib.contextmanager
def _decoding(path: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path} is not UTF-8 text (line {line}). Save it as UTF-8; in a spreadsheet, that is "
            '"CSV UTF-8".'
        ) from None
    except RecursionError:
        raise UserError(
            f"{path} is nested deeper than Python's recursion limit. Export it again."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Export it again.") from None
