"""Finds the image that an annotation file means, however that file spells its path."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Iterable

from nlnet.data.fingerprints import hash_name, normalize_name
from nlnet.data.readers import choices, listing, patterns
from nlnet.data.tables.base import ReadOptions, Row
from nlnet.errors import UserError

_WHOLE_NUMBER = re.compile(r"0*([0-9]+?)(\.0*)?")
_FEW = 32  # A name that more images share is ambiguous without a closer look.


class MissingImageError(UserError):
    """An entry has no image of its own. A run that resumes goes on without it."""


class ImageIndex:
    """The images under data.path, by every ending of their paths, with or without the suffix."""

    def __init__(self, root: str, options: ReadOptions) -> None:
        self.root, self._options = root, options
        self.paths = patterns.find(root, options.layout.images, options.resuming)
        self._start = len(os.path.join(root, ""))
        self._by_relative = {normalize_name(self.relative(path)): path for path in self.paths}
        folders = {os.path.dirname(relative) for relative in self._by_relative}
        self._folder_names = {name for folder in folders for name in folder.lower().split("/")}
        self._endings: dict[int, dict[str, list[str]]] = {}

    def relative(self, path: str) -> str:
        """The part of a path after the root."""
        return path[self._start :] if path.startswith(os.path.join(self.root, "")) else path

    def row(self, image: str, target: object, group: str | None = None) -> Row:
        name, suffix = os.path.splitext(normalize_name(self.relative(image)))
        return Row(image, target, name, suffix, group)

    def find(self, reference: str, source: str, split: str | None = None) -> str:
        """The one image that `reference` names. See `candidates`."""
        found = self.candidates(reference, source, split)
        if not found:
            raise MissingImageError(
                f"There is no image {reference!r} under {self.root}. Add it, or remove this entry."
            )
        if len(found) > 1:
            folders = dict.fromkeys(os.path.dirname(self.relative(path)) for path in found[:3])
            # Large sets come in numbered parts.
            parts = dict.fromkeys(re.sub("[0-9]+$", "*", each) for each in folders)
            folders = parts if len(parts) == len(folders) else folders
            error = choices.choose(
                f"{reference!r} fits {len(found):,} images, such as {found[0]} and {found[1]}. "
                "Give its folder and suffix, or say where the images are.",
                [(f"Only in {each}", choices.flags(images=each)) for each in folders if each],
            )
            raise MissingImageError(str(error)) if self._options.resuming else error
        return found[0]

    def candidates(self, reference: str, source: str, split: str | None = None) -> list[str]:
        """The images that fit best.

        Args:
            reference: A path from any machine, a bare name or a number. It is never fetched.
            source: The file that holds the reference. A relative path starts in its folder.
            split: Decides between images of one name in the folders of several splits.
        """
        reference = os.path.normpath(reference.strip().replace("\\", "/"))
        beside = os.path.join(os.path.dirname(self.relative(source)), reference)
        for relative in map(os.path.normpath, (beside, reference)):
            if path := self._by_relative.get(normalize_name(relative)):
                return [path]
        found = self._by_ending(normalize_name(reference))
        if not found and (plain := _from_url(reference)) != reference:
            found = self._by_ending(normalize_name(plain))
        if beside.startswith(("/", "../")) and os.path.isfile(os.path.join(self.root, beside)):
            literal = os.path.realpath(os.path.join(self.root, beside))
            return [path for path in found[:_FEW] if os.path.realpath(path) == literal] or [literal]
        if 1 < len(found) <= _FEW:
            name = os.path.basename(reference)
            exact = [p for p in found if name in (base := os.path.basename(p), _stem(base))]
            found = exact or found
            found = [p for p in found if split and self.split_of(p) == split] or found
            # In a folder of several exports, each has its own annotations/ and images/.
            export = os.path.join(os.path.dirname(os.path.dirname(self.relative(source))), "")
            found = [p for p in found if self.relative(p).startswith(export)] or found
        if self._options.manifest and len(found) != 1:
            # A run knows its own files, even with another suffix or beside later namesakes.
            named = found or self._by_ending(_stem(normalize_name(reference)))
            own = [p for p in named[:_FEW] if hash_name(self.row(p, 0).name) in self._recorded]
            found = own[:1] if len(set(map(_stem, own))) == 1 else found
        return found

    def split_of(self, path: str) -> str | None:
        """The split that the folders around a file stand for, if any."""
        return listing.split_of_path(self.relative(path))

    def split_of_labels(self, file: str) -> str | None:
        """The split that an annotation file's name or folders stand for, if any."""
        return listing.split_of(os.path.basename(file)) or self.split_of(file)

    def splits_by_folder(self, images: Iterable[str]) -> dict[str, str]:
        """Each image's split if all are in split folders, "train" among them. Otherwise empty."""
        splits = {image: self.split_of(image) or "" for image in images}
        return splits if all(splits.values()) and "train" in splits.values() else {}

    @functools.cached_property
    def _recorded(self) -> set[int]:
        assert self._options.manifest
        return set(self._options.manifest.records["name"].tolist())

    def _by_ending(self, reference: str) -> list[str]:
        parts = reference.lower().split("/")
        for length in range(min(len(parts), _FEW), 0, -1):
            endings = self._endings_of(length)
            plain = [*parts[-length:-1], plain_number(parts[-1])]
            if found := endings.get("/".join(parts[-length:])) or endings.get("/".join(plain)):
                if length == len(parts) or parts[-length - 1] not in self._folder_names:
                    return found
                # A missing val/1.jpg is not train/1.jpg, but may be val/cats/1.jpg or 1.jpg.
                above = {p: self.relative(p).lower().split("/")[:-length] for p in found[:_FEW]}
                return [p for p, names in above.items() if not names or parts[-length - 1] in names]
        return []

    def _endings_of(self, length: int) -> dict[str, list[str]]:
        """The images by the last `length` parts of their paths, in lower case."""
        if length not in self._endings:
            endings = self._endings[length] = collections.defaultdict(list)
            for relative, path in self._by_relative.items():
                *folders, name = relative.lower().split("/")[-length:]
                if len(folders) == length - 1:
                    for spelling in {name, _stem(name), plain_number(_stem(name))}:
                        endings["/".join([*folders, spelling])].append(path)
        return self._endings[length]


def plain_number(text: str) -> str:
    """Gives "7" for "007" and "7.0", which spreadsheets confuse, and any other text as it is."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def splits_of_files(files: Iterable[str], index: ImageIndex, are_chosen: bool) -> dict[str, str]:
    """The split of each annotation file, by its name or folder. One split alone is "train"."""
    splits = {file: index.split_of_labels(file) for file in files}
    if len(set(splits.values())) == 1:
        return dict.fromkeys(splits, "train")
    if None in splits.values() and ("train" in splits.values() or not are_chosen):
        raise choices.choose(
            "Only some of the files of labels are named after a split.", readings(splits, index)
        )
    return {file: split or "train" for file, split in splits.items()}


def readings(files: Iterable[str], index: ImageIndex) -> list[tuple[str, str]]:
    """For `choices.choose`: those of the splits together, and each file alone."""
    splits = {file: index.split_of_labels(file) for file in files}
    named = [file for file, split in splits.items() if split]
    together = named if "train" in splits.values() else list(splits)
    if len({splits[file] for file in together}) < 2:
        return one_of(splits, index)
    roles = ", ".join(f"{index.relative(x)} as {splits[x] or 'train'}" for x in together)
    pattern = patterns.any_of(map(index.relative, together))
    return [(f"For {roles}", choices.flags(labels=pattern)), *one_of(splits, index)]


def one_of(files: Iterable[str], index: ImageIndex) -> list[tuple[str, str]]:
    """Readings for `choices.choose`: each file as data.labels."""
    return [(f"Only {file}", choices.flags(labels=index.relative(file))) for file in files]


def _from_url(text: str) -> str:
    """The path in a URL. Label Studio gives local files as `/data/local-files/?d=PATH`."""
    return urllib.parse.unquote(text.rpartition("?d=")[2].partition("?")[0])


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
