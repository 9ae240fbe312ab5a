"""Keeps what the frameworks print as they start, to show it if the start fails."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator

from nlnet.runtime import environment

_LINES_SHOWN = 60
# A library that aborts leaves Python no chance to print. This program sees its input close without
# a word, and copies the file, which it was given as descriptor 1, to the real error stream.
_SHOW_AFTER_ABORT = """import os
if not os.read(0, 1):
    os.lseek(1, 0, 0)
    os.write(2, os.read(1, 2**20))"""

_lines: list[str] = []


def is_quiet() -> bool:
    """Setting TF_CPP_MIN_LOG_LEVEL brings the frameworks' own messages back."""
    return environment.from_user("TF_CPP_MIN_LOG_LEVEL") is None


@contextlib.contextmanager
def captured() -> Iterator[None]:
    """Diverts descriptor 2, which native libraries write to before they read their log level."""
    # The descriptor is the whole process's, so a background thread would hide the program's output.
    in_background = threading.current_thread() is not threading.main_thread()
    if in_background or not sys.__stderr__ or not is_quiet():
        yield
        return
    sys.__stderr__.flush()
    with (
        tempfile.TemporaryFile(buffering=0) as file,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SHOW_AFTER_ABORT],
            stdin=subprocess.PIPE,
            stdout=file,
            start_new_session=True,  # out of Ctrl-C's reach
        ) as watcher,
    ):
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            sys.__stderr__.flush()
            os.dup2(original, 2)
            os.close(original)
            watcher.communicate(b".")
            file.seek(0)
            _lines.extend(filter(str.strip, file.read().decode(errors="replace").splitlines()))


def with_startup_output(message: str) -> str:
    if not _lines:
        return message
    return "\n  ".join([f"{message}\nThe runtime printed:", *_lines[-_LINES_SHOWN:]])
