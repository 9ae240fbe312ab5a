"""Avoids a crash in oneDNN, which TensorFlow uses on x86 CPUs.

Its strided 1×1 convolutions, transposed ones too, corrupt the heap when the finer map has fewer
channels than a vector register holds. The forms here give the same results.
"""

import functools

import keras
from keras import ops
from keras.layers import Conv2D, Conv2DTranspose

from nlnet.models.structure import all_layers
from nlnet.ops.types import Tensor

_VECTOR_CHANNELS = 16  # with AVX-512


def avoid_strided_pointwise(model: keras.Model) -> None:
    """Changes how the model's narrow strided 1×1 convolutions run, but not how they are saved."""
    for layer in all_layers(model):
        if not isinstance(layer, Conv2D | Conv2DTranspose) or not layer.built:
            continue
        height, width, channels, _ = layer.kernel.shape
        is_narrow = channels < _VECTOR_CHANNELS and layer.data_format == "channels_last"
        if not (is_narrow and height == width == 1 and max(layer.strides) > 1):
            continue
        if getattr(type(layer), "convolution_op", None) is Conv2D.convolution_op:
            vars(layer)["convolution_op"] = functools.partial(_subsample_first, layer.strides)
        elif type(layer).call is Conv2DTranspose.call and layer.output_padding is None:
            vars(layer)["call"] = functools.partial(_transpose_with_padded_kernel, layer)


def _subsample_first(strides: tuple[int, int], x: Tensor, kernel: Tensor) -> Tensor:
    return ops.conv(x[:, :: strides[0], :: strides[1]], kernel, data_format="channels_last")


def _transpose_with_padded_kernel(layer: Conv2DTranspose, inputs: Tensor) -> Tensor:
    kernel = ops.pad(layer.kernel, [(0, stride - 1) for stride in (*layer.strides, 1, 1)])
    x = ops.conv_transpose(inputs, kernel, layer.strides, data_format="channels_last")
    return layer.activation(ops.add(x, layer.bias) if layer.use_bias else x)
