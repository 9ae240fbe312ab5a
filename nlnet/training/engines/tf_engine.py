"""The main engine: a custom loop over `strategy.run`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nlnet.config import Config
from nlnet.data.source import Shard, Source, Split
from nlnet.errors import UserError
from nlnet.ops.types import Tensor
from nlnet.runs.checkpoints import scored_weights
from nlnet.runtime import hardware
from nlnet.training.engines.base import Engine, Outcome, Predictor, Trainer
from nlnet.training.engines.tf_strategy import create_strategy
from nlnet.training.step import Batch, State, TrainingStep, infer


class TensorFlowEngine(Engine):
    name = "tensorflow"

    def __init__(self, runtime: Config) -> None:
        self.strategy = create_strategy(runtime)
        self.devices = self.strategy.num_replicas_in_sync
        own_devices = [tf.DeviceSpec.from_string(d) for d in self.strategy.extended.worker_devices]
        self.platform = own_devices[0].device_type
        self.precision = hardware.choose_precision(
            runtime.precision, self.platform, _compute_capability()
        )
        # TPUStrategy compiles by itself, and on CPUs oneDNN's convolutions beat XLA's.
        wants_xla = self.platform == "GPU" if runtime.compile is None else runtime.compile
        self._uses_xla = wants_xla and self.platform != "TPU"
        self._has_remote_hosts = self.platform == "TPU" and own_devices[0].job != "localhost"
        self.shard = Shard()
        if self.devices > len(own_devices):
            first_replica = self._on_first_device(
                self.strategy.experimental_distribute_values_from_function(
                    lambda context: context.replica_id_in_sync_group
                )
            )
            self.shard = Shard(first_replica // len(own_devices), self.devices // len(own_devices))
        self._variables: dict[str, tf.Variable] = {}

    def gradient(self, function: Callable[[Any], tuple[Tensor, Any]], at: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            tape.watch(at)
            value, results = function(at)
        return tape.gradient(value, at, unconnected_gradients="zero"), results

    def mean_over_devices(self, values: Any) -> Any:
        if self.devices == 1:
            return values
        return tf.distribute.get_replica_context().all_reduce("MEAN", values)

    def repeat(self, count: int, body: Callable[[Tensor, Any], Any], values: Any) -> Any:
        return tf.while_loop(
            lambda index, _: index < count,
            lambda index, values: (index + 1, body(index, values)),
            (0, values),
            parallel_iterations=1,
        )[1]

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._uses_xla:
            return tf.function(function, jit_compile=True, autograph=False)
        return function

    def place(self, state: Mapping[str, np.ndarray]) -> None:
        if self._variables:
            for name, variable in self._variables.items():
                variable.assign(state[name])
            return
        # Every replica works out the same update and writes its own copy: nothing to aggregate.
        with self.strategy.scope():
            self._variables = {
                name: tf.Variable(
                    value,
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
                )
                for name, value in state.items()
            }

    def fetch(self) -> dict[str, np.ndarray]:
        return {
            name: np.asarray(self._on_first_device(variable).numpy())
            for name, variable in self._variables.items()
        }

    def trainer(self, step: TrainingStep, source: Source, first_step: int) -> Trainer:
        if source.needs_python and self._has_remote_hosts:
            raise UserError(
                "This data is read through Python, which the hosts of a TPU pod do not run. "
                "Turn it into a TFDS data set, as docs/data.md shows."
            )

        def replica_step(batch: Batch, rate: Tensor) -> Tensor:
            state, loss = step(_read(self._variables), batch, rate)
            writes = [self._variables[k].assign(v, read_value=False) for k, v in state.items()]
            with tf.control_dependencies(writes):  # so that the loss marks the step's end
                return tf.identity(loss)

        batches = self._batches(source.splits["train"], first_step)

        @tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
        def take_steps(rates: Tensor) -> Any:
            def add_step(
                index: Tensor, loss_sum: Tensor, waited: Tensor, idle_since: Tensor
            ) -> Any:
                batch = next(batches)
                ready = _time_of(self._on_first_device(batch["label"]))
                loss = self._on_first_device(self.strategy.run(replica_step, (batch, rates[index])))
                waited += tf.maximum(ready - idle_since, 0)
                return index + 1, loss_sum + loss, waited, _time_of(loss)

            start = (0, 0.0, tf.constant(0, tf.float64), _time_of(rates))
            return tf.while_loop(lambda index, *_: index < tf.size(rates), add_step, start)[1:3]

        return lambda rates: Outcome(*map(float, take_steps(rates)))

    def predictor(self, model: keras.Model) -> Predictor:
        forward = self.compiled(functools.partial(infer, model))
        weights = scored_weights(self._variables)

        @tf.function(autograph=False)
        def run(images: Any) -> Any:
            logits = self.strategy.run(lambda x: forward(_read(weights), x), (images,))
            return self.strategy.experimental_local_results(logits)

        def predict(images: np.ndarray) -> np.ndarray:
            return np.concatenate(run(self._distribute(np.split(images, self.local_devices))))

        return predict

    def averager(
        self, function: Callable[[State, Batch], Tensor], split: Split, batches: int
    ) -> Callable[[], np.ndarray]:
        weights = scored_weights(self._variables)
        kept = functools.cache(lambda: list(itertools.islice(self._batches(split, 0), batches)))

        @tf.function(autograph=False)
        def run(batch: Any) -> Tensor:
            results = self.strategy.run(lambda part: function(_read(weights), part), (batch,))
            return self._on_first_device(results)

        return lambda: np.stack([run(batch).numpy() for batch in kept()]).mean(axis=0)

    def sum_over_hosts(self, values: np.ndarray) -> np.ndarray:
        if self.shard.count == 1:
            return values
        own = values.astype(np.float64)
        parts = self._distribute([own] + [np.zeros_like(own)] * (self.local_devices - 1))
        return np.asarray(self.strategy.reduce("SUM", parts, axis=None)).astype(values.dtype)

    def profile(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return tf.profiler.experimental.Profile(folder)

    @contextlib.contextmanager
    def explained_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            raise UserError(hardware.OUT_OF_MEMORY) from error
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as e:
            raise UserError(f"{hardware.LOST_HOST} ({e.message[:200]})") from e

    def _batches(self, split: Split, first_step: int) -> Iterator[Any]:
        def host_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            shard = Shard(context.input_pipeline_id, context.num_input_pipelines)
            dataset = split.training_dataset(first_step, shard)
            if shard.count == self.devices:
                return dataset
            size = dataset.element_spec["image"].shape[0] * shard.count // self.devices
            return dataset.rebatch(size, drop_remainder=True)

        return iter(self.strategy.distribute_datasets_from_function(host_dataset))

    def _on_first_device(self, per_replica: Any) -> Any:
        return self.strategy.experimental_local_results(per_replica)[0]

    def _distribute(self, parts: list[np.ndarray]) -> Any:
        """One part for each of this process's devices."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(parts[context.replica_id_in_sync_group % len(parts)])
        )


def _read(variables: Mapping[str, tf.Variable]) -> dict[str, Tensor]:
    return {name: variable.read_value() for name, variable in variables.items()}


def _time_of(tensor: Tensor) -> Tensor:
    """When the tensor reached the host. No step waits for this."""
    with tf.device("CPU:0"), tf.control_dependencies([tf.identity(tensor)]):
        return tf.timestamp()


def _compute_capability() -> float | None:
    gpus = tf.config.get_visible_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    return details["compute_capability"][0] if "compute_capability" in details else None
