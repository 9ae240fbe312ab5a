"""Image files as the picture that a viewer shows.

The format always comes from the content. Every failure is a UserError that names the file.
"""

import contextlib
import io
import logging
import math
import os
import stat
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nlnet.data.decoding import jpeg, other_formats, tiff
from nlnet.data.decoding.bands import Values, check_bands, over_white
from nlnet.data.preprocess import DTYPE, ValueRange
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote
from nlnet.support.extras import import_extra

Location = str | os.PathLike[str]

MAX_PIXELS = 16384 * 16384
_MAX_VALUES = 16 * MAX_PIXELS
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below the size of an aerial sheet.
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # tifffile reads what it cannot

# Leaves out formats such as EPS, for which Pillow runs another program.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
JPEG_FORMATS = ("JPEG", "MPO")
GRAPH_REFUSAL = "Cannot decode an image: "  # starts each refusal of the in-graph decoder
PNG_DEPTH_OFFSET = 24  # The colour type follows it.
_JPEG_WITH_RESOLUTION = b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\1\0\x48\0\x48\0\0"
_JPEG_2000_START = b"\xff\x4f\xff\x51"  # of the codestream
_JPEG_2000_DEPTH_OFFSET = 42  # from there
_TAG = ExifTags.Base
_TRANSPOSES = {  # what makes an image of each EXIF orientation upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    """What a file says of itself before it is decoded."""

    format: str  # Pillow's name, such as "JPEG"
    height: int  # upright
    width: int
    bands: int  # 3 for any picture, grey or not; otherwise the bands of a multi-band TIFF
    has_alpha: bool = False  # The last of those bands is marked as alpha.
    is_8_bit: bool = True
    slices: int = 1  # more in a TIFF stack


def read_image(
    path: Location,
    channels: int = 3,
    file: IO[bytes] | None = None,
    value_range: ValueRange = DTYPE,
    first_page: bool = False,
) -> np.ndarray:
    """Decodes an image file to the picture that a viewer shows.

    Args:
        path: A local or gs:// file.
        channels: 1 for grey, 3 for RGB, or the number of bands of a multi-band TIFF.
        file: The same file, if it is already open.
        value_range: What becomes black and white if the file has more than 8 bits.
        first_page: Whether to read as format 1 did, such as only the first page of a TIFF.

    Returns:
        uint8 [height, width, channels], upright, with transparency laid over white.

    Example:
        >>> read_image("cat.jpg").shape
        (375, 500, 3)
    """
    name = os.fspath(path)
    with opened(path, file) as file, naming_errors(name):
        return to_pixels(decode(file, name, first_page), name, channels, value_range)


def read_values(path: Location, file: IO[bytes] | None = None, first_page: bool = False) -> Values:
    """`read_image` without any scaling or change of channels."""
    name = os.fspath(path)
    with opened(path, file) as file, naming_errors(name):
        image = decode(file, name, first_page)
        return image if isinstance(image, Values) else Values(np.atleast_3d(np.asarray(image)))


def from_pillow(
    image: Image.Image, channels: int, name: str, value_range: ValueRange = DTYPE
) -> np.ndarray:
    """`read_image` for an image that is already open, which it leaves as it is."""
    with naming_errors(name):
        check_size(name, image.height, image.width)
        return to_pixels(_load(image), name, channels, value_range)


def refuse_stack(name: str, slices: int) -> None:
    if slices > 1:
        raise UserError(
            f"{name} is a stack of {slices:,} pages, not one image. Save each page as a file, or, "
            "if they are channels, say so: tifffile.imwrite(..., metadata={'axes': 'CYX'}). "
            "To train on first pages alone, add --config.data.legacy_tiff=True."
        )


def exif_orientation(image: Image.Image) -> int:
    """From 1 to 8, by EXIF or else XMP. Like a viewer, this ignores damaged metadata."""
    try:
        value = Image.Image.getexif(image).get(_TAG.Orientation)  # PNG's own would decode it.
    except Exception:  # Pillow's parser raises many kinds.
        return 1
    return int(value) if value is not None and value in _TRANSPOSES else 1


def read_header(path: Location, file: IO[bytes] | None = None, first_page: bool = False) -> Header:
    """Refuses an empty, non-image or oversized file without decoding it.

    Pass `file` if the path is already open.
    """
    name = os.fspath(path)
    with opened(path, file) as file, naming_errors(name):
        image = open_image(file, name, first_page)
        if isinstance(image, tiff.Tiff):
            slices, height, width, bands = image.shape
            is_8_bit = image.dtype in (np.uint8, bool)
            bands = 3 if bands == 1 else bands
            return Header("TIFF", height, width, bands, image.has_alpha, is_8_bit, slices)
        width, height = image.size
        is_wide_png = image.format == "PNG" and png_depth(file) == 16
        is_8_bit = not (_is_deep(image) or is_wide_png or _wide_jpeg_2000_depth(image, file))
        if image.format == "TIFF":  # Its size is already upright.
            bands = len(image.mode) if image.mode in ("LA", "RGBA") else 3
            return Header("TIFF", height, width, bands, bands != 3, is_8_bit)
        if exif_orientation(image) >= 5:
            width, height = height, width
        return Header(str(image.format), height, width, 3, False, is_8_bit)


def is_image(path: str) -> bool:
    """Whether the content looks like an image, readable or not, whatever the name."""
    if not is_remote(path) and not os.path.isfile(path):
        return False
    with open_file(path) as file:
        start = file.read(other_formats.SIGNATURE_BYTES)
        if start[:4] in tiff.SIGNATURES or other_formats.describe(path, start):
            return True
        try:
            return bool(_open_with_pillow(file))
        except (OSError, ValueError):
            return False


def open_file(path: Location) -> IO[bytes]:
    """Opens a local or gs:// file. Refuses a pipe or a device, on which a read may never end."""
    name = os.fspath(path)
    with naming_errors(name):
        if is_remote(name):
            return io.BytesIO(as_path(name).read_bytes())
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise UserError(
                f"{name} is not a regular file, but a folder, pipe, socket or device. "
                "Replace or remove it."
            )
        return open(name, "rb")


def opened(path: Location, file: IO[bytes] | None) -> contextlib.AbstractContextManager[IO[bytes]]:
    """`file`, which is left open, or else the newly opened path."""
    return open_file(path) if file is None else contextlib.nullcontext(file)


def check_size(name: str, height: int, width: int) -> None:
    """Refuses an image with more than MAX_PIXELS."""
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{name} has {width}×{height} pixels, and the limit is {MAX_PIXELS:,} for one image. "
            "Cut it into smaller ones."
        )


@contextlib.contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Turns any exception into a UserError that names the file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Decoders raise nearly every kind on damaged files.
        cause = str(error) or type(error).__name__
        raise UserError(f"Cannot read {name}: {cause}. Replace or remove it.") from error


def open_image(file: IO[bytes], name: str, first_page: bool) -> Any:
    """Parses the header: a Pillow image, or a `Tiff` where Pillow would lose values."""
    file.seek(0)
    start = file.read(other_formats.SIGNATURE_BYTES)
    if message := other_formats.describe(name, start):
        raise UserError(message)
    try:
        image = _open_with_pillow(file)
    except UnidentifiedImageError:
        if start[:4] not in tiff.SIGNATURES:
            cause = "is not a JPEG, PNG, TIFF, BMP, GIF or WebP image" if start else "is empty"
            raise UserError(f"{name} {cause}. Replace or remove it.") from None
        is_lossless = False
    else:
        check_size(name, image.height, image.width)
        is_lossless = image.format != "TIFF" or _pillow_is_lossless(image, first_page)
        if image.format != "TIFF" or (is_lossless and (first_page or not _may_have_pages(image))):
            return image
    described = tiff.Tiff(file, first_page)
    check_size(name, *described.shape[1:3])
    if math.prod(described.shape[1:]) > _MAX_VALUES:
        raise UserError(
            f"{name} has {described.shape[3]:,} bands, and the limit is {_MAX_VALUES:,} values "
            "for one image. Cut it into smaller ones."
        )
    return image if is_lossless and described.is_one_page else described


def decode(file: IO[bytes], name: str, first_page: bool) -> Image.Image | Values:
    """An upright 8-bit picture, or else the values."""
    image = open_image(file, name, first_page)
    if isinstance(image, tiff.Tiff):
        refuse_stack(name, image.shape[0])
        values = image.read(as_shown=not first_page)[0]
        return Values(values, image.has_alpha, True, image.no_data)
    if not first_page and (depth := _wide_jpeg_2000_depth(image, file)):
        file.seek(0)
        bands = import_extra("imagecodecs", "geo").jpeg2k_decode(file.read())
        # Like Pillow's grey, fewer bits are shifted up to 16.
        return Values(bands << max(16 - depth, 0), has_alpha=image.mode in ("LA", "RGBA"))
    if image.format in JPEG_FORMATS:
        try:
            image.load()
        except OSError:  # Pillow cannot tell a missing end marker from missing pixels.
            if not jpeg.is_complete(content := jpeg.repaired(file)):
                raise
            image = _open_with_pillow(io.BytesIO(content))
    elif image.format == "PNG":
        depth = png_depth(file)
        if depth == 16 and not _is_deep(image):
            return _load_colour_png(image, file)
        # Pillow scales the pixels to 8 bits, but not the grey that stands for transparent.
        if image.mode == "L" and image.info.get("transparency", 256) < 2**depth:
            image.info["transparency"] *= 255 // (2**depth - 1)
    return _load(image)


def _load(image: Image.Image) -> Image.Image | Values:
    """An upright 8-bit picture, or else the values."""
    turned = upright(image)
    if _is_deep(image):
        no_data = tiff.no_data(getattr(image, "tag_v2", {}).get(tiff.NO_DATA_TAG))
        return _keyed(np.asarray(turned)[..., None], image)._replace(no_data=no_data)
    if image.format == "TIFF" and image.mode in ("LA", "RGBA"):
        return Values(np.asarray(turned), has_alpha=True, may_be_data=True)
    return turned


def _load_colour_png(image: Any, file: IO[bytes]) -> Values:
    """Pillow keeps only the high bytes of 16-bit colour, so it decodes again for the low ones."""
    tile, high = image.tile[0], np.asarray(upright(image))
    layout, *interlaced = (tile.args,) if isinstance(tile.args, str) else tile.args
    is_grey = layout == "LA;16B"  # Read as 8-bit RGBA, that gives all four bytes.
    again = Image.open(file, formats=["PNG"])
    again.tile = [tile._replace(args=("RGBA" if is_grey else f"{image.mode};16L", *interlaced))]
    low = np.asarray(upright(again))
    if is_grey:
        high, low = low[..., ::2], low[..., 1::2]
    bands = high.astype(np.uint16) << 8 | low
    return _keyed(bands, image) if image.mode == "RGB" else Values(bands, has_alpha=True)


def _keyed(bands: np.ndarray, image: Image.Image) -> Values:
    """Turns a PNG's transparent colour into an alpha band."""
    if "transparency" not in image.info:
        return Values(bands)
    is_opaque = (bands != image.info["transparency"]).any(-1)
    return Values(np.dstack([bands, is_opaque * np.uint16(65535)]), has_alpha=True)


def to_pixels(
    image: Image.Image | Values, name: str, channels: int, value_range: ValueRange
) -> np.ndarray:
    """What `decode` gave, as uint8 [height, width, channels]."""
    if isinstance(image, Values):
        return image.pixels(name, channels, value_range)
    if channels in (1, 3):
        return over_white(image, channels)
    check_bands(name, len(image.getbands()), False, channels)
    return np.asarray(image)


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_known_formats())
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(2) != jpeg.START:
            raise
        # Pillow gives up on a JPEG whose EXIF has a damaged resolution, unless JFIF gives one.
        return Image.open(io.BytesIO(_JPEG_WITH_RESOLUTION + file.read()), formats=["JPEG"])


def upright(image: Image.Image) -> Image.Image:
    image.load()  # A TIFF turns itself here, and a PNG may have its EXIF after its pixels.
    orientation = exif_orientation(image)
    return image if orientation == 1 else image.transpose(_TRANSPOSES[orientation])


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def png_depth(file: IO[bytes]) -> int:
    file.seek(PNG_DEPTH_OFFSET)
    return file.read(1)[0]


def _wide_jpeg_2000_depth(image: Image.Image, file: IO[bytes]) -> int:
    """The bits of a JPEG 2000 that Pillow would cut to 8, or 0 for any other image."""
    if image.format != "JPEG2000" or _is_deep(image):
        return 0
    file.seek(0)
    content = file.read()
    depth = content[content.index(_JPEG_2000_START) + _JPEG_2000_DEPTH_OFFSET] % 128 + 1
    return depth if depth > 8 else 0


def _tags(image: Any) -> Any:
    return image.tag_v2


def _pillow_is_lossless(image: Image.Image, first_page: bool) -> bool:
    tags = _tags(image)
    depth = max(tags.get(_TAG.BitsPerSample, (1,)))
    is_signed = 2 in tags.get(_TAG.SampleFormat, ()) and not first_page  # as in format 1
    has_all_bands = tags.get(_TAG.SamplesPerPixel, 1) == len(image.getbands())
    is_inverted = tags.get(_TAG.PhotometricInterpretation) == tiff.WHITE_IS_ZERO and not first_page
    is_wide_grey = image.mode == "I;16" and not is_inverted  # Pillow inverts only up to 8 bits.
    return has_all_bands and not is_signed and (depth <= 8 or is_wide_grey)


def _may_have_pages(image: Any) -> bool:
    """ImageJ may list only the first page, and a thumbnail may hold the image as its child."""
    tags = _tags(image)
    is_thumbnail = tags.get(_TAG.NewSubfileType, 0) & 1
    return image.is_animated or is_thumbnail or "\nimages=" in str(tags.get(_TAG.ImageDescription))


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))
