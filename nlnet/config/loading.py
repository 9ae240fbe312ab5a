"""Finds and runs config files, and applies overrides."""

import inspect
import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from nlnet.config.fields import FIELDS
from nlnet.config.schema import check, copy, defaults, flatten
from nlnet.config.text import parse_value
from nlnet.errors import UserError


def load(
    spec: str | os.PathLike[str] | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Loads a config and checks it.

    Args:
        spec: A shipped NAME[:VARIANT], a FILE.py[:VARIANT], or a config, which is left unchanged.
        overrides: New values, by dotted name or in nested dicts. Text is read as on the command
            line, so "3,4" is a list of two numbers.

    Returns:
        A new config.

    Example:
        >>> config = load("segment:unet", {"data.path": "streets", "train": {"epochs": 10}})
    """
    config = _run_file(os.fspath(spec)) if isinstance(spec, str | os.PathLike) else spec
    if not _is_config(config):
        raise UserError(
            "A config is a shipped name, a .py file, or what nlnet.config.load() or defaults() "
            f"returns, not {spec!r:.100}. Give changes to one as overrides."
        )
    return override(config, {} if overrides is None else overrides)


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a checked copy with these overrides, which are as for `load`."""
    if not isinstance(overrides, Mapping | ConfigDict):
        raise UserError(f"Overrides are a dict like {{'train.epochs': 3}}, not {overrides!r:.100}.")
    fields = FIELDS[config.task]
    values = {
        name: parse_value(fields[name], value)
        if isinstance(value, str) and name in fields
        else value
        for name, value in flatten(overrides).items()
    }
    return check(copy(config, values))


def runtime_settings(overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a `config.runtime` with these `runtime.*` overrides, before any config is known."""
    return override(defaults("classification"), overrides).runtime  # All tasks have the same.


def shipped_configs() -> dict[str, Path]:
    """Returns the file of each config that comes with nlnet, by name."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def _run_file(spec: str) -> ConfigDict:
    path, variant = _locate(spec)
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"it has no variants, so leave out ':{variant}'.")
        config = get_config(variant) if variant else get_config()
    except Exception as error:  # The file is the user's own program.
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"Cannot take get_config() from {path}: {cause}") from error
    if not _is_config(config):
        raise UserError(f"get_config() in {path} must return a filled-in nlnet.config.defaults().")
    return config


def _locate(spec: str) -> tuple[Path, str]:
    """Returns the config's file and its variant."""
    if match := re.fullmatch(r"(.*?\.py)(?::(.*))?", spec):
        path = Path(os.path.expanduser(match[1]))
        if not path.is_file():
            raise UserError(f"There is no config file {match[1]}.")
        return path, match[2] or ""
    name, _, variant = spec.partition(":")
    shipped = shipped_configs()
    if name not in shipped:
        raise UserError(
            f"There is no config {name!r}. Give a .py file, or one of {', '.join(shipped)}."
        )
    return shipped[name], variant


def _is_config(value: Any) -> bool:
    return isinstance(value, ConfigDict) and value.get("task") in FIELDS
