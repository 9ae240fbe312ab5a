"""Named streams of random numbers inside the step, drawn from the batch's noise.

Each random choice names its own stream, so adding one changes no other's numbers.
"""

import zlib

import numpy as np
from keras import ops

from nlnet.ops.types import Tensor

# These read their columns of the noise directly, as stored runs expect. Any other name is hashed.
_FIRST_COLUMN = {"flip": 0, "padded_crop": 1, "color_jitter": 1, "mix": 3, "zoom": 4}
_BITS = 24  # the noise's resolution, which float32 holds exactly


def uniform(noise: Tensor, stream: str, count: int) -> Tensor:
    """float32 [examples, count] in [0, 1), a function of each example's own row of noise."""
    if (first := _FIRST_COLUMN.get(stream)) is not None:
        return noise[:, first : first + count]
    return ops.cast(integers(noise, stream, count), "float32") / 2**_BITS


def integers(noise: Tensor, stream: str, count: int) -> Tensor:
    """int32 [examples, count], each below 2**24."""
    keys = np.array([zlib.crc32(f"{stream}/{n}".encode()) for n in range(count)], np.uint32)
    bits = ops.cast(noise[:, -2:] * 2**_BITS, "uint32")
    hashed = _hash(ops.bitwise_xor(_hash(ops.bitwise_xor(bits[:, :1], keys)), bits[:, 1:]))
    return ops.cast(ops.right_shift(hashed, np.uint32(32 - _BITS)), "int32")


def _hash(x: Tensor) -> Tensor:
    for shift, factor in (16, 0x21F0AAAD), (15, 0x735A2D97):
        x = ops.bitwise_xor(x, ops.right_shift(x, np.uint32(shift))) * np.uint32(factor)
    return x
