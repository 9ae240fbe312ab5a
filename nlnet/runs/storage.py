"""Paths on a disk or in a bucket, and atomic writes to them."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from etils import epath
from PIL import Image

from nlnet.errors import UserError
from nlnet.runs.buckets import BucketPath

PARTIAL = ".partial"


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def as_path(path: epath.PathLike) -> epath.Path:
    """A user's path as an object whose methods work alike on a disk and in a bucket."""
    if not is_remote(path):
        return epath.Path(path).expanduser()
    if not is_remote(remote := BucketPath(str(path))):
        raise UserError(f"Cannot open {path}. Give a local path, or one that starts with gs://.")
    return remote


def absolute(path: str) -> str:
    """A path that means the same from any working directory. An empty one stays empty."""
    return path if not path or is_remote(path) else os.path.realpath(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[IO[bytes]]:
    """Opens a seekable file that replaces `path` in one step, if the block raises nothing."""
    if is_remote(path):
        with as_path(path).open("wb") as file:
            yield file
        return
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_picture(picture: Image.Image, path: epath.Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        picture.save(file, "PNG", compress_level=1)
