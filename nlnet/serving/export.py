"""`nlnet export`: writes a run's model in float32, for use without the run directory."""

import json
import logging

from etils import epath

from nlnet.errors import UserError
from nlnet.runs import Run
from nlnet.serving.output import Output
from nlnet.serving.signatures import write_saved_model, write_tflite
from nlnet.training.restore import restore_model

CLASS_NAMES = "class_names.json"
_WRITERS = {
    "savedmodel": write_saved_model,
    "keras": lambda model, run, folder: model.save(folder / "model.keras"),
    "tflite": lambda model, run, folder: write_tflite(model, run.config, folder / "model.tflite"),
}

logger = logging.getLogger(__name__)


def export(
    workdir: epath.PathLike,
    out: epath.PathLike,
    checkpoint: str = "latest",
    format: str = "savedmodel",
) -> None:
    """`out` becomes a SavedModel, or gets `model.keras` or `model.tflite`."""
    if format not in _WRITERS:
        raise UserError(f"The format must be one of {', '.join(_WRITERS)}, not {format!r}.")
    run = Run.open(workdir)
    output = Output(out, "export")
    chosen = run.checkpoints.read(checkpoint)
    model = restore_model(run, chosen)
    with output.staging() as stage:
        _WRITERS[format](model, run, stage)
        (stage / CLASS_NAMES).write_text(json.dumps(run.metadata.class_names, indent=2) + "\n")
    logger.info("Exported step %d as %s: %s", chosen.step, format, output.folder)
