"""The run's length, micro-batches and learning rate, as functions of the config and the step."""

import dataclasses
import math

from nlnet.config import Config
from nlnet.data.source import steps_per_epoch
from nlnet.errors import UserError


def micro_batches(train: Config, devices: int) -> int:
    """How many micro-batches each device accumulates in a step."""
    parts = devices * train.accumulate
    if train.batch_size % parts:
        raise UserError(
            f"train.batch_size ({train.batch_size}) does not divide over {devices} devices with "
            f"train.accumulate={train.accumulate}. "
            f"Use a multiple of {parts}, such as {-(-train.batch_size // parts) * parts}."
        )
    if not train.micro_batch_size or train.sync_batch_norm:
        return train.accumulate
    per_device = train.batch_size // devices
    fewest = max(train.accumulate, -(-per_device // train.micro_batch_size))
    return next(count for count in range(fewest, per_device + 1) if per_device % count == 0)


@dataclasses.dataclass(frozen=True)
class Schedule:
    train: Config
    examples: int

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(self.examples, self.train.batch_size)

    @property
    def total_steps(self) -> int:
        return self.train.steps or self.train.epochs * self.steps_per_epoch

    def learning_rate(self, step: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        train = self.train
        peak = (
            train.learning_rate
            * train.batch_size
            / (train.reference_batch_size or train.batch_size)
        )
        warmup = train.warmup_epochs * self.steps_per_epoch
        if step + 1 <= warmup:
            return peak * (step + 1) / warmup
        if train.schedule == "step":
            return peak * 0.1 ** (step // (train.decay_epochs * self.steps_per_epoch))
        if train.schedule == "cosine":
            done = max(step - warmup, 0) / max(self.total_steps - warmup, 1)
            return peak * (1 + math.cos(math.pi * done)) / 2
        return peak

    def evaluates_at(self, step: int) -> bool:
        return self._is_due(step, self._evaluation_steps)

    def saves_at(self, step: int) -> bool:
        return self.evaluates_at(step) or self._is_due(step, self.train.checkpoint_steps)

    def next_record(self, step: int) -> int:
        """The next step at which the run logs, and perhaps evaluates or saves."""
        periods = (self.train.log_steps, self.train.checkpoint_steps, self._evaluation_steps)
        return min(self.total_steps, *((step // period + 1) * period for period in periods))

    @property
    def _evaluation_steps(self) -> int:
        return self.train.eval_epochs * self.steps_per_epoch or self.total_steps

    def _is_due(self, step: int, period: int) -> bool:
        return step % period == 0 or step == self.total_steps
