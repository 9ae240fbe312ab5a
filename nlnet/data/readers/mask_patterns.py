"""Pairs images with masks by data.images and data.masks, and proposes values for the two."""

import collections
import contextlib
import difflib
import functools
import heapq
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from nlnet.data.decoding.images import open_file
from nlnet.data.readers import listing, pairing
from nlnet.data.readers.choices import flags
from nlnet.data.readers.patterns import Pattern, any_of, escape
from nlnet.data.tables.base import Faults, Row
from nlnet.runs.storage import as_path

_MAX_KINDS = 24  # of files, for one of each of which partners are sought
_MAX_PARTNERS = 6
_MAX_PIXELS = 30_000_000  # Larger files are judged by their names.
_SPLIT = re.compile("(train(?:ing)?|val(?:idation|id)?|test(?:ing)?)", re.IGNORECASE)
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)


class Candidate(NamedTuple):
    """Values for data.images and data.masks, and what they give."""

    images: str
    masks: str
    rows: list[Row]
    faults: int
    unused: int  # files

    def reading(self, root: str) -> tuple[str, str]:
        image, mask = (path.removeprefix(os.path.join(root, "")) for path in self.rows[0][:2])
        description = f"For {len(self.rows):,} pairs such as {image} and {mask}"
        if self.faults:
            description += f", once {self.faults:,} without a partner are completed or moved away"
        elif self.unused:
            description += f", leaving {self.unused:,} other images or masks unused"
        return description, flags(images=self.images, masks=self.masks)


def pair(root: str, images: Pattern, masks: Pattern, faults: Faults) -> dict[str, list[Row]]:
    """Each split's pairs. A file that both patterns match goes to the narrower one."""
    image_names, mask_names = list(images.matches), list(masks.matches)
    beside = pairing.masks_beside_images([*dict.fromkeys(image_names + mask_names)])
    if image_names == mask_names:
        mask_names = [name for name in mask_names if name in beside]
    elif images.matches.keys() < masks.matches.keys():
        mask_names = [name for name in mask_names if name not in images.matches]
    taken = beside.union(mask_names)
    image_names = [name for name in image_names if name not in taken]

    def keyed(pattern: Pattern, names: list[str], folders: bool) -> list[tuple[str, str]]:
        return [(pattern.key(name, folders), name) for name in names]

    sides = [keyed(images, image_names, True), keyed(masks, mask_names, True)]
    depths = {max((key.count("/") for key, _ in side), default=0) for side in sides}
    if len(depths) > 1 and dict(sides[0]).keys().isdisjoint(dict(sides[1])):
        # Only one side is sorted into folders, so the files' own names have to pair them.
        sides = [keyed(images, image_names, False), keyed(masks, mask_names, False)]
    return pairing.pair_with_splits(root, sides[0], sides[1], faults)


def try_out(root: str, images: str, masks: str, names: Sequence[str]) -> Candidate:
    faults = Faults()
    splits = pair(root, Pattern(images, names), Pattern(masks, names), faults)
    rows = [row for rows in splits.values() for row in rows]
    unused = len(names) - sum(len(row.masks) + 1 for row in rows)
    return Candidate(images, masks, rows, len(faults.messages), unused)


def propose(root: str, names: Sequence[str], suspects: Iterable[str]) -> list[Candidate]:
    """Patterns under which some of `suspects` are masks of other files, the fullest first.

    It takes a few files that look like masks, finds the files with the most similar paths, and
    tries the patterns that the differences suggest.
    """
    looks_like_mask = functools.cache(functools.partial(_looks_like_mask, root))
    kinds = [kind for kind in _kinds(suspects) if looks_like_mask(kind[0]) is not False]
    counts = collections.Counter(t for name in (names if kinds else ()) for t in _path_tokens(name))
    attempt = functools.cache(lambda images, masks: try_out(root, images, masks, names))
    found: list[Candidate] = []
    for kind in kinds:
        mask, paths = kind[0], {os.path.join(root, name) for name in kind}
        if any(os.path.join(root, mask) == row.target for each in found for row in each.rows):
            continue
        own = []
        for image in _partners(kind, names, counts):
            if _likeness(root, mask, looks_like_mask) > _likeness(root, image, looks_like_mask):
                tried = [attempt(*each) for each in _variants(image, mask)]
                # Patterns that fit only a few files of a kind have paired them by chance.
                tried = [c for c in tried if 3 * sum(r.target in paths for r in c.rows) > len(kind)]
                if tried := [each for each in tried if len(each.rows) > each.faults]:
                    best = max(tried, key=lambda each: (not each.faults, len(each.rows)))
                    own.append((bool(looks_like_mask(image)), best))
        # One mask pairs with another as well as with their image.
        found += [each for is_flat, each in own if not is_flat] or [each for _, each in own]
    found += [attempt(*texts) for texts in _across_splits(found)]
    # Without a hint in the names, the other modalities of a scan would pass for masks.
    images = {row.image for each in found if _hints(each.masks) for row in each.rows}
    found = [each for each in found if _hints(each.masks) or each.rows[0].target not in images]

    def rank(each: Candidate) -> tuple[bool, int, bool, int]:
        return (
            each.faults > 0,
            -len(each.rows),
            _is_mostly_white(each.rows[0].target),
            -_hints(each.masks),
        )

    return sorted(distinct([each for each in found if each.rows]), key=rank)


def distinct(candidates: list[Candidate]) -> list[Candidate]:
    """Leaves out repeats, and those whose images and masks a larger, faultless one also has."""
    found: dict[frozenset[tuple[str, str]], Candidate] = {}
    for each in candidates:
        found.setdefault(frozenset(row[:2] for row in each.rows), each)
    files = {pairs: set(itertools.chain(*pairs)) for pairs in found}
    whole = [files[pairs] for pairs, each in found.items() if not each.faults]
    return [c for pairs, c in found.items() if pairs and not any(files[pairs] < w for w in whole)]


def _across_splits(candidates: list[Candidate]) -> Iterator[list[str]]:
    """Joins patterns that differ only in a split's name, as in `{train,val}annot/*.png`."""
    groups = collections.defaultdict(list)
    for each in candidates:
        parts = _SPLIT.split(f"{each.images}\0{each.masks}")
        groups[tuple(parts[::2])].append(parts)
    for group in groups.values():
        if len(group) > 1:
            places = (list(dict.fromkeys(texts)) for texts in zip(*group, strict=True))
            yield "".join(any_of(x) if len(x) > 1 else x[0] for x in places).split("\0")


def _partners(kind: list[str], names: Sequence[str], counts: Mapping[str, int]) -> list[str]:
    """The files of other kinds that share the rarest words and numbers with the kind's first."""
    weights = {token: counts[token] ** -2 for token in sorted(_path_tokens(kind[0]))}
    others = sorted(set(names).difference(kind))

    def score(name: str) -> float:
        tokens = _path_tokens(name)
        return sum(weight for token, weight in weights.items() if token in tokens)

    return heapq.nlargest(_MAX_PARTNERS, others, key=score)


def _hints(name: str) -> int:
    return sum(map(listing.names_masks, listing.words(name)))


def _kinds(names: Iterable[str]) -> list[list[str]]:
    """Files grouped by folder and ending, whatever the numbers in them. Likely masks come first."""
    kinds = collections.defaultdict(list)
    for name in names:
        stem, suffix = listing.split_suffix(re.sub("[0-9]+", "0", name))
        folder, _, stem = stem.rpartition("/")
        ending = stem.rpartition("0")[2] if "0" in stem else re.split("[_. -]", stem)[-1]
        kinds[folder, ending, suffix].append(name)
    ranked = sorted(kinds.values(), key=lambda each: (not listing.names_masks(each[0]), -len(each)))
    # Each starts with its middle file, as the numbers 0 and 1 occur in many other names.
    return [each[len(each) // 2 :] + each[: len(each) // 2] for each in ranked[:_MAX_KINDS]]


def _path_tokens(name: str) -> set[str]:
    return set(re.findall(r"[0-9]+|[^\W\d_]+", listing.split_suffix(name)[0]))


def _variants(image: str, mask: str) -> Iterator[tuple[str, str]]:
    """Pairs of patterns that match the two paths, from the narrowest to the widest."""
    (image, image_suffix), (mask, mask_suffix) = map(listing.split_suffix, (image, mask))
    *image_folders, image_stem = image.split("/")
    *mask_folders, mask_stem = mask.split("/")
    stems = _with_wildcard(image_stem, mask_stem)
    if stems[0] != stems[1] and len({re.sub("[0-9]+", "0", stem) for stem in stems}) == 1:
        return  # They are two examples, with different numbers.
    blocks = difflib.SequenceMatcher(None, image_folders, mask_folders, False).get_matching_blocks()
    shared = [(a + n, b + n) for a, b, size in blocks for n in range(size)]
    for kept in reversed(range(len(shared) + 1)):
        sides = [list(map(escape, folders)) for folders in (image_folders, mask_folders)]
        for a, b in shared[kept:]:
            sides[0][a] = sides[1][b] = "*"
        forms = [sides]
        if not kept:
            forms += [[*map(widen, sides)] for widen in (_any_split, _any_depth, _any_number)]
        for form in forms:
            images, masks = ("/".join([*form[n], stems[n]]) for n in range(2))
            if "*" in images and "*" in masks:
                yield images + image_suffix, masks + mask_suffix
                if images != masks:
                    yield f"{images}.*", f"{masks}.*"


def _any_split(folders: list[str]) -> list[str]:
    """Makes `train_x` match `val_x` too."""
    return [_SPLIT.sub("*", each) if listing.split_of(each) else each for each in folders]


def _any_number(folders: list[str]) -> list[str]:
    """Makes `part1` match `part2` too."""
    return [re.sub("[0-9]+$", "*", each) for each in folders]


def _any_depth(folders: list[str]) -> list[str]:
    return [each for each, _ in itertools.groupby("**" if f == "*" else f for f in folders)]


def _with_wildcard(first: str, second: str) -> list[str]:
    """The two names with `*` for the longest run of words and numbers that they share."""
    tokens = [_TOKEN.findall(first), _TOKEN.findall(second)]
    *starts, size = difflib.SequenceMatcher(None, tokens[0], tokens[1], False).find_longest_match()
    while size and not tokens[0][starts[0] + size - 1].isalnum():
        size -= 1
    while size and not tokens[0][starts[0]].isalnum():
        starts, size = [start + 1 for start in starts], size - 1
    return [
        escape("".join(each[:start])) + "*" * bool(size) + escape("".join(each[start + size :]))
        for each, start in zip(tokens, starts, strict=True)
    ]


def _likeness(
    root: str, name: str, looks_like_mask: Callable[[str], bool | None]
) -> tuple[bool, int, int]:
    """Is higher for the mask of a pair: by its looks, then by its name, then by its size."""
    size = 0
    with contextlib.suppress(OSError):
        size = as_path(os.path.join(root, name)).stat().length
    return looks_like_mask(name) is not False, _hints(name), -size


def _looks_like_mask(root: str, name: str) -> bool | None:
    """Whether a picture has flat areas, or only black and white. None if it cannot be told."""
    if (values := _values(os.path.join(root, name))) is None:
        return None
    is_flat = (values[:, 1:] == values[:, :-1]).all(-1).mean() > 0.7
    is_extreme = (values < 32) | ((values > 223) & (values < 256))
    return bool(is_flat or is_extreme.mean() > 0.97)


def _is_mostly_white(path: str) -> bool:
    """Such a mask more likely shows the camera's field of view than what is to be learnt."""
    values = _values(path)
    return values is not None and bool((values > 223).mean() > 0.5)


def _values(path: str) -> np.ndarray | None:
    """[height, width, bands] as stored, or None for a volume or a large or damaged file."""
    # Pillow raises many kinds of error, and a damaged file is reported when it is used.
    with contextlib.suppress(Exception):
        if listing.is_picture(path):
            with open_file(path) as file, Image.open(file) as picture:
                if picture.width * picture.height <= _MAX_PIXELS:
                    return np.atleast_3d(np.asarray(picture))
    return None
