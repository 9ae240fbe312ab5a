"""Writes a run's model in float32, for use without the run directory."""

from etils import epath

from nlnet.errors import UserError
from nlnet.runs import Run
from nlnet.serving.export import export


def export_run(
    run: Run,
    out: epath.PathLike,
    format: str = "savedmodel",
    checkpoint: str = "latest",
    quantize: str | None = None,
) -> None:
    if quantize is not None:
        raise UserError(f"Exports are float32 and cannot be quantised to {quantize!r}.")
    export(run.path, out, checkpoint, format)
