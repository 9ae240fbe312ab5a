"""Progress of work with a known size: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount that is done."""
    console = rich.console.Console(stderr=True, force_jupyter=False)
    bar = rich.progress.Progress(console=console, transient=True, refresh_per_second=2)
    advance = functools.partial(bar.advance, bar.add_task(description, total=total))
    if console.is_terminal:
        with bar:
            yield advance
        return
    last_line = time.monotonic()

    def advance_with_lines(amount: float) -> None:
        nonlocal last_line
        advance(amount)
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{description}: {bar.tasks[0].percentage:.0f}%", file=sys.stderr)

    yield advance_with_lines
