"""Environment variables that nlnet sets, kept apart from those that the user set."""

import os
from collections.abc import Mapping

_originals: dict[str, str | None] = {}
_assigned: dict[str, str | None] = {}


def assign(variables: Mapping[str, str | None]) -> None:
    """Sets variables, or removes those that are None, and remembers the user's values."""
    for name, value in variables.items():
        _originals[name], _assigned[name] = from_user(name), value
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def assign_defaults(variables: Mapping[str, str]) -> None:
    """Sets those variables that the user has not set."""
    assign({name: value for name, value in variables.items() if from_user(name) is None})


def restore(*names: str) -> None:
    """Gives these variables, or by default all, the user's values back."""
    assign({name: from_user(name) for name in names or _assigned})


def from_user(name: str) -> str | None:
    value = os.environ.get(name)
    return _originals[name] if name in _assigned and _assigned[name] == value else value


def child_environment() -> dict[str, str]:
    """The environment without nlnet's changes, so that a child process chooses for itself."""
    values = {name: from_user(name) for name in {*os.environ, *_assigned}}
    return {name: value for name, value in values.items() if value is not None}
