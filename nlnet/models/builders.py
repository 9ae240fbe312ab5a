"""Networks from a config or from keyword arguments.

The keyword arguments are the config's `model` fields, with the same defaults and checks.
"""

import os
from typing import Any

import keras

from nlnet.config import Config, from_values
from nlnet.config.fields import FIELDS, RESNETS, UNETS
from nlnet.config.presets import PRESETS
from nlnet.errors import UserError
from nlnet.layers import CoordChannels, CropLike, NormalizePixels, PadToMultiple
from nlnet.models.decoders import decode
from nlnet.models.encoders.plain import plain_encoder
from nlnet.models.encoders.resnet import resnet_encoder
from nlnet.models.heads import classification_head
from nlnet.models.pretrained import (
    FIRST_PROJECTION,
    assign_weights,
    freeze_backbone,
    has_first_projection,
    read_weights,
)
from nlnet.models.strided import avoid_strided_pointwise


def resnet(
    depth: int,
    num_classes: int = 1000,
    nlconv: bool = False,
    nlpool: bool = False,
    weights: str | os.PathLike[str] | None = None,
    *,
    include_top: bool = True,
    channels: int = 3,
    **settings: Any,
) -> keras.Model:
    """Builds a ResNet v1.5, with or without non-linear context.

    Args:
        depth: 18, 34, 50 or 101.
        num_classes: The number of logits.
        nlconv: Adds NLConv beside the first convolution of each block.
        nlpool: Adds NLPool beside the head's global average pool.
        weights: A Hugging Face id, a safetensors file in timm's layout or a run directory.
        include_top: If False, the model has no head and gives the last stage's feature map.
        channels: The images' channels.
        **settings: Any other `model` field of the config, such as `width` or `window`.

    Returns:
        A functional model from pixels [N, H, W, channels] in 0–255 to logits [N, num_classes].
        Its `pyramid_outputs` maps "P2" to "P5" to the stages' outputs; "Pk" has a stride of 2**k.

    Example:
        >>> backbone = resnet(18, nlconv=True, include_top=False)
        >>> features = keras.Model(backbone.input, backbone.pyramid_outputs)
    """
    settings |= {"nlconv": nlconv, "nlpool": nlpool, "weights": os.fspath(weights or "")}
    checked = _settings(f"resnet{depth}", RESNETS, settings)
    return _build_resnet(checked, num_classes if include_top else None, channels, pretrained=True)


def tsc_net(num_classes: int, channels: int = 3, **settings: Any) -> keras.Model:
    """Builds TSC-Net, a U-shaped network with translated skip connections.

    Args:
        num_classes: The number of logits for each pixel.
        channels: The images' channels.
        **settings: Any other `model` field of the config, such as `width` or `depth`.

    Returns:
        A functional model from pixels [N, H, W, channels] in 0–255 to logits
        [N, H, W, num_classes].

    Example:
        >>> model = tsc_net(num_classes=3, channels=1, depth=4)
    """
    return build_model(_settings("tsc_net", UNETS, settings), num_classes, channels)


def unet(num_classes: int, dilation: int = 1, channels: int = 3, **settings: Any) -> keras.Model:
    """Builds U-Net.

    Args:
        num_classes: The number of logits for each pixel.
        dilation: The dilation rate of every 3×3 convolution.
        channels: The images' channels.
        **settings: Any other `model` field of the config.

    Returns:
        A functional model with the inputs and outputs of `tsc_net`.

    Example:
        >>> model = unet(num_classes=21, dilation=2)
    """
    settings |= {"dilation": dilation}
    return build_model(_settings("unet", UNETS, settings), num_classes, channels)


def bnet(num_classes: int, channels: int = 3, **settings: Any) -> keras.Model:
    """Builds B-Net, a small V-Net.

    Args:
        num_classes: The number of logits for each pixel.
        channels: The images' channels.
        **settings: Any other `model` field of the config.

    Returns:
        A functional model with the inputs and outputs of `tsc_net`.

    Example:
        >>> model = bnet(num_classes=2, width=16)
    """
    return build_model(_settings("bnet", UNETS, settings), num_classes, channels)


def resolve(settings: Config) -> dict[str, Any]:
    """A value for each field of `config.model` that is None. It may look at `model.weights`."""
    if settings.name not in RESNETS:
        preset = PRESETS[settings.name]
        return {field: value for field, value in preset.items() if settings[field] is None}
    if settings.first_projection is not None:
        return {}
    has_projection = not settings.weights or has_first_projection(settings.weights)
    return {"first_projection": has_projection}


def build_model(
    settings: Config, num_classes: int, channels: int = 3, pretrained: bool = True
) -> keras.Model:
    """Builds the network that a config describes.

    Args:
        settings: The config's `model` section.
        num_classes: The number of logits.
        channels: The images' channels.
        pretrained: If False, `model.weights` is not read and need not exist.

    Returns:
        A functional model from pixels in 0–255 to float32 logits.

    Example:
        >>> model = build_model(config.model, num_classes=10)
    """
    if settings.name in RESNETS:
        return _build_resnet(settings, num_classes, channels, pretrained)
    return _build_unet(Config(settings.to_dict() | resolve(settings)), num_classes, channels)


def _settings(name: str, family: tuple[str, ...], values: dict[str, Any]) -> Config:
    """A checked `model` section, from the table of fields that has this family of networks."""
    table = next(key for key, fields in FIELDS.items() if fields["model.name"].default in family)
    values = {f"model.{field}": value for field, value in (values | {"name": name}).items()}
    return from_values(table, values).model


def _build_resnet(
    settings: Config, num_classes: int | None, channels: int, pretrained: bool
) -> keras.Model:
    if settings.freeze_backbone and not settings.weights:
        raise UserError("model.freeze_backbone would keep random weights. Set model.weights too.")
    arrays = read_weights(settings.weights) if settings.weights and pretrained else None
    if settings.first_projection is None:
        has_projection = not settings.weights or FIRST_PROJECTION in (arrays or {})
        settings = Config(settings.to_dict() | {"first_projection": has_projection})

    images = keras.Input((None, None, channels), name="images")
    pyramid = resnet_encoder(NormalizePixels()(images), settings)
    outputs = pyramid[max(pyramid)]
    if num_classes is not None:
        outputs = classification_head(outputs, settings, num_classes)
    model = keras.Model(images, outputs, name=settings.name)
    avoid_strided_pointwise(model)
    # Set directly, so that it stays a plain dict: Keras would wrap it to track variables.
    vars(model)["pyramid_outputs"] = {f"P{level}": x for level, x in pyramid.items()}

    if arrays is not None:
        assign_weights(model, arrays, settings.weights)
    if settings.freeze_backbone:
        freeze_backbone(model)
    return model


def _build_unet(settings: Config, num_classes: int, channels: int) -> keras.Model:
    images = keras.Input((None, None, channels), name="images")
    x = NormalizePixels()(images)
    if settings.coordinates:
        x = CoordChannels()(x)
    pyramid = plain_encoder(PadToMultiple(2 ** (settings.depth - 1))(x), settings)
    logits = CropLike(dtype="float32")([decode(pyramid, settings, num_classes), images])
    return keras.Model(images, logits, name=settings.name)
