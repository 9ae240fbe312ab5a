"""Training order for record files, which can only be read from their start.

An epoch lays the files end to end in a random order and cuts that into equal lanes. Each lane is
shuffled through a buffer and fills its own part of every global batch. The number of lanes does not
depend on the hosts, so neither do the batches, and a host reads only the lanes of its part.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from nlnet.data.loaders.errors import refuse_unless
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.loaders.tf_loader import Dataset, Rows, plain
from nlnet.data.source import Shard

_MOST_LANES = 64
_SHUFFLE_BYTES = 2**30  # over all lanes
_READ_BYTES = 2**21


class Stretch(NamedTuple):
    """Consecutive records of one file."""

    path: str
    skip: int
    take: int


@dataclasses.dataclass(frozen=True)
class Records:
    stretches: list[Stretch]
    bytes_each: int

    def __len__(self) -> int:
        return sum(stretch.take for stretch in self.stretches)

    def read(self, start: int, stop: int) -> Dataset:
        return self._read(np.arange(len(self.stretches)), start, stop)

    def epoch(self, sampler: Sampler, epoch: tf.Tensor, start: tf.Tensor, shard: Shard) -> Dataset:
        """A host's records and noise for each step, from the step `start` of the epoch."""
        size, places = sampler.batch_size, sampler.steps * sampler.batch_size
        lanes = max(n for n in range(1, min(len(self.stretches), _MOST_LANES) + 1) if size % n == 0)
        width, length = size // lanes, places // lanes
        copies = -(-places // len(self))  # Several fill a batch that is larger than the split.
        order = tf.tile(sampler.order(epoch, len(self.stretches), tf), [copies])
        offset = sampler.integer(epoch, lanes) % (copies * len(self) - places + 1)
        buffer = max(_SHUFFLE_BYTES // self.bytes_each // lanes, 1)

        def lane(number: tf.Tensor) -> Dataset:
            records = self._read(order, offset + number * length, offset + (number + 1) * length)
            return _shuffled(records, min(buffer, length), sampler.integer(epoch, number))

        mine = shard.part(size)
        first, end = mine.start // width, -(-mine.stop // width)

        def rows(step: tf.Tensor, records: tf.Tensor) -> Rows:
            noise, crop_noise = sampler.noise(epoch, sampler.places(step, shard), tf)
            records = records[mine.start - first * width : mine.stop - first * width]
            return {"record": records, "noise": noise, "crop_noise": crop_noise}

        return (
            Dataset.range(first, end)
            .interleave(plain(lane), end - first, width, num_parallel_calls=end - first)
            .batch((end - first) * width)
            .enumerate()
            .skip(start)
            .map(plain(rows))
        )

    def _read(self, order: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> Dataset:
        """Records start to stop of the stretches in this order. No other file is opened."""
        paths, skips, counts = (
            tf.gather(np.array(column), order) for column in zip(*self.stretches, strict=True)
        )
        begins = tf.cumsum(counts, exclusive=True)
        low, high = (tf.clip_by_value(edge - begins, 0, counts) for edge in (start, stop))
        needed = tuple(column[high > low] for column in (paths, skips + low, high - low))

        def read(path: tf.Tensor, skip: tf.Tensor, count: tf.Tensor) -> Dataset:
            records = tf.data.TFRecordDataset(path, buffer_size=_READ_BYTES).skip(skip)
            return records.concatenate(Dataset.from_tensors(path).map(plain(_too_short))).take(
                count
            )

        return Dataset.from_tensor_slices(needed).flat_map(plain(read))


def _too_short(path: tf.Tensor) -> tf.Tensor:
    refuse_unless(False, path + " ends too early. Copy or prepare the data set again.")
    return path


def _shuffled(records: Dataset, buffer: int, seed: tf.Tensor) -> Dataset:
    """Dataset.shuffle would mix in TensorFlow's global seed."""
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(records),
        buffer_size=buffer,
        seed=seed,
        seed2=1,  # Two zeros would mean a random seed.
        output_types=[tf.string],
        output_shapes=[[]],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(shuffled, records.element_spec)
