"""Images with mask files: in folders side by side, beside each other, or as patterns say."""

import collections
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from nlnet.data.fingerprints import hash_name
from nlnet.data.readers import listing, mask_patterns, pairing, patterns, split_lists, voc
from nlnet.data.readers.choices import LayoutError, choose
from nlnet.data.readers.mask_patterns import Candidate
from nlnet.data.readers.tree import Folder
from nlnet.data.tables.base import Faults, Layout, Reader, ReadOptions, Row
from nlnet.data.tables.masks import MaskTable
from nlnet.data.tables.united_masks import UnitedFormat

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "gt")  # in order of preference
_MASK_WORDS = (*_MASK_FOLDERS, "label", "ann")
_MAX_PAIRS = 64  # of folders; a few already make the data ambiguous
_MAX_SHOWN = 6

_Splits = dict[str, list[Row]]


class _FolderPair(NamedTuple):
    split: str | None
    images: Folder
    masks: Folder | None


def read(path: str, options: ReadOptions) -> MaskTable:
    layout, faults = options.layout, options.faults
    if options.resuming and not (layout.layout or layout.images or layout.masks):
        return MaskTable(_read_format_1(path, faults), options)
    names = [name for name in listing.list_names(path) if listing.is_decodable(name)]
    texts = layout.images, layout.masks
    if not any(texts):
        return _table(path, _read_unaided(path, names, options), options)
    images, masks = texts if all(texts) else _other_half(path, names, layout)
    if options.resuming and not patterns.Pattern(patterns.relative(path, images), names).matches:
        # A run knows its images wherever they are now, so only their names have to fit.
        name = listing.split_suffix(images.rstrip("/").rpartition("/")[2])[0]
        images = f"**/{name}.*" if "*" in name else "**"
    image_pattern = patterns.match(path, images, names)
    mask_pattern = patterns.match(path, masks, names, "masks", options.resuming)
    table = _table(path, mask_patterns.pair(path, image_pattern, mask_pattern, faults), options)
    if not all(texts):
        table.settings |= {"data.images": images} if layout.masks else {"data.masks": masks}
    return table


def is_plain(path: str) -> bool:
    """Whether the folder, or its train folder, has a folder of images and one of masks."""
    folders = (path, pairing.subfolder(path, "train", "training") or path)
    return any(all(both := _images_and_masks(at)) and listing.any_image(both[1]) for at in folders)


def has_image_folder(path: str) -> bool:
    return bool(pairing.subfolder(path, *_IMAGE_FOLDERS))


def _table(root: str, splits: _Splits, options: ReadOptions) -> MaskTable:
    splits = split_lists.apply(root, splits, options)
    if any(row.more_masks for rows in splits.values() for row in rows):
        return MaskTable(splits, options, format=UnitedFormat)
    return MaskTable(splits, options)


def _read_unaided(root: str, names: list[str], options: ReadOptions) -> _Splits:
    top, faults, known = Folder.of(names), options.faults, len(options.faults.messages)
    recorded = set(options.manifest.mask_folders.tolist() if options.manifest else ())
    own = {folder for folder in top.walk() if folder.files and hash_name(folder.path) in recorded}
    pairs, is_ambiguous = _choose_pairs(top, own)
    if not pairs and (exported := voc.read_export(root, top, options)) is not None:
        return exported
    splits = _pair_folders(root, pairs, faults) if pairs else _pair_beside(root, names, faults)
    if faults.resuming:
        return splits if any(splits.values()) else _read_renamed(root, names, faults) or splits
    rows = [row for each in splits.values() for row in each]
    if not rows or len(faults.messages) > known:
        found = mask_patterns.propose(root, names, names)
        better = [each for each in found if not each.faults and len(each.rows) >= len(rows)]
        if better or not rows:
            problem = "\n".join(faults.messages[known:][:1]) or _no_layout(root, top)
            raise _choose(root, problem, found if not rows else better)
    used = {path for row in rows for path in row.files} | faults.unused.keys()
    left = [name for name in names if os.path.join(root, name) not in used]
    rivals = mask_patterns.propose(root, names, left) if len(faults.messages) == known else []
    rivals = [each for each in rivals if any(row.target not in used for row in each.rows)]
    if rivals or is_ambiguous:
        found = mask_patterns.propose(root, names, names) + rivals
        if pairs:
            images, masks = zip(*((p.images, p.masks) for p in pairs if p.masks), strict=True)
            texts = (patterns.any_of(each.path[:-1] for each in side) for side in (images, masks))
            found.append(mask_patterns.try_out(root, next(texts), next(texts), names))
        problem = f"{root} can be read in several ways, or has masks that would go unused."
        raise _choose(root, problem, found)
    if listing.has_empty_val(root):
        splits.setdefault("val", [])
    return splits


def _read_renamed(root: str, names: list[str], faults: Faults) -> _Splits | None:
    """A run's pairs after their folders were renamed, if there is only one way to pair them."""
    if len(found := mask_patterns.propose(root, names, names)) != 1:
        return None
    images, masks = (patterns.Pattern(text, names) for text in found[0][:2])
    return mask_patterns.pair(root, images, masks, faults)


def _other_half(root: str, names: list[str], layout: Layout) -> tuple[str, str]:
    """Completes data.images or data.masks, if the files leave only one choice for the other."""
    side, field = (0, "images") if layout.images else (1, "masks")
    text = patterns.relative(root, layout.images or layout.masks)
    given = patterns.match(root, text, names, field).matches
    paths = {os.path.join(root, name) for name in given}
    found = mask_patterns.propose(root, names, given if side else names)
    found = [each for each in found if any(row[side] in paths for row in each.rows)]
    if len(found) == 1:
        both = layout.images or found[0].images, layout.masks or found[0].masks
        if not mask_patterns.try_out(root, *both, names).faults:
            return both
    raise _choose(root, "Set both data.images and data.masks.", found)


def _choose(root: str, problem: str, candidates: list[Candidate]) -> LayoutError:
    if not (distinct := mask_patterns.distinct(candidates)):
        problem += (
            " Give data.images and data.masks: folders or patterns under data.path, whose "
            "wildcards match the same text for an image and its mask. If the names have nothing "
            "in common, rename the masks after their images."
        )
    return choose(problem, [each.reading(root) for each in distinct][:_MAX_SHOWN])


def _no_layout(root: str, top: Folder) -> str:
    if not (top.files or top.folders):
        return f"There are no images of a format that nlnet reads in {root}. Unpack any archives."
    if (
        not listing.list_files(root, (".yaml", ".yml"))
        and (labels := pairing.subfolder(root, "labels"))
        and listing.list_files(labels, (".txt",), deep=True)
    ):
        return f"{labels} holds text files. YOLO labels need a data.yaml with train and names."
    missing = "masks" if has_image_folder(root) else "images"
    return f"{root} has no {missing} folder, and is in no other layout that needs no setting."


def _choose_pairs(top: Folder, own: set[Folder]) -> tuple[list[_FolderPair], bool]:
    """One pair of folders for each split, and whether there were more.

    `own` are the folders that an existing run's masks are in. Others added later do not win.
    """

    def is_own(pair: _FolderPair) -> bool:
        return pair.masks is not None and not own.isdisjoint(pair.masks.walk())

    def rank(outer: _FolderPair, inner: _FolderPair) -> tuple[bool, int, bool]:
        is_plain = any(map(listing.plain_split, inner.images.path.split("/")))
        return not is_own(inner), outer.images.path.count("/"), not is_plain

    nested = [(outer, inner) for outer in _folder_pairs(top) for inner in _inner_splits(outer)]
    found = [inner for _, inner in sorted(nested, key=lambda each: rank(*each))]
    if own and not any(map(is_own, found)):  # The run has another layout.
        return [], False
    chosen: dict[str, _FolderPair] = {}
    for pair in found:
        chosen.setdefault(pair.split or "train", pair)
    pairs = [pair._replace(split=split) for split, pair in chosen.items()]
    if len(pairs) == 1:
        pairs = [pairs[0]._replace(split="train")]
    for name, folder in top.folders.items() if pairs else ():
        split = listing.plain_split(name)
        if split in ("train", "val") and split not in chosen:  # Its images lack their masks.
            pairs.append(_FolderPair(split, folder, None))
    return pairs, len(found) > len(chosen)


def _folder_pairs(top: Folder) -> Iterator[_FolderPair]:
    """Neighbours whose names differ only in words such as "images" and "masks"."""
    taken: tuple[str, ...] = ()
    for folder in top.walk():
        if len(folder.folders) < 2 or folder.path.startswith(taken):
            continue
        sides = collections.defaultdict[tuple[str, ...], tuple[list[str], list[str]]](
            lambda: ([], [])
        )
        for name in sorted(folder.folders, key=_preference):
            words = listing.words(name)
            rest = tuple(word for word in words if word not in _IMAGE_FOLDERS + _MASK_WORDS)
            sides[rest][any(word in _MASK_WORDS for word in words)].append(name)
        for images, masks in sides.values():
            for image, mask in itertools.product(images, masks):
                both = folder.folders[image], folder.folders[mask]
                if len(taken) < _MAX_PAIRS:
                    taken += tuple(each.path for each in both)
                    yield _FolderPair(listing.split_of_path(both[0].path), *both)


def _preference(name: str) -> int:
    names = _IMAGE_FOLDERS + _MASK_FOLDERS
    return names.index(name.lower()) if name.lower() in names else len(names)


def _inner_splits(pair: _FolderPair) -> list[_FolderPair]:
    """The pairs in images/train and masks/train and so on, or else the pair itself."""
    assert pair.masks
    images, masks = (
        [(listing.split_of(name), folder) for name, folder in side.folders.items()]
        for side in (pair.images, pair.masks)
    )
    has_splits = len({split for split, _ in images if split}) == len(images) or any(
        map(listing.plain_split, pair.images.folders)
    )
    if not (has_splits and "train" in dict(images) and "train" in dict(masks)):
        return [pair]
    by_name = pair.masks.folders
    inner = [
        _FolderPair(split, folder, by_name.get(name) or (dict(masks).get(split) if split else None))
        for name, (split, folder) in zip(pair.images.folders, images, strict=True)
    ]
    # Masks without images are a fault, and images without masks only in a split that needs them.
    inner += [
        _FolderPair(s, Folder(), at) for s, at in masks if s == "val" and s not in dict(images)
    ]
    return [each for each in inner if each.masks or each.split in ("train", "val")]


def _pair_folders(root: str, pairs: list[_FolderPair], faults: Faults) -> _Splits:
    splits = {}
    for split, *folders in pairs:
        images, masks = (pairing.named_files(root, each or Folder()) for each in folders)
        where = os.path.join(root, folders[1].path[:-1]) if folders[1] else root
        splits[split or "train"] = pairing.pair_by_name(images, masks, where, faults)
    return splits


def _pair_beside(root: str, names: list[str], faults: Faults) -> _Splits:
    """Pairs `X` with `X_mask`, in the folders that have any such pair."""
    masks = pairing.masks_beside_images(names)
    folders = {os.path.dirname(name) for name in masks}
    sides: tuple[list[tuple[str, str]], ...] = ([], [])
    for key, name in pairing.with_names("", names):
        if os.path.dirname(name) in folders:
            sides[name in masks].append((key, name))
    return pairing.pair_with_splits(root, sides[0], sides[1], faults)


def _read_format_1(path: str, faults: Faults) -> _Splits:
    """The folders that a run of format 1 was trained on, whatever else is there."""
    folders = {"train": path} | listing.find_splits(path)
    both = {split: _images_and_masks(folder) for split, folder in folders.items()}
    if "test" in both and not both["test"][1]:
        del both["test"]
    if len(both) == 1 and all(both["train"]):
        images, masks = map(listing.find_splits, both["train"])
        if "train" in images and "train" in masks:
            both = {split: (images[split], masks[split]) for split in images if split in masks}
    return {split: pairing.pair_folders(*each, faults) for split, each in both.items()}


def _images_and_masks(folder: str) -> tuple[str, str]:
    return pairing.subfolder(folder, *_IMAGE_FOLDERS), pairing.subfolder(folder, *_MASK_FOLDERS)


READER = Reader(read, accepts=listing.is_folder)
