"""One optimiser step on one device, as a pure function that both engines run."""

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from nlnet.layers.normalization import synchronized
from nlnet.ops.types import Tensor
from nlnet.runs.checkpoints import AVERAGE, MODEL, section
from nlnet.tasks.task import Task
from nlnet.training.optimizers import OPTIMIZERS, moving_average

State = Mapping[str, Tensor]
Batch = Mapping[str, Tensor]

_COUNT, _SCALE, _CALM_STEPS = "optimizer/count", "loss_scale/value", "loss_scale/calm_steps"
_FIRST_SCALE = 2.0**15
_STEPS_TO_DOUBLE_SCALE = 2000


class Primitives(abc.ABC):
    """What a step needs and keras.ops lacks. Values are nests of tensors."""

    @abc.abstractmethod
    def gradient(self, function: Callable[[Any], tuple[Tensor, Any]], at: Any) -> tuple[Any, Any]:
        """The gradient of the function's first result, and its second result."""

    @abc.abstractmethod
    def mean_over_devices(self, values: Any) -> Any: ...

    @abc.abstractmethod
    def repeat(self, count: int, body: Callable[[Tensor, Any], Any], values: Any) -> Any:
        """`values = body(index, values)` in a loop that holds one turn's activations at a time."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a part without communication, for engines that cannot compile a whole step."""
        return function


class TrainingStep:
    """Maps (state, this device's batch, learning rate) to (state, the whole batch's loss).

    The state is all that a checkpoint holds: float32 arrays by name.
    """

    def __init__(self, model: keras.Model, task: Task, primitives: Primitives) -> None:
        self.model, self.task, self.primitives = model, task, primitives
        self.train = task.config.train
        self.optimizer = OPTIMIZERS[self.train.optimizer]
        self.trainable = [variable.path for variable in model.trainable_variables]
        self.non_trainable = [variable.path for variable in model.non_trainable_variables]
        self.scales_loss = any(layer.compute_dtype == "float16" for layer in model.layers)
        # Synchronised batch normalisation communicates in the middle of the forward pass.
        self._gradients = self._accumulated_gradients
        if not self.train.sync_batch_norm:
            self._gradients = primitives.compiled(self._accumulated_gradients)
        self._update = primitives.compiled(self._next_state)

    def initial_state(self) -> dict[str, np.ndarray]:
        weights = {variable.path: variable.numpy() for variable in self.model.variables}
        state = {_COUNT: 0, _SCALE: _FIRST_SCALE, _CALM_STEPS: 0} | _under(MODEL, weights)
        for path in self.trainable:
            state |= {name: np.zeros_like(weights[path]) for name in self._slot_names(path)}
        if self.train.average_decay:
            state |= _under(AVERAGE, weights)
        return {name: np.array(value, np.float32) for name, value in state.items()}

    def __call__(self, state: State, batch: Batch, rate: Tensor) -> tuple[State, Tensor]:
        means = self._gradients(section(state, MODEL), state[_SCALE], batch)
        return self._update(state, self.primitives.mean_over_devices(means), rate)

    def _accumulated_gradients(self, weights: State, scale: Tensor, batch: Batch) -> dict[str, Any]:
        count = self.train.accumulate
        if count == 1:
            return self._micro_batch_gradients(weights, scale, batch)
        parts = {name: ops.reshape(x, (count, -1, *x.shape[1:])) for name, x in batch.items()}

        def add_part(index: Tensor, sums: dict[str, Any]) -> dict[str, Any]:
            part = {name: values[index] for name, values in parts.items()}
            return tree.map_structure(
                ops.add, sums, self._micro_batch_gradients(weights, scale, part)
            )

        zeros = {
            "gradients": [ops.zeros_like(weights[path]) for path in self.trainable],
            "changes": [ops.zeros_like(weights[path]) for path in self.non_trainable],
            "loss": ops.zeros(()),
            "weight": ops.zeros(()),
        }
        sums = self.primitives.repeat(count, add_part, zeros)
        return tree.map_structure(lambda total: total / count, sums)

    def _micro_batch_gradients(self, weights: State, scale: Tensor, batch: Batch) -> dict[str, Any]:
        images, targets = self.task.augment(batch)
        statistics = [weights[path] for path in self.non_trainable]

        def objective(parameters: list[Tensor]) -> tuple[Tensor, dict[str, Any]]:
            with self._normalization_scope():
                logits, moved = self.model.stateless_call(
                    parameters, statistics, images, training=True
                )
            loss, weight = self.task.loss(logits, targets)
            # Averaging the changes rather than the values leaves frozen weights exactly alone.
            changes = [new - old for new, old in zip(moved, statistics, strict=True)]
            results = {"changes": changes, "loss": loss, "weight": weight}
            return (loss * scale if self.scales_loss else loss), results

        gradients, results = self.primitives.gradient(
            objective, [weights[path] for path in self.trainable]
        )
        return results | {"gradients": gradients}

    def _normalization_scope(self) -> contextlib.AbstractContextManager[Any]:
        if self.train.sync_batch_norm:
            return synchronized(self.primitives.mean_over_devices)
        return contextlib.nullcontext()

    def _next_state(self, old: State, means: dict[str, Any], rate: Tensor) -> tuple[State, Tensor]:
        weight = ops.maximum(means["weight"], 1e-12)  # 0 when every pixel is ignored
        factor = 1 / (weight * old[_SCALE] if self.scales_loss else weight)
        if self.train.clip_norm:
            norm = ops.sqrt(sum(ops.sum(ops.square(g * factor)) for g in means["gradients"]))
            factor *= self.train.clip_norm / ops.maximum(norm, self.train.clip_norm)

        new = {**old, _COUNT: old[_COUNT] + 1}
        for path, gradient in zip(self.trainable, means["gradients"], strict=True):
            new |= self._descend(new, path, gradient * factor, rate)
        for path, change in zip(self.non_trainable, means["changes"], strict=True):
            new[MODEL + path] = old[MODEL + path] + change
        # A short memory at first, so that the average does not lag behind at the random start.
        decay = ops.minimum(self.train.average_decay, new[_COUNT] / (new[_COUNT] + 9))
        for path, average in section(old, AVERAGE).items():
            new[AVERAGE + path] = moving_average(average, new[MODEL + path], decay)
        if self.scales_loss:
            new = _unless_overflowed(old, new, means["gradients"])
        return new, means["loss"] / weight

    def _descend(
        self, state: State, path: str, gradient: Tensor, rate: Tensor
    ) -> dict[str, Tensor]:
        value, slot_names = state[MODEL + path], self._slot_names(path)
        decay = self.train.weight_decay if path.endswith("kernel") else 0
        if decay and not self.optimizer.decouples_decay:
            gradient = gradient + decay * value
        slots: Sequence[Tensor] = [state[name] for name in slot_names]
        direction, slots = self.optimizer.rule(self.train, gradient, slots, state[_COUNT])
        if decay and self.optimizer.decouples_decay:
            direction = direction + decay * value
        return {MODEL + path: value - rate * direction, **dict(zip(slot_names, slots, strict=True))}

    def _slot_names(self, path: str) -> list[str]:
        return [f"optimizer/{slot}/{path}" for slot in self.optimizer.slots]


def infer(model: keras.Model, weights: State, images: Tensor) -> Tensor:
    """The logits that these weights give, which are named by their variables' paths."""
    trainable = [weights[variable.path] for variable in model.trainable_variables]
    non_trainable = [weights[variable.path] for variable in model.non_trainable_variables]
    return model.stateless_call(trainable, non_trainable, images, training=False)[0]


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


def _unless_overflowed(old: State, new: State, gradients: list[Tensor]) -> dict[str, Tensor]:
    """Dynamic loss scaling. The gradients are already reduced, so all devices decide alike."""
    finite = functools.reduce(ops.logical_and, [ops.all(ops.isfinite(g)) for g in gradients])
    calm_steps = ops.where(finite, old[_CALM_STEPS] + 1, 0.0)
    doubles = calm_steps >= _STEPS_TO_DOUBLE_SCALE
    return {name: ops.where(finite, new[name], old[name]) for name in old} | {
        _SCALE: old[_SCALE] * ops.where(finite, ops.where(doubles, 2.0, 1.0), 0.5),
        _CALM_STEPS: ops.where(doubles, 0.0, calm_steps),
    }
