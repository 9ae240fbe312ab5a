"""Image files with masks, and the checks that are cheap enough to precede every run."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool

import numpy as np

from nlnet.data.decoding import masks
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.source import Examples
from nlnet.data.tables import volumes
from nlnet.data.tables.base import ReadOptions, Row
from nlnet.data.tables.files import FileScanner, FileTable
from nlnet.data.tables.mask_formats import ImageFormat, MaskFormat
from nlnet.data.tables.tile_store import TileStore
from nlnet.errors import UserError

_SAMPLE_MASKS = 32
_SAMPLE_PIXELS = 20_000_000
_THREADS = 8  # Network disks answer slowly.


class MaskTable(FileTable):
    """Rows of an image's path and a mask, which `format` decodes."""

    def __init__(
        self,
        splits: Mapping[str, Sequence[Row]],
        options: ReadOptions,
        class_names: tuple[str, ...] = (),
        format: type[MaskFormat] = ImageFormat,
    ) -> None:
        """`class_names` are the data set's own, if it has any."""
        assert options.masks
        super().__init__(
            splits, options.class_names or options.masks.class_names(class_names), options
        )
        if format is ImageFormat and volumes.has_volumes(self.rows):
            format = volumes.VolumeFormat
        self.format = format(options.masks, len(self.class_names))
        self.scanner = FileScanner(self.format.inspect)
        self._faults = options.faults

    def count_channels(self, indices: np.ndarray) -> int:
        if not isinstance(self.format, volumes.VolumeFormat):
            return super().count_channels(indices)
        return volumes.count_channels(self.paths(indices), self.scanner.info)

    def pixel_reader(self, indices: Mapping[str, np.ndarray], channels: int) -> PixelReader:
        if not isinstance(self.format, volumes.VolumeFormat):
            return super().pixel_reader(indices, channels)
        training = self.paths(indices["train"]) if "train" in indices else []
        value_range = self.options.value_range or self.format.measure_range(training)
        self.settings["data.value_range"] = value_range
        for rows in indices.values():
            for message in volumes.misfits(self.paths(rows), self.scanner.info, channels):
                self.options.faults.add(message)
        return PixelReader(channels, value_range)

    def thumbnail(self, index: int, channels: int) -> np.ndarray | None:
        is_image = isinstance(self.format, ImageFormat)
        return super().thumbnail(index, channels) if is_image else None

    def examples(
        self, indices: Mapping[str, np.ndarray], labels: np.ndarray, channels: int
    ) -> dict[str, Examples]:
        """Reports faulty pairs, and leaves out those whose headers are unusable."""
        tiles = {split: self._tiles(rows) for split, rows in indices.items()}
        pairs = {
            split: list({row.image: row for row in rows}.values()) for split, rows in tiles.items()
        }
        if not self.class_names:
            self._faults.raise_any()
            raise self._no_class_count(pairs.get("train", []))
        for split, rows in pairs.items():
            self._check_masks(split, _shuffled(rows))
        tiles = {split: rows for split, rows in tiles.items() if rows}
        pixels = self.pixel_reader(indices, channels)
        if not self.format.tile_word:
            return {split: PairExamples(rows, self.format, pixels) for split, rows in tiles.items()}
        store = TileStore(lambda row: self.format.tiles(row, pixels))
        word = self.format.tile_word
        return {split: TileExamples(rows, store, word) for split, rows in tiles.items()}

    def _tiles(self, indices: np.ndarray) -> list[Row]:
        """A row for each tile or slice. A whole image is one tile."""
        rows = [self.rows[index] for index in indices]
        pairs = {row.image: row for row in rows}
        with ThreadPool(_THREADS) as pool:
            counts = dict(zip(pairs, pool.imap(self._count, pairs.values(), 16), strict=True))
        tiles = []
        for row in rows:
            count = counts[row.image]
            if isinstance(count, str):
                self._faults.add(count)
            elif row.tile is None:
                tiles += [row._replace(tile=tile) for tile in range(count)]
            elif row.tile < count:
                tiles.append(row)
            else:
                self._faults.add(
                    f"A split list names tile {row.tile} of {row.image}, which has {count}."
                )
        return tiles

    def _count(self, row: Row) -> int | str:
        """The number of tiles, or what is wrong with the pair."""
        try:
            return self.format.count_tiles(row, self.scanner.info(row.image))
        except UserError as error:
            return str(error)

    def _check_masks(self, split: str, rows: list[Row]) -> None:
        """Reports the first fault in a sample of the masks, and foreground that would be lost."""
        try:
            # With more than two classes, a few validation masks may well show only class 0.
            if split == "train" or len(self.class_names) == 2:
                self.format.options.check_foreground(self._stored_masks(rows))
            pixels = 0
            for row in rows[:_SAMPLE_MASKS]:
                pixels += sum(ids.size for ids in self.format.ids(row))
                if pixels > _SAMPLE_PIXELS:
                    break
        except UserError as error:
            self._faults.add(str(error))

    def _stored_masks(self, rows: list[Row]) -> Iterator[tuple[str, np.ndarray]]:
        for row in rows:
            with contextlib.suppress(UserError):  # It is reported when the pair is read.
                yield from ((row.target, plane) for plane in self.format.stored(row))

    def _no_class_count(self, rows: list[Row]) -> UserError:
        """Lists the ids in a sample of masks. A class may be rare, so that is only a hint."""
        ids: set[int] = set()
        pixels = 0
        for name, stored in self._stored_masks(_shuffled(rows)[:_SAMPLE_MASKS]):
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


class PairExamples(Examples):
    """Whole images with their masks."""

    def __init__(self, rows: list[Row], format: MaskFormat, pixels: PixelReader) -> None:
        self._rows, self._format, self._pixels = rows, format, pixels

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return self._rows[index].image

    def image(self, index: int) -> np.ndarray:
        return self._pixels.read(self._rows[index].image)

    def target(self, index: int) -> np.ndarray:
        return next(self._format.ids(self._rows[index]))


class TileExamples(Examples):
    """Tiles of images, or slices of volumes."""

    def __init__(self, rows: list[Row], store: TileStore, word: str) -> None:
        self._rows, self._store, self._word = rows, store, word

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return f"{self.file(index)} ({self._word} {self._rows[index].tile})"

    def file(self, index: int) -> str:
        return self._rows[index].image

    def image(self, index: int) -> np.ndarray:
        return self._store.image(self._rows[index])

    def target(self, index: int) -> np.ndarray:
        return self._store.ids(self._rows[index])


def _shuffled(rows: list[Row]) -> list[Row]:
    return random.Random(0).sample(rows, len(rows))
