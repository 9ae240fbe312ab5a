"""Recomputes batch normalisation's statistics for the weights that are scored ("precise BN").

Moving averages describe the weights of earlier steps, and never those of a weight average.
"""

import collections
import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from nlnet.config import image_size
from nlnet.data.source import Split, steps_per_epoch
from nlnet.models import all_layers
from nlnet.ops.types import Tensor
from nlnet.runs.checkpoints import AVERAGE, MODEL
from nlnet.training.engines import Engine
from nlnet.training.stateless import call_model
from nlnet.training.step import Batch, State, TrainingStep

# The sample stays on the device, so it has fewer images when they are large.
_MOST_IMAGES, _FEWEST_IMAGES, _MOST_PIXELS = 200, 32, 2**24

# Calls of each layer in one forward pass. Each of TensorFlow's replicas traces in its own thread.
_calls: contextvars.ContextVar[collections.Counter[int]] = contextvars.ContextVar("calls")


class BatchStatistics:
    def __init__(self, step: TrainingStep) -> None:
        self._step = step
        self._layers = [layer for layer in all_layers(step.model) if _has_statistics(layer)]
        names = {id(variable): name for name, variable in step.variables.items()}
        self._means = [names[id(layer.moving_mean)] for layer in self._layers]
        self._variances = [names[id(layer.moving_variance)] for layer in self._layers]
        self._sizes = [layer.moving_mean.shape[0] for layer in self._layers]
        self._moments = step.compiled(self._accumulated_moments)

    def recomputer(self, engine: Engine, split: Split) -> Callable[[State], dict[str, np.ndarray]]:
        """A function from the engine's fetched state to the arrays in it that should change."""
        if not self._layers:
            return lambda state: {}
        config = self._step.task.config
        batch_size = config.train.batch_size
        images = np.clip(
            _MOST_PIXELS // math.prod(image_size(config)), _FEWEST_IMAGES, _MOST_IMAGES
        )
        batches = min(-(-int(images) // batch_size), steps_per_epoch(len(split), batch_size))
        return functools.partial(self._recompute, engine.averager(self.measure, split, batches))

    def measure(self, weights: State, batch: Batch) -> Tensor:
        """For every channel: the mean, its square, the variance, and whether they moved."""
        return self._step.primitives.mean_over_devices(self._moments(weights, batch))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Within this, the layers store a batch's own statistics in place of a moving average."""
        momentums = [layer.momentum for layer in self._layers]
        for layer in self._layers:
            layer.momentum, layer.call = 0.0, _averaging_over_calls(layer)
        try:
            yield
        finally:
            for layer, momentum in zip(self._layers, momentums, strict=True):
                layer.momentum = momentum
                del layer.call

    def _recompute(self, average: Callable[[], np.ndarray], state: State) -> dict[str, np.ndarray]:
        with self.tracing():
            mean, mean_square, variance, moved = average()
        variance = variance + np.maximum(mean_square - np.square(mean), 0)  # between the batches
        prefix = AVERAGE if self._step.train.average_decay else MODEL
        ends = np.cumsum(self._sizes)[:-1]
        # A layer that the model calls in inference mode keeps its statistics.
        return {
            prefix + name: np.where(has_moved, new, state[prefix + name])
            for names, values in ((self._means, mean), (self._variances, variance))
            for name, new, has_moved in zip(
                names, np.split(values, ends), np.split(moved > 0, ends), strict=True
            )
        }

    def _accumulated_moments(self, weights: State, batch: Batch) -> Tensor:
        moments = functools.partial(self._micro_batch_moments, weights)
        return self._step.mean_over_micro_batches(moments, batch, ops.zeros((4, sum(self._sizes))))

    def _micro_batch_moments(self, weights: State, batch: Batch) -> Tensor:
        images, _ = self._step.task.augment(batch)
        _calls.set(collections.Counter())
        with self._step.normalization_scope():
            buffers = call_model(self._step.model, weights, images, batch["noise"]).buffers
        mean, variance, old_mean, old_variance = (
            ops.concatenate([arrays[name] for name in names])
            for arrays in (buffers, weights)
            for names in (self._means, self._variances)
        )
        moved = ops.logical_or(ops.not_equal(mean, old_mean), ops.not_equal(variance, old_variance))
        return ops.stack([mean, ops.square(mean), variance, ops.cast(moved, "float32")])


def _has_statistics(layer: keras.Layer) -> bool:
    names = ("moving_mean", "moving_variance", "momentum")
    return layer.trainable and all(getattr(layer, name, None) is not None for name in names)


def _averaging_over_calls(layer: keras.Layer) -> Callable[..., Any]:
    """A shared layer is called several times in one pass, and each call counts alike."""
    call = layer.call

    @functools.wraps(call)
    def counted(*args: Any, **kwargs: Any) -> Any:
        calls = _calls.get()
        layer.momentum = calls[id(layer)] / (calls[id(layer)] + 1)
        calls[id(layer)] += 1
        return call(*args, **kwargs)

    return counted
