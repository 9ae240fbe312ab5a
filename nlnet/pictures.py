"""Masks as palette images and overlays."""

import numpy as np
from PIL import Image


def _palette() -> np.ndarray:
    """PASCAL VOC's colour map: an id's bits go in turn to the high bits of red, green and blue."""
    ids = np.arange(256)[:, None]
    bits = [((ids >> (3 * place + np.arange(3))) & 1) << (7 - place) for place in range(3)]
    return np.sum(bits, axis=0).astype(np.uint8)


PALETTE = _palette()


def palette_image(mask: np.ndarray) -> Image.Image:
    """A palette image whose pixel values are the ids. Ignored pixels become 255."""
    picture = Image.fromarray(mask.astype(np.uint8, copy=False))
    picture.putpalette(PALETTE.tobytes())
    return picture


def rgb_image(image: np.ndarray) -> Image.Image:
    """The first three channels of uint8 [height, width, channels], or the first in grey."""
    return Image.fromarray(image[..., :3] if image.shape[-1] >= 3 else image[..., 0]).convert("RGB")


def overlay(image: np.ndarray, mask: np.ndarray) -> Image.Image:
    return Image.blend(rgb_image(image), palette_image(mask).convert("RGB"), 0.5)
