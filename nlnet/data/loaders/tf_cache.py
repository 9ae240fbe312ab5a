"""The counterpart of `cache.Cache` inside tf.data, which needs no Python."""

from collections.abc import Callable

import tensorflow as tf

from nlnet.data.loaders.cache import BYTES_PER_ENTRY


class GraphCache:
    """Keeps uint8 images by their file's content until it is full.

    Each thread may add one image past the limit, since space is checked and taken in two steps.
    """

    def __init__(self, gigabytes: float) -> None:
        with tf.device("CPU"):
            # Optionals hold a tensor of any shape by reference, so nothing is copied.
            self._images = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.variant, tf.raw_ops.OptionalNone(), experimental_is_anonymous=True
            )
            self._free_bytes = tf.Variable(int(gigabytes * 1e9), trainable=False, dtype=tf.int64)

    def get(
        self,
        content: tf.Tensor,
        decode: Callable[[], tf.Tensor],
        transform: Callable[[tf.Tensor], tf.Tensor],
        uncached: Callable[[], tf.Tensor],
    ) -> tf.Tensor:
        """Returns transform(cached image), decoding on a miss. If it is full, calls uncached."""
        key = tf.strings.to_hash_bucket_fast(content, 2**63 - 1)
        entry = self._images.lookup(key)
        is_cached = tf.raw_ops.OptionalHasValue(optional=entry)

        def insert() -> tf.Tensor:
            image = decode()
            self._free_bytes.assign_sub(
                tf.size(image, tf.int64) + BYTES_PER_ENTRY, use_locking=True
            )
            self._images.insert(key, tf.raw_ops.OptionalFromValue(components=[image]))
            return image

        def cached() -> tf.Tensor:
            return tf.raw_ops.OptionalGetValue(
                optional=entry, output_types=[tf.uint8], output_shapes=[[None, None, None]]
            )[0]

        return tf.cond(
            is_cached | (self._free_bytes > 0),
            lambda: transform(tf.cond(is_cached, cached, insert)),
            uncached,
        )
