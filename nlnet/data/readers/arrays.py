"""Images with labels or masks in an .npz file."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nlnet.config import Config
from nlnet.data.decoding import masks
from nlnet.data.decoding.images import check_size, to_8_bits
from nlnet.data.readers import classes
from nlnet.data.readers.npz import Archive
from nlnet.data.readers.splitting import is_held_out
from nlnet.data.source import Catalog, Examples
from nlnet.errors import UserError

MAX_CHANNELS = 256


class ArrayExamples(Examples):
    """Rows of an array of images and of one of targets."""

    def __init__(self, archive: Archive, keys: tuple[str, str], config: Config) -> None:
        self._archive, self._config = archive, config
        self._images_key, self._targets_key = keys
        self._has_masks = config.task == "segmentation"
        count, self.shape = _image_shape(archive, self._images_key)
        self._check_targets_shape(count)
        self._rows = np.arange(count)
        self._ids = np.arange(0)

    def view(
        self, ids: Sequence[int], rows: Any = slice(None), channels: int = 0
    ) -> "ArrayExamples":
        """Some of the rows, with the class that each stored id stands for."""
        part = copy.copy(self)
        part._ids, part._rows = np.array(ids, np.int32), self._rows[rows]
        if channels and self.shape[-1] not in (1, channels):
            raise UserError(
                f"{self._archive.where(self._images_key)} has {self.shape[-1]} channels, but the "
                f"network takes {channels}."
            )
        part.shape = (*self.shape[:2], channels or self.shape[-1])
        return part

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return self._archive.where(f"{self._images_key}[{self._rows[index]}]")

    def image(self, index: int) -> np.ndarray:
        return self._pixels(self._rows[index : index + 1])[0]

    def target(self, index: int) -> Any:
        row = self._rows[index]
        if not self._has_masks:
            return int(self._ids[self.labels[row]])
        ids = masks.to_ids(self._stored(row), self._config, len(self._ids), self._mask_name(row))
        return ids if self._keeps_ids else np.where(ids < 0, ids, self._ids[ids]).astype(np.int16)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Many images with their labels at once."""
        rows = self._rows[indices]
        return self._pixels(rows), self._ids[self.labels[rows]]

    def check(self) -> None:
        images = self._archive[self._images_key]
        to_8_bits(np.array([images.min(), images.max()]), self._archive.where(self._images_key))
        if self._has_masks:
            stored = enumerate(self._archive[self._targets_key])
            masks.check_foreground(((self._mask_name(n), mask) for n, mask in stored), self._config)
            for index in range(len(self)):
                self.target(index)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The stored class ids of all rows."""
        labels = self._archive[self._targets_key].reshape(-1)
        if (
            wrong := labels[~((labels >= 0) & (labels < 2**31) & (labels == np.rint(labels)))]
        ).size:
            raise UserError(
                f"{self._archive.where(self._targets_key)} holds {wrong[0]}, but labels are whole "
                "numbers from 0."
            )
        return labels.astype(np.int32)

    @functools.cached_property
    def _keeps_ids(self) -> bool:
        return np.array_equal(self._ids, np.arange(len(self._ids)))

    def _pixels(self, rows: np.ndarray) -> np.ndarray:
        pixels = self._archive[self._images_key][rows].reshape(len(rows), *self.shape[:2], -1)
        pixels = to_8_bits(pixels, self._archive.where(self._images_key))
        return pixels if pixels.shape[1:] == self.shape else pixels.repeat(self.shape[-1], -1)

    def _stored(self, row: int) -> np.ndarray:
        return self._archive[self._targets_key][row]

    def _mask_name(self, row: int) -> str:
        return self._archive.where(f"{self._targets_key}[{row}]")

    def _check_targets_shape(self, count: int) -> None:
        shape, dtype = self._archive.header(self._targets_key)
        wanted = (count, *self.shape[:2]) if self._has_masks else (count,)
        last_axes = [(), (1,), (3,)] if self._has_masks else [(), (1,)]
        if dtype.kind not in "buif" or shape not in [wanted + last for last in last_axes]:
            raise UserError(
                f"{self._archive.where(self._targets_key)} is {dtype} of shape {shape}, but "
                f"{self._images_key} needs class ids of shape {wanted}."
            )


def read_catalog(config: Config) -> Catalog:
    archive = Archive(config.data.path)
    found = _find_splits(archive, config)
    if "" in found:
        found.setdefault("train", found.pop(""))
    if "train" not in found:
        raise _no_arrays(archive, config, "train_")
    train = found["train"]
    names = _class_names(archive, config, found)
    channels, ids = train.shape[-1], range(len(names))
    splits = {split: examples.view(ids, channels=channels) for split, examples in found.items()}
    if "val" not in splits:
        fraction = config.data.val_fraction
        held_out = np.array([is_held_out(str(row), fraction) for row in range(len(train))], bool)
        splits |= {"train": train.view(ids, ~held_out), "val": train.view(ids, held_out)}
    if not splits["train"]:
        raise UserError(
            f"{archive.path} leaves no example to train on. Add some, or lower data.val_fraction."
        )
    return Catalog(names, channels, {split: each for split, each in splits.items() if each})


def read_unsplit(
    config: Config, path: str, class_names: tuple[str, ...], channels: int
) -> Examples:
    archive = Archive(path)
    examples = _find_splits(archive, config).get("")
    if not examples:
        raise _no_arrays(archive, config, "")
    names = _stored_names(archive)
    if not names and config.task == "classification":
        # Folders named 0 to 10 are sorted as text, so there an id is not its name.
        numbers = tuple(str(id_) for id_ in range(len(class_names)))
        names = numbers if set(numbers) == set(class_names) else ()
    ids = classes.ids_by_name(names or class_names, class_names, path)
    if config.task == "classification":
        _check_labels([examples], len(ids), path)
    return examples.view(ids, channels=channels)


def _targets_word(config: Config) -> str:
    return "masks" if config.task == "segmentation" else "labels"


def _find_splits(archive: Archive, config: Config) -> dict[str, ArrayExamples]:
    """By split, with "" for the unsplit form."""
    word = _targets_word(config)
    candidates = [("", ("images", word))]
    for split in ("train", "val", "test"):
        candidates.append((split, (f"{split}_images", f"{split}_{word}")))
        candidates.append((split, (f"x_{split}", f"y_{split}")))
    found = {}
    for split, (images, targets) in candidates:
        if images in archive and targets in archive:
            found[split] = ArrayExamples(archive, (images, targets), config)
        elif images in archive and split != "test":  # Test images may come without their truth.
            raise UserError(f"{archive.path} has {images} but no {targets}.")
    return found


def _no_arrays(archive: Archive, config: Config, prefix: str) -> UserError:
    word = _targets_word(config)
    either = f", or {prefix}images and {prefix}{word}" if prefix else ""
    return UserError(
        f"{archive.path} needs examples in arrays named images and {word}{either}. "
        f"It has: {masks.listed(archive.keys()) or 'none'}."
    )


def _image_shape(archive: Archive, key: str) -> tuple[int, tuple[int, ...]]:
    shape, dtype = archive.header(key)
    if len(shape) not in (3, 4) or 0 in shape[1:]:
        raise UserError(
            f"{archive.where(key)} has the shape {shape}, not [N, height, width, channels]."
        )
    count, height, width, channels = (*shape, 1)[:4]
    if channels > MAX_CHANNELS or (height <= 4 < channels and width > 4):
        raise UserError(
            f"{archive.where(key)} has the shape {shape}. Put the channels, {MAX_CHANNELS} at "
            "most, last: images.transpose(0, 2, 3, 1)."
        )
    if dtype != np.uint8 and dtype.kind != "f":
        raise UserError(
            f"{archive.where(key)} is {dtype}. Save images as uint8, or as floats from 0 to 1."
        )
    check_size(archive.where(key), height, width)
    return count, (height, width, channels)


def _stored_names(archive: Archive) -> tuple[str, ...]:
    if "class_names" not in archive:
        return ()
    stored = archive["class_names"]
    names = tuple(stored.reshape(-1).astype(str).tolist())
    if stored.ndim != 1 or len(set(names)) != len(names):
        raise UserError(f"{archive.where('class_names')} must be a list of different names.")
    return names


def _class_names(
    archive: Archive, config: Config, splits: dict[str, ArrayExamples]
) -> tuple[str, ...]:
    names = _stored_names(archive)
    if config.task == "segmentation":
        if not (names := masks.class_names(config, names)):
            raise UserError(f"Set data.num_classes, or add class_names to {archive.path}.")
        return names
    count = len(names) or int(splits["train"].labels.max(initial=0)) + 1
    classes.check_count(count, archive.path)
    _check_labels(list(splits.values()), count, archive.path)
    return names or tuple(str(id_) for id_ in range(count))


def _check_labels(splits: list[ArrayExamples], count: int, path: str) -> None:
    if (largest := max(each.labels.max(initial=0) for each in splits)) >= count:
        raise UserError(
            f"{path} holds the label {largest}, but the {count} classes have the ids 0 to "
            f"{count - 1}. They come from class_names, or else from the training labels."
        )
