"""A study, and the list of runs that it expands to."""

import dataclasses
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from nlnet import config as configs
from nlnet.config import Config
from nlnet.config.text import format_value
from nlnet.errors import UserError
from nlnet.runs import storage

Values = Mapping[str, Any]
Variants = Mapping[str, Values]

MAX_RUNS = 10_000
_FOLDER_NAME = re.compile(r"\w[\w.+=-]{0,99}")

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Study:
    """Variants of a base config, each trained with several seeds.

    Args:
        base: A shipped NAME[:VARIANT], or a FILE.py[:VARIANT].
        variants: Each variant's overrides by its name, or a function from the base config to
            that dict. The first variant is the report's baseline.
        seeds: The number of runs of each variant.
        settings: Overrides for all variants.

    Example:
        >>> Study("quickstart", {"sgd": {}, "adamw": {"train.optimizer": "adamw"}}, seeds=2)
    """

    base: str
    variants: Variants | Callable[[Config], Variants]
    seeds: int = 3
    settings: Values = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One variant with one seed."""

    variant: str
    position: int  # the variant's index in its study
    config: Config
    path: epath.Path
    options: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.variant}/{self.path.name}"

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "nlnet", "train", *self.options, f"--workdir={self.path}"]


def plan(study: Study, workdir: epath.PathLike, overrides: Values) -> list[Trial]:
    """Returns every run, checked. They go seed by seed, so a partial sweep can be compared too."""
    shared = configs.flatten(study.settings) | configs.flatten(overrides)
    if not isinstance(study.base, str | os.PathLike):  # Each run's own process must load it.
        raise UserError("A study's base is a config's name or file. Put changes in its settings.")
    base = configs.load(study.base, shared)
    try:
        variants = study.variants(base) if callable(study.variants) else study.variants
    except Exception as error:  # The function may be the user's own program.
        raise UserError(f"Cannot make the study's variants of {study.base}: {error!r}") from error
    _check(variants, study.seeds, base)
    variants = {name: configs.flatten(values) for name, values in variants.items()}
    for name in overrides:
        if all(name in values for values in variants.values()):
            logger.warning("The study sets %s itself, so --config.%s has no effect.", name, name)

    trials = []
    for seed in range(base.seed, base.seed + study.seeds):
        for position, (variant, values) in enumerate(variants.items()):
            changes = {**shared, **values, "seed": seed}
            config = configs.override(base, changes)
            options = [f"--config.{name}={format_value(config[name])}" for name in changes]
            path = storage.as_path(workdir) / variant / f"seed{seed}"
            trials.append(
                Trial(variant, position, config, path, (f"--config={study.base}", *options))
            )
    return trials


def _check(variants: Variants, seeds: int, base: Config) -> None:
    if not (isinstance(variants, Mapping) and variants):
        raise UserError("A study's variants must be a dict from each name to its fields.")
    if type(seeds) is not int or not 1 <= seeds * len(variants) <= MAX_RUNS:
        raise UserError(f"Seeds must be a count that gives 1 to {MAX_RUNS:,} runs, not {seeds!r}.")
    names: dict[tuple[Any, ...], str] = {}
    for name, values in variants.items():
        if not (isinstance(name, str) and _FOLDER_NAME.fullmatch(name)):
            raise UserError(
                f"The variant {name!r} names a folder, so use up to 100 letters, digits and _.+=-"
            )
        if not isinstance(values, Mapping) or "seed" in values:
            raise UserError(f"The variant {name} must be a dict of fields other than seed.")
        try:
            config = configs.override(base, values)
        except UserError as error:
            raise UserError(f"In the variant {name}: {error}") from error
        if (twin := names.setdefault(tuple(configs.flatten(config).values()), name)) != name:
            raise UserError(
                f"The variants {twin} and {name} come out the same on this base. "
                "Set the fields that tell them apart in both."
            )
