"""Sets the environment up for an engine, and then imports the frameworks."""

import contextlib
import dataclasses
import gc
import importlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.runtime import choice, cluster, environment, hardware, onednn, output, packages
from nlnet.support.extras import is_installed

# TensorFlow's TPU build otherwise takes the TPU's lock as it is imported.
_NO_TPU = {"TPU_LOAD_LIBRARY": "0", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": None}
_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3"}
_PJRT_TPUS = ("v5e", "v5p", "v6e")


@dataclasses.dataclass
class _Process:
    is_ours: bool = False
    is_started: bool = False
    is_export_only: bool = False


_process, _lock = _Process(), threading.RLock()


def select(
    settings: Config, *, train_config: Config | None = None, needs_tensorflow: bool = False
) -> str:
    """Chooses the engine and sets the environment for it, without importing a framework.

    Args:
        settings: `config.runtime`.
        train_config: The whole config, if the process is about to train.
        needs_tensorflow: For export: TensorFlow on the CPU, unless Keras is already imported
            or this is a user's program whose engine would be JAX.

    Returns:
        "tensorflow" or "jax".

    Example:
        >>> runtime.select(config.runtime, train_config=config)
        >>> runtime.start()
    """
    with _lock:
        active = choice.active_engine()
        if needs_tensorflow:
            choice.require("tensorflow")
            # A program that may go on to train on JAX keeps it, and exports in a child process.
            needs_tensorflow = _process.is_ours or choice.choose_engine(settings) != "jax"
        engine = (active or "tensorflow") if needs_tensorflow else choice.choose_engine(settings)
        if active:
            if active == "tensorflow" and train_config is not None:
                onednn.warn_if_too_late(train_config)
            return engine
        _process.is_export_only = needs_tensorflow
        environment.restore()
        environment.assign({"KERAS_BACKEND": engine})
        environment.assign_defaults(onednn.variables(train_config) | _QUIET)
        if engine == "jax" or needs_tensorflow:
            environment.assign(_NO_TPU)
            environment.assign_defaults({"TF_FORCE_GPU_ALLOW_GROWTH": "true"})
            return engine
        environment.assign_defaults({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
        tpu = cluster.tpu_target(settings)
        # A program's later calls may want the TPU that this one does not.
        if tpu == cluster.LOCAL or (not tpu and not _process.is_ours and hardware.has_tpu()):
            prepare_tensorflow()
        else:
            environment.assign(_NO_TPU)
        return engine


def prepare_tensorflow() -> None:
    """Sets the variables with which TensorFlow finds this machine's TPU as it is imported.

    `select` does this. A program needs it only if it imports Keras or TensorFlow before that.

    Example:
        >>> import nlnet.runtime
        >>> nlnet.runtime.prepare_tensorflow()
        >>> import keras
    """
    # Why the TPU's runtime did not load is logged only at the lowest level.
    variables = {"TF_CPP_MIN_LOG_LEVEL": "0"}
    libtpu = importlib.util.find_spec("libtpu")
    library = environment.from_user("TPU_LIBRARY_PATH")
    if not library and libtpu and libtpu.origin:
        library = variables["TPU_LIBRARY_PATH"] = str(Path(libtpu.origin).with_name("libtpu.so"))
    if library and packages.has_tensorflow_tpu() and hardware.tpu_version() in _PJRT_TPUS:
        variables["NEXT_PLUGGABLE_DEVICE_USE_C_API"] = "true"
        variables["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = library
    environment.assign_defaults(variables)


def start() -> None:
    """Imports Keras on the selected engine, quietly unless TF_CPP_MIN_LOG_LEVEL is set."""
    with _lock:
        if _process.is_started:
            return
        try:
            with output.captured(), _collector_paused():
                _import_frameworks()
        except Exception as error:
            message = f"The engine did not start: {type(error).__name__}: {error}"
            raise UserError(output.with_startup_output(message)) from error
        if output.is_quiet() and _process.is_ours:
            for library in ("tensorflow", "absl"):
                logging.getLogger(library).setLevel(logging.ERROR)
        _process.is_started = True


def own_process() -> None:
    """Says that no other program shares this process, so `start` may change global settings."""
    _process.is_ours = True


def hold_no_device() -> None:
    """Leaves the accelerators to child processes that are started with `child_environment()`."""
    environment.assign(_NO_TPU)
    environment.assign_defaults(_QUIET)


def is_export_only() -> bool:
    """Whether an export started TensorFlow, and so without the accelerators."""
    return _process.is_export_only


def _import_frameworks() -> None:
    importlib.import_module("keras")
    on_jax = choice.active_engine() == "jax"
    if on_jax:  # also if the user imported Keras, and `select` therefore set nothing
        environment.assign(_NO_TPU)
    if is_installed("tensorflow"):
        devices = importlib.import_module("tensorflow").config
        has_gpus = devices.list_physical_devices("GPU")  # Looking for them is noisy too.
        if has_gpus and (on_jax or _process.is_export_only):
            with contextlib.suppress(RuntimeError):  # The user's own TensorFlow already has them.
                devices.set_visible_devices([], "GPU")
    if on_jax:  # JAX's TPU runtime reads this variable too.
        environment.restore("TPU_LOAD_LIBRARY")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Modules are never garbage, and scanning them again and again takes seconds."""
    was_enabled, is_first_import = gc.isenabled(), "keras" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if _process.is_ours and is_first_import:
            gc.freeze()
        if was_enabled:
            gc.enable()
