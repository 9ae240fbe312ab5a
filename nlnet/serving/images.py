"""What `Predictor.predict` takes: paths, PIL images and arrays, read as their files would be."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from nlnet.data.decoding.bands import Values
from nlnet.data.decoding.images import check_size, from_pillow
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.preprocess import DTYPE, to_8_bits
from nlnet.errors import UserError

_PILLOW_LOCK = threading.Lock()  # Pillow loads lazily, and one image may be given twice.

logger = logging.getLogger(__name__)


def as_list(images: Any) -> list[Any]:
    """The images of a list or an [N, H, W, C] array. One image becomes a list of one."""
    if isinstance(images, str | bytes | os.PathLike | Image.Image | Mapping):
        return [images]
    if hasattr(images, "__array__"):
        array = np.asarray(images)
        is_list = array.ndim == 4 or (array.ndim == 1 and array.dtype.kind in "OU")
        return list(array) if is_list or not (array.ndim and len(array)) else [array]
    return list(images) if isinstance(images, Iterable) else [images]


def to_pixels(image: Any, reader: PixelReader, name: str) -> np.ndarray:
    """Returns uint8 [height, width, channels]. Errors call an image without a path `name`."""
    if isinstance(image, str | os.PathLike):
        if os.path.isdir(path := os.path.expanduser(image)):
            raise UserError(f"{path} is a folder. Give a list of files, or use predict_files.")
        return reader.read(path)
    if isinstance(image, Image.Image):
        _check_not_empty(name, image.height, image.width)
        with _PILLOW_LOCK:
            return _from_pillow(image, reader, name)
    if hasattr(image, "__array__"):
        return _from_array(np.asarray(image), reader, name)
    raise UserError(f"{name} is a {type(image).__name__}. Give a path, a PIL image or an array.")


def _from_pillow(image: Image.Image, reader: PixelReader, name: str) -> np.ndarray:
    """Pillow drops low bytes, bands and pages, so an unchanged image is read from its file."""
    if image.format in ("PNG", "TIFF") and not image.tell():
        if getattr(image, "tile", None) and (file := getattr(image, "fp", None)):  # not loaded yet
            return reader.read(name, file)
        if os.path.isfile(path := getattr(image, "filename", "")):
            with contextlib.suppress(OSError), Image.open(path) as stored:
                same_palette = stored.getpalette() == image.getpalette()
                if (
                    same_palette
                    and stored.tobytes() == image.tobytes()
                    and stored.info == image.info
                ):
                    return reader.read(path)
    return from_pillow(image, reader.channels, name, reader.value_range)


def _from_array(array: np.ndarray, reader: PixelReader, name: str) -> np.ndarray:
    channels, value_range = reader.channels, reader.value_range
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
    if bands.dtype.kind not in "biuf":
        raise UserError(f"{name} holds {bands.dtype} values, and pixels are numbers.")
    if value_range == DTYPE:
        bands = _scale_by_type(bands, name)
    has_alpha = bands.shape[-1] in (2, 4) and bands.shape[-1] != channels
    values = Values(
        bands, has_alpha, may_be_data=has_alpha and (bands[..., -1] != bands[0, 0, -1]).any()
    )
    if has_alpha and not values.is_transparent:
        raise UserError(
            f"The last of the {bands.shape[-1]} channels of {name} may be transparency or a band "
            "such as infrared. Give image[..., :-1] to drop it, or Image.fromarray(image) to lay "
            "the image over white."
        )
    pixels = values.pixels(name, channels, value_range)
    if bands.dtype != np.uint8 and _is_black_and_white(pixels) and np.unique(bands).size > 2:
        logger.warning("%s lies outside the run's data.value_range, %s.", name, value_range)
    return pixels


def _is_black_and_white(pixels: np.ndarray) -> bool:
    return not ((pixels > 0) & (pixels < 255)).any()


def _scale_by_type(values: np.ndarray, name: str) -> np.ndarray:
    kind = values.dtype.kind
    if kind == "b" or (kind == "u" and values.itemsize <= 2):
        return to_8_bits(values, name)
    low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)  # These skip NaN.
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
