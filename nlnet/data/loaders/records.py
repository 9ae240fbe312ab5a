"""Training order for record files, which can only be read from their start.

An epoch lays the files end to end in a random order and cuts that into equal streams. Each stream
is shuffled through a buffer and fills its own part of every global batch. The number of streams
does not depend on the hosts, so neither do the batches, and a host reads only its own streams.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from nlnet.data.loaders.errors import refuse_unless
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.loaders.tf_loader import Dataset, Rows, no_autograph
from nlnet.data.source import Shard
from nlnet.runs.storage import as_path

_MAX_STREAMS = 64
_SHUFFLE_BYTES = 2**30  # over all streams
_READ_BYTES = 2**21


class FileRange(NamedTuple):
    """Consecutive records of one file."""

    path: str
    skip: int
    take: int


@dataclasses.dataclass(frozen=True)
class Records:
    """The records of one split."""

    ranges: list[FileRange]
    bytes_per_record: int

    def __len__(self) -> int:
        return sum(each.take for each in self.ranges)

    def read(self, start: int, stop: int) -> Dataset:
        return self._read(np.arange(len(self.ranges)), start, stop)

    def first(self, count: int) -> Iterator[bytes]:
        """The first records, read without a TensorFlow operation, which would fix the devices."""
        records = (
            itertools.islice(_read_in_python(each.path), each.skip, each.skip + each.take)
            for each in self.ranges
        )
        return itertools.islice(itertools.chain.from_iterable(records), count)

    def epoch(self, sampler: Sampler, epoch: tf.Tensor, start: tf.Tensor, shard: Shard) -> Dataset:
        """A host's records and noise for each step, from the step `start` of the epoch."""
        size, positions = sampler.batch_size, sampler.steps * sampler.batch_size
        most = min(len(self.ranges), _MAX_STREAMS)
        streams = max(count for count in range(1, most + 1) if size % count == 0)
        width, length = size // streams, positions // streams
        copies = -(-positions // len(self))  # over 1 if the batch is larger than the split
        order = tf.tile(sampler.order(epoch, len(self.ranges), tf), [copies])
        offset = sampler.integer(epoch, streams) % (copies * len(self) - positions + 1)
        buffer = max(_SHUFFLE_BYTES // self.bytes_per_record // streams, 1)

        def stream(number: tf.Tensor) -> Dataset:
            records = self._read(order, offset + number * length, offset + (number + 1) * length)
            return _shuffled(records, min(buffer, length), sampler.integer(epoch, number))

        mine = shard.part(size)
        first, end = mine.start // width, -(-mine.stop // width)

        def rows(step: tf.Tensor, records: tf.Tensor) -> Rows:
            noise, crop_noise = sampler.noise(epoch, sampler.positions(step, shard), tf)
            records = records[mine.start - first * width : mine.stop - first * width]
            return {"record": records, "noise": noise, "crop_noise": crop_noise}

        return (
            Dataset.range(first, end)
            .interleave(no_autograph(stream), end - first, width, num_parallel_calls=end - first)
            .batch((end - first) * width)
            .enumerate()
            .skip(start)
            .map(no_autograph(rows))
        )

    def _read(self, order: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> Dataset:
        """Records start to stop of the ranges in this order. No other file is opened."""
        paths, skips, counts = (
            tf.gather(np.array(column), order) for column in zip(*self.ranges, strict=True)
        )
        begins = tf.cumsum(counts, exclusive=True)
        low, high = (tf.clip_by_value(edge - begins, 0, counts) for edge in (start, stop))
        needed = tuple(column[high > low] for column in (paths, skips + low, high - low))

        def read(path: tf.Tensor, skip: tf.Tensor, count: tf.Tensor) -> Dataset:
            records = tf.data.TFRecordDataset(path, buffer_size=_READ_BYTES).skip(skip)
            failure = Dataset.from_tensors(path).map(no_autograph(_too_short))
            return records.concatenate(failure).take(count)

        return Dataset.from_tensor_slices(needed).flat_map(no_autograph(read))


def _read_in_python(path: str) -> Iterator[bytes]:
    """A record is 8 bytes of length, a checksum of 4, the data, and another checksum."""
    with as_path(path).open("rb") as file:
        while head := file.read(12):
            yield file.read(int.from_bytes(head[:8], "little") + 4)[:-4]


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
