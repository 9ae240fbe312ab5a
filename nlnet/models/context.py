"""NLConv as the networks use it: one statistic of a map, mixed into each convolution beside it."""

import keras

from nlnet.config import Config
from nlnet.layers import LocalStatistic
from nlnet.ops.types import Tensor

MIXER_SUFFIX = "_nlconv"


def local_context(x: Tensor, settings: Config, strides: int = 1) -> Tensor:
    return LocalStatistic(settings.statistic, settings.window, settings.mean, strides)(x)


def with_context(
    convolution: keras.layers.Conv2D, x: Tensor, context: Tensor | None, context_stride: int = 1
) -> Tensor:
    """The convolution of x, plus a 1×1 convolution of its statistic where there is one."""
    if context is None:
        return convolution(x)
    initializer = convolution.kernel_initializer
    mixer = keras.layers.Conv2D(
        convolution.filters,
        1,
        convolution.strides[0] // context_stride,
        use_bias=False,
        kernel_initializer=initializer.clone(),  # the same rule with another seed
        name=convolution.name + MIXER_SUFFIX,
    )
    return keras.layers.Add()([convolution(x), mixer(context)])
