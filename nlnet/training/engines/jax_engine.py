"""The JAX engine: the same step on every device of a one-axis mesh."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nlnet.config import Config
from nlnet.data.source import Shard, Source, Split
from nlnet.errors import UserError
from nlnet.ops.types import Tensor
from nlnet.runs.checkpoints import scored_weights
from nlnet.runtime import hardware
from nlnet.support.extras import is_installed
from nlnet.training.engines.base import Engine, Outcome, Predictor, Trainer
from nlnet.training.step import Batch, State, TrainingStep, infer

_AXIS = "batch"
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)
_STEPS_IN_FLIGHT = 2
_SECONDS_TO_GIVE_UP = 20  # on a silent host; JAX's own waits idle the others for minutes


class JaxEngine(Engine):
    name = "jax"

    def __init__(self, runtime: Config) -> None:
        devices = _find_devices(runtime)
        self._mesh = Mesh(np.array(devices), (_AXIS,))
        self.devices = len(devices)
        self.shard = Shard(jax.process_index(), jax.process_count())
        self.platform = devices[0].platform.upper()
        capability = getattr(self._mesh.local_devices[0], "compute_capability", "")
        self.precision = hardware.choose_precision(
            runtime.precision, self.platform, float(capability) if "." in capability else None
        )
        self._state: dict[str, jax.Array] = {}

    def gradient(self, function: Callable[[Any], tuple[Tensor, Any]], at: Any) -> tuple[Any, Any]:
        return jax.grad(function, has_aux=True)(at)

    def mean_over_devices(self, values: Any) -> Any:
        return values if self.devices == 1 else jax.lax.pmean(values, _AXIS)

    def repeat(self, count: int, body: Callable[[Tensor, Any], Any], values: Any) -> Any:
        return jax.lax.fori_loop(0, count, body, values)

    def place(self, state: Mapping[str, np.ndarray]) -> None:
        self._state = self._put(dict(state), _WHOLE)

    def fetch(self) -> dict[str, np.ndarray]:
        # Copied, because the next step reuses the buffers.
        return {name: np.array(value) for name, value in jax.device_get(self._state).items()}

    def compile(self, step: TrainingStep) -> Any:
        """The step over the whole mesh, which takes over its state's buffers."""
        sharded = _on_each_device(step, self._mesh, (_WHOLE, _SPLIT, _WHOLE), _WHOLE)
        return jax.jit(sharded, donate_argnums=0)

    def trainer(self, step: TrainingStep, source: Source, first_step: int) -> Trainer:
        compiled_step = self.compile(step)
        batches = source.splits["train"].training_arrays(first_step, self.shard)
        upcoming = self._put(next(batches), _SPLIT)

        def take_steps(rates: np.ndarray) -> Outcome:
            nonlocal upcoming
            losses, waited = [], 0.0
            for rate in rates:
                self._state, loss = compiled_step(self._state, upcoming, rate)
                losses.append(loss)
                asked = time.perf_counter()
                batch = next(batches)
                if loss.is_ready():
                    waited += time.perf_counter() - asked
                upcoming = self._put(batch, _SPLIT)
                if len(losses) >= _STEPS_IN_FLIGHT:
                    losses[-_STEPS_IN_FLIGHT].block_until_ready()
            return Outcome(float(np.sum(jax.device_get(losses))), waited)

        return take_steps

    def predictor(self, model: keras.Model) -> Predictor:
        # On this host's devices alone, since hosts may have different numbers of batches.
        mesh = self._mesh.local_mesh
        forward = jax.jit(
            _on_each_device(functools.partial(infer, model), mesh, (_WHOLE, _SPLIT), _SPLIT)
        )

        def on_this_host(array: jax.Array) -> jax.Array:
            copies = [shard.data for shard in array.addressable_shards]
            sharding = NamedSharding(mesh, _WHOLE)
            return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)

        def predict(images: np.ndarray) -> np.ndarray:
            weights = scored_weights(self._state)
            if self.shard.count > 1:
                weights = jax.tree.map(on_this_host, weights)
            return np.asarray(forward(weights, images))

        return predict

    def averager(
        self, function: Callable[[State, Batch], Tensor], split: Split, batches: int
    ) -> Callable[[], np.ndarray]:
        run = jax.jit(_on_each_device(function, self._mesh, (_WHOLE, _SPLIT), _WHOLE))

        @functools.cache
        def kept() -> list[Batch]:
            first = itertools.islice(split.training_arrays(0, self.shard), batches)
            return [self._put(batch, _SPLIT) for batch in first]

        def average() -> np.ndarray:
            weights = scored_weights(self._state)
            return np.stack([np.asarray(run(weights, batch)) for batch in kept()]).mean(axis=0)

        return average

    def sum_over_hosts(self, values: np.ndarray) -> np.ndarray:
        if self.shard.count == 1:
            return values
        # Sent as bytes, because JAX narrows 64-bit numbers.
        gathered = multihost_utils.process_allgather(values.ravel().view(np.uint8))
        return np.asarray(gathered).view(values.dtype).sum(axis=0).reshape(values.shape)

    def profile(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return jax.profiler.trace(folder)

    @contextlib.contextmanager
    def explained_errors(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise UserError(hardware.OUT_OF_MEMORY) from error
            if self.shard.count > 1:
                raise UserError(f"{hardware.LOST_HOST} ({str(error)[:200]})") from error
            raise

    def _put(self, arrays: dict[str, np.ndarray], spec: PartitionSpec) -> dict[str, jax.Array]:
        return jax.make_array_from_process_local_data(NamedSharding(self._mesh, spec), arrays)


def _on_each_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    # Unchecked, so that gradients stay each device's own until the step reduces them.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _find_devices(runtime: Config) -> list[Any]:
    if is_installed("tensorflow"):
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")  # It only reads data, and would take all memory.
    if runtime.cpu_devices > 1:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", runtime.cpu_devices)
    name = runtime.strategy
    wants_tpu = name == "tpu" or (name == "auto" and hardware.has_tpu())
    if wants_tpu and not is_installed("libtpu"):
        raise UserError("JAX needs its TPU runtime: pip install 'jax[tpu]'")
    launched = name == "auto" and "JAX_COORDINATOR_ADDRESS" in os.environ
    if launched or name == "multi_worker":
        _join_processes()
    try:
        devices = jax.devices("tpu" if wants_tpu else None)
    except RuntimeError as error:
        raise UserError(f"JAX cannot use the devices: {error}") from error
    return devices[:1] if name == "single" else sorted(devices, key=lambda d: d.process_index)


def _join_processes() -> None:
    """Without the launcher's variables, JAX asks the scheduler or the TPU pod."""
    try:
        count, index = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(index) if index else None,
            heartbeat_timeout_seconds=_SECONDS_TO_GIVE_UP,
            shutdown_timeout_seconds=_SECONDS_TO_GIVE_UP,
        )
    except ValueError as error:
        raise UserError(
            "Several processes need JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID, "
            f"but: {error} scripts/launch_hosts.sh sets them."
        ) from error
