"""Choices that must be made before Keras is imported: its backend, and TensorFlow's CPU library."""

import os
import platform
import sys

from nlnet.errors import UserError
from nlnet.support.extras import import_extra, is_installed


def select(name: str) -> None:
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


def tune_for_batches(images_at_once: int) -> None:
    """Turns oneDNN on, which TensorFlow does for recent Intel CPUs only.

    It is the faster on others too. But there, in TensorFlow 2.22, it convolves a batch of one
    image a hundred times more slowly.
    """
    if platform.machine() == "x86_64" and images_at_once > 1:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
