"""Reads the --config.a.b=VALUE options."""

from collections.abc import Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from nlnet.config.fields import ALL_FIELDS
from nlnet.config.hints import hint
from nlnet.errors import UserError


def read_overrides(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the overrides by dotted name, and the words that are none.

    config_flags works on a template and not on the real config, for two reasons. `eval`,
    `predict` and `sweep` have no config yet. And it takes a field's type from its value, so it
    could not set a field that is None, nor read `a,b c` as two names. Values therefore stay
    text, which `nlnet.config` reads just as it does for Python callers.
    """
    argv = ["nlnet"]
    for word in words:
        name = _field_name(argv[-1]) if "=" not in argv[-1] else None
        if name in ALL_FIELDS and ALL_FIELDS[name].kind is bool and not word.startswith("-"):
            argv[-1] += f"={word}"  # absl's switches take a value only after "=".
        else:
            argv.append(word)
    for name in filter(None, map(_field_name, argv)):
        if name not in ALL_FIELDS:
            raise UserError(f"A config has no field {name}. {hint(name, prefix='--config.')}")

    flag_values = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", _template(), flag_values=flag_values, sys_argv=argv)
    _, *others = flag_values(argv, known_only=True)
    return config_flags.get_override_values(flag_values["config"]), others


def _field_name(word: str) -> str | None:
    option, dot, name = word.partition("=")[0].partition(".")
    return name if dot and option in ("--config", "--noconfig", "-config", "-noconfig") else None


def _template() -> ConfigDict:
    tree: dict[str, Any] = {}
    for name, field in ALL_FIELDS.items():
        section, _, leaf = name.rpartition(".")
        # For an object, config_flags makes a switch that also takes =None.
        placeholder = object() if field.kind is bool else ""
        (tree.setdefault(section, {}) if section else tree)[leaf] = placeholder
    return ConfigDict(tree, type_safe=False)
