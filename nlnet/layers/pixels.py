"""Input layers: pixel normalisation and coordinate channels."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nlnet.ops.types import Shape, Tensor

IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)


@keras.saving.register_keras_serializable("nlnet")
class NormalizePixels(keras.Layer):
    """Standardises pixels of 0–255 in float32, by ImageNet's statistics.

    Unless there are three channels, each takes the average of those for red, green and blue.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})

    def call(self, pixels: Tensor) -> Tensor:
        mean, deviation = IMAGENET_MEAN, IMAGENET_STD
        if pixels.shape[-1] != 3:
            mean, deviation = mean.mean(keepdims=True), deviation.mean(keepdims=True)
        return (ops.cast(pixels, "float32") - mean) * (1 / deviation)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@keras.saving.register_keras_serializable("nlnet")
class CoordChannels(keras.Layer):
    """Appends x/W and y/H to each pixel: [N, H, W, C] -> [N, H, W, C + 2]."""

    def call(self, x: Tensor) -> Tensor:
        x = ops.cast(x, self.compute_dtype)
        _, height, width, _ = ops.shape(x)
        plane = ops.zeros_like(x[..., :1])
        across = plane + self._ramp(width)[:, None]
        down = plane + self._ramp(height)[:, None, None]
        return ops.concatenate([x, across, down], axis=-1)

    def _ramp(self, size: Tensor) -> Tensor:
        steps = ops.cast(ops.arange(size), "float32")  # bfloat16 cannot count past 256
        return ops.cast(steps / ops.cast(size, "float32"), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], input_shape[-1] + 2)
