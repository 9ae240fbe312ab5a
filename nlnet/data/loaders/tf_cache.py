"""The counterpart of `caching.Cache` inside tf.data, with no Python to queue for."""

from collections.abc import Callable

import tensorflow as tf

from nlnet.data.loaders.cache import BYTES_PER_ENTRY


class GraphCache:
    """Keeps uint8 images by their file's content until it is full.

    Each thread may add one image past the limit, because the room is read and taken in two steps.
    """

    def __init__(self, gigabytes: float) -> None:
        with tf.device("CPU"):
            # Optionals hold a tensor of any shape by reference, so nothing is copied.
            self._images = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.variant, tf.raw_ops.OptionalNone(), experimental_is_anonymous=True
            )
            self._room = tf.Variable(int(gigabytes * 1e9), trainable=False, dtype=tf.int64)

    def use(
        self,
        content: tf.Tensor,
        make: Callable[[], tf.Tensor],
        finish: Callable[[tf.Tensor], tf.Tensor],
        when_full: Callable[[], tf.Tensor],
    ) -> tf.Tensor:
        """`finish` of the kept image, which `make` gives the first time; or else `when_full`."""
        key = tf.strings.to_hash_bucket_fast(content, 2**63 - 1)
        entry = self._images.lookup(key)
        is_kept = tf.raw_ops.OptionalHasValue(optional=entry)

        def keep() -> tf.Tensor:
            image = make()
            self._room.assign_sub(tf.size(image, tf.int64) + BYTES_PER_ENTRY, use_locking=True)
            self._images.insert(key, tf.raw_ops.OptionalFromValue(components=[image]))
            return image

        def kept() -> tf.Tensor:
            return tf.raw_ops.OptionalGetValue(
                optional=entry, output_types=[tf.uint8], output_shapes=[[None, None, None]]
            )[0]

        return tf.cond(
            is_kept | (self._room > 0), lambda: finish(tf.cond(is_kept, kept, keep)), when_full
        )
