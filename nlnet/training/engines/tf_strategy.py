"""Finds TensorFlow's devices and connects to them."""

import contextlib
import functools
import os

import tensorflow as tf
from tensorflow.python.tpu import tpu_strategy_util

from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.runtime import cluster, diagnosis, output


def create_strategy(settings: Config) -> tf.distribute.Strategy:
    if tpu := cluster.tpu_target(settings):
        return _connect_to_tpu(tpu)
    if settings.cpu_devices > 1:
        _split_cpu(settings.cpu_devices)
    on_gpus = settings.cpu_devices == 1 and bool(tf.config.get_visible_devices("GPU"))
    if settings.strategy == "multi_worker" or "tensorflow" in cluster.launched_engines(settings):
        return _join_workers(os.environ.get("TF_CONFIG"), on_gpus)

    devices = [
        device.name for device in tf.config.list_logical_devices("GPU" if on_gpus else "CPU")
    ]
    # A process that has joined a cluster also lists the other hosts' devices.
    host = devices[0].partition("/device")[0]
    devices = [device for device in devices if device.startswith(f"{host}/device")]
    if not on_gpus:
        devices = cluster.take_cpu_devices(devices, settings.cpu_devices, "TensorFlow")
    if settings.strategy == "single" or len(devices) == 1:
        return tf.distribute.OneDeviceStrategy(devices[0])
    # NCCL, the default, runs on GPUs only.
    reduction = None if on_gpus else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(devices, reduction)


def _split_cpu(count: int) -> None:
    with contextlib.suppress(RuntimeError):  # TensorFlow has run already; it may have enough.
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )


@functools.cache
def _connect_to_tpu(name: str) -> tf.distribute.Strategy:
    try:
        with output.captured():
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
            # Connecting or initialising again would destroy the variables that are on the TPU.
            if not tpu_strategy_util.get_initialized_tpu_systems():
                if name != cluster.LOCAL:
                    tf.config.experimental_connect_to_cluster(resolver)
                if not tf.config.list_logical_devices("TPU"):
                    raise RuntimeError("no TPU device is visible")
                tf.tpu.experimental.initialize_tpu_system(resolver)
            return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ImportError, OSError, RuntimeError, ValueError) as error:
        if name == cluster.LOCAL:
            raise UserError(diagnosis.missing_tpu("tensorflow", str(error))) from error
        message = (
            f"Cannot use the TPU {name!r}: {error}. Its hosts must run this TensorFlow version's "
            "server, as scripts/launch_tpu.sh starts it. To train without it, unset TPU_NAME and "
            "runtime.tpu."
        )
        raise UserError(output.with_startup_output(message)) from error


@functools.cache
def _join_workers(tf_config: str | None, on_gpus: bool) -> tf.distribute.Strategy:
    """A process can join its cluster only once, so `tf_config` is here as the cache's key."""
    # The automatic choice is a ring over gRPC, even between GPUs.
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if on_gpus else kinds.AUTO
    )
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if resolver.task_type not in resolver.cluster_spec().jobs:
            raise ValueError("it is not set, or its task is not in its cluster")
        return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Several workers need TF_CONFIG on each host, but: {error}. "
            "scripts/launch_hosts.sh sets it."
        ) from error
    except RuntimeError as error:
        raise UserError(f"{cluster.JOIN_FIRST} ({error})") from error
