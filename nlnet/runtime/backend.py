"""Picks Keras's backend, which must happen before Keras is imported."""

import os
import sys

from nlnet.config import defaults
from nlnet.errors import UserError
from nlnet.runtime import choice
from nlnet.support.extras import import_extra, is_installed


def select(name: str) -> None:
    if name == "auto":
        name = choice.choose_engine(defaults("classification").runtime)
    if "keras" in sys.modules and (active := sys.modules["keras"].backend.backend()) != name:
        raise UserError(f"Keras already runs on {active}. Set KERAS_BACKEND={name} and restart.")
    os.environ["KERAS_BACKEND"] = name
    if name == "jax":
        import_extra("jax", "jax")
    elif not is_installed("tensorflow"):
        raise UserError(
            "This needs TensorFlow: pip install tensorflow. "
            "Training and evaluation also run with --config.runtime.backend=jax."
        )
