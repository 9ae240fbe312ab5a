"""From an encoded image to its training crop, inside tf.data."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nlnet.data.decoding.tensorflow import decode_jpeg_crop
from nlnet.data.loaders.tf_cache import GraphCache
from nlnet.data.preprocess import Box, Preprocess

Decode = Callable[[], tf.Tensor]


def smart_cond(condition: Any, if_true: Decode, if_false: Decode) -> tf.Tensor:
    """tf.cond, unless the condition is known when the graph is built."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return tf.cond(condition, if_true, if_false)


class Cropper:
    """Gives the same pixels whether an image is cropped in its file or in the cache.

    JPEGs are never decoded at a reduced scale, which filters fine grain unlike evaluation does.
    """

    def __init__(self, preprocess: Preprocess, cache_gb: float) -> None:
        self._preprocess = preprocess
        self._cache = GraphCache(cache_gb) if cache_gb else None

    def __call__(
        self, content: tf.Tensor, is_ordinary: Callable[[], Any], decode: Decode, noise: tf.Tensor
    ) -> tf.Tensor:
        """Crops and resizes one file. Of an ordinary JPEG, only the crop is decoded.

        `decode` gives the whole image. It and `is_ordinary` do not run for a cached image.
        """
        preprocess = self._preprocess

        def box(height: Any, width: Any) -> Box:
            return preprocess.training_box(height, width, noise, tf)

        def crop(image: tf.Tensor) -> tf.Tensor:
            return box(tf.shape(image)[0], tf.shape(image)[1]).crop(image)

        def uncached() -> tf.Tensor:
            pixels = smart_cond(
                is_ordinary(), lambda: decode_jpeg_crop(content, box), lambda: crop(decode())
            )
            return preprocess.resize_training_tensor(pixels)

        def from_cached(image: tf.Tensor) -> tf.Tensor:
            return preprocess.resize_training_tensor(crop(image))

        if self._cache is None:
            return uncached()
        if preprocess.crops_at_random:
            return self._cache.get(content, decode, from_cached, uncached)
        return self._cache.get(content, uncached, tf.identity, uncached)
