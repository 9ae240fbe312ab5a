"""The command line. Help and config mistakes are answered before any framework is imported."""

import logging
import sys
from collections.abc import Sequence

from nlnet.cli.parser import parse
from nlnet.errors import UserError
from nlnet.runtime.interruption import Interrupted


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    from nlnet.cli import commands

    _show_log_messages()
    try:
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


class _ErrorStreamHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar swaps the stream to print above itself.
        print(record.getMessage(), file=sys.stderr)


def _show_log_messages() -> None:
    logger = logging.getLogger("nlnet")
    logger.handlers, logger.propagate = [_ErrorStreamHandler()], False
    logger.setLevel(logging.INFO)
