"""The values that a segmentation network's name gives to `model` fields left at None."""

_UNET = {
    "width": 32,
    "skip": "concat",
    "downsampling": "pool",
    "dilation": 1,
    "coordinates": False,
    "normalization": "none",
    "activation": "relu",
}
_NORMALIZED = _UNET | {"normalization": "batch", "activation": "prelu"}
PRESETS = {
    "unet": _UNET,
    "unet_dilation2": _UNET | {"dilation": 2},
    "unet_dilation3": _UNET | {"dilation": 3},
    "bnet": _NORMALIZED | {"skip": "add_concat", "downsampling": "conv"},
    "tsc_net": _NORMALIZED | {"width": 28, "skip": "translated", "coordinates": True},
}
