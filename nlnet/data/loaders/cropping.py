"""From an encoded image to its training view, decoding as little as can be."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nlnet.config import Config
from nlnet.data.loaders.tf_cache import GraphCache
from nlnet.data.views import to_bytes
from nlnet.data.windows import Window, crops_at_random, fixed_window, random_window, smallest_side

_RATIOS = (1, 2, 4, 8)  # the scales at which JPEG's blocks can be decoded
_EXACT = "INTEGER_ACCURATE"  # gives Pillow's pixels; TensorFlow's default does not
_MARGIN = 2  # Colour is interpolated across columns, so those at a crop's edge would differ.
_ALIASING = 3  # how far plain bilinear interpolation may shrink a crop

Decode = Callable[[], tf.Tensor]


def decode_jpeg(content: tf.Tensor, ratio: int = 1) -> tf.Tensor:
    return tf.io.decode_jpeg(content, 3, ratio=ratio, dct_method=_EXACT)


def either(condition: Any, if_true: Decode, if_false: Decode) -> tf.Tensor:
    """tf.cond, unless the condition is known when the graph is built."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return tf.cond(condition, if_true, if_false)


class Cropper:
    """Gives the same pixels whether an image is cropped in its file or in the cache."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._cache = GraphCache(config.data.cache_gb) if config.data.cache_gb else None

    def view(self, content: tf.Tensor, is_jpeg: Any, decode: Decode, noise: tf.Tensor) -> tf.Tensor:
        """`decode` gives the whole image where `content` is no ordinary JPEG."""

        def cut(image: tf.Tensor) -> tf.Tensor:
            shape = tf.shape(image)
            return self._window(shape[0], shape[1], noise).of(image)

        def uncached() -> tf.Tensor:
            part = either(is_jpeg, lambda: self._jpeg_part(content, noise), lambda: cut(decode()))
            return self._resized(part)

        if self._cache is None:
            return uncached()
        if not crops_at_random(self._config):
            return self._cache.use(content, uncached, tf.identity, uncached)
        whole = functools.partial(either, is_jpeg, lambda: self._whole_jpeg(content), decode)
        return self._cache.use(content, whole, lambda image: self._resized(cut(image)), uncached)

    def ratio(self, shape: tf.Tensor) -> tf.Tensor:
        """How many times smaller a JPEG of this height and width may be decoded."""
        return tf.gather(_RATIOS, self._scale(shape))

    def _window(self, height: tf.Tensor, width: tf.Tensor, noise: tf.Tensor) -> Window:
        if crops_at_random(self._config):
            return random_window(height, width, noise, self._config, tf)
        return fixed_window(height, width, self._config, tf)

    def _scale(self, shape: tf.Tensor) -> tf.Tensor:
        """The place in _RATIOS of the coarsest at which no crop of this image is enlarged."""
        side = smallest_side(shape[0], shape[1], self._config, tf)
        # A fixed view should match evaluation's, so rounding must not move it by a whole pixel.
        least = self._config.data.image_size * (1 if crops_at_random(self._config) else 2)
        needed = [ratio * least for ratio in _RATIOS[1:]]
        return tf.reduce_sum(tf.cast(side >= needed, tf.int32))

    def _whole_jpeg(self, content: tf.Tensor) -> tf.Tensor:
        decoders = [functools.partial(decode_jpeg, content, ratio) for ratio in _RATIOS]
        return tf.switch_case(self._scale(tf.io.extract_jpeg_shape(content)), decoders)

    def _jpeg_part(self, content: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        shape = tf.io.extract_jpeg_shape(content)
        scale = self._scale(shape)
        shape = -(-shape // tf.gather(_RATIOS, scale))
        top, left, height, width = self._window(shape[0], shape[1], noise)
        start, end = tf.maximum(left - _MARGIN, 0), tf.minimum(left + width + _MARGIN, shape[1])
        box = tf.stack([top, start, height, end - start])
        crop = functools.partial(tf.io.decode_and_crop_jpeg, content, box, 3, dct_method=_EXACT)
        part = tf.switch_case(scale, [functools.partial(crop, ratio=ratio) for ratio in _RATIOS])
        return Window(0, left - start, height, width).of(part)

    def _resized(self, part: tf.Tensor) -> tf.Tensor:
        """Antialiasing takes five times as long, so a random crop has it only to shrink far."""
        size = self._config.data.image_size
        return to_bytes(
            either(
                not crops_at_random(self._config)
                or tf.reduce_max(tf.shape(part)[:2]) > _ALIASING * size,
                lambda: tf.image.resize(part, (size, size), antialias=True),
                # Only from floats does this use vector instructions.
                lambda: tf.image.resize(tf.cast(part, tf.float32), (size, size)),
            )
        )
