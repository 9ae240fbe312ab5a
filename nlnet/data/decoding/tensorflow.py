"""Decodes image files inside a TensorFlow graph, with no Python and no XLA."""

import tensorflow as tf

from nlnet.data.preprocess import round_to_uint8


def decode(content: tf.Tensor, channels: int) -> tf.Tensor:
    """uint8 [height, width, channels] from the bytes of one file."""

    def jpeg() -> tf.Tensor:
        return tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")

    def png() -> tf.Tensor:
        color, alpha = tf.split(tf.cast(tf.io.decode_png(content, 4), tf.float32), [3, 1], axis=-1)
        return round_to_uint8(255 + (color - 255) * (alpha / 255))  # over white

    image = tf.cond(tf.io.is_jpeg(content), jpeg, png)
    if channels == 1:
        image = round_to_uint8(tf.image.rgb_to_grayscale(tf.cast(image, tf.float32)))
    return tf.ensure_shape(image, (None, None, channels))
