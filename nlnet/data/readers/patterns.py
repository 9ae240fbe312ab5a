"""The folders and glob patterns of data.images and data.masks."""

import fnmatch
import os
import re
from collections.abc import Iterable, Sequence

from nlnet.data.fingerprints import normalize_name
from nlnet.data.readers import listing
from nlnet.data.readers.choices import RENAME_BACK, LayoutError

_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^/\]]+\]|\{[^{}]*,[^{}]*\})")
_REGEX = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class NoMatchError(LayoutError):
    """data.images or data.masks matches no file."""


class Pattern:
    """A glob pattern, and the files that it matches.

    It knows `*`, `?`, `**`, `[a-z]` and `{one,other}`. Brackets and braces that some file's name
    holds as they are typed stand for themselves. A match of folders takes all that is in them.
    """

    def __init__(self, text: str, names: Sequence[str]) -> None:
        """`names` are paths relative to data.path."""
        self.matches: dict[str, re.Match[str]] = {}
        for whole in (text, f"{text}/**".lstrip("/")):
            self._parts = _tokenize(normalize_name(whole), names)
            regex = re.compile(_translate(self._parts, "({})", names), re.DOTALL)
            found = ((name, regex.fullmatch(normalize_name(name))) for name in names)
            self.matches = {name: match for name, match in found if match}
            if self.matches:
                break
        self.wildcards = self._parts[1::2]
        # The wildcards from this one on are in the file's name.
        last_slash = max((n for n, part in enumerate(self._parts) if "/" in part), default=-1)
        self.in_folders = (last_slash + 1) // 2

    def key(self, name: str, folders: bool = True) -> str:
        """What the wildcards match, as a path without a suffix. It pairs an image with a mask."""
        match = self.matches[name]
        end = len(listing.split_suffix(match.string)[0])
        parts = []
        for index, wildcard in enumerate(self.wildcards):
            text = match.string[match.start(index + 1) : min(match.end(index + 1), end)]
            if index < self.in_folders:
                parts += [_folder_key(wildcard, text)] * folders
            elif not wildcard.startswith("{"):
                parts.append(text if folders else text.rpartition("/")[2])
        return "/".join(filter(None, parts))

    def depth(self, name: str, wildcard: int) -> int:
        """The index of the part of the path in which a wildcard's match ends."""
        match = self.matches[name]
        return match.string.count("/", 0, match.end(wildcard + 1))


def match(
    root: str, text: str, names: Sequence[str], field: str = "images", resuming: bool = False
) -> Pattern:
    """The pattern that a user gave as `field`. Refuses one that matches nothing."""
    pattern = Pattern(relative(root, text), names)
    for wider in _widened(relative(root, text)) if resuming else ():
        pattern = pattern if pattern.matches else Pattern(wider, names)
    if not pattern.matches and resuming:
        raise NoMatchError(
            f"The run's data.{field}={text} matches nothing in {root}. {RENAME_BACK}"
        )
    if not pattern.matches:
        example = f", such as {names[len(names) // 2]}" if names else ""
        raise NoMatchError(
            f"data.{field}={text} matches no image in {root}. Give a folder or a pattern for "
            f"paths inside data.path{example}."
        )
    return pattern


def find(root: str, text: str, resuming: bool = False) -> list[str]:
    """The paths of the images that data.images selects: all of them if it is empty."""
    names = [name for name in listing.list_names(root) if listing.is_picture(name)]
    selected = match(root, text, names, resuming=resuming).matches if text else names
    return [os.path.join(root, name) for name in selected]


def relative(root: str, text: str) -> str:
    """A folder or pattern without data.path before it, `./` or a slash at its end."""
    for start in (root, os.path.abspath(root)):
        if os.path.isabs(start) or "://" in start:
            text = text.removeprefix(os.path.join(start, ""))
    return "/".join(part for part in text.split("/") if part not in ("", "."))


def escape(text: str) -> str:
    return re.sub(r"[*?]", r"[\g<0>]", text)


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches exactly these texts."""
    options = [escape(text) for text in texts]
    if len(options) == 1:
        return options[0]
    return "{" + ",".join(re.sub("[,{}]", "?", option) for option in options) + "}"


def _widened(text: str) -> list[str]:
    """Patterns for the same files once they have another suffix, or other folders above them."""
    parts = text.split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    # Without a name of a folder or an ending such as _mask, other files would match as well.
    moved = [f"**/{tail}" for tail in tails if listing.split_suffix(tail)[0].strip("*/")]
    return [listing.split_suffix(text)[0] + ".*", *moved]


def _tokenize(text: str, names: Sequence[str]) -> list[str]:
    """Literal text and wildcards in turn, with literal text at both ends."""
    parts = [""]
    for index, part in enumerate(_WILDCARD.split(text)):
        if index % 2 == 0 or (part[0] in "[{" and any(part in name for name in names)):
            parts[-1] += part
        else:
            parts += [part, ""]
    return parts


def _translate(parts: list[str], group: str, names: Sequence[str]) -> str:
    regex = [
        group.format(_wildcard_regex(part, names)) if index % 2 else re.escape(part)
        for index, part in enumerate(parts)
    ]
    stem, dot, suffix = parts[-1].rpartition(".")
    if dot and "/" not in suffix:  # Cameras write .JPG.
        regex[-1] = f"{re.escape(stem + dot)}(?i:{re.escape(suffix)})"
    return "".join(regex)


def _wildcard_regex(wildcard: str, names: Sequence[str]) -> str:
    if wildcard.startswith("{"):
        options = (_tokenize(each, names) for each in wildcard[1:-1].split(","))
        return "|".join(_translate(each, "(?:{})", names) for each in options)
    if wildcard.startswith("["):
        return "(?!/)" + fnmatch.translate(wildcard)[:-2]  # without the anchor at its end
    return _REGEX[wildcard]


def _folder_key(wildcard: str, text: str) -> str:
    """Alternatives of different splits pair by their split, as in `{train_x,val_x}`."""
    if wildcard.startswith("{"):
        splits = [listing.split_of_path(f"{each}/") for each in wildcard[1:-1].split(",")]
        if len(set(splits)) == len(splits):
            return listing.split_of_path(f"{text}/") or ""
    return text.strip("/")
