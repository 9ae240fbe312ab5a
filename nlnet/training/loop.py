"""The one training loop. It knows no task and no framework."""

import contextlib
import dataclasses
import logging
import math
from time import perf_counter

import numpy as np

from nlnet.data.source import Split
from nlnet.errors import UserError
from nlnet.runs import Checkpoint
from nlnet.runs.metrics import Record
from nlnet.runtime.interruption import Interrupted, Signals
from nlnet.training.engines.base import Engine, Outcome, Trainer
from nlnet.training.engines.evaluator import Evaluator
from nlnet.training.progress import Progress
from nlnet.training.recorder import Recorder
from nlnet.training.schedule import Schedule

# Long enough to hide the host's work between calls, short enough to answer a signal promptly.
_SECONDS_PER_CALL = 2.0
_STARVED_SHARE, _STARVED_AFTER_SECONDS = 0.2, 20.0

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Tally:
    steps: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    input_seconds: float = 0.0

    def add(self, steps: int, outcome: Outcome, seconds: float) -> None:
        self.steps += steps
        self.loss_sum += outcome.loss_sum
        self.seconds += seconds
        self.input_seconds += outcome.input_seconds


@dataclasses.dataclass
class Loop:
    """Every process runs this, and takes each decision from values that all of them share."""

    engine: Engine
    trainer: Trainer
    evaluator: Evaluator
    validation: Split | None
    schedule: Schedule
    recorder: Recorder
    progress: Progress
    signals: Signals
    step: int
    profile_steps: int = 0

    def __post_init__(self) -> None:
        self._warm = _Tally()  # all calls but the first, which compiles
        self._first_step = self.step
        self._stop_signal = 0
        self._told_of_starving = False

    def run(self) -> None:
        if self.step and self._evaluation_is_due():
            self._finish_interrupted_evaluation()
        while self.step < self.schedule.total_steps and not self._stop_signal:
            self._close(self._train_until(self.schedule.next_record(self.step)))
        # No host leaves before the last checkpoint is safe, as that would bring the chief down.
        self.recorder.finish()
        self.engine.sum_over_hosts(np.zeros(1))
        if self._stop_signal:
            raise Interrupted(self._stop_signal, f"Stopped and saved at step {self.step}")

    def _train_until(self, last_step: int) -> Record:
        tally = _Tally()
        while self.step < last_step and not self._stop_signal:
            self._call_engine(last_step - self.step, tally)
        return {
            "step": self.step,
            "epoch": self.step / self.schedule.steps_per_epoch,
            "loss": tally.loss_sum / tally.steps,
            "learning_rate": self.schedule.learning_rate(self.step - 1),
            "images_per_second": tally.steps * self.schedule.train.batch_size / tally.seconds,
        }

    def _call_engine(self, most_steps: int, tally: _Tally) -> None:
        warm = self._warm
        # At most as many as so far, since the first steps are quick on input that was read ahead.
        steps = max(int(warm.steps * _SECONDS_PER_CALL / max(warm.seconds, _SECONDS_PER_CALL)), 1)
        trace: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self.profile_steps and self.step > self._first_step:
            steps, self.profile_steps = self.profile_steps, 0
            trace = (
                self.engine.profile(str(self.recorder.run.path)) if self.engine.is_chief else trace
            )
        steps = min(steps, most_steps)
        rates = [self.schedule.learning_rate(self.step + ahead) for ahead in range(steps)]

        with trace:
            started = perf_counter()
            outcome = self.trainer(np.array(rates, np.float32))
            seconds = self._agree(perf_counter() - started)
        if not math.isfinite(outcome.loss_sum):
            raise self._divergence("loss", self.step + steps)
        tally.add(steps, outcome, seconds)
        if self.step > self._first_step:
            warm.add(steps, outcome, seconds)
            self._tell_of_starving()
        self.step += steps
        self.progress.advance(self.step, outcome.loss_sum / steps, steps, seconds)

    def _agree(self, seconds: float) -> float:
        """Shares any host's stop signal, and returns the hosts' mean time."""
        values = np.array([seconds, self.signals.received, bool(self.signals.received)], np.float64)
        seconds, signal_sum, signalled_hosts = self.engine.sum_over_hosts(values)
        self._stop_signal = round(signal_sum / signalled_hosts) if signalled_hosts else 0
        return seconds / self.engine.shard.count

    def _evaluation_is_due(self) -> bool:
        return self.validation is not None and self.schedule.evaluates_at(self.step)

    def _finish_interrupted_evaluation(self) -> None:
        if record := self.recorder.reopen(self.step, f"val_{self.evaluator.task.score_name}"):
            self._close(record)

    def _close(self, record: Record) -> None:
        """Evaluates and saves if that is due, and writes the step's line."""
        saves = self._stop_signal or self.schedule.saves_at(self.step)
        state = self.engine.fetch() if saves else {}
        if not all(np.isfinite(array).all() for array in state.values()):
            raise self._divergence("weights", self.step)
        evaluation = None
        if self.validation is not None and self._evaluation_is_due():
            evaluation = self.evaluator(self.validation, lambda _: not self.signals.received)
            self._agree(0)
        if evaluation:
            scores = evaluation.scores.items()
            record |= {f"val_{name}": value for name, value in scores if isinstance(value, float)}
            if not math.isfinite(record["val_loss"]):
                raise self._divergence("validation loss", self.step)
        score = record.get(f"val_{self.evaluator.task.score_name}")
        checkpoint = Checkpoint(self.step, state, score) if saves else None
        self.recorder.record(record, checkpoint, evaluation.preview if evaluation else None)
        self.progress.report(record)

    def _divergence(self, what: str, step: int) -> UserError:
        return UserError(
            f"The {what} stopped being finite by step {step}. {self.recorder.last_saved()} "
            "Lower train.learning_rate or set train.clip_norm, in a new --workdir."
        )

    def _tell_of_starving(self) -> None:
        share = self._warm.input_seconds / self._warm.seconds
        starved = self._warm.seconds > _STARVED_AFTER_SECONDS and share > _STARVED_SHARE
        if starved and not self._told_of_starving:
            self._told_of_starving = True
            logger.warning(
                "Input is not keeping up: the devices wait for it %.0f%% of the time. "
                "Set data.cache_gb, or use smaller files, a faster disk or more cores.",
                100 * share,
            )
