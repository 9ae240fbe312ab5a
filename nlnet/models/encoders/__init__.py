"""Encoders: each takes normalised pixels to a feature pyramid."""

from nlnet.ops.types import Tensor

# Feature maps from fine to coarse. The one at key k has a stride of 2**k pixels.
Pyramid = dict[int, Tensor]
