"""Configs: their fields, loading and checks. Nothing here imports Keras."""

from ml_collections import ConfigDict as Config

from nlnet.config.loading import load, override
from nlnet.config.schema import check, defaults, flatten, from_values, task_info

__all__ = ["Config", "check", "defaults", "flatten", "from_values", "load", "override", "task_info"]
