"""The one definition of value range, crop and resize, for training, scoring and serving.

Where a function takes `xp`, that is NumPy or TensorFlow, and both run the same lines.
TensorFlow is imported only by the functions that build a graph.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from nlnet.config import Config, task_info
from nlnet.errors import UserError

Size = tuple[int, int]  # height, width

_MAX_ASPECT = 4 / 3  # of a random crop


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: Any
    left: Any
    height: Any
    width: Any

    def crop(self, images: Any) -> Any:
        """Cuts this box out of [..., height, width, channels]."""
        bottom, right = self.top + self.height, self.left + self.width
        return images[..., self.top : bottom, self.left : right, :]


@dataclasses.dataclass(frozen=True)
class Preprocess:
    """Turns an image of any size into the network's input: a crop, then an antialiased resize.

    Args:
        size: The network's (height, width).
        center_crop: Evaluation takes this share of the largest centred box that has the network's
            aspect ratio. None takes the whole image.
        min_crop_area: Training takes a random crop with at least this share of the image's area.
            None takes evaluation's crop.

    Example:
        >>> Preprocess((224, 224), center_crop=0.875).array(photo).shape
        (224, 224, 3)
    """

    size: Size
    center_crop: float | None = None
    min_crop_area: float | None = None

    @classmethod
    def from_config(cls, config: Config) -> "Preprocess":
        """The preprocessing of a run. An image with a mask is never cropped."""
        data = config.data
        size = (data.image_size, data.image_size)
        if task_info(config).target == "mask":
            return cls(size)
        return cls(size, data.eval_crop, data.min_crop_area if data.crop == "resized" else None)

    @property
    def crops_at_random(self) -> bool:
        return self.min_crop_area is not None

    def array(self, image: np.ndarray) -> np.ndarray:
        """Evaluation's transform of one uint8 [height, width, channels] image, in NumPy."""
        return resize_array(self.center_box(*image.shape[:2]).crop(image), self.size)

    def tensors(self, images: Any, portable: bool = False) -> Any:
        """Evaluation's transform of a uint8 [batch, height, width, channels] tensor.

        `portable` resizes by matrix products, since LiteRT has no antialiased resize. It needs a
        static height and width, and can round a pixel the other way.
        """
        import tensorflow as tf

        images = tf.convert_to_tensor(images)
        if None in images.shape[1:3]:
            box = self.center_box(tf.shape(images)[1], tf.shape(images)[2], tf)
        else:
            box = Box(*map(int, self.center_box(*images.shape[1:3])))
        crops = box.crop(images)
        if tuple(crops.shape[1:3]) == self.size:
            return crops
        if not portable:
            return round_to_uint8(tf.image.resize(crops, self.size, antialias=True))
        pixels = tf.cast(crops, tf.float32)
        for old, new in zip(crops.shape[1:3], self.size, strict=True):
            indices, weights = resize_taps(old, new)
            matrix = np.zeros((old, new), np.float32)
            np.add.at(matrix, (indices, np.arange(new)[:, None]), weights)
            pixels = tf.tensordot(pixels, matrix, [[1], [0]])  # The resized axis comes last.
        return round_to_uint8(tf.transpose(pixels, (0, 2, 3, 1)))

    def center_box(self, height: Any, width: Any, xp: Any = np) -> Box:
        """The part of an image that evaluation sees."""
        if self.center_crop is None:
            return Box(0, 0, height, width)
        rows, columns = (side // math.gcd(*self.size) for side in self.size)
        largest = (
            xp.minimum(height, width * rows // columns),
            xp.minimum(width, height * columns // rows),
        )
        share = round(self.center_crop * 10_000)  # Integers round alike everywhere.
        down, across = (xp.maximum((side * share + 5_000) // 10_000, 1) for side in largest)
        return Box((height - down) // 2, (width - across) // 2, down, across)

    def training_box(self, height: Any, width: Any, noise: Any, xp: Any = np) -> Box:
        """The part of an image that training sees, chosen by four uniform float32 numbers.

        A random crop draws its aspect ratio, then its area among those that fit, then its place.
        """
        if self.min_crop_area is None:
            return self.center_box(height, width, xp)
        cast = np.asarray if xp is np else xp.cast
        size = cast(xp.stack([height, width]), "float32")
        stretch = xp.exp((noise[0] - 0.5) * np.array([-1, 1], np.float32) * math.log(_MAX_ASPECT))
        room = size / stretch
        largest = xp.square(xp.minimum(room[0], room[1]))
        smallest = xp.minimum(cast(height * width, "float32") * self.min_crop_area, largest)
        side = xp.sqrt(smallest + noise[1] * (largest - smallest))
        extent = xp.maximum(xp.round(side * stretch), 1.0)
        corner, extent = cast(noise[2:] * (size - extent + 1), "int32"), cast(extent, "int32")
        return Box(corner[0], corner[1], extent[0], extent[1])

    def mask(self, mask: Any, xp: Any = np) -> Any:
        """Resizes a [height, width] mask, taking the id under each new pixel's centre."""
        take = np.take if xp is np else xp.gather
        shape = mask.shape if xp is np else xp.shape(mask, "int64")
        for axis, size in enumerate(self.size):
            mask = take(mask, shape[axis] * (2 * np.arange(size) + 1) // (2 * size), axis=axis)
        return mask

    def is_identity(self, height: int | None, width: int | None) -> bool:
        """Whether evaluation leaves an image of this size as it is."""
        return (height, width) == self.size == self.center_box(*self.size)[2:]


def resize_array(image: np.ndarray, size: Size) -> np.ndarray:
    """`tf.image.resize(antialias=True)` of a uint8 image, rounded, without TensorFlow."""
    if image.shape[:2] == size:
        return image
    for new in size:
        indices, weights = resize_taps(len(image), new)
        total = np.zeros((new, *image.shape[1:]), np.float32)
        for index, weight in zip(indices.T, weights.T, strict=True):
            total += image[index] * weight[:, None, None]
        image = total.swapaxes(0, 1)
    return np.ascontiguousarray((image + 0.5).astype(np.uint8))


def resize_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The antialiased bilinear filter along one axis: indices and weights, each [new, taps]."""
    step = np.float32(1) / (np.float32(new) / np.float32(old))
    radius = np.maximum(step, 1)
    centers = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step
    places = np.ceil(centers - radius - 0.5) + np.arange(2 * np.ceil(radius) + 1, dtype=np.float32)
    weights = np.maximum(1 - np.abs((places + 0.5 - centers) * (1 / radius)), 0)
    weights *= (places >= 0) & (places < old)
    weights *= 1 / np.cumsum(weights, axis=1)[:, -1:]
    return places.clip(0, old - 1).astype(np.int32), weights


def round_to_uint8(pixels: Any) -> Any:
    """Rounds a tensor of floats from 0 to 255."""
    import tensorflow as tf

    return tf.cast(pixels + 0.5, tf.uint8)


def to_8_bits(values: np.ndarray, name: str) -> np.ndarray:
    """Maps stored values to 0–255: wider integers run to 65535, and floats to 1."""
    if values.dtype == np.uint8:
        return values
    white = 1 if values.dtype.kind in "fb" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise UserError(
            f"{name} holds {values.dtype} values from {values.min()} to {values.max()}. "
            f"Scale them to run from 0 to {white}, or save 8-bit images."
        )
    if white == 1:
        return np.rint(values * np.float32(255)).astype(np.uint8)
    return (values >> 8).astype(np.uint8)
