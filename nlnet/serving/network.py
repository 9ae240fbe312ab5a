"""Runs a trained network over a stream of images."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from nlnet.config import Config
from nlnet.data.views import array_view
from nlnet.runtime import onednn
from nlnet.serving.inputs import default_batch_size
from nlnet.support.threads import CORES, read_ahead

THREADS = min(CORES, 8)  # each may hold a whole decoded sheet

Item = TypeVar("Item")
Result = TypeVar("Result")


class Network:
    """The evaluation's preprocessing and the model, each traced once."""

    def __init__(self, model: keras.Model, config: Config, batch_size: int | None) -> None:
        size = config.data.image_size
        self.channels, self.num_classes = model.input_shape[-1], model.output_shape[-1]
        self.batch_size = batch_size or default_batch_size(config)
        self.view = array_view(config, self.channels)
        self._logits = traced(model, (None, size, size, self.channels))

    def run(
        self, prepare: Callable[[Item], tuple[Result, np.ndarray]], items: Iterable[Item]
    ) -> Iterator[tuple[Result, np.ndarray]]:
        """`prepare` gives a note and a view, in threads. Yields each note with its logits."""
        prepared = read_ahead(prepare, items, self.batch_size, THREADS)
        length = min(self.batch_size, onednn.FEWEST_IMAGES)
        while batch := list(itertools.islice(prepared, self.batch_size)):
            notes, views = zip(*batch, strict=True)
            # The last batch is filled up, since the statistics are compiled anew for each shape.
            length = max(length, len(views))
            images = np.stack(views + views[-1:] * (length - len(views)))
            yield from zip(notes, self._logits(tf.constant(images)).numpy(), strict=False)


def traced(function: Callable, shape: tuple[int | None, ...], dtype: tf.DType = tf.uint8) -> Any:
    """The graph of a function of one tensor, which is named `images`."""
    graph = tf.function(lambda images: function(images), autograph=False)
    return graph.get_concrete_function(tf.TensorSpec(shape, dtype, "images"))
