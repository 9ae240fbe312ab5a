"""From a layout to examples, with the checks that are cheap enough to precede every run."""

import contextlib
import functools
import random
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool

import numpy as np

from nlnet.config import Config
from nlnet.data.decoding import masks
from nlnet.data.readers.segmentation.examples import Pieces, WholePairs
from nlnet.data.readers.segmentation.formats import Format
from nlnet.data.readers.segmentation.layouts import LAYOUTS, Splits, unsplit_layout
from nlnet.data.readers.segmentation.pairs import Pair
from nlnet.data.readers.segmentation.store import PieceStore
from nlnet.data.readers.splitting import is_held_out
from nlnet.data.source import Catalog, Examples
from nlnet.errors import UserError

_SAMPLE_PAIRS = 32
_SAMPLE_PIXELS = 20_000_000
_FAULTS_SHOWN = 3


def read_catalog(config: Config) -> Catalog:
    """A user's own folders or one of the five sets, at data.path."""
    faults: list[str] = []
    catalog = survey(config, faults)
    _refuse(faults)
    return catalog


def survey(config: Config, faults: list[str]) -> Catalog:
    """`read_catalog` that adds what is wrong to `faults`, and leaves out pairs it cannot use."""
    data, layout = config.data, LAYOUTS[config.data.source]
    if layout.tile_size not in (None, data.tile_size):
        raise UserError(f"The source {data.source} needs data.tile_size={layout.tile_size}.")
    names = masks.class_names(config, layout.class_names)
    splits = layout.find(data.path, faults)
    if "val" not in splits:
        pairs, splits["train"], splits["val"] = splits["train"], [], []
        for pair in pairs:
            splits["val" if is_held_out(pair.group, data.val_fraction) else "train"].append(pair)
    if not splits["train"] and not faults:
        faults.append(_nothing_to_train_on(data.path, splits))
    channels = layout.format.channels_of(splits["train"] or splits["val"])
    format = layout.format(config, len(names), channels)
    splits = _with_pieces(splits, format, faults)
    if not names:
        _refuse(faults)
        raise _no_class_count(splits["train"], format)
    _check_masks(splits, format, faults)
    return Catalog(names, channels, _examples(splits, format))


def read_unsplit(
    config: Config, path: str, class_names: tuple[str, ...], channels: int
) -> Examples:
    """All of a folder with images/ and masks/, or in the layout of the run's own data set."""
    faults: list[str] = []
    layout = unsplit_layout(config.data.source, path)
    format = layout.format(config, len(class_names), channels)
    pairs = [pair for pairs in layout.find(path, faults).values() for pair in pairs]
    splits = _with_pieces({"val": pairs}, format, faults)
    _check_masks(splits, format, faults)
    _refuse(faults)
    if not splits["val"]:
        raise UserError(f"There are no images with masks in {path}.")
    return _examples(splits, format)["val"]


def _with_pieces(splits: Splits, format: Format, faults: list[str]) -> Splits:
    """The pairs whose headers are sound, each with the numbers of its pieces."""
    numbered = functools.partial(_numbered, format)
    sound: Splits = {split: [] for split in splits}
    with ThreadPool(8) as pool:  # Network disks answer slowly.
        for split, pairs in splits.items():
            for result in pool.imap(numbered, pairs, chunksize=16):
                if isinstance(result, Pair):
                    sound[split].append(result)
                else:
                    faults.append(result)
    return sound


def _numbered(format: Format, pair: Pair) -> Pair | str:
    try:
        count = format.count(pair)
    except UserError as error:
        return str(error)
    if pair.pieces and max(pair.pieces) >= count:
        return f"A split list names tile {max(pair.pieces)} of {pair.image}, which has {count}."
    return pair._replace(pieces=pair.pieces or tuple(range(count)))


def _examples(splits: Splits, format: Format) -> dict[str, Examples]:
    splits = {split: pairs for split, pairs in splits.items() if pairs}
    if not format.piece_word:
        return {split: WholePairs(pairs, format) for split, pairs in splits.items()}
    store = PieceStore(format.pieces)
    return {split: Pieces(pairs, store, format.piece_word) for split, pairs in splits.items()}


def _shuffled(pairs: list[Pair]) -> list[Pair]:
    return random.Random(0).sample(pairs, len(pairs))


def _check_masks(splits: Splits, format: Format, faults: list[str]) -> None:
    """Finds a split's first fault among a few of its masks, and foreground that would be lost."""
    for split, pairs in splits.items():
        pairs, pixels = _shuffled(pairs), 0
        try:
            # With more than two classes, a few masks to be scored may well show only class 0.
            if split == "train" or format.num_classes == 2:
                masks.check_foreground(_stored(pairs, format), format.config)
            for pair in pairs[:_SAMPLE_PAIRS]:
                pixels += sum(ids.size for ids in format.ids(pair))
                if pixels > _SAMPLE_PIXELS:
                    break
        except UserError as error:
            faults.append(str(error))


def _stored(pairs: list[Pair], format: Format) -> Iterator[tuple[str, np.ndarray]]:
    for pair in pairs:
        with contextlib.suppress(UserError):  # It is reported when the pair is read.
            yield from ((pair.mask, plane) for plane in format.stored(pair))


def _no_class_count(pairs: list[Pair], format: Format) -> UserError:
    """Says what a few masks hold. They cannot tell the count, as a class may be rare."""
    ids: set[int] = set()
    pixels = 0
    for name, stored in _stored(_shuffled(pairs)[:_SAMPLE_PAIRS], format):
        ids |= masks.stored_ids(stored, name)
        if (pixels := pixels + stored.size) > _SAMPLE_PIXELS:
            break
    fix = (
        f"For black and white masks, that is {masks.BINARY_SETTINGS}."
        if ids == {0, 255}
        else "If an id marks unlabelled pixels, give it as data.ignore_label."
    )
    return UserError(
        "Set data.num_classes or data.class_names. "
        f"A sample of the masks holds the ids {masks.listed(sorted(ids))}. {fix}"
    )


def _nothing_to_train_on(path: str, splits: Splits) -> str:
    if not splits["val"]:
        return f"There are no training images with masks in {path}."
    return (
        f"Every image in {path} belongs to the validation split, so none is left to train on. "
        "Add more, or where the split is made by data.val_fraction, lower that."
    )


def _refuse(faults: list[str]) -> None:
    faults = list(dict.fromkeys(faults))
    if more := faults[_FAULTS_SHOWN:]:
        faults[_FAULTS_SHOWN:] = [f"`nlnet check` also lists the other {len(more)} faults."]
    if faults:
        raise UserError("\n".join(faults))
