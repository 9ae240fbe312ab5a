"""Uses a trained run: `Predictor` labels images and files, and `export_run` writes a model."""

import importlib
from typing import TYPE_CHECKING, Any

from nlnet.serving.formats import FORMATS

if TYPE_CHECKING:
    from nlnet.serving.export import export_run
    from nlnet.serving.predictor import Predictor

__all__ = ["FORMATS", "Predictor", "export_run"]

# Imported on first use, so that `serving.output` and `FORMATS` need no framework.
_MODULES = {"Predictor": "predictor", "export_run": "export"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
