"""The command line's entry, until it calls `nlnet.load`."""

from nlnet.runs import Run
from nlnet.serving.predictor import Predictor


def predict(workdir: str, source: str, out: str, checkpoint: str, batch_size: int | None) -> None:
    Predictor(Run.open(workdir), checkpoint, None, batch_size).predict_files(source, out)
