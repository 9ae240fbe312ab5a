"""The command line's entry, until it calls `nlnet.export`."""

from nlnet.runs import Run
from nlnet.serving.exporting import export_run


def export(workdir: str, out: str, checkpoint: str, format: str) -> None:
    export_run(Run.open(workdir), out, format, checkpoint)
