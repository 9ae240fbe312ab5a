"""Makes configs from the table of fields, and checks them against it."""

import difflib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from nlnet.config.fields import FIELDS, TASKS, Field, TaskInfo
from nlnet.errors import UserError

_KIND_WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def defaults(task: str) -> ConfigDict:
    """A "classification" or "segmentation" config to fill in. It takes no new fields."""
    return from_values(task, {})


def task_info(config: ConfigDict) -> TaskInfo:
    return TASKS[config.task]


def flatten(tree: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The values by dotted name."""
    values: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, ConfigDict | Mapping):
            values |= {f"{name}.{key}": inner for key, inner in flatten(value).items()}
        else:
            values[name] = value
    return values


def from_values(task: str, values: Mapping[str, Any]) -> ConfigDict:
    """The defaults with these values, given by dotted name, each checked."""
    tree: dict[str, Any] = {"task": task}
    for name, value in {
        **{k: field.default for k, field in FIELDS[task].items()},
        **values,
    }.items():
        if name != "task":
            value = _checked(name, find_field(task, name), value)
            section, _, leaf = name.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[leaf] = value
    return ConfigDict(tree, type_safe=False).lock()


def check(config: ConfigDict) -> ConfigDict:
    """A copy in which every value has its field's type, or a refusal."""
    config = from_values(config.task, flatten(config))
    train = config.train
    if train.batch_size % train.accumulate:
        raise UserError(
            f"train.batch_size ({train.batch_size}) must be a multiple of "
            f"train.accumulate ({train.accumulate})."
        )
    if train.sync_batch_norm and train.accumulate > 1:
        raise UserError(
            "train.sync_batch_norm cannot span micro-batches, which run one after another. "
            "Turn it off, or set train.accumulate=1."
        )
    return config


def find_field(task: str, name: str) -> Field:
    fields = FIELDS[task]
    if name not in fields:
        close = difflib.get_close_matches(name, fields, n=1)
        hint = f"Did you mean {close[0]}?" if close else "docs/config.md lists the fields."
        raise UserError(f"A {task} config has no field {name}. {hint}")
    return fields[name]


def _checked(name: str, field: Field, value: Any) -> Any:
    if value is None and field.default is None:
        return None
    if not field.many:
        return _checked_item(name, field, value)
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_checked_item(f"Each of {name}", field, item) for item in items)


def _checked_item(name: str, field: Field, value: Any) -> Any:
    if field.kind is float and type(value) is int:
        value = float(value)
    if type(value) is not field.kind:
        raise UserError(f"{name} must be {_KIND_WORDS[field.kind]}, not {value!r}.")
    if not field.rule.holds(value):
        raise UserError(f"{name} must be {field.rule.words}, not {value!r}.")
    return value
