"""Decodes image files inside a TensorFlow graph, to the pixels that `images.py` gives.

It runs in SavedModels and on the hosts of a TPU pod, so it uses neither Python nor XLA. A file
that TensorFlow's decoders would misread fails an assertion.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nlnet.data.decoding import jpeg, metadata
from nlnet.data.decoding.images import MAX_PIXELS, PNG_DEPTH_OFFSET
from nlnet.data.decoding.metadata import bytes_at, contains, integer, require, select, traced
from nlnet.data.preprocess import DTYPE, Box, ValueRange, scale

MAX_JPEG_PIXELS = (2**29 - 1) // 3  # TensorFlow's own limit

_DCT = "INTEGER_ACCURATE"  # gives Pillow's pixels; TensorFlow's default does not
_CROP_MARGIN = 2  # Colour is interpolated across columns, so those at a crop's edge would differ.
_ADOBE_SEGMENT = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"
_ZEROED_SCAN = r"\x00\x0c\x03\x01\C\x02\C\x03\C\x00\x00\x00"  # See `jpeg.WHOLE_SCAN`.
_LUMA = (19595, 38470, 7471)  # ITU-R 601, in 65536ths
_PNG_HEADER_BYTES = 33
_PNG_GREY, _PNG_PALETTE, _PNG_ALPHA = 0, 3, 4  # colour types; the last is a flag

# The most common kind of PNG needs only TensorFlow's decoder: 8 bits at most, no alpha, sides below
# 16,384, and no extra chunks. A search for those spares most files the slow walk over their chunks.
_SIMPLE_PNG = r"\CPNG\r\n\x1a\n\C{4}IHDR(?:\x00\x00[\x00-\x3f]\C){2}[\x01-\x08][\x00\x02\x03]"
_PNG_EXTRAS = ("tRNS", "eXIf", "Raw profile type exif", "XML:com.adobe.xmp")


def decode(content: tf.Tensor, channels: int, value_range: ValueRange = DTYPE) -> tf.Tensor:
    """Decodes the bytes of one file to the picture that `read_image` gives.

    Args:
        content: A scalar string with a JPEG, a PNG, an uncompressed BMP or an opaque GIF.
        channels: 1 for grey or 3 for RGB.
        value_range: What becomes black and white in a 16-bit PNG.

    Returns:
        uint8 [height, width, channels], upright, with transparency laid over white. Any other
        file, or one that is too large, raises InvalidArgumentError when the graph runs.

    Example:
        >>> decode(tf.io.read_file("cat.jpg"), 3).shape
        TensorShape([375, 500, 3])
    """
    content = tf.convert_to_tensor(content)
    image = tf.cond(
        tf.strings.regex_full_match(tf.strings.substr(content, 0, 26), _SIMPLE_PNG),
        lambda: tf.cond(
            contains(content, *_PNG_EXTRAS),
            lambda: _png_decoder(value_range)(content),
            lambda: tf.io.decode_png(content, 3),
        ),
        lambda: tf.cond(
            is_ordinary_jpeg(content),
            lambda: decode_jpeg(content),
            lambda: _any_decoder(value_range)(content),
        ),
    )
    if channels == 1:
        luma = tf.reduce_sum(tf.cast(image, tf.int32) * _LUMA, -1, keepdims=True)
        image = tf.cast((luma + 2**15) // 2**16, tf.uint8)
    return tf.ensure_shape(image, (None, None, channels))


@traced(0)
def decode_mask(content: tf.Tensor) -> tf.Tensor:
    """A PNG mask's values as upright int32 [height, width], by the rules of `masks.py`."""
    reason = "masks in records must be PNGs. Prepare the data set again, from arrays."
    with require(tf.strings.substr(content, 0, 4) == b"\x89PNG", reason):
        content = _png_within_limit(content)
    depth, colour_type = tf.unstack(bytes_at(content, PNG_DEPTH_OFFSET, 2))

    def values_of(png: tf.Tensor, channels: int, bits: Any = depth) -> tf.Tensor:
        """Undoes the decoder's stretch to 16 bits."""
        stretched = tf.cast(tf.io.decode_png(png, channels, tf.uint16), tf.int32)
        return stretched // (65535 // (2**bits - 1))

    def from_palette() -> tf.Tensor:
        """TensorFlow gives no indices, so the palette is replaced by one in which they are grey."""
        chunks = metadata.png_chunks(content)
        pixels = tf.strings.reduce_join(select(chunks, tf.strings.substr(chunks, 4, 4) == b"IDAT"))
        palette = _png_chunk(b"PLTE", bytes(value for value in range(256) for _ in "rgb"))
        header = tf.strings.substr(content, 0, _PNG_HEADER_BYTES)
        return values_of(header + palette + pixels + _png_chunk(b"IEND", b""), 3, bits=8)[..., :1]

    def from_channels() -> tf.Tensor:
        red, green, blue, alpha = tf.unstack(values_of(content, 4), 4, -1)
        is_grey = tf.reduce_all((red == green) & (red == blue))
        is_hidden = (colour_type >= _PNG_ALPHA) & _is_flat(red) & ~_is_flat(alpha)
        with (
            require(is_grey, "a mask is colour-coded. Store ids as grey values."),
            require(~is_hidden, "a mask is drawn in its transparency. Store ids as grey values."),
        ):
            return tf.identity(red[..., None])

    cases = [
        (colour_type == _PNG_GREY, lambda: values_of(content, 1)),
        (colour_type == _PNG_PALETTE, from_palette),
    ]
    values = tf.case(cases, from_channels)
    return tf.cond(
        contains(content, *_PNG_EXTRAS),
        lambda: _upright(values, metadata.png_orientation(metadata.png_chunks(content))),
        lambda: values,
    )[..., 0]


def is_ordinary_jpeg(content: tf.Tensor) -> tf.Tensor:
    """Whether this is an upright JPEG in grey or RGB, as the two functions below need."""

    def check() -> tf.Tensor:
        height, width, components = tf.unstack(tf.io.extract_jpeg_shape(content, tf.int64), 3)
        fits = (height * width <= MAX_JPEG_PIXELS) & (components <= 3)
        return fits & ~contains(content, _ZEROED_SCAN) & (_jpeg_orientation(content) == 1)

    return tf.cond(tf.io.is_jpeg(content), check, lambda: tf.constant(False))


def decode_jpeg(content: tf.Tensor) -> tf.Tensor:
    """All of an ordinary JPEG, in RGB."""
    return tf.io.decode_jpeg(content, 3, dct_method=_DCT)


def decode_jpeg_crop(content: tf.Tensor, choose: Callable[[Any, Any], Box]) -> tf.Tensor:
    """Decodes only the box that `choose(height, width)` gives, to the same pixels."""
    shape = tf.io.extract_jpeg_shape(content)
    top, left, height, width = choose(shape[0], shape[1])
    start = tf.maximum(left - _CROP_MARGIN, 0)
    end = tf.minimum(left + width + _CROP_MARGIN, shape[1])
    window = tf.stack([top, start, height, end - start])
    part = tf.io.decode_and_crop_jpeg(content, window, 3, dct_method=_DCT)
    return Box(0, left - start, height, width).crop(part)


@functools.cache
def _any_decoder(value_range: ValueRange) -> Callable[[tf.Tensor], tf.Tensor]:
    return traced(0)(lambda content: _any_format(content, value_range))


@functools.cache
def _png_decoder(value_range: ValueRange) -> Callable[[tf.Tensor], tf.Tensor]:
    return traced(0)(lambda content: _png(content, value_range))


def _any_format(content: tf.Tensor, value_range: ValueRange) -> tf.Tensor:
    decoders = {b"\xff\xd8": _jpeg, b"\x89P": _png_decoder(value_range), b"GI": _gif, b"BM": _bmp}
    matches = tf.strings.substr(content, 0, 2) == list(decoders)
    reason = "only JPEG, PNG, BMP and GIF files are decoded inside TensorFlow. Convert it to PNG."
    with require(tf.reduce_any(matches), reason):
        index = tf.argmax(matches, output_type=tf.int32)
    return tf.switch_case(index, [functools.partial(each, content) for each in decoders.values()])


def _jpeg_orientation(content: tf.Tensor) -> tf.Tensor:
    has_metadata = contains(content, r"Exif\x00\x00", "tiff:Orientation")
    return tf.cond(has_metadata, lambda: metadata.jpeg_orientation(content), lambda: tf.constant(1))


def _with_standard_scan(content: tf.Tensor) -> tf.Tensor:
    segments = metadata.jpeg_segments(content)
    is_sequential = tf.reduce_any(
        tf.strings.substr(segments, 0, 2)[:, None] == [b"\xff\xc0", b"\xff\xc1"]
    )
    end = tf.reduce_sum(tf.strings.length(segments))
    head, rest = tf.strings.substr(content, 0, end - 3), tf.strings.substr(content, end, -1)
    return tf.where(is_sequential, head + jpeg.WHOLE_SCAN + rest, content)


def _jpeg(content: tf.Tensor) -> tf.Tensor:
    height, width, components = tf.unstack(tf.io.extract_jpeg_shape(content), 3)
    # Pillow takes CMYK to be inverted, as Adobe stores it. TensorFlow has to be told.
    marked = tf.cond(
        components == 4,
        lambda: b"\xff\xd8" + _ADOBE_SEGMENT + tf.strings.substr(content, 2, -1),
        lambda: content,
    )
    with _require_size(height, width, MAX_JPEG_PIXELS):
        image = decode_jpeg(_with_standard_scan(marked))
    return _upright(image, _jpeg_orientation(content))


def _png(content: tf.Tensor, value_range: ValueRange) -> tf.Tensor:
    content = _png_within_limit(content)
    depth, colour_type = tf.unstack(bytes_at(content, PNG_DEPTH_OFFSET, 2))

    def read_extras() -> tuple[tf.Tensor, tf.Tensor]:
        chunks = metadata.png_chunks(content)
        return metadata.chunk_data(chunks, b"tRNS"), metadata.png_orientation(chunks)

    key, orientation = tf.cond(
        contains(content, *_PNG_EXTRAS), read_extras, lambda: (tf.constant(b""), tf.constant(1))
    )

    def over_white(colour: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
        colour, alpha = tf.cast(colour, tf.int32), tf.cast(alpha, tf.int32)
        return tf.cast(255 - ((255 - colour) * alpha + 127) // 255, tf.uint8)

    def from_16_bits() -> tf.Tensor:
        colour, alpha = tf.split(tf.io.decode_png(content, 4, tf.uint16)[None], [3, 1], -1)
        return over_white(scale(colour, value_range, tf), scale(alpha, DTYPE, tf))[0]

    def from_8_bits() -> tf.Tensor:
        # Asked for alpha where there is none, TensorFlow makes 1- to 4-bit images nearly clear.
        return tf.cond(
            (colour_type >= _PNG_ALPHA) | (key != b""),
            lambda: over_white(*tf.split(tf.io.decode_png(content, 4), [3, 1], -1)),
            lambda: tf.io.decode_png(content, 3),
        )

    image = tf.cond(depth == 16, from_16_bits, from_8_bits)
    return _upright(image, orientation)


def _gif(content: tf.Tensor) -> tf.Tensor:
    header = bytes_at(content, 6, 5)
    width, height = tf.unstack(integer(tf.reshape(header[:4], [2, 2]), little_endian=True))
    start = 13 + tf.where(header[4] >= 128, 6 * 2 ** (header[4] % 8), 0)  # past the palette

    def measure(head: tf.Tensor) -> tuple[Any, Any]:
        """A block starts with its length. An empty one precedes each extension, and the frame."""
        is_frame = (head[0] == 0) & (head[1] != ord("!"))
        return tf.where(head[0] > 0, head[0] + 1, tf.where(is_frame, 10, 3)), is_frame

    body = tf.strings.substr(content, tf.minimum(start, tf.strings.length(content)), -1)
    blocks = metadata.split_segments(b"\0" + body, 0, measure)
    controls = tf.io.decode_raw(
        select(blocks[1:], blocks[:-1] == b"\0!\xf9"), tf.uint8, fixed_length=2
    )
    is_opaque = tf.reduce_all(controls[:, 1] % 2 == 0)
    fills_canvas = blocks[-1] == b"\0,\0\0\0\0" + tf.strings.substr(content, 6, 4)
    reason = "TensorFlow misreads a GIF with transparency. Convert it to PNG."
    with _require_size(height, width), require(is_opaque & fills_canvas, reason):
        image = tf.io.decode_image(content, 3, expand_animations=False)
    return tf.ensure_shape(image, (None, None, 3))


def _bmp(content: tf.Tensor) -> tf.Tensor:
    fields = integer(tf.reshape(bytes_at(content, 14, 20), [5, 4]), little_endian=True)
    header_size, width, height, planes_and_bits, compression = tf.unstack(fields)
    bits = planes_and_bits // 2**16

    def from_palette() -> tf.Tensor:
        palette = tf.reshape(bytes_at(content, 14 + header_size, 1024), [256, 4])[:, 2::-1]
        indices = tf.cast(tf.io.decode_bmp(content, 3)[..., 0], tf.int32)
        return tf.gather(tf.cast(palette, tf.uint8), indices)

    is_plain = (header_size >= 40) & (compression == 0) & tf.reduce_any(bits == [8, 24, 32])
    reason = "TensorFlow decodes only uncompressed BMPs of 8, 24 or 32 bits. Convert it to PNG."
    with require(is_plain, reason), _require_size(tf.abs(height), width):
        return tf.cond(bits == 8, from_palette, lambda: tf.io.decode_bmp(content, 3))


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turn() -> tf.Tensor:
        swapped = tf.cond(orientation >= 5, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
        flips = tf.gather([[0, 0], [0, 1], [1, 1], [1, 0]], (orientation - 1) % 4)
        return tf.reverse(swapped, tf.where(flips == 1)[:, 0])

    return tf.cond(orientation == 1, lambda: image, turn)


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def _png_within_limit(content: tf.Tensor) -> tf.Tensor:
    width, height = tf.unstack(integer(tf.reshape(bytes_at(content, 16, 8), [2, 4])))
    with _require_size(height, width):
        return tf.identity(content)


def _require_size(height: tf.Tensor, width: tf.Tensor, limit: int = MAX_PIXELS) -> Any:
    pixels = tf.cast(height, tf.int64) * tf.cast(width, tf.int64)
    return require(pixels <= limit, f"it has more than {limit:,} pixels. Cut it into smaller ones.")


def _is_flat(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_min(values) == tf.reduce_max(values)
