"""Cheap ways to recognise an image: by its name, by its bytes and by its looks."""

import os
import unicodedata
from typing import IO

import numpy as np
from PIL import Image

from nlnet.data.manifest import THUMBNAIL_SIZE, hash_bytes

# In JPEG, PNG and gzip, any change to the pixels shifts the rest of the stream or its checksum.
_COMPRESSED = (b"\xff\xd8", b"\x89P", b"\x1f\x8b")
_FEW_BLOCKS = (3, 4096)  # how many, and their size
# Uncompressed images of one size can differ in a few pixels only, so up to 16 MB all is read.
_MANY_BLOCKS = (1024, 16384)
_FLAT = 2  # grey levels of standard deviation
_MIN_CORRELATION = 0.8


def normalize_name(name: str) -> str:
    """Composes accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def hash_name(name: str) -> int:
    return hash_bytes([normalize_name(name).encode(errors="surrogateescape")])


def hash_file(file: IO[bytes]) -> int:
    """Hashes the size of an open file and evenly spaced blocks, the first and last among them."""
    file.seek(0)
    count, length = _FEW_BLOCKS if file.read(2) in _COMPRESSED else _MANY_BLOCKS
    size = file.seek(0, os.SEEK_END)
    if size <= count * length:
        count, length = 1, size
    blocks = [size.to_bytes(8)]
    for block in range(count):
        file.seek(block * (size - length) // max(count - 1, 1))
        blocks.append(file.read(length))
    return hash_bytes(blocks)


def thumbnail(image: np.ndarray) -> np.ndarray:
    """A tiny grey copy of a uint8 [height, width, channels] image."""
    grey = Image.fromarray(image if image.shape[-1] == 3 else image[..., 0]).convert("L")
    return np.asarray(grey.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX))


def look_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two thumbnails show one picture, whatever its format, size or contrast."""
    if min(first.std(), second.std()) < _FLAT:
        return bool(np.abs(first.astype(int) - second).mean() < 2 * _FLAT)
    return bool(np.corrcoef(first.ravel(), second.ravel())[0, 1] > _MIN_CORRELATION)
