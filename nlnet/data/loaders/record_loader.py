"""Batches of a TFDS data set's records, with no Python in the graph."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from etils import epath

from nlnet.config import Config
from nlnet.data.decoding.images import PNG_DEPTH_OFFSET
from nlnet.data.decoding.masks import check_foreground
from nlnet.data.loaders.cropping import Cropper, decode_jpeg
from nlnet.data.loaders.errors import refuse_unless
from nlnet.data.loaders.records import Records
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.loaders.tf_loader import Dataset, GraphSplit, Rows, arrays, finished, plain
from nlnet.data.source import IGNORED, Shard
from nlnet.data.views import evaluation_view
from nlnet.data.windows import crops_at_random, nearest_indices
from nlnet.errors import UserError
from nlnet.support.threads import CORES


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a record holds its example."""

    image: str
    target: str
    num_classes: int
    are_whole: bool  # Every image is already its own fixed view.
    first_id: int = 0  # the value that masks store for class 0
    mask_bits: int = 8


class RecordSplit(GraphSplit):
    def __init__(self, name: str, records: Records, layout: Layout, config: Config) -> None:
        super().__init__(config, channels=3)
        self._name, self._records, self._layout = name, records, layout
        self._has_masks = config.task == "segmentation"
        self._checked = False

    def __len__(self) -> int:
        return len(self._records)

    @property
    def needs_python(self) -> bool:
        return False

    def check(self) -> None:
        if self._checked:
            return
        paths = [epath.Path(stretch.path) for stretch in self._records.stretches]
        present = {path.name for path in paths[0].parent.iterdir()}
        if missing := [path for path in paths if path.name not in present]:
            raise UserError(f"{missing[0]} is missing. Copy or prepare the data set again.")
        if self._has_masks:
            stored = self._records.read(0, len(self)).map(
                plain(lambda record: self._stored(self._parse(record)[1]))
            )
            check_foreground(((f"one in {self._name}", m) for m in arrays(stored)), self._config)
        self._checked = True

    def _epoch(self, sampler: Sampler, epoch: tf.Tensor, start: tf.Tensor, shard: Shard) -> Dataset:
        return self._records.epoch(sampler, epoch, start, shard)

    def _training_decoder(self) -> Callable[[Rows], Dataset]:
        cropper, size = Cropper(self._config), self._config.data.image_size

        def example(row: Rows) -> Rows:
            content, target = self._parse(row["record"])
            if self._layout.are_whole and not crops_at_random(self._config):
                image = _decode(content)
            else:
                other = functools.partial(_decode_other, content)
                image = cropper.view(content, tf.io.is_jpeg(content), other, row["crop_noise"])
            if self._has_masks:
                target = self._stored(target)
                for axis in (0, 1):
                    length = tf.shape(target, tf.int64)[axis]
                    target = tf.gather(target, nearest_indices(length, size), axis=axis)
            return {"image": image, "label": self._ids(target), "noise": row["noise"]}

        return functools.partial(_decode_each, example)

    def _evaluation_examples(self, part: range, batch_size: int) -> Iterator[tuple[Any, Any]]:
        def example(row: Rows) -> Rows:
            content, target = self._parse(row["record"])
            image = _decode(content)
            if not self._layout.are_whole:
                image = evaluation_view(image[None], self._config)[0]
            ids = self._ids(self._stored(target) if self._has_masks else target)
            return {"image": image, "label": ids}

        rows = self._records.read(part.start, part.stop).map(plain(lambda r: {"record": r}))
        if not self._has_masks:
            decode = functools.partial(_decode_each, example)
            batches = self._decoded(rows.batch(batch_size), decode, batch_size)
            for batch in arrays(finished(batches)):
                yield batch["image"], batch["label"].tolist()
            return
        # Masks keep their own sizes, so they leave tf.data one by one.
        examples = arrays(finished(rows.map(plain(example), CORES).prefetch(batch_size)))
        while group := list(itertools.islice(examples, batch_size)):
            images = np.stack([each["image"] for each in group])
            yield images, [each["label"].astype(np.int16) for each in group]

    def _parse(self, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image, target = self._layout.image, self._layout.target
        types = {image: tf.string, target: tf.string if self._has_masks else tf.int64}
        features = {key: tf.io.FixedLenFeature([], dtype) for key, dtype in types.items()}
        values = tf.io.parse_single_example(record, features)
        return values[image], values[target]

    def _stored(self, content: tf.Tensor) -> tf.Tensor:
        """TensorFlow's decoder changes the values of every other kind of file."""
        bits = self._layout.mask_bits
        is_grey = tf.strings.substr(content, PNG_DEPTH_OFFSET, 2) == bytes([bits, 0])
        message = (
            f"The masks in {self._name} must be {bits}-bit grey PNGs. Prepare them from arrays."
        )
        with tf.control_dependencies([refuse_unless(is_grey, message)]):
            return tf.cast(tf.io.decode_png(content, 1, f"uint{bits}")[..., 0], tf.int32)

    def _ids(self, stored: tf.Tensor) -> tf.Tensor:
        count, name = self._layout.num_classes, self._name
        ids = tf.cast(stored, tf.int32) - self._layout.first_id
        if not self._has_masks:
            refuse_unless(ids >= 0, f"{name} has no labels, so it cannot be learnt or scored.")
            return ids
        if count == 2:
            ids = tf.where(stored == 255, 1, ids)  # black and white
        ignored = stored == self._config.data.ignore_label
        refuse_unless(
            tf.reduce_all(ignored | ((ids >= 0) & (ids < count))),
            f"A mask in {name} holds an id beyond its {count} classes. "
            "Raise data.num_classes, or set data.ignore_label to that id.",
        )
        return tf.where(ignored, IGNORED, ids)


def _decode_each(example: Callable[[Rows], Rows], rows: Rows) -> Dataset:
    count = tf.size(rows["record"], tf.int64)
    return Dataset.from_tensor_slices(rows).map(plain(example)).batch(count)


def _decode(content: tf.Tensor) -> tf.Tensor:
    is_jpeg = tf.io.is_jpeg(content)
    return tf.cond(is_jpeg, lambda: decode_jpeg(content), lambda: _decode_other(content))


def _decode_other(content: tf.Tensor) -> tf.Tensor:
    image = tf.io.decode_image(content, 3, expand_animations=False)
    return tf.ensure_shape(image, [None, None, 3])
