"""The command line. Help and config mistakes are answered before any framework is imported."""

import contextlib
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from absl import app, flags

from nlnet import runtime
from nlnet.cli.parser import parse
from nlnet.errors import Interrupted, UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. It can be called again in the same process.

    Args:
        argv: The words after `nlnet`; by default the process's own.

    Returns:
        The exit status: 0, 1 for a refusal, 2 for a wrong option, or 128 plus a signal's number.

    Example:
        >>> main(["train", "--config=quickstart", "--workdir=runs/quickstart"])
    """
    if argv is None:
        runtime.own_process()
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        app.run(_run, ["nlnet", *words], flags_parser=lambda argv: parse(argv[1:]))
    except SystemExit as stop:  # absl and argparse always end this way.
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    return 0


def _run(arguments: Namespace) -> int:
    try:
        from nlnet.cli import commands

        with _plain_log_messages():
            getattr(commands, arguments.command)(arguments)
    except (UserError, OSError) as error:
        print(f"nlnet {arguments.command}: {error}", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return interruption.exit_status
    except KeyboardInterrupt:
        return 130
    return 0


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar swaps the stream to print above itself.
        print(record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def _plain_log_messages() -> Iterator[None]:
    """Prints nlnet's messages without absl's prefix. Other libraries log through absl."""
    logger, verbosity = logging.getLogger("nlnet"), flags.FLAGS["verbosity"]
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_StderrHandler()], False
    if not verbosity.present:
        verbosity.unparse()  # Back to warnings only: absl.app turns on every library's INFO.
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        verbosity.unparse()
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
