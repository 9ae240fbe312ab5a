"""The pieces of a TensorFlow graph that the formats share."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from nlnet.errors import UserError
from nlnet.ops import portable
from nlnet.serving.formats.exportable import Exportable

Outputs = dict[str, tf.Tensor]


def trace(function: Callable, shape: tuple[int | None, ...], dtype: tf.DType = tf.uint8) -> Any:
    """The concrete function of one tensor, which is named `images`."""
    graph = tf.function(lambda images: function(images), autograph=False)
    return graph.get_concrete_function(tf.TensorSpec(shape, dtype, "images"))


def trace_network(exportable: Exportable, batch_size: int | None) -> Any:
    """The model in plain operations, without XLA, from uint8 pixels to float32 logits."""

    def logits(images: tf.Tensor) -> tf.Tensor:
        return tf.cast(exportable.model(tf.cast(images, tf.float32), training=False), tf.float32)

    shape = (batch_size, *exportable.answers.preprocess.size, exportable.channels)
    try:
        with portable():
            return trace(logits, shape)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UserError(
            "TensorFlow cannot trace this model. Write custom layers with keras.ops, and take "
            f"the batch size from keras.ops.shape.\n{error}"
        ) from error


def outputs(logits: tf.Tensor) -> Outputs:
    return {"classes": tf.argmax(logits, -1, tf.int32), "probabilities": tf.nn.softmax(logits)}


def variables_of(model: keras.Model) -> tf.Module:
    """A module of the bare variables. Saving the Keras model would store each of them twice."""
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    return module
