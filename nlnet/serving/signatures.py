"""SavedModel and LiteRT: the preprocessing, the model and its answer in plain operations."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from nlnet.config import Config
from nlnet.data.views import evaluation_view, to_bytes
from nlnet.data.windows import fixed_window
from nlnet.ops import portable
from nlnet.runs import Run
from nlnet.serving.network import traced

Answer = dict[str, tf.Tensor]


def write_saved_model(model: keras.Model, run: Run, folder: Path) -> None:
    config, channels = run.config, run.metadata.channels
    size = config.data.image_size
    network = _portable(model, (None, size, size, channels))

    def from_pixels(images: tf.Tensor) -> Answer:
        _require_tile(images, config)
        logits = network(evaluation_view(images, config))
        if config.task == "segmentation":
            logits = tf.image.resize(logits, tf.shape(images)[1:3])
        return _answer(logits)

    def from_files(files: tf.Tensor) -> Answer:
        if config.task == "segmentation":
            return from_pixels(_each(lambda file: _decode(file, channels), files, None, channels))

        def view(file: tf.Tensor) -> tf.Tensor:
            return evaluation_view(_decode(file, channels)[None], config)[0]

        return _answer(network(_each(view, files, size, channels)))

    names = tf.function(lambda: {"class_names": tf.constant(run.metadata.class_names)})
    signatures = {
        "serving_default": traced(from_pixels, (None, None, None, channels)),
        "class_names": names.get_concrete_function(),
    }
    if channels in (1, 3):  # Other images are multi-band TIFFs, which TensorFlow cannot decode.
        signatures["serving_bytes"] = traced(from_files, (None,), tf.string)
    tf.saved_model.save(_holder(model), str(folder), signatures)


def write_tflite(model: keras.Model, config: Config, path: Path) -> None:
    """`serving_default` for one image of one size, since LiteRT's accelerators need static shapes.

    The size is the tile's, or else that which the evaluation only has to crop.
    """
    size, channels = config.data.image_size, model.input_shape[-1]
    if config.task == "segmentation":
        side = config.data.tile_size or size
    else:
        side = round(size / config.data.eval_crop)
    network = _portable(model, (1, size, size, channels))

    def from_pixels(images: tf.Tensor) -> Answer:
        logits = network(_resize_by_products(fixed_window(side, side, config).of(images), size))
        if config.task == "segmentation" and side != size:
            logits = tf.image.resize(logits, (side, side))
        return _answer(logits)

    signature = traced(from_pixels, (1, side, side, channels))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([signature], _holder(model))
    path.write_bytes(converter.convert())


def _portable(model: keras.Model, shape: tuple[int | None, ...]) -> Any:
    with portable():
        return traced(model, shape)


def _holder(model: keras.Model) -> tf.Module:
    """The bare variables. Saving the Keras model itself would store each of them twice."""
    holder = tf.Module()
    holder.weights = [variable.value for variable in model.variables]
    return holder


def _answer(logits: tf.Tensor) -> Answer:
    return {"classes": tf.argmax(logits, -1, tf.int32), "probabilities": tf.nn.softmax(logits)}


def _require_tile(images: tf.Tensor, config: Config) -> None:
    """Checks in the graph, because servers do not hold a request to a signature's shape."""
    if tile := config.task == "segmentation" and config.data.tile_size:
        message = (
            f"This model was trained on tiles and takes {tile}x{tile} pixels only. "
            "Cut the image, or use nlnet predict."
        )
        tf.debugging.Assert(tf.reduce_all(tf.shape(images)[1:3] == tile), [message])


def _each(function: Callable, files: tf.Tensor, side: int | None, channels: int) -> tf.Tensor:
    image = tf.TensorSpec((side, side, channels), tf.uint8)
    return tf.map_fn(function, files, parallel_iterations=16, fn_output_signature=image)


def _decode(file: tf.Tensor, channels: int) -> tf.Tensor:
    """As near to `read_image` as TensorFlow's own decoders come."""

    def jpeg() -> tf.Tensor:
        return tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE")

    def png() -> tf.Tensor:
        color, alpha = tf.split(tf.cast(tf.io.decode_png(file, 4), tf.float32), [3, 1], axis=-1)
        return to_bytes(255 + (color - 255) * (alpha / 255))  # over white

    def other() -> tf.Tensor:
        return tf.io.decode_image(file, 3, expand_animations=False)

    is_png = tf.strings.substr(file, 0, 4) == b"\x89PNG"
    image = tf.case([(tf.io.is_jpeg(file), jpeg), (is_png, png)], other)
    if channels == 1:
        image = to_bytes(tf.image.rgb_to_grayscale(tf.cast(image, tf.float32)))
    return tf.ensure_shape(image, (None, None, channels))


def _resize_by_products(images: tf.Tensor, size: int) -> tf.Tensor:
    """The evaluation's antialiased resize of a square, for which LiteRT has no operation."""
    side = images.shape[1]
    if side == size:
        return images
    with tf.init_scope():  # The resize is linear, so the identity's image is its matrix.
        matrix = tf.image.resize(tf.eye(side)[..., None], (side, size), antialias=True)[..., 0]
    pixels = tf.cast(images, tf.float32)
    rows = tf.tensordot(pixels, matrix, [[1], [0]])  # [N, W, C, size]
    return to_bytes(tf.transpose(tf.tensordot(rows, matrix, [[1], [0]]), (0, 2, 3, 1)))
