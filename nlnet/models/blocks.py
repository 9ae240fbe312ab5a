"""Pieces that the encoders and decoders share."""

import keras

from nlnet.config import Config
from nlnet.layers import BatchNorm, ChannelPReLU, LocalStatistic, ScaledNormal
from nlnet.ops.types import Tensor

NLCONV_SUFFIX = "_nlconv"


def local_context(x: Tensor, settings: Config, strides: int = 1) -> Tensor:
    """NLConv's statistic. It is the costly part, so all convolutions of one map share it."""
    return LocalStatistic(settings.statistic, settings.window, settings.mean, strides)(x)


def with_context(
    convolution: keras.layers.Conv2D, x: Tensor, context: Tensor | None, context_stride: int = 1
) -> Tensor:
    """The convolution of x, plus a 1×1 convolution of its statistic where there is one."""
    if context is None:
        return convolution(x)
    initializer = convolution.kernel_initializer
    nlconv = keras.layers.Conv2D(
        convolution.filters,
        1,
        convolution.strides[0] // context_stride,
        use_bias=False,
        kernel_initializer=initializer.clone(),  # the same rule with another seed
        name=convolution.name + NLCONV_SUFFIX,
    )
    return keras.layers.Add()([convolution(x), nlconv(context)])


def double_conv(x: Tensor, filters: int, settings: Config, name: str) -> Tensor:
    """U-Net's block of two 3×3 convolutions."""
    normalized = settings.normalization == "batch"
    context = local_context(x, settings) if settings.nlconv else None
    for number in (1, 2):
        convolution = glorot_conv(
            filters,
            3,
            f"{name}_conv{number}",
            dilation_rate=settings.dilation,
            use_bias=not normalized,
        )
        x = with_context(convolution, x, context if number == 1 else None)
        if normalized:
            x = BatchNorm(name=f"{name}_norm{number}")(x)
        x = activation(x, settings, f"{name}_prelu{number}")
    return x


def activation(x: Tensor, settings: Config, name: str) -> Tensor:
    return ChannelPReLU(name=name)(x) if settings.activation == "prelu" else keras.layers.ReLU()(x)


def glorot_conv(filters: int, kernel_size: int, name: str, **options: int) -> keras.layers.Conv2D:
    glorot = ScaledNormal("glorot")
    return keras.layers.Conv2D(
        filters, kernel_size, padding="same", kernel_initializer=glorot, name=name, **options
    )
