"""A mask as its file stores it: the values, and the colours in which a viewer shows them."""

import collections
import dataclasses
import functools
import os
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from nlnet.data.decoding import images, tiff

WHITE = 255
GREY = 0x010101  # times a grey level gives its colour as 0xrrggbb


@dataclasses.dataclass(frozen=True)
class StoredMask:
    """One mask, or one slice of a volume's."""

    values: np.ndarray  # unscaled and upright: [height, width], or [height, width, bands]
    palette: np.ndarray | None = None  # uint8 [256, 3 or 4]: how each value looks, if not as itself
    is_indexed: bool = False  # The palette is the file's own, and not a ramp of greys.
    is_lossy: bool = False

    @classmethod
    def of(cls, mask: "StoredMask | np.ndarray") -> "StoredMask":
        """Wraps a plain array."""
        if isinstance(mask, StoredMask):
            return mask
        values = mask.view(np.uint8).clip(max=1) if mask.dtype == bool else mask
        return cls(values[..., 0] if values.shape[2:] == (1,) else values)

    @classmethod
    def white_is_zero(cls, is_white: np.ndarray) -> "StoredMask":
        """A 1-bit mask that stores black as 1."""
        return _from_greys(Image.fromarray(is_white), 1, is_inverted=True)

    @property
    def has_alpha(self) -> bool:
        return self.values.shape[2:] in ((2,), (4,))

    @functools.cached_property
    def is_colored(self) -> bool:
        """Whether it has red, green and blue bands that differ."""
        bands = np.atleast_3d(self.values)
        return bands.shape[-1] >= 3 and bool((bands[..., 1:3] != bands[..., :1]).any())

    def packed_colors(self, rows: slice = slice(None)) -> np.ndarray:
        """Each pixel's colour as 0xrrggbb. Transparency does not change a colour."""
        values = self.values[rows]
        return pack(values) if self.palette is None else pack(self.palette[None])[0][values]

    def color_counts(self) -> collections.Counter[int]:
        """The number of pixels of each packed colour."""
        if self.values.ndim == 3:
            return count_values(self.packed_colors())
        values = count_values(self.values)
        distinct = dataclasses.replace(self, values=np.array([list(values)], self.values.dtype))
        counts = collections.Counter[int]()
        for code, count in zip(distinct.packed_colors()[0].tolist(), values.values(), strict=True):
            counts[code] += count
        return counts


def read_mask(
    path: images.Location, file: IO[bytes] | None = None, first_page: bool = False
) -> StoredMask:
    """Decodes a mask file without changing its values. A palette's indices are the values."""
    name = os.fspath(path)
    with images.opened(path, file) as file, images.naming_errors(name):
        image = images.open_image(file, name, first_page)
        if not isinstance(image, Image.Image):
            images.refuse_stack(name, image.shape[0])
            return StoredMask.of(image.read()[0])
        depth, is_inverted = 8, False
        if image.format == "PNG":
            depth = images.png_depth(file)
        elif image.format == "TIFF":
            tags: Any = getattr(image, "tag_v2", {})
            depth = max(tags.get(ExifTags.Base.BitsPerSample, (1,)))
            is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == tiff.WHITE_IS_ZERO
        if depth == 16 and len(image.getbands()) > 1:  # Pillow would keep only the high bytes.
            return StoredMask(images.read_values(path, file, first_page).bands)
        is_lossy = image.format in images.JPEG_FORMATS or _is_lossy_webp(file)
        image = images.upright(image)
        if image.mode == "P":
            return StoredMask(np.asarray(image), _palette(image), is_indexed=True)
        if image.mode == "1" or (image.mode == "L" and (depth < 8 or is_inverted)):
            return _from_greys(image, 1 if image.mode == "1" else depth, is_inverted)
        values = np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)
        return StoredMask(values, is_lossy=is_lossy)


def count_values(values: np.ndarray) -> collections.Counter[Any]:
    """How often each value occurs. Masks are mostly long runs, so only those are sorted."""
    flat = values.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    distinct, places = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(places, np.diff(starts, append=flat.size)).astype(np.int64)
    return collections.Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def pack(values: np.ndarray) -> np.ndarray:
    """[height, width] of 0xrrggbb, from grey or colour. 16-bit values give their high byte."""
    bands = np.atleast_3d(values)
    packed = np.zeros(bands.shape[:2], np.int32)
    for index in (0, 1, 2) if bands.shape[-1] >= 3 else (0, 0, 0):
        band = bands[..., index]
        if band.dtype != np.uint8:
            band = np.nan_to_num(band).astype(np.int32)
            band = np.where(band > WHITE, band >> 8, band)
        packed <<= 8
        packed |= band
    return packed


def _is_lossy_webp(file: IO[bytes]) -> bool:
    """Lossy pixels are in a chunk called "VP8 ", and lossless ones in "VP8L"."""
    file.seek(8)
    if file.read(4) != b"WEBP":
        return False
    while (name := file.read(4)) not in (b"", b"VP8 ", b"VP8L"):
        length = int.from_bytes(file.read(4), "little")
        file.seek(length + length % 2, os.SEEK_CUR)
    return name == b"VP8 "


def _palette(image: Image.Image) -> np.ndarray:
    """Pillow knows the ways in which formats store colours and transparency, so it converts."""
    entries = image.resize((256, 1))
    entries.putdata(range(256))
    return np.asarray(entries.convert("RGBA" if image.has_transparency_data else "RGB"))[0]


def _from_greys(image: Image.Image, depth: int, is_inverted: bool) -> StoredMask:
    """Pillow gives these as they look: stretched to 0-255, with black as 0."""
    step, shown = WHITE // (2**depth - 1), np.asarray(image.convert("L"))
    ramp = np.minimum(np.arange(256) * step, WHITE).astype(np.uint8)
    if is_inverted:
        shown, ramp = WHITE - shown, WHITE - ramp
    return StoredMask(shown // step, ramp[:, None].repeat(3, 1))
