"""Names for what Keras passes to a layer or an operation."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # symbolic, or of whichever backend Keras runs on
Shape: TypeAlias = tuple[Any, ...]  # None for a size that is not known yet
