"""What nlnet raises."""

import contextlib
import numbers
from collections.abc import Iterator


class UserError(ValueError):
    """Names the cause and the fix. The command line prints it without a traceback."""


class Interrupted(Exception):
    """A signal stopped the work early, and it is saved."""

    def __init__(self, signal_number: int, what: str) -> None:
        super().__init__(f"{what}. The same command resumes.")
        self.exit_status = 128 + signal_number


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UserError(f"{name} must be a whole number of 1 or more, not {value!r}.")


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """A missing permission or a full disk is the user's to fix too."""
    try:
        yield
    except OSError as error:
        raise UserError(str(error)) from error
