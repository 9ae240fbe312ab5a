"""Weight initialisation."""

import math
import random
from typing import Any

import keras
import numpy as np

from nlnet.ops.types import Shape, Tensor


@keras.saving.register_keras_serializable("nlnet")
class ScaledNormal(keras.Initializer):
    """Normal weights, with a given standard deviation or that of the "he" or "glorot" rule.

    NumPy draws them, so that a seed gives the same network on every backend and device, and no
    random kernel is compiled for each shape.
    """

    def __init__(self, deviation: str | float) -> None:
        self.deviation = deviation
        self.seed = random.getrandbits(32)  # Keras's own source, fixed by set_random_seed

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        *window, inputs, outputs = shape
        fans = {"he": inputs, "glorot": inputs + outputs}
        deviation = self.deviation
        if isinstance(deviation, str):
            deviation = math.sqrt(2 / (math.prod(window) * fans[deviation]))
        values = np.random.default_rng(self.seed).standard_normal(shape, np.float32)
        return keras.ops.convert_to_tensor(values * deviation, dtype)

    def get_config(self) -> dict[str, Any]:
        return {"deviation": self.deviation}
