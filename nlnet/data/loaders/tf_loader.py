"""What all tf.data pipelines share."""

import abc
import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from nlnet.config import Config
from nlnet.data.loaders.errors import explained_errors, refuse_unless
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.source import NOISE, EvaluationBatch, Shard, Split
from nlnet.errors import UserError
from nlnet.support.threads import CORES

Dataset: TypeAlias = tf.data.Dataset
Rows = dict[str, tf.Tensor]

_PIXELS_PER_CHUNK = 2**20
_LARGEST_CHUNK = 128


class GraphSplit(Split):
    """A split whose rows, files or records, are decoded by tf.data."""

    def __init__(self, config: Config, channels: int) -> None:
        self._config, self._channels = config, channels

    @abc.abstractmethod
    def _epoch(self, sampler: Sampler, epoch: tf.Tensor, start: tf.Tensor, shard: Shard) -> Dataset:
        """A host's undecoded rows for each step of an epoch, from the step `start` in it."""

    @abc.abstractmethod
    def _training_decoder(self) -> Callable[[Rows], Dataset]:
        """From some rows to a data set with one element, their part of a training batch."""

    @abc.abstractmethod
    def _evaluation_examples(self, part: range, batch_size: int) -> Iterator[tuple[Any, Any]]:
        """Images and their targets, batch_size at a time."""

    def training_dataset(self, first_step: int, shard: Shard) -> Dataset:
        self.check()
        sampler = Sampler(self._config.seed, len(self), self._config.train.batch_size)

        def rows_of(epoch: tf.Tensor) -> Dataset:
            start = tf.maximum(first_step - epoch * sampler.steps, 0)
            return self._epoch(sampler, epoch, start, shard)

        rows = Dataset.counter(first_step // sampler.steps).flat_map(plain(rows_of))
        spec = _batch_spec(self._config, shard, self._channels)
        batches = self._decoded(rows, self._training_decoder(), spec["image"].shape[0])
        return finished(batches.map(plain(lambda batch: _shaped(batch, spec))))

    def training_arrays(self, first_step: int, shard: Shard) -> Iterator[dict[str, np.ndarray]]:
        with tf.device("CPU"):
            return arrays(self.training_dataset(first_step, shard))

    def evaluation_batches(self, batch_size: int, shard: Shard) -> Iterator[EvaluationBatch]:
        self.check()
        if part := shard.part(len(self)):
            for images, targets in self._evaluation_examples(part, batch_size):
                yield EvaluationBatch.padded(images, targets, batch_size)

    def _decoded(self, rows: Dataset, decode: Callable[[Rows], Dataset], size: int) -> Dataset:
        """Threads take chunks of rows, since handing over a small image costs more than it does."""
        chunk = np.clip(_PIXELS_PER_CHUNK // self._config.data.image_size**2, 1, _LARGEST_CHUNK)
        chunks = rows.rebatch(min(int(chunk), size))
        # Each chunk gives one element, so the order does not depend on the number of threads.
        return chunks.interleave(plain(decode), CORES, num_parallel_calls=CORES).rebatch(size)


def batches_from_python(
    batch_at: Callable[[int], dict[str, np.ndarray]],
    first_step: int,
    config: Config,
    shard: Shard,
    channels: int,
) -> Dataset:
    spec = _batch_spec(config, shard, channels)
    types = [tf.string, *(each.dtype for each in spec.values())]

    def call(step: np.ndarray) -> list[Any]:
        try:
            batch = batch_at(int(step))
        except UserError as error:
            return [os.fsencode(str(error)), *(each.as_numpy_dtype() for each in types[1:])]
        return [b"", *(batch[name] for name in spec)]

    def load(step: tf.Tensor) -> Rows:
        fault, *values = tf.numpy_function(call, [step], types)
        with tf.control_dependencies([refuse_unless(tf.equal(fault, ""), fault)]):
            return _shaped(dict(zip(spec, values, strict=True)), spec)

    return finished(Dataset.counter(first_step).map(plain(load)))


def plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """Spares a function AutoGraph, which is slow to start and is needed nowhere here."""
    return tf.autograph.experimental.do_not_convert(function)


def finished(dataset: Dataset) -> Dataset:
    options = tf.data.Options()
    options.deterministic = True
    # Closing an iterator waits for the tuner's thread, which can sleep on for up to a minute.
    options.autotune.enabled = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.prefetch(2).with_options(options)


def arrays(dataset: Dataset) -> Iterator[Any]:
    with explained_errors():
        yield from dataset.as_numpy_iterator()


@atexit.register
def _close_iterators() -> None:
    """Closing one waits for its reads, and those that call Python never end during shutdown.

    Graphs hold their iterators in cycles, and an uncaught error's traceback holds the graphs.
    """
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()


def _batch_spec(config: Config, shard: Shard, channels: int) -> dict[str, tf.TensorSpec]:
    count, size = len(shard.part(config.train.batch_size)), config.data.image_size
    label_shape = [count, size, size] if config.task == "segmentation" else [count]
    return {
        "image": tf.TensorSpec([count, size, size, channels], tf.uint8),
        "label": tf.TensorSpec(label_shape, tf.int32),
        "noise": tf.TensorSpec([count, NOISE], tf.float32),
    }


def _shaped(batch: Rows, spec: dict[str, tf.TensorSpec]) -> Rows:
    return {name: tf.ensure_shape(batch[name], each.shape) for name, each in spec.items()}
