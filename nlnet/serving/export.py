"""Writes a run's model in float32, for use without the run directory."""

import json
import logging

import keras
from etils import epath

from nlnet.data.preprocess import value_range_of
from nlnet.errors import UserError
from nlnet.runs import Run
from nlnet.serving import export_process
from nlnet.serving.formats import FORMATS
from nlnet.serving.formats.exportable import Exportable
from nlnet.serving.output import Output
from nlnet.tasks.answers import create_answers
from nlnet.training.restore import restore_model

CLASS_NAMES = "class_names.json"

logger = logging.getLogger(__name__)


def export_run(
    run: Run,
    out: epath.PathLike,
    format: str = "savedmodel",
    checkpoint: str | int = "latest",
    quantize: str | None = None,
) -> None:
    """Exports a checkpoint, with `class_names.json` beside it, whichever engine Keras runs on.

    Args:
        run: The trained run.
        out: A folder that is new, empty, or holds an earlier export.
        format: "savedmodel" (`out` becomes one), "tflite" or "keras".
        checkpoint: "latest", "best" or a step.
        quantize: Must be None: no format is quantised.

    Example:
        >>> export_run(Run.open("runs/photos"), "exported", format="tflite")
    """
    if format not in FORMATS:
        raise UserError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if quantize is not None:
        raise UserError(f"Exports are float32, so leave out quantize={quantize!r}.")
    output, class_names = Output(out, "export"), run.metadata.class_names
    names_text = json.dumps(class_names, indent=2) + "\n"
    _check_other_formats(output.folder, format, names_text)
    chosen = run.checkpoints.read(checkpoint)
    answers = create_answers(run.config, class_names)
    value_range = value_range_of(run.config)
    exportable = Exportable(restore_model(run, chosen), run.metadata.channels, answers, value_range)
    with output.staging() as stage:
        if FORMATS[format].needs_tensorflow and keras.backend.backend() != "tensorflow":
            export_process.write(format, exportable, stage)
        else:
            FORMATS[format].write(exportable, stage)
        (stage / CLASS_NAMES).write_text(names_text)
        output.log_kept_files(stage)
    logger.info("Exported step %d as %s: %s", chosen.step, format, output.folder)


def _check_other_formats(folder: epath.Path, format: str, names_text: str) -> None:
    """The formats in a folder share one `class_names.json`, which must stay true for all."""
    if not (folder / CLASS_NAMES).exists() or (folder / CLASS_NAMES).read_text() == names_text:
        return
    for name, other in FORMATS.items():
        if name != format and (folder / other.file).exists():
            raise UserError(
                f"{folder / other.file} has other classes, and would lose its {CLASS_NAMES}. "
                "Give a new --out, or remove the earlier export."
            )
