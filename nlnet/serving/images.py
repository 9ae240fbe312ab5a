"""What `Predictor.predict` takes: paths, PIL images and arrays, read as their files would be."""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from nlnet.data.decoding.images import check_size, from_pillow, read_image
from nlnet.data.preprocess import to_8_bits
from nlnet.errors import UserError

_PILLOW_LOCK = threading.Lock()  # Pillow loads lazily, and one image may be given twice.


def as_list(images: Any) -> list[Any]:
    """The images of a list or an [N, H, W, C] array. One image becomes a list of one."""
    if isinstance(images, str | bytes | os.PathLike | Image.Image | Mapping):
        return [images]
    if hasattr(images, "__array__"):
        array = np.asarray(images)
        is_list = array.ndim == 4 or (array.ndim == 1 and array.dtype.kind in "OU")
        return list(array) if is_list or not (array.ndim and len(array)) else [array]
    return list(images) if isinstance(images, Iterable) else [images]


def to_pixels(image: Any, channels: int, name: str) -> np.ndarray:
    """Returns uint8 [height, width, channels]. Errors call an image without a path `name`."""
    if isinstance(image, str | os.PathLike):
        if os.path.isdir(path := os.path.expanduser(image)):
            raise UserError(f"{path} is a folder. Give a list of files, or use predict_files.")
        return read_image(path, channels)
    if isinstance(image, Image.Image):
        _check_not_empty(name, image.height, image.width)
        with _PILLOW_LOCK:
            # Pillow misses the transparent colour of a PNG that is not 8-bit; its file tells.
            file = getattr(image, "fp", None)  # None once it is loaded
            if file and image.format == "PNG" and "transparency" in image.info and not image.tell():
                return read_image(name, channels, file)
            return from_pillow(image, channels, name)
    if hasattr(image, "__array__"):
        return _from_array(np.asarray(image), channels, name)
    raise UserError(f"{name} is a {type(image).__name__}. Give a path, a PIL image or an array.")


def _from_array(array: np.ndarray, channels: int, name: str) -> np.ndarray:
    bands = array[..., None] if array.ndim == 2 else array
    # Grey, grey and alpha, RGB and RGBA are converted, as they are from a PNG file.
    accepted = range(1, 5) if channels in (1, 3) else [channels]
    if bands.ndim != 3 or bands.shape[-1] not in accepted:
        raise UserError(
            f"{name} has the shape {array.shape}, but an image is [height, width, {channels}]. "
            "Put the channels last, and give several images as a list."
        )
    _check_not_empty(name, *bands.shape[:2])
    check_size(name, *bands.shape[:2])
    bands = _to_uint8(bands, name)
    if bands.shape[-1] == channels:
        return bands
    picture = Image.fromarray(bands[..., 0] if bands.shape[-1] == 1 else bands)
    return from_pillow(picture, channels, name)


def _to_uint8(values: np.ndarray, name: str) -> np.ndarray:
    kind = values.dtype.kind
    if kind == "b" or (kind == "u" and values.itemsize <= 2):
        return to_8_bits(values, name)
    if kind not in "iuf":
        raise UserError(f"{name} holds {values.dtype} values, and pixels are numbers.")
    low, high = values.min(), values.max()
    if kind == "f" and 0 <= low <= high <= 1:
        return to_8_bits(values, name)
    # 8-bit pixels in a wider type, as from keras.utils.img_to_array or a list of integers.
    if 0 <= low <= high <= 255 and (values % 1 == 0).all():
        return values.astype(np.uint8)
    raise UserError(
        f"{name} holds {values.dtype} values from {low} to {high}, so their scale is unclear. "
        "Give uint8 or uint16 pixels, or floats from 0 to 1. The model normalises them itself."
    )


def _check_not_empty(name: str, height: int, width: int) -> None:
    if not height * width:
        raise UserError(f"{name} has no pixels.")
