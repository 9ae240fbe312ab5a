"""Finds TensorFlow's devices and connects to them."""

import os

import tensorflow as tf

from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.runtime import hardware

_TPU_INSTALL = (
    "TensorFlow needs its TPU build, which replaces the usual one: pip uninstall -y tensorflow && "
    "pip install tensorflow-tpu==2.20.0"
)


def create_strategy(runtime: Config) -> tf.distribute.Strategy:
    tpu_name = runtime.tpu or os.environ.get("TPU_NAME", "")
    name = runtime.strategy
    if name == "tpu" or (name == "auto" and (tpu_name or hardware.has_tpu())):
        return _connect_to_tpu(tpu_name or "local")

    gpus = tf.config.get_visible_devices("GPU")
    if runtime.cpu_devices > 1:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * runtime.cpu_devices,
        )
    if name == "multi_worker" or (name == "auto" and "TF_CONFIG" in os.environ):
        return _join_workers()
    kind = "GPU" if gpus and runtime.cpu_devices == 1 else "CPU"
    devices = [device.name for device in tf.config.list_logical_devices(kind)]
    if name == "single" or len(devices) == 1:
        return tf.distribute.OneDeviceStrategy(devices[0])
    # NCCL, the default, runs on GPUs only.
    reduction = None if kind == "GPU" else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(devices, reduction)


def _connect_to_tpu(name: str) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        if name != "local":
            tf.config.experimental_connect_to_cluster(resolver)
        if not tf.config.list_logical_devices("TPU"):
            raise UserError(f"no TPU device is visible. {_TPU_INSTALL}")
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ImportError, OSError, RuntimeError, ValueError) as error:
        raise UserError(f"Cannot use the TPU {name!r}: {error}") from error


def _join_workers() -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if resolver.task_type not in resolver.cluster_spec().jobs:
            raise ValueError("it is not set, or its task is not in its cluster")
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Several workers need TF_CONFIG on each host, but: {error}. "
            "scripts/launch_hosts.sh sets it."
        ) from error
