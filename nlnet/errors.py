"""What nlnet raises."""

import contextlib
from collections.abc import Iterator


class UserError(ValueError):
    """Names the cause and the fix. The command line prints it without a traceback."""


class Interrupted(Exception):
    """A signal stopped the work early, and it is saved."""

    def __init__(self, signal_number: int, what: str) -> None:
        super().__init__(f"{what}. The same command resumes.")
        self.exit_status = 128 + signal_number


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """A missing permission or a full disk is the user's to fix too."""
    try:
        yield
    except OSError as error:
        raise UserError(str(error)) from error
