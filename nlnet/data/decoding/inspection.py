"""The cheap check of image files, which also tells those that TensorFlow decodes correctly."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from nlnet.data.decoding.images import check_size, open_file, read_header, read_image

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_EXIF_OR_XMP, _SCAN = 0xE1, 0xDA
_FILES_PER_JOB = 256
_THREADS = 32


class ImageInfo(NamedTuple):
    ordinary: bool  # an upright, whole, 8-bit JPEG in grey or colour
    height: int
    width: int


def inspect_all(paths: list[str]) -> list[ImageInfo]:
    """Refuses the first file that is empty, cut off, too large or no image."""
    waits = _times_waited()
    first = _inspect_each(paths[:_FILES_PER_JOB])
    is_slow = _times_waited() - waits > _FILES_PER_JOB / 2  # a cold disk, a network or a bucket
    starts = range(_FILES_PER_JOB, len(paths), _FILES_PER_JOB)
    # Where nothing has to be waited for, threads only fight over the interpreter.
    with ThreadPoolExecutor(_THREADS if is_slow else 1) as pool:
        jobs = pool.map(_inspect_each, (paths[at : at + _FILES_PER_JOB] for at in starts))
        return first + [verdict for job in jobs for verdict in job]


def _times_waited() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _inspect_each(paths: list[str]) -> list[ImageInfo]:
    return [inspect(path) for path in paths]


def inspect(path: str) -> ImageInfo:
    with open_file(path) as file:
        if size := _ordinary_jpeg_size(file):
            check_size(path, *size)
            return ImageInfo(True, *size)
        header = read_header(path)
        if not _looks_whole(file, header.format):
            read_image(path, header.bands)
    return ImageInfo(False, header.height, header.width)


def _ordinary_jpeg_size(file: IO[bytes]) -> tuple[int, int] | None:
    """Walks the segments itself, as Pillow takes five times as long over each file."""
    if file.read(2) != _JPEG_START:
        return None
    size, has_metadata = None, False
    while len(head := file.read(4)) == 4 and head[0] == 0xFF:
        kind, length = head[1], int.from_bytes(head[2:]) - 2
        if kind == _SCAN:
            is_ordinary = size and all(size) and _has_jpeg_end(file)
            return size if is_ordinary and not (has_metadata and _is_turned(file)) else None
        if length < 0:
            break
        if kind in _HUFFMAN_FRAMES:
            frame = file.read(length)
            if frame[:1] != b"\x08" or frame[5:6] not in (b"\x01", b"\x03"):
                break
            size = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
        else:
            has_metadata |= kind == _EXIF_OR_XMP
            file.seek(length, os.SEEK_CUR)
    return None


def _has_jpeg_end(file: IO[bytes]) -> bool:
    """Phones append data of their own. The end's mark cannot occur inside a scan."""
    scan = file.tell()
    if _tail(file, 2) == _JPEG_END:
        return True
    file.seek(scan)
    return _JPEG_END in file.read()


def _is_turned(file: IO[bytes]) -> bool:
    try:
        return Image.open(file).getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
    except Exception:  # The full decoder then says what is wrong.
        return True


def _looks_whole(file: IO[bytes], format: str) -> bool:
    """Whether the file reaches its end. Where that cannot be told, it has to be decoded."""
    length = file.seek(0, os.SEEK_END)
    match format:
        case "JPEG" | "MPO":
            return _JPEG_END in _tail(file, 256)
        case "PNG":
            return b"IEND" in _tail(file, 12)
        case "BMP":
            file.seek(2)
            return 0 < int.from_bytes(file.read(4), "little") <= length
        case "TIFF":
            return _end_of_tiff(file) <= length
    return format in ("WEBP", "AVIF")  # Opening these has read all of them.


def _end_of_tiff(file: IO[bytes]) -> float:
    try:
        tags = Image.open(file).getexif()
    except OSError:  # bands that Pillow does not open
        return float("inf")
    names = ExifTags.Base
    offsets = tags.get(names.StripOffsets, tags.get(names.TileOffsets, float("inf")))
    lengths = tags.get(names.StripByteCounts, tags.get(names.TileByteCounts, float("inf")))
    return np.add(offsets, lengths).max()


def _tail(file: IO[bytes], length: int) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - length, 0))
    return file.read()
