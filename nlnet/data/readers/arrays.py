"""Images with labels or masks in an .npz file."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from nlnet.data import ranges
from nlnet.data.decoding.images import check_size
from nlnet.data.decoding.masks import MaskEncoding, listed
from nlnet.data.manifest import hash_bytes
from nlnet.data.preprocess import DTYPE, PER_FILE, ValueRange, to_8_bits
from nlnet.data.readers import classes, listing
from nlnet.data.readers.npz import Archive
from nlnet.data.samples import sample
from nlnet.data.source import Examples
from nlnet.data.tables.base import UNKNOWN_CLASS, Reader, ReadOptions, Row, Table
from nlnet.data.tables.mask_options import MaskOptions, numbered
from nlnet.data.tables.mask_scan import MaskScan, MaskSummary, check_other_data
from nlnet.errors import UserError

MAX_CHANNELS = 256


class _Arrays:
    """An array of images and the array of their targets. Values are loaded when first needed."""

    encoding: MaskEncoding  # of masks, once all the file's arrays have been seen

    def __init__(self, archive: Archive, keys: tuple[str, str], masks: MaskOptions | None) -> None:
        self.archive, self.masks = archive, masks
        self.images_key, self.targets_key = keys
        self.count, self.shape = _image_shape(archive, self.images_key)
        shape, dtype = archive.header(self.targets_key)
        wanted = (self.count, *self.shape[:2]) if masks else (self.count,)
        last_axes = [(), (1,), (3,)] if masks else [(), (1,)]
        if dtype.kind not in "buif" or shape not in [wanted + last for last in last_axes]:
            raise UserError(
                f"{archive.where(self.targets_key)} is {dtype} of shape {shape}, but "
                f"{self.images_key} needs class ids of shape {wanted}."
            )

    @functools.cached_property
    def labels(self) -> np.ndarray:
        labels = self.archive[self.targets_key].reshape(-1)
        wrong = labels[~((labels >= 0) & (labels < 2**31) & (labels == np.rint(labels)))]
        if wrong.size:
            raise UserError(
                f"{self.archive.where(self.targets_key)} holds {wrong[0]}, but labels are whole "
                "numbers from 0."
            )
        return labels.astype(np.int32)

    def values(self, rows: Any) -> np.ndarray:
        """The stored values of one row or of several, with an axis for the channels."""
        return self.archive[self.images_key][rows].reshape(*np.shape(rows), *self.shape)

    def pixels(self, rows: np.ndarray, channels: int, value_range: ValueRange) -> np.ndarray:
        values, name = self.values(rows), self.archive.where(self.images_key)
        if value_range == PER_FILE:
            pixels = np.stack([to_8_bits(image, name, value_range) for image in values])
        else:
            pixels = to_8_bits(values, name, value_range)
        return pixels if pixels.shape[-1] == channels else pixels.repeat(channels, -1)

    def mask(self, row: int) -> tuple[str, np.ndarray]:
        """A mask's name and stored values."""
        return self.archive.where(f"{self.targets_key}[{row}]"), self.archive[self.targets_key][row]

    def fingerprint(self, row: int) -> int:
        values = self.values(row)
        if values.dtype.kind == "f" and ranges.holds_8_bits(values):
            values = to_8_bits(values, self.images_key)  # Saving pixels as floats changes nothing.
        return hash_bytes([values.tobytes()])

    def check(self, value_range: ValueRange) -> None:
        images, name = self.archive[self.images_key], self.archive.where(self.images_key)
        if value_range == DTYPE and images.dtype.kind == "i":
            raise UserError(
                f"{name} is {images.dtype}, which has no usual scale. Save it like the training "
                "images, or start a new run with data.value_range=LOW,HIGH."
            )
        rows = images.reshape(self.count, -1)
        extremes = np.array([rows.min(1).argmin(), rows.max(1).argmax()])
        for row in extremes:
            self.pixels(row[None], self.shape[-1], value_range)


class ArrayTable(Table):
    """Rows whose `image` is a pair of an `_Arrays` and an index into it."""

    has_file_names = False

    def __init__(
        self,
        arrays: Mapping[str, _Arrays],
        class_names: tuple[str, ...],
        ids: list[int],
        value_range: ValueRange | None,
    ) -> None:
        """`ids` gives the class id for each id that the file stores."""
        self._value_range = value_range
        self._ids = np.array(ids, np.int32)
        super().__init__({split: self._rows(each) for split, each in arrays.items()}, class_names)

    def _rows(self, arrays: _Arrays) -> list[Row]:
        labels = np.zeros(arrays.count, np.int32)
        if not arrays.masks:
            labels = np.append(self._ids, UNKNOWN_CLASS)[arrays.labels.clip(max=len(self._ids))]
        return [Row((arrays, row), label, str(row)) for row, label in enumerate(labels.tolist())]

    def labels(self) -> np.ndarray:
        return np.fromiter((row.target for row in self.rows), np.int32)

    def fingerprints(self, indices: np.ndarray) -> np.ndarray:
        places = (self.rows[index].image for index in indices.tolist())
        return np.fromiter((arrays.fingerprint(row) for arrays, row in places), np.uint64)

    def count_channels(self, indices: np.ndarray) -> int:
        return self.rows[indices[0]].image[0].shape[-1] if len(indices) else 3

    def examples(
        self, indices: Mapping[str, np.ndarray], labels: np.ndarray, channels: int
    ) -> dict[str, Examples]:
        value_range = self._value_range or self._measure(indices.get("train", ()))
        self.settings["data.value_range"] = value_range
        return {
            split: ArrayExamples(
                [self.rows[i].image for i in rows], labels[rows], channels, self._ids, value_range
            )
            for split, rows in indices.items()
        }

    def _measure(self, indices: Any) -> ValueRange:
        places = [self.rows[indices[n]].image for n in ranges.spread(len(indices))]
        samples = {
            arrays.archive.where(f"{arrays.images_key}[{row}]"): sample(arrays.values(row))
            for arrays, row in places
            if arrays.archive.header(arrays.images_key)[1] not in (np.uint8, bool)
        }
        return ranges.choose(samples)


class ArrayExamples(Examples):
    """Rows of arrays. They come from several only if rows were moved after a run began."""

    def __init__(
        self,
        places: list[tuple[_Arrays, int]],
        labels: np.ndarray,
        channels: int,
        ids: np.ndarray,
        value_range: ValueRange,
    ) -> None:
        self._arrays = list(dict.fromkeys(arrays for arrays, _ in places))
        self._array_of = np.array([self._arrays.index(arrays) for arrays, _ in places])
        self._rows = np.array([row for _, row in places])
        self._labels, self._ids, self._value_range = labels, ids, value_range
        self._keeps_ids = np.array_equal(ids, np.arange(len(ids)))
        for arrays in self._arrays:
            if arrays.shape[-1] not in (1, channels):
                raise UserError(
                    f"{arrays.archive.where(arrays.images_key)} has {arrays.shape[-1]} channels, "
                    f"but the network takes {channels}."
                )
        sizes = {arrays.shape[:2] for arrays in self._arrays}
        self.shape = (*(sizes.pop() if len(sizes) == 1 else (0, 0)), channels)  # 0: sizes differ

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        arrays = self._arrays[self._array_of[index]]
        return arrays.archive.where(f"{arrays.images_key}[{self._rows[index]}]")

    def image(self, index: int) -> np.ndarray:
        arrays = self._arrays[self._array_of[index]]
        return arrays.pixels(self._rows[[index]], self.shape[-1], self._value_range)[0]

    def target(self, index: int) -> Any:
        arrays = self._arrays[self._array_of[index]]
        if not arrays.masks:
            return int(self._labels[index])
        name, stored = arrays.mask(self._rows[index])
        ids = arrays.encoding.to_ids(stored, name)
        return ids if self._keeps_ids else np.where(ids < 0, ids, self._ids[ids]).astype(np.int16)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Many images of one size at once, with their labels."""
        images = np.empty((len(indices), *self.shape), np.uint8)
        for number in np.unique(self._array_of[indices]):
            mine = self._array_of[indices] == number
            arrays, rows = self._arrays[number], self._rows[indices[mine]]
            images[mine] = arrays.pixels(rows, self.shape[-1], self._value_range)
        return images, self._labels[indices]

    def check(self) -> None:
        for arrays in self._arrays:
            arrays.check(self._value_range)
        if self._arrays[0].masks:
            for index in range(len(self)):
                self.target(index)


def read(path: str, options: ReadOptions) -> ArrayTable:
    archive = Archive(path)
    found, stored_names = _find_arrays(archive, options), _stored_names(archive)
    if options.masks:
        return _mask_table(path, stored_names, options, found)
    return ArrayTable(
        found, *_label_classes(path, stored_names, options, found), options.value_range
    )


def _mask_table(
    path: str, stored_names: tuple[str, ...], options: ReadOptions, found: dict[str, _Arrays]
) -> ArrayTable:
    assert options.masks
    masks, ignored = options.masks, options.masks.ignore_label
    own = stored_names if options.unsplit else masks.class_names(stored_names)
    names = options.class_names or own
    if not (options.unsplit and own) and set(own) != set(names):
        own = names  # Classes that were renamed since the run began keep their ids.
    rows = ((split, each.mask(row)) for split, each in found.items() for row in range(each.count))
    summaries = ((split, MaskSummary.of(*mask, ignored)) for split, mask in rows)
    scan = functools.cache(lambda: MaskScan(summaries))
    encoding = masks.encoding(len(own), scan)
    if options.unsplit:
        check_other_data(encoding, scan())
    for arrays in found.values():
        arrays.encoding = encoding
    names = names or numbered(encoding.num_classes)
    ids = classes.ids_by_name(own or names, names, path)
    table = ArrayTable(found, names, ids, options.value_range)
    table.settings |= masks.settings(encoding)
    return table


def _label_classes(
    path: str, stored_names: tuple[str, ...], options: ReadOptions, found: dict[str, _Arrays]
) -> tuple[tuple[str, ...], list[int]]:
    """The class names, and the class id for each stored id."""
    names = options.class_names or stored_names
    count = len(names) or int(found["train"].labels.max(initial=0)) + 1
    classes.check_count(count, path)
    numbers = tuple(map(str, range(count)))
    names = names or numbers
    # Folders named 0 to 10 are sorted as text, so a run's id need not equal its name.
    stored_names = stored_names or (numbers if set(numbers) == set(names) else names)
    ids = classes.ids_by_name(stored_names, names, path, allow_unknown=options.resuming)
    largest = max(arrays.labels.max(initial=0) for arrays in found.values())
    if largest >= len(ids) and not options.resuming:
        raise UserError(
            f"{path} holds the label {largest}, but the {len(ids)} classes have the ids 0 to "
            f"{len(ids) - 1}. They come from class_names, or else from the training labels."
        )
    return names, ids


def _find_arrays(archive: Archive, options: ReadOptions) -> dict[str, _Arrays]:
    word = "masks" if options.masks else "labels"
    candidates = [("train", "images", word)]
    for split in () if options.unsplit else ("train", "val", "test"):
        candidates.append((split, f"{split}_images", f"{split}_{word}"))
        candidates.append((split, f"x_{split}", f"y_{split}"))
    found = {}
    for split, images, targets in candidates:
        if images in archive and targets in archive:
            found[split] = _Arrays(archive, (images, targets), options.masks)
        elif images in archive and split != "test":  # Test images may come without targets.
            raise UserError(f"{archive.path} has {images} but no {targets}.")
    if "train" not in found and not (found and options.resuming):
        either = "" if options.unsplit else f", or train_images and train_{word}"
        raise UserError(
            f"{archive.path} needs examples in arrays named images and {word}{either}. "
            f"It has: {listed(archive.keys()) or 'none'}."
        )
    return found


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
    if dtype.kind not in "buif":
        raise UserError(f"{archive.where(key)} is {dtype}. Save images as integers or floats.")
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


READER = Reader(read, accepts=lambda path: not listing.is_folder(path))
