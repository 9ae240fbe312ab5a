"""Writes TensorFlow's formats in a child process, for when this one's Keras runs on JAX."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from nlnet import runtime
from nlnet.config import runtime_settings
from nlnet.errors import UserError
from nlnet.serving.formats import FORMATS

if TYPE_CHECKING:  # The child must set up its process before it imports Keras.
    from nlnet.serving.formats.exportable import Exportable

_MODEL, _JOB, _ERROR = "model.keras", "job.pickle", "error.txt"


def write(format: str, exportable: "Exportable", folder: Path) -> None:
    """Does `FORMATS[format].write(exportable, folder)` with Keras on TensorFlow."""
    import cloudpickle

    from nlnet.models import save_network
    from nlnet.models.custom.serialization import custom_objects

    try:  # Classes from the user's script or notebook travel whole, since the child lacks them.
        job = cloudpickle.dumps((exportable._replace(model=None), custom_objects(exportable.model)))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"Cannot pass the model's custom layers to the process that exports ({error}). "
            "Define them in a module of their own, and import that."
        ) from error
    with tempfile.TemporaryDirectory() as name:
        exchange = Path(name)
        save_network(exportable.model, exchange / _MODEL)
        (exchange / _JOB).write_bytes(job)
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, format, exchange, folder],
            env=runtime.child_environment() | {"PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if (exchange / _ERROR).exists():
            raise UserError((exchange / _ERROR).read_text("utf-8"))
    if child.returncode:
        raise UserError(
            f"The process that exports with TensorFlow failed with status {child.returncode}:\n"
            + "\n".join(child.stderr.splitlines()[-20:])
        )


def _main(format: str, exchange: Path, folder: Path) -> None:
    try:
        runtime.own_process()
        runtime.select(runtime_settings({}), needs_tensorflow=True)
        runtime.start()
        import keras

        from nlnet.models import load_network

        exportable, custom_objects = pickle.loads((exchange / _JOB).read_bytes())
        with keras.saving.custom_object_scope(custom_objects):
            model = load_network(exchange / _MODEL)
        FORMATS[format].write(exportable._replace(model=model), folder)
    except UserError as error:
        (exchange / _ERROR).write_text(str(error), "utf-8", "backslashreplace")


if __name__ == "__main__":
    _main(sys.argv[1], *map(Path, sys.argv[2:]))
