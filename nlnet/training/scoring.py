"""Scores a run's checkpoints, one or as they appear."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from nlnet import data
from nlnet.config import Config
from nlnet.data.source import Split
from nlnet.errors import UserError
from nlnet.runs import Checkpoint, Run, storage
from nlnet.runs.checkpoints import MODEL
from nlnet.support.progress import progress_bar
from nlnet.tasks import create_task
from nlnet.training import charts
from nlnet.training.engines.base import create_engine
from nlnet.training.engines.evaluator import Evaluation, Evaluator
from nlnet.training.restore import check_weights, model_in
from nlnet.training.schedule import Schedule

_SECONDS_BETWEEN_LOOKS = 2
_DEVICE_BATCH = 128

logger = logging.getLogger(__name__)


def evaluate(
    run: Run,
    config: Config,
    checkpoints: Iterator[Checkpoint],
    split_name: str = "val",
    data_path: str | None = None,
    batch_size: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Each checkpoint's scores. `config` is the run's, with this machine's runtime."""
    engine = create_engine(config.runtime)
    class_names = run.metadata.class_names
    split = _open_split(run, config, split_name, data_path)
    model = model_in(engine.precision, config, len(class_names), run.metadata.channels)
    task = create_task(config, len(class_names))
    # The run's batch may have been spread over many more devices than this machine has.
    batch_size = batch_size or min(
        config.train.batch_size // config.train.accumulate, _DEVICE_BATCH * engine.devices
    )
    evaluator = None
    for checkpoint in checkpoints:
        check_weights(checkpoint, model)
        engine.place({MODEL + path: array for path, array in checkpoint.weights().items()})
        evaluator = evaluator or Evaluator(engine, model, task, class_names, batch_size)
        with engine.explained_errors():
            evaluation = _with_bar(evaluator, split)
        if engine.is_chief:
            _save_pictures(
                run, evaluation, f"{'data' if data_path else split_name}_{checkpoint.step}"
            )
            yield {"step": checkpoint.step} | evaluation.scores


def follow(run: Run, patience_seconds: float) -> Iterator[Checkpoint]:
    """The newest checkpoint whenever there is a new one, up to the run's last."""
    step, deadline = 0, time.monotonic() + patience_seconds
    while True:
        if max(run.checkpoints.steps(), default=0) > step:
            checkpoint = run.checkpoints.latest()
            if checkpoint and checkpoint.step > step:
                yield checkpoint
                step, deadline = checkpoint.step, time.monotonic() + patience_seconds
        run = Run.open(run.path)  # Its length may have changed.
        if step >= Schedule(run.config.train, run.metadata.train_examples).total_steps:
            return
        if time.monotonic() > deadline:
            raise UserError(f"No new checkpoint came in {patience_seconds:g} s. Is the run alive?")
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _open_split(run: Run, config: Config, name: str, data_path: str | None) -> Split:
    if data_path:
        return data.open_evaluation(
            config, data_path, run.metadata.class_names, run.metadata.channels
        )
    source = data.open_source(config)
    if source.class_names != run.metadata.class_names:
        raise UserError(
            f"The classes in {config.data.path} have changed since training. "
            "Score a folder with --data, which matches classes by name."
        )
    if name not in source.splits:
        raise UserError(f"The run's data has no {name} examples. Give others with --data.")
    return source.splits[name]


def _with_bar(evaluator: Evaluator, split: Split) -> Evaluation:
    with progress_bar("Evaluating", len(split) / evaluator.engine.shard.count) as advance:

        def proceed(examples: int) -> bool:
            advance(examples)
            return True

        evaluation = evaluator(split, proceed)
    assert evaluation is not None
    return evaluation


def _save_pictures(run: Run, evaluation: Evaluation, name: str) -> None:
    confusion = charts.confusion_matrix(evaluation.confusion, run.metadata.class_names)
    for kind, picture in {"confusion": confusion, "preview": evaluation.preview}.items():
        path = run.path / "eval" / f"{kind}_{name}.png"
        try:
            if picture:
                storage.save_picture(picture, path)
                logger.info("Wrote %s", path)
        except OSError as error:  # A read-only run can still be scored.
            logger.warning("Cannot write %s: %s", path, error)
