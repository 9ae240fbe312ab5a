"""Refusals that list the ways to read some data, each with settings to paste into a shell."""

import shlex
from collections.abc import Iterable

from nlnet.errors import UserError

RENAME_BACK = (
    "If that folder was renamed or moved inside data.path, give it its old name and place back: "
    "an existing run cannot follow it."
)


class LayoutError(UserError):
    """The files are not in a layout that the reader knows, or can be read in several ways."""


def flags(**fields: str) -> str:
    """Command-line options for fields of `data`, quoted for a shell."""
    return " ".join(f"--config.data.{name}={shlex.quote(value)}" for name, value in fields.items())


def choose(problem: str, readings: Iterable[tuple[str, str]]) -> LayoutError:
    """An error that states a problem, then each reading's description and its `flags`."""
    lines = [f"{description}:\n  {options}" for description, options in readings]
    return LayoutError("\n".join([problem, *lines]))
