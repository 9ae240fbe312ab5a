"""Pairs images with masks by data.images and data.masks, and proposes values for the two."""

import collections
import contextlib
import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from nlnet.data.decoding.images import open_file
from nlnet.data.readers import listing, pairing
from nlnet.data.readers.choices import flags
from nlnet.data.readers.patterns import Pattern, escape
from nlnet.data.tables.base import Faults, Row
from nlnet.runs.storage import as_path

_MAX_SAMPLES = 24  # files whose partners are sought
_MAX_PARTNERS = 6
_MAX_PIXELS = 30_000_000  # Larger files are judged by their names.
_SPLIT = re.compile("train(ing)?|val(idation|id)?|test(ing)?", re.IGNORECASE)
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)


class Candidate(NamedTuple):
    """Values for data.images and data.masks, and what they give."""

    images: str
    masks: str
    rows: list[Row]
    faults: int

    def reading(self) -> tuple[str, str]:
        image, mask = ("/".join(path.split("/")[-3:]) for path in self.rows[0][:2])
        description = f"For {len(self.rows):,} pairs such as {image} and {mask}"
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
    if len({max((key.count("/") for key, _ in side), default=0) for side in sides}) > 1:
        # Only one side is sorted into folders, so the files' own names have to pair them.
        sides = [keyed(images, image_names, False), keyed(masks, mask_names, False)]
    return pairing.pair_with_splits(root, sides[0], sides[1], faults)


def try_out(root: str, images: str, masks: str, names: Sequence[str]) -> Candidate:
    faults = Faults()
    splits = pair(root, Pattern(images, names), Pattern(masks, names), faults)
    rows = [row for rows in splits.values() for row in rows]
    return Candidate(images, masks, rows, len(faults.messages))


def propose(root: str, names: Sequence[str], suspects: Iterable[str]) -> list[Candidate]:
    """Patterns under which some of `suspects` are masks of other files, the fullest first.

    It takes a few files that look like masks, finds the files with the most similar paths, and
    tries the patterns that the differences suggest.
    """
    samples = [name for name in _samples(suspects) if _looks_like_mask(root, name) is not False]
    tokens = {name: _path_tokens(name) for name in names} if samples else {}
    counts = collections.Counter(token for each in tokens.values() for token in each)
    tried: dict[tuple[str, str], Candidate] = {}
    found: dict[frozenset[tuple[str, str]], Candidate] = {}
    for mask in samples:
        scores = {
            name: sum(1 / counts[token] for token in sorted(own & tokens[mask]))
            for name, own in tokens.items()
            if name != mask
        }
        for image in sorted(scores, key=lambda name: -scores[name])[:_MAX_PARTNERS]:
            variants = list(_variants(image, mask))
            if not variants or variants[0] in tried or not _is_mask_of(root, mask, image):
                continue
            tried |= {each: try_out(root, *each, names) for each in variants if each not in tried}
            best = max(map(tried.__getitem__, variants), key=lambda c: (not c.faults, len(c.rows)))
            if len(best.rows) > best.faults:
                found.setdefault(frozenset(row[:2] for row in best.rows), best)
    whole = [each for pairs, each in found.items() if not any(pairs < other for other in found)]
    return sorted(whole, key=lambda each: (each.faults > 0, -len(each.rows), each.masks))


def _samples(names: Iterable[str]) -> list[str]:
    """One file of each kind: of each folder and ending, whatever the numbers in them."""
    kinds = collections.defaultdict(list)
    for name in names:
        stem, suffix = listing.split_suffix(re.sub("[0-9]+", "0", name))
        folder, _, stem = stem.rpartition("/")
        kinds[folder, *listing.words(stem)[1:][-1:], suffix].append(name)
    ranked = sorted(kinds.values(), key=lambda each: (not listing.names_masks(each[0]), -len(each)))
    return [each[len(each) // 2] for each in ranked[:_MAX_SAMPLES]]


def _path_tokens(name: str) -> set[str]:
    return set(re.findall(r"[0-9]+|[^\W\d_]+", listing.split_suffix(name)[0]))


def _variants(image: str, mask: str) -> Iterator[tuple[str, str]]:
    """Pairs of patterns that match the two paths, from the narrowest to the widest."""
    (image, image_suffix), (mask, mask_suffix) = map(listing.split_suffix, (image, mask))
    *image_folders, image_stem = image.split("/")
    *mask_folders, mask_stem = mask.split("/")
    stems = _with_wildcard(image_stem, mask_stem)
    blocks = difflib.SequenceMatcher(None, image_folders, mask_folders, False).get_matching_blocks()
    shared = [(a + n, b + n) for a, b, size in blocks for n in range(size)]
    for kept in reversed(range(len(shared) + 1)):
        sides = [list(map(escape, folders)) for folders in (image_folders, mask_folders)]
        for a, b in shared[kept:]:
            sides[0][a] = sides[1][b] = "*"
        forms = [sides]
        if not kept:
            forms += [[*map(_any_split, sides)], [*map(_any_depth, sides)]]
        for form in forms:
            images, masks = ("/".join([*form[n], stems[n]]) for n in range(2))
            if "*" in images and "*" in masks:
                yield images + image_suffix, masks + mask_suffix
                if images != masks:
                    yield f"{images}.*", f"{masks}.*"


def _any_split(folders: list[str]) -> list[str]:
    """Makes `train_x` match `val_x` too."""
    return [_SPLIT.sub("*", each) if listing.split_of(each) else each for each in folders]


def _any_depth(folders: list[str]) -> list[str]:
    return [each for each, _ in itertools.groupby("**" if f == "*" else f for f in folders)]


def _with_wildcard(first: str, second: str) -> list[str]:
    """The two names with `*` for the longest run of words and numbers that they share."""
    tokens = [_TOKEN.findall(first), _TOKEN.findall(second)]
    *starts, size = difflib.SequenceMatcher(None, *tokens, False).find_longest_match()
    while size and not tokens[0][starts[0] + size - 1].isalnum():
        size -= 1
    while size and not tokens[0][starts[0]].isalnum():
        starts, size = [start + 1 for start in starts], size - 1
    return [
        escape("".join(each[:start])) + "*" * bool(size) + escape("".join(each[start + size :]))
        for each, start in zip(tokens, starts, strict=True)
    ]


def _is_mask_of(root: str, mask: str, image: str) -> bool:
    """Whether the first is likelier to be the mask: by looks, then by name, then by size."""

    def likeness(name: str) -> tuple[bool, int, int]:
        with as_path(os.path.join(root, name)).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
        hints = sum(map(listing.names_masks, name.split("/")))
        return _looks_like_mask(root, name) is not False, hints, -size

    try:
        first, second = likeness(mask), likeness(image)
    except OSError:
        return False
    return first > second and not (second[0] and second[1] and first[1] == second[1])


def _looks_like_mask(root: str, name: str) -> bool | None:
    """Whether a picture has flat areas, or only black and white. None if it cannot be told."""
    # Pillow raises many kinds of error, and a damaged file is reported when it is used.
    with contextlib.suppress(Exception):
        if listing.is_picture(name):
            with open_file(os.path.join(root, name)) as file, Image.open(file) as picture:
                if picture.width * picture.height <= _MAX_PIXELS:
                    values = np.atleast_3d(np.asarray(picture))
                    is_flat = (values[:, 1:] == values[:, :-1]).all(-1).mean() > 0.7
                    is_extreme = (values < 32) | ((values > 223) & (values < 256))
                    return bool(is_flat or is_extreme.mean() > 0.97)
    return None
