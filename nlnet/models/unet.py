"""TSC-Net and its baselines (Bruton and Wang, 2022): one encoder, and a decoder for each skip."""

import keras

from nlnet.config import Config
from nlnet.layers import (
    BatchNorm,
    ChannelPReLU,
    CoordChannels,
    CropLike,
    MaxPool,
    NormalizePixels,
    PadToMultiple,
    ScaledNormal,
    TranslatedSkip,
    TranslatedSkipConv,
    UpConv,
)
from nlnet.models.context import local_context, with_context
from nlnet.ops.types import Tensor


def build_unet(settings: Config, num_classes: int, channels: int) -> keras.Model:
    images = keras.Input((None, None, channels), name="images")
    x = NormalizePixels()(images)
    if settings.coordinates:
        x = CoordChannels()(x)
    skips = _encoder(PadToMultiple(2 ** (settings.depth - 1))(x), settings)
    decoder = _concatenating_decoder if settings.skip == "concat" else _adding_decoder
    logits = CropLike(dtype="float32")([decoder(skips, settings, num_classes), images])
    return keras.Model(images, logits, name=settings.name)


def _encoder(x: Tensor, settings: Config) -> dict[int, Tensor]:
    """The map at each level. As in the paper, level 1 is the bottleneck."""
    skips: dict[int, Tensor] = {}
    for level in range(settings.depth, 0, -1):
        if skips:
            x = _downsample(x, settings, f"down{level}")
        x = skips[level] = _block(x, settings.width << len(skips), settings, f"encoder{level}")
    return skips


def _concatenating_decoder(skips: dict[int, Tensor], settings: Config, num_classes: int) -> Tensor:
    """U-Net's: each skip joins after the transposed convolution."""
    x = skips[1]
    for level in range(2, settings.depth + 1):
        filters = skips[level].shape[-1]
        x = keras.layers.Concatenate()([UpConv(filters, name=f"up{level}")(x), skips[level]])
        x = _block(x, filters, settings, f"decoder{level}")
    return _conv(num_classes, 1, "classifier")(x)


def _adding_decoder(skips: dict[int, Tensor], settings: Config, num_classes: int) -> Tensor:
    """TSC-Net's and B-Net's: each skip joins before it, also at the bottleneck."""
    x = skips[1]
    for level in range(2, settings.depth + 1):
        filters = x.shape[-1]
        x = UpConv(filters, name=f"up{level}")(_join(x, skips[level - 1], settings, level - 1))
        x = _activation(x, settings, f"up{level}_prelu")
        x = _block(x, filters // 2, settings, f"decoder{level}")
    last = settings.depth
    if settings.skip == "translated":
        return TranslatedSkipConv(
            num_classes, last, depth=last, diagonal=settings.diagonal, name="classifier"
        )([x, skips[last]])
    return _conv(num_classes, 1, "classifier")(_join(x, skips[last], settings, last))


def _join(x: Tensor, skip: Tensor, settings: Config, level: int) -> Tensor:
    if settings.skip == "translated":
        return TranslatedSkip(level, settings.depth, settings.diagonal)([x, skip])
    return keras.layers.Concatenate()([keras.layers.Add()([x, skip]), skip])


def _block(x: Tensor, filters: int, settings: Config, name: str) -> Tensor:
    normalized = settings.normalization == "batch"
    context = local_context(x, settings) if settings.nlconv else None
    for number in (1, 2):
        convolution = _conv(
            filters,
            3,
            f"{name}_conv{number}",
            dilation_rate=settings.dilation,
            use_bias=not normalized,
        )
        x = with_context(convolution, x, context if number == 1 else None)
        if normalized:
            x = BatchNorm(name=f"{name}_norm{number}")(x)
        x = _activation(x, settings, f"{name}_prelu{number}")
    return x


def _downsample(x: Tensor, settings: Config, name: str) -> Tensor:
    if settings.downsampling == "conv":
        x = _conv(x.shape[-1], 2, name, strides=2)(x)
    else:
        x = MaxPool(2)(x)
        if settings.activation == "relu":  # a maximum of ReLUs needs no other
            return x
    return _activation(x, settings, f"{name}_prelu")


def _activation(x: Tensor, settings: Config, name: str) -> Tensor:
    return ChannelPReLU(name=name)(x) if settings.activation == "prelu" else keras.layers.ReLU()(x)


def _conv(filters: int, side: int, name: str, **options: int) -> keras.layers.Conv2D:
    glorot = ScaledNormal("glorot")
    return keras.layers.Conv2D(
        filters, side, padding="same", kernel_initializer=glorot, name=name, **options
    )
