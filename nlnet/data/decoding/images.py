"""Image files as the picture that a viewer shows, and mask files as the values that they store.

The format always comes from the content. Every failure is a UserError that names the file.
"""

import contextlib
import io
import logging
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nlnet.data.preprocess import to_8_bits
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote
from nlnet.support.extras import import_extra

Location = str | os.PathLike[str]

MAX_PIXELS = 16384 * 16384
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below the size of an aerial sheet.
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # on bands left to tifffile

# Leaves out EPS and its kind, for which Pillow runs another program.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_DEPTH_OFFSET = 24  # The colour type follows it.
_TAG = ExifTags.Base
_SAMPLE = 32  # files


class Header(NamedTuple):
    """What a file says of itself before it is decoded."""

    format: str  # Pillow's name, such as "JPEG"
    height: int  # upright
    width: int
    bands: int  # 3 for any picture, grey or not; otherwise the bands of a multi-band TIFF


def read_image(path: Location, channels: int = 3, jpeg_ratio: int = 1) -> np.ndarray:
    """uint8 [height, width, channels], upright, with what is transparent laid over white.

    A `jpeg_ratio` of 2, 4 or 8 decodes a JPEG that many times smaller, which is quicker.
    """
    name = os.fspath(path)
    with open_file(path) as file, _explained(name):
        image = _open(file, name)
        if isinstance(image, Image.Image):
            if jpeg_ratio > 1:
                image.draft(None, (image.width // jpeg_ratio, image.height // jpeg_ratio))
            if image.format == "PNG" and "transparency" in image.info:
                _scale_transparent_colour(image, _png_depth(file))
            ImageOps.exif_transpose(image, in_place=True)
        else:
            bands = to_8_bits(_read_bands(image), name)
            if bands.shape[-1] == channels:
                return bands
            if bands.shape[-1] not in (1, 3) and not _has_alpha(image):
                raise _wrong_bands(name, bands.shape[-1], channels)
            image = Image.fromarray(bands[..., 0] if bands.shape[-1] == 1 else bands)
        if channels not in (1, 3):
            if len(image.getbands()) != channels:
                raise _wrong_bands(name, len(image.getbands()), channels)
            return np.asarray(image)
        image, mode = _opaque_8_bits(image, name), "RGB" if channels == 3 else "L"
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def read_stored(path: Location) -> np.ndarray:
    """A mask's values, unscaled and upright: [height, width], or [height, width, bands].

    A palette's indices are the values. JPEG is refused, since it does not keep them.
    """
    name = os.fspath(path)
    with open_file(path) as file, _explained(name):
        image = _open(file, name)
        if not isinstance(image, Image.Image):
            bands = _read_bands(image)
            return bands[..., 0] if bands.shape[-1] == 1 else bands
        if image.format in ("JPEG", "MPO"):
            raise UserError(
                f"The mask {name} is a JPEG, whose compression changes the ids. "
                "Save the masks as PNG from their originals."
            )
        depth, inverted = 8, False
        if image.format == "PNG":
            depth = _png_depth(file)
        elif image.format == "TIFF":
            depth = max(_tags(image).get(_TAG.BitsPerSample, (1,)))
            inverted = _tags(image).get(_TAG.PhotometricInterpretation) == 0
        if depth == 16 and len(image.getbands()) > 1:  # Pillow would keep only the high bytes.
            file.seek(0)
            return import_extra("imagecodecs", "geo").png_decode(file.read())
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode not in ("1", "L"):
            return np.asarray(image)
        # Pillow gives these as they look: stretched to 0-255, with black as 0.
        shown = np.asarray(image if image.mode == "L" else image.convert("L"))
        step = 255 if image.mode == "1" else 255 // (2**depth - 1)
        shown = 255 - shown if inverted else shown
        return shown // step if step > 1 else shown


def read_header(path: Location) -> Header:
    """Refuses an empty, non-image or oversized file without decoding it."""
    name = os.fspath(path)
    with open_file(path) as file, _explained(name):
        image = _open(file, name)
        if not isinstance(image, Image.Image):
            return Header(
                "TIFF", image.imagelength, image.imagewidth, _bands(image.samplesperpixel)
            )
        width, height = image.size
        if image.format == "TIFF":  # Its size is already upright.
            return Header("TIFF", height, width, 4 if image.mode == "RGBA" else 3)
        if "exif" in image.info and image.getexif().get(_TAG.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        return Header(str(image.format), height, width, 3)


def count_channels(paths: Sequence[Location]) -> int:
    """3, unless a sample of the readable files are all TIFFs with another number of bands."""
    samples = {}
    for path in paths[:: len(paths) // _SAMPLE + 1]:
        with contextlib.suppress(UserError):  # It is reported when the files are checked.
            samples[read_header(path).bands] = path
    if len(samples) != 1:
        return 3
    bands, path = samples.popitem()
    with contextlib.suppress(UserError):
        # Infrared is often marked as alpha, so only its values show that a band is just that.
        if bands == 4 and read_image(path, 4)[..., 3].min() == 255:
            return read_image(path, 3).shape[-1]
    return bands


def is_image(path: str) -> bool:
    """Whether the content looks like an image, whatever the name."""
    if not is_remote(path) and not os.path.isfile(path):
        return False
    with open_file(path) as file:
        if file.read(4) in _TIFF_MARKS:
            return True
        try:
            return bool(Image.open(file, formats=_known_formats()))
        except (OSError, ValueError):
            return False


def open_file(path: Location) -> IO[bytes]:
    name = os.fspath(path)
    with _explained(name):
        return io.BytesIO(epath.Path(name).read_bytes()) if is_remote(name) else open(name, "rb")


def check_size(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{name} has {width}×{height} pixels, and the limit is {MAX_PIXELS:,} for one image. "
            "Cut it into smaller ones."
        )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Decoders raise nearly every kind on damaged files.
        cause = str(error) or type(error).__name__
        raise UserError(f"Cannot read {name}: {cause}. Replace or remove it.") from error


def _open(file: IO[bytes], name: str) -> Any:
    """Parses the header: a Pillow image, or a tifffile page where Pillow would lose values."""
    file.seek(0)
    mark = file.read(4)
    try:
        image = Image.open(file, formats=_known_formats())
    except UnidentifiedImageError:
        if mark not in _TIFF_MARKS:
            cause = "is not a JPEG, PNG, TIFF, BMP, GIF or WebP image" if mark else "is empty"
            raise UserError(f"{name} {cause}. Replace or remove it.") from None
    else:
        check_size(name, image.height, image.width)
        if image.format != "TIFF" or _pillow_keeps_all(image):
            return image
    file.seek(0)
    page = import_extra("tifffile", "geo").TiffFile(file).pages.first
    check_size(name, page.imagelength, page.imagewidth)
    return page


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _png_depth(file: IO[bytes]) -> int:
    file.seek(PNG_DEPTH_OFFSET)
    return file.read(1)[0]


def _scale_transparent_colour(png: Image.Image, depth: int) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparent."""
    colour = png.info["transparency"]
    if png.mode == "RGB" and depth == 16:
        png.info["transparency"] = tuple(value >> 8 for value in colour)
    elif png.mode == "L" and colour < 2**depth:
        png.info["transparency"] = colour * 255 // (2**depth - 1)


def _tags(image: Any) -> Any:
    return image.tag_v2


def _pillow_keeps_all(tiff: Image.Image) -> bool:
    samples = _tags(tiff).get(_TAG.SamplesPerPixel, 1)
    depth = max(_tags(tiff).get(_TAG.BitsPerSample, (1,)))
    return samples == len(tiff.getbands()) and (depth <= 8 or tiff.mode == "I;16")


def _bands(samples: int) -> int:
    return 3 if samples == 1 else samples


def _read_bands(page: Any) -> np.ndarray:
    planes = page.asarray().reshape(page.shaped)[:, 0]  # [planes, height, width, interleaved]
    return np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _has_alpha(page: Any) -> bool:
    return page.samplesperpixel in (2, 4) and tuple(page.extrasamples) in ((1,), (2,))


def _wrong_bands(name: str, bands: int, channels: int) -> UserError:
    return UserError(
        f"{name} has {bands} channels, but the network takes {channels}. "
        "Give images that all have the same bands."
    )


def _opaque_8_bits(image: Image.Image, name: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion clips these.
        values = np.asarray(image)
        grey = to_8_bits(values, name)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if not image.has_transparency_data:
        return image
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page
