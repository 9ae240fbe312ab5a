"""ResNet v1.5 with non-linear context (Covell, Marwood and Baluja, 2022)."""

import keras

from nlnet.config import Config
from nlnet.layers import (
    BatchNorm,
    BottleneckEnd,
    GlobalNLPool,
    MaxPool,
    NormalizePixels,
    ScaledNormal,
    UpperHalfPool,
)
from nlnet.models.context import local_context, with_context
from nlnet.ops.types import Tensor

# A main path's convolutions, as (side, output channels over the stage's width, takes the stride).
BASIC = ((3, 1, True), (3, 1, False))
BOTTLENECK = ((1, 1, False), (3, 1, True), (1, 4, False))
# The main path, and the blocks of each stage.
LAYOUTS = {
    "resnet18": (BASIC, (2, 2, 2, 2)),
    "resnet34": (BASIC, (3, 4, 6, 3)),
    "resnet50": (BOTTLENECK, (3, 4, 6, 3)),
    "resnet101": (BOTTLENECK, (3, 4, 23, 3)),
}
HEAD = "head"


def build_resnet(settings: Config, num_classes: int, channels: int) -> keras.Model:
    images = keras.Input((None, None, channels), name="images")
    x = _stem(NormalizePixels()(images), settings)
    _, stages = LAYOUTS[settings.name]
    for stage, blocks in enumerate(stages, start=1):
        for block in range(1, blocks + 1):
            x = _block(x, settings, stage, block)
    return keras.Model(images, _head(x, settings, num_classes), name=settings.name)


def _stem(x: Tensor, settings: Config) -> Tensor:
    side, stride = (7, 2) if settings.stem == "imagenet" else (3, 1)
    context = local_context(x, settings) if settings.nlconv_stem else None
    x = _conv(x, context, settings.width, side, stride, "stem_conv")
    x = keras.layers.ReLU()(BatchNorm(name="stem_norm")(x))
    if settings.stem == "imagenet":
        # After a ReLU, padding with zeros does not change a maximum.
        x = MaxPool(3)(keras.layers.ZeroPadding2D(1)(x))
    return x


def _block(x: Tensor, settings: Config, stage: int, block: int) -> Tensor:
    name = f"stage{stage}_block{block}"
    path, _ = LAYOUTS[settings.name]
    width = settings.width * 2 ** (stage - 1)
    stride = 2 if block == 1 and stage > 1 else 1
    projects = block == 1 and (stage > 1 or path is BOTTLENECK or settings.first_projection)

    sites = settings.nlconv_sites if settings.nlconv and stage in settings.nlconv_stages else ()
    on_main = ("projection" if projects else "identity") in sites
    on_shortcut = projects and "shortcut" in sites
    # Where both of its readers are strided, the statistic is needed at their pixels only.
    context_stride = stride if path is BASIC or not on_main else 1
    input_context = local_context(x, settings, context_stride) if on_main or on_shortcut else None

    shortcut = x
    if projects:
        context = input_context if on_shortcut else None
        filters = width * path[-1][1]
        shortcut = _conv(x, context, filters, 1, stride, f"{name}_shortcut_conv", context_stride)
        shortcut = BatchNorm(name=f"{name}_shortcut_norm")(shortcut)

    for number, (side, expansion, strided) in enumerate(path, start=1):
        last = number == len(path)
        norm = BatchNorm(zero_scale=last, name=f"{name}_norm{number}")
        layout = (width * expansion, side, stride if strided else 1, f"{name}_conv{number}")
        if on_main and number == 1:
            x = _conv(x, input_context, *layout, context_stride)
        elif on_main and settings.nlconv_convs == "all":
            x = _conv(x, local_context(x, settings), *layout)
        elif last and path is BOTTLENECK:
            convolution = _convolution(*layout)
            convolution.build(x.shape)
            norm.build(shortcut.shape)
            return BottleneckEnd(convolution, norm, name=f"{name}_end")([x, shortcut])
        else:
            x = _conv(x, None, *layout)
        x = keras.layers.ReLU()(keras.layers.Add()([norm(x), shortcut]) if last else norm(x))
    return x


def _conv(
    x: Tensor,
    context: Tensor | None,
    filters: int,
    side: int,
    stride: int,
    name: str,
    context_stride: int = 1,
) -> Tensor:
    convolution = _convolution(filters, side, stride, name)
    if convolution.padding == "valid":
        x = keras.layers.ZeroPadding2D(side // 2)(x)
    return with_context(convolution, x, context, context_stride)


def _convolution(filters: int, side: int, stride: int, name: str) -> keras.layers.Conv2D:
    # With a stride, "same" would pad one side more, and PyTorch's weights not fit.
    padding = "valid" if stride > 1 and side > 1 else "same"
    he = ScaledNormal("he")
    return keras.layers.Conv2D(
        filters, side, stride, padding, use_bias=False, kernel_initializer=he, name=name
    )


def _head(x: Tensor, settings: Config, num_classes: int) -> Tensor:
    pools = {HEAD: keras.layers.GlobalAveragePooling2D(dtype="float32")}
    if settings.nlpool:
        pools[f"{HEAD}_nlpool"] = GlobalNLPool(settings.nlpool_statistic, dtype="float32")
    if settings.linear_pools:  # with the global mean, this is as good as a pool over each half
        pools[f"{HEAD}_upper_half"] = UpperHalfPool(dtype="float32")
    logits = [
        keras.layers.Dense(
            num_classes,
            use_bias=name == HEAD,
            kernel_initializer=ScaledNormal(0.01),
            dtype="float32",
            name=name,
        )(pool(x))
        for name, pool in pools.items()
    ]
    return keras.layers.Add(dtype="float32")(logits) if len(logits) > 1 else logits[0]
