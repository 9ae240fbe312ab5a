"""Paths in buckets that behave like local ones.

etils reaches a bucket through TensorFlow, or through gcsfs where that is not installed. Left as
they are, gcsfs overwrites a file that is opened for appending and caches listings for ever,
TensorFlow's walk makes a request for each file, and neither raises OSError for every failure.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from etils.epath import backend, gpath

from nlnet.errors import UserError


@contextlib.contextmanager
def _request(path: "BucketPath") -> Iterator[None]:
    try:
        yield
        if path._backend is backend.fsspec_backend:  # Other processes write to the bucket too.
            backend.fsspec_backend.fs(path).invalidate_cache()
    except (OSError, MemoryError, UserError):
        raise
    except ImportError as error:
        raise UserError(
            f"Reading {path} needs TensorFlow or gcsfs ({error}). "
            "Install gcsfs from nlnet's source folder: pip install '.[gcs]'"
        ) from error
    except Exception as error:  # TensorFlow, gcsfs and Google's login each have their own kinds.
        kind = FileNotFoundError if type(error).__name__ == "NotFoundError" else OSError
        raise kind(f"{path}: {error}") from error


def _as_request(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(path: "BucketPath", *args: Any, **kwargs: Any) -> Any:
        with _request(path):
            return method(path, *args, **kwargs)

    return wrapped


class BucketPath(gpath.PosixGPath):
    """An `epath.Path` in a bucket. Paths derived from it, as with `/`, keep its type."""

    copy = _as_request(gpath.PosixGPath.copy)
    exists = _as_request(gpath.PosixGPath.exists)
    mkdir = _as_request(gpath.PosixGPath.mkdir)
    replace = _as_request(gpath.PosixGPath.replace)
    rmtree = _as_request(gpath.PosixGPath.rmtree)
    stat = _as_request(gpath.PosixGPath.stat)
    unlink = _as_request(gpath.PosixGPath.unlink)

    @_as_request
    def is_dir(self) -> bool:
        # The back ends answer False when access is denied; `exists` raises.
        return self.exists() and super().is_dir()

    @_as_request
    def glob(self, pattern: str) -> Iterator[Self]:
        return iter(list(super().glob(pattern)))

    def resolve(self, strict: bool = False) -> Self:
        return self

    def iterdir(self) -> Iterator[Self]:
        """Yields nothing for a missing folder, since an empty one need not exist in a bucket."""
        folders, files = self._list()
        return (self / name for name in folders + files)

    def walk(self) -> Iterator[tuple[Self, list[str], list[str]]]:  # type: ignore[override]
        """Like `os.walk`, top down, except that errors are raised."""
        folders, files = self._list()
        yield self, folders, files
        for name in folders:
            yield from (self / name).walk()

    @contextlib.contextmanager
    def open(self, mode: str = "r", **options: Any) -> Iterator[IO[Any]]:  # type: ignore[override]
        """What is written is uploaded in one piece, and only if the block raises nothing."""
        with self._reading() if "r" in mode else self._writing(append="a" in mode) as file:
            if "b" in mode:
                yield file
            else:
                options["encoding"] = "utf-8"
                text = io.TextIOWrapper(file, **options)
                yield text
                text.detach()  # Flushes, and leaves the file open.

    @contextlib.contextmanager
    def _reading(self) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            with _request(self):
                file = stack.enter_context(super().open("rb"))
            yield io.BufferedReader(_Download(self, file))

    @contextlib.contextmanager
    def _writing(self, append: bool) -> Iterator[IO[bytes]]:
        content = io.BytesIO()
        if append and self.exists():
            content.write(self.read_bytes())
        yield content
        with _request(self), super().open("wb") as file:
            file.write(content.getvalue())

    @_as_request
    def _list(self) -> tuple[list[str], list[str]]:
        """The names of the folders and of the files directly inside."""
        if not self.exists():
            return [], []
        if self._backend is backend.fsspec_backend:
            store = backend.fsspec_backend.fs(self)
            _, folders, files = next(store.walk(str(self), on_error="raise"))
            return folders, [name for name in files if name]  # "" is the folder's own marker
        folders, files = [], []
        for name in self._backend.listdir(str(self)):
            # Cloud Storage ends a folder's name in a slash. Other stores need to be asked.
            is_folder = name.endswith("/") or ("." not in name and (self / name).is_dir())
            if name := name.rstrip("/"):
                (folders if is_folder else files).append(name)
        return folders, files


class _Download(io.RawIOBase):
    """A back end's open file, with the interface and the errors of a local one."""

    def __init__(self, path: BucketPath, file: IO[Any]) -> None:
        self._path, self._file = path, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _request(self._path):
            self._file.seek(offset, whence)
            return self._file.tell()

    def readall(self) -> bytes:
        with _request(self._path):
            return self._file.read()

    def readinto(self, buffer: Any) -> int:
        with _request(self._path):
            content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
