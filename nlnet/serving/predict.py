"""`nlnet predict`: labels a file or a folder with a run's model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from etils import epath

from nlnet.data.decoding.images import read_image
from nlnet.runs import Run
from nlnet.serving.inputs import Input, find_inputs
from nlnet.serving.network import Network
from nlnet.serving.output import Output
from nlnet.serving.segmenting import Segmenter
from nlnet.support.progress import progress_bar
from nlnet.support.tables import write_csv
from nlnet.training.restore import restore_model

TABLE = "predictions.csv"

logger = logging.getLogger(__name__)


def predict(
    workdir: epath.PathLike,
    source: epath.PathLike,
    out: epath.PathLike,
    checkpoint: str = "latest",
    batch_size: int | None = None,
) -> None:
    """Writes `predictions.csv`, or for segmentation a mask and an overlay of each input."""
    run = Run.open(workdir)
    segments = run.config.task == "segmentation"
    output = Output(out, "predict")
    inputs = find_inputs(source, output.folder, volumes=segments)
    network = Network(restore_model(run, checkpoint), run.config, batch_size)
    with output.staging() as stage, progress_bar("Predicting", len(inputs)) as advance:
        if segments:
            Segmenter(network, run.config.data.tile_size, advance).write_masks(inputs, stage)
        else:
            _write_table(network, inputs, run.metadata.class_names, stage / TABLE, advance)
    result = output.folder if segments else output.folder / TABLE
    logger.info("Labelled %d file%s: %s", len(inputs), "s" * (len(inputs) != 1), result)


def _write_table(
    network: Network,
    inputs: list[Input],
    class_names: Sequence[str],
    path: Path,
    advance: Callable[[float], None],
) -> None:
    def decode(file: Input) -> tuple[str, np.ndarray]:
        return file.name, network.view(read_image(file.path, network.channels))

    def rows() -> Iterator[tuple[object, ...]]:
        for name, logits in network.run(decode, inputs):
            best = int(logits.argmax())
            yield name, class_names[best], best, float(1 / np.exp(logits - logits[best]).sum())
            advance(1)

    write_csv(path, ("file", "class", "class_id", "probability"), rows())
