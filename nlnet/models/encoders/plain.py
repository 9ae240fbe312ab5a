"""The encoder of U-Net, B-Net and TSC-Net: two convolutions at each level."""

from nlnet.config import Config
from nlnet.layers import MaxPool
from nlnet.models.blocks import activation, double_conv, glorot_conv
from nlnet.models.encoders import Pyramid
from nlnet.ops.types import Tensor


def plain_encoder(x: Tensor, settings: Config) -> Pyramid:
    """The output of each level. Each has half the size and twice the channels of the last."""
    pyramid = {}
    for halvings in range(settings.depth):
        level = settings.depth - halvings  # as the paper numbers them
        if halvings:
            x = _downsample(x, settings, f"down{level}")
        x = double_conv(x, settings.width * 2**halvings, settings, f"encoder{level}")
        pyramid[halvings] = x
    return pyramid


def _downsample(x: Tensor, settings: Config, name: str) -> Tensor:
    if settings.downsampling == "conv":
        x = glorot_conv(x.shape[-1], 2, name, strides=2)(x)
    else:
        x = MaxPool(2)(x)
        if settings.activation == "relu":  # the maximum of ReLU outputs is not negative
            return x
    return activation(x, settings, f"{name}_prelu")
