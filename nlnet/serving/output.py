"""The --out folder, which only a command that succeeds changes."""

import contextlib
import itertools
import logging
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from nlnet.data.readers.listing import is_clutter
from nlnet.errors import UserError
from nlnet.runs.storage import as_path, is_remote

_PARTIAL = ".partial-"

logger = logging.getLogger(__name__)


class Output:
    """A folder that is new, empty, or marked as the output of an earlier run of `command`."""

    def __init__(self, folder: epath.PathLike, command: str) -> None:
        self.folder = as_path(folder)
        self._command, self._marker = command, self.folder / f".nlnet-{command}"
        if not self.folder.exists() or self._marker.exists():
            return
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Give a new or empty folder as --out.")
        if not all(is_clutter(entry.name) for entry in self.folder.iterdir()):
            raise UserError(
                f"{self.folder} holds files that nlnet {command} did not write. "
                "Give a new or empty folder as --out."
            )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A local folder to write into. Its files move into place if the block succeeds."""
        with _StopSignals() as signals, contextlib.ExitStack() as stack:
            # On the same file system, so that the moves are quick and atomic.
            parent = None if is_remote(self.folder) else stack.enter_context(self._local_folder())
            partial = Path(stack.enter_context(tempfile.TemporaryDirectory("", _PARTIAL, parent)))
            with contextlib.suppress(OSError, NotImplementedError):  # Not all disks have locks.
                stack.enter_context(_lock(partial))
            stage = partial / "files"
            stage.mkdir()
            with signals.interrupting():
                yield stage
            self._publish(stage)

    def log_kept_files(self, stage: Path) -> None:
        """Names what is in the folder already and will stay beside the staged files."""
        names = (path.relative_to(self.folder).parts for path in walk_files(self.folder))
        kept = sorted("/".join(parts) for parts in names if not stage.joinpath(*parts).exists())
        if kept:
            listed = ", ".join(kept[:5]) + f" and {len(kept) - 5} more" * (len(kept) > 5)
            logger.warning("Kept from before this %s: %s", self._command, listed)

    @contextlib.contextmanager
    def _local_folder(self) -> Iterator[Path]:
        """Makes the folder, and removes it again if it stays empty."""
        folder = Path(self.folder)
        new = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for partial in folder.glob(f"{_PARTIAL}*/"):
                # A killed process has released its lock, and a running one has not.
                with contextlib.suppress(OSError, NotImplementedError):
                    _lock(partial).acquire().lock.release()
                    shutil.rmtree(partial)
            yield folder
        finally:
            for path in new:
                with contextlib.suppress(OSError):
                    path.rmdir()

    def _publish(self, stage: Path) -> None:
        files = sorted(filter(Path.is_file, stage.rglob("*")))
        targets = [self.folder / file.relative_to(stage) for file in files]
        for folder in sorted({self.folder, *(target.parent for target in targets)}):
            folder.mkdir(parents=True, exist_ok=True)
        self._marker.write_text("nlnet may replace the files in this folder.\n")
        for file, target in zip(files, targets, strict=True):
            if is_remote(self.folder):
                target.write_bytes(file.read_bytes())
            else:
                file.replace(target)


def walk_files(top: epath.Path) -> Iterator[epath.Path]:
    """The files at any depth, on a disk or in a bucket, without hidden ones and other clutter."""
    for folder, folders, files in top.walk():
        folders[:] = [name for name in folders if not is_clutter(name)]
        yield from (folder / name for name in files if not is_clutter(name))


def _lock(partial: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(partial / "lock", blocking=False)


class _StopSignals:
    """Holds back Ctrl-C and SIGTERM, and delivers them when the block has cleaned up.

    Only the default handlers are replaced: a program's own decide for themselves.
    """

    def __init__(self) -> None:
        self._received, self._interrupts = 0, False
        on_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._handlers = {
            number: handler
            for number, handler in handlers.items()
            if on_main_thread and handler in (signal.SIG_DFL, signal.default_int_handler)
        }

    def __enter__(self) -> "_StopSignals":
        for number in self._handlers:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._received:
            signal.raise_signal(self._received)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Within this, a signal stops the work at once."""
        self._interrupts = True
        try:
            if self._received:
                raise KeyboardInterrupt
            yield
        finally:
            self._interrupts = False

    def _receive(self, number: int, frame: object) -> None:
        self._received = number
        if self._interrupts:
            self._interrupts = number == signal.SIGINT  # SIGTERM often comes twice.
            raise KeyboardInterrupt
