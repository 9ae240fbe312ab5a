"""The structure of JPEG files, and the damage that Pillow passes over without a word."""

import os
from typing import IO, NamedTuple

import simplejpeg

START, END = b"\xff\xd8", b"\xff\xd9"

_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
_EXIF_OR_XMP, _SCAN = 0xE1, 0xDA
WHOLE_SCAN = b"\0\x3f\0"  # ends a sequential file's scan header, which some phones fill with zeros
_PADDING = 12  # equal bytes, after which the decoder is asked
_DAMAGE = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")


class Segments(NamedTuple):
    """What precedes the first scan."""

    height: int
    width: int
    is_plain: bool  # 8-bit grey or RGB, and nothing that makes libjpeg print a warning
    has_metadata: bool  # which may give an orientation
    is_sequential: bool
    scan: int  # where the compressed pixels start


def read_segments(file: IO[bytes]) -> Segments | None:
    """None unless this is a regular JPEG. Pillow would take five times as long over each file."""
    file.seek(0)
    if file.read(2) != START:
        return None
    frame, has_metadata, is_sequential = b"", False, False
    while len(head := file.read(4)) == 4 and head[0] == 0xFF:
        kind, length = head[1], int.from_bytes(head[2:]) - 2
        if length < 0 or (kind == _SCAN and not frame):
            break
        if kind == _SCAN:
            height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
            is_plain = file.read(length).endswith(WHOLE_SCAN) or not is_sequential
            is_plain &= frame[0] == 8 and frame[5:6] in (b"\1", b"\3") and height * width > 0
            return Segments(height, width, is_plain, has_metadata, is_sequential, file.tell())
        if kind in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME):
            frame, is_sequential = file.read(length), kind != _PROGRESSIVE_FRAME
        else:
            has_metadata |= kind == _EXIF_OR_XMP
            file.seek(length, os.SEEK_CUR)
    return None


def has_end(file: IO[bytes], scan: int) -> bool:
    """Looks for the end marker, after which phones append data. No scan can contain it."""
    file.seek(-2, os.SEEK_END)
    if file.read() == END:
        return True
    file.seek(scan)
    return END in file.read()


def is_padded(file: IO[bytes]) -> bool:
    """Whether spare bytes fill the end of the scan, of which libjpeg warns at each decode."""
    file.seek(-_PADDING - len(END), os.SEEK_END)
    return len(set(file.read(_PADDING))) == 1 and complaint(file) is not None


def repaired(file: IO[bytes]) -> bytes:
    """The content, with an end marker and a standard scan header. No pixel changes."""
    segments = read_segments(file)
    file.seek(0)
    content = file.read()
    if segments and segments.is_sequential:
        content = content[: segments.scan - 3] + WHOLE_SCAN + content[segments.scan :]
    return content + END


def is_complete(content: bytes) -> bool:
    """Whether libjpeg finds all the pixels in these bytes."""
    return _first_warning(content) is None


def complaint(file: IO[bytes]) -> str | None:
    """What libjpeg says of the compressed pixels. It fills in what it cannot decode."""
    warning = _first_warning(repaired(file))
    return warning if warning and warning.startswith(_DAMAGE) else None


def _first_warning(content: bytes) -> str | None:
    try:
        # The smallest output still reads all of the compressed data.
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return None
