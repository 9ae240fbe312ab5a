"""Train, evaluate and export convolutional networks that see more context.

>>> import nlnet
>>> nlnet.train("classify", "runs/photos", {"data.path": "photos"})
>>> nlnet.evaluate("runs/photos")["top1"]
>>> nlnet.load("runs/photos").predict(["cat.jpg"])["classes"]
>>> nlnet.export("runs/photos", "exported")
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlnet.api import check, evaluate, export, follow, load, summary, train

__version__ = "0.2.0"
__all__ = ["check", "evaluate", "export", "follow", "load", "summary", "train"]

_MODULES = ("config", "data", "errors", "layers", "models")


def __getattr__(name: str) -> Any:
    # Lazy, because importing Keras fixes its backend and takes seconds.
    if name in _MODULES:
        return importlib.import_module(f"nlnet.{name}")
    if name in __all__:
        return getattr(importlib.import_module("nlnet.api"), name)
    raise AttributeError(f"module 'nlnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
