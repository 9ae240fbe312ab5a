"""Image files as the picture that a viewer shows, and mask files as the values that they store.

The format always comes from the content. Every failure is a UserError that names the file.
"""

import contextlib
import io
import logging
import os
import stat
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nlnet.data.preprocess import to_8_bits
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote
from nlnet.support.extras import import_extra

Location = str | os.PathLike[str]

MAX_PIXELS = 16384 * 16384
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below the size of an aerial sheet.
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # tifffile reads what it cannot

# Leaves out formats such as EPS, for which Pillow runs another program.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GRAPH_REFUSAL = "Cannot decode an image: "  # starts each refusal of the in-graph decoder
PNG_DEPTH_OFFSET = 24  # The colour type follows it.
_JPEG_WITH_RESOLUTION = b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\1\0\x48\0\x48\0\0"
_TAG = ExifTags.Base
_CHANNEL_SAMPLE = 32  # files that count_channels looks at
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


def read_image(path: Location, channels: int = 3, file: IO[bytes] | None = None) -> np.ndarray:
    """Decodes an image file to the picture that a viewer shows.

    Args:
        path: A local or gs:// file.
        channels: 1 for grey, 3 for RGB, or the number of bands of a multi-band TIFF.
        file: The same file, if it is already open.

    Returns:
        uint8 [height, width, channels], upright, with transparency laid over white.

    Example:
        >>> read_image("cat.jpg").shape
        (375, 500, 3)
    """
    name = os.fspath(path)
    with opened(path, file) as file, _naming_errors(name):
        image = _open(file, name)
        if not isinstance(image, Image.Image):
            bands = to_8_bits(_read_bands(image), name)
            if bands.shape[-1] == channels:
                return bands
            if bands.shape[-1] not in (1, 3) and not _has_alpha(image):
                raise _wrong_bands(name, bands.shape[-1], channels)
            image = Image.fromarray(bands[..., 0] if bands.shape[-1] == 1 else bands)
        elif image.format == "PNG" and "transparency" in image.info:
            _scale_transparent_colour(image, _png_depth(file))
        return from_pillow(image, channels, name)


def from_pillow(image: Image.Image, channels: int, name: str) -> np.ndarray:
    """`read_image` for an image that is already open, which it leaves as it is."""
    with _naming_errors(name):
        check_size(name, image.height, image.width)
        image = _upright(image)
        if channels not in (1, 3):
            if len(image.getbands()) != channels:
                raise _wrong_bands(name, len(image.getbands()), channels)
            return np.asarray(image)
        image, mode = _opaque_8_bits(image, name), "RGB" if channels == 3 else "L"
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def exif_orientation(image: Image.Image) -> int:
    """From 1 to 8, by EXIF or else XMP. Like a viewer, this ignores damaged metadata."""
    try:
        value = Image.Image.getexif(image).get(_TAG.Orientation)  # PNG's own would decode it.
    except Exception:  # Pillow's parser raises many kinds.
        return 1
    return int(value) if value is not None and value in _TRANSPOSES else 1


def read_stored(path: Location) -> np.ndarray:
    """A mask's values, unscaled and upright: [height, width], or [height, width, bands].

    A palette's indices are the values. JPEG is refused, since it does not keep them.
    """
    name = os.fspath(path)
    with open_file(path) as file, _naming_errors(name):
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
        image = _upright(image)
        if image.mode not in ("1", "L"):
            return np.asarray(image)
        # Pillow gives these as they look: stretched to 0-255, with black as 0.
        shown = np.asarray(image if image.mode == "L" else image.convert("L"))
        step = 255 if image.mode == "1" else 255 // (2**depth - 1)
        shown = 255 - shown if inverted else shown
        return shown // step if step > 1 else shown


def read_header(path: Location, file: IO[bytes] | None = None) -> Header:
    """Refuses an empty, non-image or oversized file without decoding it.

    Pass `file` if the path is already open.
    """
    name = os.fspath(path)
    with opened(path, file) as file, _naming_errors(name):
        image = _open(file, name)
        if not isinstance(image, Image.Image):
            return Header(
                "TIFF", image.imagelength, image.imagewidth, _bands(image.samplesperpixel)
            )
        width, height = image.size
        if image.format == "TIFF":  # Its size is already upright.
            return Header("TIFF", height, width, 4 if image.mode == "RGBA" else 3)
        if exif_orientation(image) >= 5:
            width, height = height, width
        return Header(str(image.format), height, width, 3)


def count_channels(paths: Sequence[Location]) -> int:
    """3, unless a sample of the readable files are all TIFFs with another number of bands."""
    samples = {}
    for path in paths[:: len(paths) // _CHANNEL_SAMPLE + 1]:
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
        if file.read(4) in _TIFF_SIGNATURES:
            return True
        try:
            return bool(_open_with_pillow(file))
        except (OSError, ValueError):
            return False


def open_file(path: Location) -> IO[bytes]:
    """Opens a local or gs:// file. Refuses a pipe or a device, on which a read may never end."""
    name = os.fspath(path)
    with _naming_errors(name):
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
def _naming_errors(name: str) -> Iterator[None]:
    """Turns any exception into a UserError that names the file."""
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
    signature = file.read(4)
    try:
        image = _open_with_pillow(file)
    except UnidentifiedImageError:
        if signature not in _TIFF_SIGNATURES:
            cause = "is not a JPEG, PNG, TIFF, BMP, GIF or WebP image" if signature else "is empty"
            raise UserError(f"{name} {cause}. Replace or remove it.") from None
    else:
        check_size(name, image.height, image.width)
        if image.format != "TIFF" or _pillow_is_lossless(image):
            return image
    file.seek(0)
    page = import_extra("tifffile", "geo").TiffFile(file).pages.first
    check_size(name, page.imagelength, page.imagewidth)
    return page


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_known_formats())
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(2) != b"\xff\xd8":
            raise
        # Pillow gives up on a JPEG whose EXIF has a damaged resolution, unless JFIF gives one.
        return Image.open(io.BytesIO(_JPEG_WITH_RESOLUTION + file.read()), formats=["JPEG"])


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # A TIFF turns itself here, and a PNG may have its EXIF after its pixels.
    orientation = exif_orientation(image)
    return image if orientation == 1 else image.transpose(_TRANSPOSES[orientation])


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


def _pillow_is_lossless(tiff: Image.Image) -> bool:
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
