"""Batches of image files. TensorFlow decodes ordinary JPEGs, and Pillow all others."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from nlnet.config import Config
from nlnet.data.decoding.images import read_image
from nlnet.data.loaders.cropping import Cropper, decode_jpeg, either
from nlnet.data.loaders.errors import blame_file_unless
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.loaders.tf_loader import Dataset, GraphSplit, Rows, arrays, finished, plain
from nlnet.data.readers.folders import FileExamples
from nlnet.data.source import Shard
from nlnet.data.views import evaluation_view
from nlnet.data.windows import crops_at_random, is_whole


class FileSplit(GraphSplit):
    def __init__(self, files: FileExamples, config: Config, channels: int) -> None:
        super().__init__(config, channels)
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def check(self) -> None:
        self._files.check()

    @property
    def needs_python(self) -> bool:
        return not self._columns["ordinary"].all()

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        infos = np.array(self._files.infos, np.int32)
        return {
            "path": np.array([os.fsencode(path) for path in self._files.paths], object),
            "label": self._files.labels,
            "ordinary": (infos[:, 0] == 1) & (self._channels == 3),
            "size": infos[:, 1:],
        }

    @functools.cached_property
    def _are_whole(self) -> bool:
        size = self._config.data.image_size
        return (self._columns["size"] == size).all() and is_whole(size, size, self._config)

    def _epoch(self, sampler: Sampler, epoch: tf.Tensor, start: tf.Tensor, shard: Shard) -> Dataset:
        with tf.init_scope():  # As constants of the graph, a million paths would be slow to copy.
            columns = {name: tf.constant(column) for name, column in self._columns.items()}
        order = sampler.order(epoch, len(self), tf)

        def rows_at(step: tf.Tensor) -> Rows:
            places = sampler.places(step, shard)
            indices = tf.gather(order, places % len(self))
            noise, crop_noise = sampler.noise(epoch, places, tf)
            rows = {name: tf.gather(column, indices) for name, column in columns.items()}
            return rows | {"noise": noise, "crop_noise": crop_noise}

        return Dataset.range(start, sampler.steps).map(plain(rows_at))

    def _training_decoder(self) -> Callable[[Rows], Dataset]:
        if self._are_whole and not crops_at_random(self._config):
            return functools.partial(self._with_images, self._whole)
        cropper = Cropper(self._config)

        def view(row: Rows) -> tf.Tensor:
            def pillow() -> tf.Tensor:
                return self._pillow(row, cropper.ratio(row["size"]))

            content = tf.io.read_file(row["path"])
            return cropper.view(content, self._is_ordinary(row), pillow, row["crop_noise"])

        return functools.partial(self._with_images, view)

    def _evaluation_examples(self, part: range, batch_size: int) -> Iterator[tuple[Any, Any]]:
        def view(row: Rows) -> tf.Tensor:
            image = self._whole(row)
            return image if self._are_whole else evaluation_view(image[None], self._config)[0]

        columns = {name: column[part.start : part.stop] for name, column in self._columns.items()}
        decode = functools.partial(self._with_images, view)
        batches = self._decoded(Dataset.from_tensors(columns), decode, batch_size)
        return ((batch["image"], batch["label"].tolist()) for batch in arrays(finished(batches)))

    def _is_ordinary(self, row: Rows) -> Any:
        return row["ordinary"] if self.needs_python else True

    def _whole(self, row: Rows) -> tf.Tensor:
        return either(
            self._is_ordinary(row),
            lambda: decode_jpeg(tf.io.read_file(row["path"])),
            lambda: self._pillow(row),
        )

    def _pillow(self, row: Rows, jpeg_ratio: Any = 1) -> tf.Tensor:
        channels = self._channels
        image = tf.numpy_function(
            lambda path, ratio: read_image(os.fsdecode(path), channels),
            [row["path"], jpeg_ratio],
            tf.uint8,
        )
        return tf.ensure_shape(image, [None, None, channels])

    def _with_images(self, view: Callable[[Rows], tf.Tensor], rows: Rows) -> Dataset:
        """TensorFlow's decoders do not name the file that they fail on, but its absence does."""
        size, paths = self._config.data.image_size, rows["path"]
        shape = (size, size, self._channels)
        blanks = Dataset.from_tensors(("", tf.zeros(shape, tf.uint8))).repeat()

        def checked(decoded: tf.Tensor, images: tf.Tensor) -> Rows:
            missing = tf.not_equal(decoded, paths)
            blame_file_unless(~tf.reduce_any(missing), paths[tf.argmax(missing)], self._channels)
            return rows | {"image": images}

        return (
            Dataset.from_tensor_slices(rows)
            .map(plain(lambda row: (row["path"], tf.ensure_shape(view(row), shape))))
            .ignore_errors()
            .concatenate(blanks)
            .batch(tf.size(paths, tf.int64))
            .take(1)
            .map(plain(checked))
        )
