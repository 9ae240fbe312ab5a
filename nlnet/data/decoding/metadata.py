"""Reads the structure of JPEG and PNG files, and their EXIF orientation, inside a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from nlnet.data.decoding.images import GRAPH_REFUSAL

_MAX_SEGMENTS = 2**16
_MAX_COMPRESSED_TEXT = 2**17  # bytes, which bounds the memory that they unpack to
_START_OF_SCAN = 0xDA
_ORIENTATION_TAG = 0x0112
_SHORT, _LONG = (3, 8), (4, 9)  # TIFF's integer types, unsigned and signed
_EXIF_PREFIX, _XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"


def traced(*ranks: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function of string tensors with these ranks a subroutine that all graphs share.

    Each operation of a graph slows its start, and each of an inlined branch slows every run.
    """
    return tf.function(
        input_signature=[tf.TensorSpec([None] * rank, tf.string) for rank in ranks],
        autograph=False,
        experimental_attributes={"_noinline": True},
    )


def require(condition: Any, reason: str) -> Any:
    """A scope whose operations run only if the condition holds."""
    return tf.control_dependencies([tf.debugging.Assert(condition, [GRAPH_REFUSAL + reason])])


def bytes_at(content: tf.Tensor, start: Any, count: int) -> tf.Tensor:
    """`count` bytes as int32, with zeros past the end."""
    part = tf.strings.substr(content, tf.minimum(start, tf.strings.length(content)), count)
    return tf.cast(tf.io.decode_raw(part, tf.uint8, fixed_length=count), tf.int32)


def integer(digits: tf.Tensor, little_endian: Any = False) -> tf.Tensor:
    """The int32 in the bytes along the last axis."""
    scales = 256 ** np.arange(digits.shape[-1], dtype=np.int32)
    return tf.reduce_sum(digits * tf.where(little_endian, scales, scales[::-1]), -1)


def contains(content: tf.Tensor, *words: str) -> tf.Tensor:
    """Whether any word occurs. RE2 finds single words far faster than their alternation."""
    rest = content
    for word in words:
        rest = tf.strings.regex_replace(rest, word, "", replace_global=False)
    return tf.strings.length(rest) < tf.strings.length(content)


def select(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """`values[mask]` of a vector, in a tenth of the operations."""
    return tf.gather_nd(values, tf.where(mask))


def split_segments(
    content: tf.Tensor, start: int, measure: Callable[[tf.Tensor], tuple[Any, Any]]
) -> tf.Tensor:
    """Cuts a file up. From 8 bytes, `measure` gives a segment's length and whether it is last."""
    end = tf.strings.length(content)

    def step(at: Any, count: Any, segments: Any) -> tuple[Any, ...]:
        length, is_last = measure(bytes_at(content, at, 8))
        length = tf.clip_by_value(length, 1, end - at)
        segments = segments.write(count, tf.strings.substr(content, at, length))
        return tf.where(is_last, end, at + length), count + 1, segments

    empty = tf.TensorArray(tf.string, 0, dynamic_size=True, element_shape=[])
    at, _, segments = tf.while_loop(
        lambda at, count, _: (at < end) & (count < _MAX_SEGMENTS), step, (start, 0, empty)
    )
    with require(at >= end, f"it has more than {_MAX_SEGMENTS:,} segments. Save it again."):
        return segments.stack()


@traced(0)
def png_chunks(content: tf.Tensor) -> tf.Tensor:
    """Each chunk with its length, type and checksum."""
    return split_segments(
        content,
        8,
        lambda head: (integer(head[:4]) + 12, tf.reduce_all(head[4:] == list(b"IEND"))),
    )


@traced(1, 0)
def chunk_data(chunks: tf.Tensor, prefix: Any) -> tf.Tensor:
    """The rest of the last chunk whose type and data start with the prefix; empty if none does."""
    found = _last(_after(chunks, prefix))
    return tf.strings.substr(found, 0, tf.maximum(tf.strings.length(found) - 4, 0))


@traced(0)
def jpeg_segments(content: tf.Tensor) -> tf.Tensor:
    """Each segment from the start marker on, up to and with the header of the first scan."""

    def measure(head: tf.Tensor) -> tuple[Any, Any]:
        marker = tf.where(head[0] == 0xFF, head[1], 0)
        # Padding, stray bytes and markers that have no length are passed one byte at a time.
        has_length = (marker >= 0xC0) & (marker < 0xFF) & ((marker < 0xD0) | (marker > 0xD9))
        return tf.where(has_length, integer(head[2:4]) + 2, 1), marker == _START_OF_SCAN

    return split_segments(content, 0, measure)


@traced(0)
def jpeg_orientation(content: tf.Tensor) -> tf.Tensor:
    """As `images.exif_orientation` reads it."""
    segments = jpeg_segments(content)
    app1 = select(segments, tf.strings.substr(segments, 0, 2) == b"\xff\xe1")
    exif = tf.strings.reduce_join(_after(app1, _EXIF_PREFIX))
    return _orientation(exif, _last(_after(app1, _XMP_PREFIX)))


@traced(1)
def png_orientation(chunks: tf.Tensor) -> tf.Tensor:
    """The same for a PNG. ImageMagick and GIMP store EXIF as hexadecimal text."""
    text = _png_text(chunks, b"Raw profile type exif")
    digits = tf.strings.regex_replace(text, r"^(?:[^\n]*\n){3}|[^0-9a-fA-F]", "")
    codes = tf.cast(tf.io.decode_raw(tf.strings.lower(digits), tf.uint8), tf.int32)
    values = tf.where(codes > ord("9"), codes - ord("a") + 10, codes - ord("0"))
    pairs = tf.reshape(values[: tf.size(values) // 2 * 2], [-1, 2])
    each_byte = [bytes([value]) for value in range(256)]
    from_text = tf.strings.reduce_join(tf.gather(each_byte, pairs[:, 0] * 16 + pairs[:, 1]))
    exif = chunk_data(chunks, b"eXIf")
    exif = tf.where(exif == b"", from_text, exif)
    return _orientation(exif, _png_text(chunks, b"XML:com.adobe.xmp"))


@traced(1, 0)
def _png_text(chunks: tf.Tensor, keyword: Any) -> tf.Tensor:
    """The text under a keyword, from any of PNG's three kinds of text chunk."""
    plain = chunk_data(chunks, b"tEXt" + keyword + b"\0")
    plain += chunk_data(chunks, b"iTXt" + keyword + b"\0\0")
    international = chunk_data(chunks, b"iTXt" + keyword + b"\0\1\0")
    packed = chunk_data(chunks, b"zTXt" + keyword + b"\0\0") + tf.strings.regex_replace(
        international, r"^[^\x00]*\x00[^\x00]*\x00", "", replace_global=False
    )

    def unpack() -> tf.Tensor:
        is_small = tf.strings.length(packed) <= _MAX_COMPRESSED_TEXT
        with require(is_small, "its compressed metadata is too large. Save it without."):
            return tf.io.decode_compressed(packed, "ZLIB")

    return tf.cond(packed == b"", lambda: plain, unpack)


@traced(0, 0)
def _orientation(exif: tf.Tensor, xmp: tf.Tensor) -> tf.Tensor:
    """Looks for the tag in EXIF's first directory, and in XMP only if EXIF has none."""
    tiff = tf.strings.regex_replace(exif, r"^(?:Exif\x00\x00)+", "", replace_global=False)
    length, signature = tf.strings.length(tiff), tf.strings.substr(tiff, 0, 4)
    little = signature == b"II*\0"
    is_sound = (little | (signature == b"MM\0*")) & (length >= 8)

    start = integer(bytes_at(tiff, 4, 4), little)
    start = tf.where((start < 0) | (start > length - 2), length, start + 2)
    count = integer(bytes_at(tiff, tf.maximum(start - 2, 0), 2), little)
    count = tf.where(start + 12 * count <= length, count, 0)
    table = tf.io.decode_raw(tf.strings.substr(tiff, start, 12 * count), tf.uint8)
    entries = tf.cast(tf.reshape(table, [-1, 12]), tf.int32)  # tag, type, count, value
    kinds = integer(entries[:, 2:4], little)[:, None]
    is_short, is_long = (tf.reduce_any(kinds == each, -1) for each in (_SHORT, _LONG))
    values = tf.where(is_short, integer(entries[:, 8:10], little), integer(entries[:, 8:], little))
    repeats = integer(entries[:, 4:8], little)
    values = tf.where(
        (is_short & (repeats == 2)) | ((is_short | is_long) & (repeats == 1)), values, 1
    )
    is_tag = integer(entries[:, :2], little) == _ORIENTATION_TAG
    from_exif = select(values, is_tag & (repeats != 0))

    found = tf.strings.regex_replace(xmp, r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*', r"\1")
    from_xmp = tf.where(found == xmp, 1, bytes_at(found, 0, 1)[0] - ord("0"))
    value = tf.concat([from_exif, [from_xmp]], 0)[0]
    return tf.where((is_sound | (length == 0)) & (value >= 1) & (value <= 8), value, 1)


def _after(segments: tf.Tensor, prefix: Any) -> tf.Tensor:
    """The rest of each segment that has this prefix after its first four bytes."""
    length = tf.strings.length(prefix)
    heads = tf.strings.substr(segments, 0, 4 + length) + b"\xff" * 4  # Some are shorter than that.
    matches = select(segments, tf.strings.substr(heads, 4, length) == prefix)
    return tf.strings.substr(matches, 4 + length, -1)


def _last(strings: tf.Tensor) -> tf.Tensor:
    return tf.concat([[b""], strings], 0)[-1]
