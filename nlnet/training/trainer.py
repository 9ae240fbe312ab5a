"""Sets a run up from its config, or from where it stopped, and hands it to the loop."""

import contextlib
import logging

import keras
import numpy as np
from etils import epath

from nlnet import data, models
from nlnet.config import Config, override
from nlnet.errors import UserError
from nlnet.runs import Run, RunMetadata, storage
from nlnet.runs.metrics import Record
from nlnet.runtime.interruption import Signals
from nlnet.tasks import create_task
from nlnet.training.engines.base import Engine, create_engine
from nlnet.training.engines.evaluator import Evaluator
from nlnet.training.loop import Loop
from nlnet.training.progress import Progress
from nlnet.training.recorder import Recorder
from nlnet.training.restore import check_fit, model_in
from nlnet.training.schedule import Schedule
from nlnet.training.step import TrainingStep

logger = logging.getLogger(__name__)


def train(config: Config, workdir: epath.PathLike) -> Run:
    """Trains into a run directory, from its latest checkpoint if it has one."""
    engine = create_engine(config.runtime)
    _check_batch(config.train, engine.devices)
    config = resolved(config)
    source = data.open_source(config)
    num_classes, examples = len(source.class_names), len(source.splits["train"])
    task = create_task(config, num_classes)
    path = epath.Path(workdir).expanduser()

    keras.utils.set_random_seed(config.seed)
    model = model_in(engine.precision, config, num_classes, source.channels, pretrained=True)
    size = (models.count_parameters(model), models.count_macs(model, config.data.image_size))
    run = Run(path, config, RunMetadata(source.class_names, source.channels, examples, *size))
    run.check_directory()
    source.check()

    with contextlib.ExitStack() as stack:
        stack.enter_context(engine.explained_errors())
        stack.enter_context(data.explained_errors())
        if engine.is_chief:
            stack.enter_context(run.locked())
        step = TrainingStep(model, task, engine)
        first_step = _restore(run, engine, step)
        schedule = Schedule(config.train, examples)
        if first_step > schedule.total_steps:
            raise UserError(
                f"{path} is already at step {first_step}, past the {schedule.total_steps} asked "
                "for. Raise train.epochs or train.steps, or choose a new --workdir."
            )
        trainer = engine.trainer(step, source, first_step)
        progress = Progress(schedule, first_step, quiet=not engine.is_chief)
        progress.say(_introduction(run, engine, first_step))
        if "val" not in source.splits:
            logger.warning("The validation split is empty, so this run cannot evaluate.")
        recorder = Recorder(run, first_step, writes=engine.is_chief)
        with Signals() as signals, recorder, progress:
            Loop(
                engine=engine,
                trainer=trainer,
                evaluator=Evaluator(
                    engine,
                    model,
                    task,
                    source.class_names,
                    config.train.batch_size // config.train.accumulate,
                ),
                validation=source.splits.get("val"),
                schedule=schedule,
                recorder=recorder,
                progress=progress,
                signals=signals,
                step=first_step,
                profile_steps=config.runtime.profile_steps,
            ).run()
    progress.say(_conclusion(run, recorder.history, f"val_{task.score_name}"))
    return run


def resolved(config: Config) -> Config:
    """The config with nothing left to the model's name or to the working directory."""
    values = {f"model.{name}": value for name, value in models.resolve(config.model).items()}
    return override(config, values | {"data.path": storage.absolute(config.data.path)})


def _check_batch(train: Config, devices: int) -> None:
    parts = devices * train.accumulate
    if train.batch_size % parts:
        raise UserError(
            f"train.batch_size ({train.batch_size}) does not divide over {devices} devices with "
            f"train.accumulate={train.accumulate}. "
            f"Use a multiple of {parts}, such as {-(-train.batch_size // parts) * parts}."
        )


def _restore(run: Run, engine: Engine, step: TrainingStep) -> int:
    """Places the latest checkpoint or else the first state, and returns its step."""
    state = step.initial_state()
    checkpoint = run.checkpoints.latest()
    first_step = checkpoint.step if checkpoint else 0
    steps = np.zeros(engine.shard.count, np.int64)
    steps[engine.shard.index] = first_step
    if (engine.sum_over_hosts(steps) != first_step).any():
        raise UserError(f"The hosts see different checkpoints. They must all share {run.path}.")
    if checkpoint:
        check_fit(checkpoint.state, state)
    engine.place(checkpoint.state if checkpoint else state)
    return first_step


def _introduction(run: Run, engine: Engine, first_step: int) -> str:
    metadata, runtime = run.metadata, run.config.runtime
    return (
        f"{run.config.model.name}: {metadata.parameters:,} parameters; "
        f"{metadata.train_examples:,} training examples, {len(metadata.class_names):,} classes; "
        f"{engine.devices} {engine.platform}, {runtime.backend}, {engine.precision}"
    ) + (f"\nResuming from step {first_step}." if first_step else "")


def _conclusion(run: Run, history: list[Record], score: str) -> str:
    scored = [record for record in history if score in record]
    if not scored:
        return f"Finished: {run.path}"
    best = max(scored, key=lambda record: record[score])
    return (
        f"Finished: {run.path}  last {score} {scored[-1][score]:.4f}, "
        f"best {best[score]:.4f} at step {best['step']}"
    )
