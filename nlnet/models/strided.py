"""Avoids a crash in oneDNN, which TensorFlow uses on x86 CPUs.

Its kernel gradient of a strided 1×1 convolution corrupts the heap when the input has fewer
channels than a vector register holds. Subsampling first gives the same result.
"""

import functools

import keras

from nlnet.models.structure import all_layers
from nlnet.ops.types import Tensor

_VECTOR_CHANNELS = 16  # with AVX-512


def subsample_before_pointwise(model: keras.Model) -> None:
    """Changes how the model's narrow strided 1×1 convolutions run, but not how they are saved."""
    for layer in all_layers(model):
        if type(layer) is not keras.layers.Conv2D or not layer.built:
            continue
        height, width, channels, _ = layer.kernel.shape
        is_narrow = channels < _VECTOR_CHANNELS and layer.data_format == "channels_last"
        if is_narrow and height == width == 1 and max(layer.strides) > 1:
            vars(layer)["convolution_op"] = functools.partial(_convolve, layer.strides)


def _convolve(strides: tuple[int, int], x: Tensor, kernel: Tensor) -> Tensor:
    return keras.ops.conv(x[:, :: strides[0], :: strides[1]], kernel, data_format="channels_last")
