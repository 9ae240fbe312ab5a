"""The export formats. Each is a module with `write(exportable, path)` and a row of this table."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nlnet.serving.formats.exportable import Exportable


class Format(NamedTuple):
    module: str  # imported on use, since it may need a framework that is not installed
    file: str  # the model's main file in --out
    needs_tensorflow: bool  # as Keras's backend

    def write(self, exportable: "Exportable", folder: Path) -> None:
        importlib.import_module(f"{__name__}.{self.module}").write(exportable, folder / self.file)


FORMATS = {
    "savedmodel": Format("saved_model", "saved_model.pb", needs_tensorflow=True),
    "tflite": Format("tflite", "model.tflite", needs_tensorflow=True),
    "keras": Format("keras_file", "model.keras", needs_tensorflow=False),
}
