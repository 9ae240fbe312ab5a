"""Imports Keras on the right backend, without TensorFlow's start-up noise."""

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator

from nlnet.runtime import backend
from nlnet.support.extras import is_installed


def start(name: str) -> None:
    """Setting TF_CPP_MIN_LOG_LEVEL brings TensorFlow's own messages back."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        backend.select(name)
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with _error_stream_discarded(), _kept_from_the_collector():
        backend.select(name)
        importlib.import_module("keras")
        if is_installed("tensorflow"):  # Looking for GPUs is noisy too.
            importlib.import_module("tensorflow").config.list_physical_devices()
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).setLevel(logging.ERROR)


@contextlib.contextmanager
def _error_stream_discarded() -> Iterator[None]:
    """TensorFlow's libraries write to the descriptor before they read their log level."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextlib.contextmanager
def _kept_from_the_collector() -> Iterator[None]:
    """Modules are never garbage, and looking through them again and again takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
