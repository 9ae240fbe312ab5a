"""Configs: their fields, loading and checks. Nothing here imports Keras."""

from ml_collections import ConfigDict as Config

from nlnet.config.loading import load, override, runtime_settings
from nlnet.config.schema import (
    check,
    defaults,
    flatten,
    from_values,
    image_size,
    inherit,
    set_optimizer,
    task_info,
)

__all__ = [
    "Config",
    "check",
    "defaults",
    "flatten",
    "from_values",
    "image_size",
    "inherit",
    "load",
    "override",
    "runtime_settings",
    "set_optimizer",
    "task_info",
]
