"""Finds JAX's devices and joins the other hosts."""

import contextlib
import os
from typing import Any

import jax

from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.runtime import cluster, diagnosis, hardware, output, packages

_SECONDS_TO_GIVE_UP = 20  # on a silent host; JAX's own waits idle the others for minutes


def find_devices(settings: Config) -> list[Any]:
    """The devices of all hosts, in the hosts' order."""
    platform = None
    if settings.cpu_devices > 1 and settings.strategy != "tpu":
        platform = "cpu"
        with contextlib.suppress(RuntimeError):  # JAX has run already; it may have enough.
            jax.config.update("jax_num_cpu_devices", settings.cpu_devices)
            jax.config.update("jax_platforms", "cpu")
    elif settings.strategy == "tpu" or settings.tpu or _has_allowed_tpu():
        platform = "tpu"
        if not packages.supports_tpu("jax", ""):
            raise UserError(diagnosis.missing_tpu("jax", "it has no TPU runtime"))
    if settings.strategy == "multi_worker" or "jax" in cluster.launched_engines(settings):
        _join_hosts()
    try:
        with output.captured():
            devices = jax.devices(platform)
    except RuntimeError as error:
        if platform == "tpu":
            raise UserError(diagnosis.missing_tpu("jax", str(error))) from error
        message = (
            f"JAX cannot use the devices: {error}\nFor a GPU, run pip install '.[gpu]' in nlnet's "
            "source folder. For the CPU, set JAX_PLATFORMS=cpu."
        )
        raise UserError(output.with_startup_output(message)) from error
    if settings.strategy in ("single", "mirrored"):
        devices = jax.local_devices(backend=platform)
    if devices[0].platform == "cpu" and all(
        device in jax.local_devices(backend="cpu") for device in devices
    ):
        devices = cluster.take_cpu_devices(devices, settings.cpu_devices, "JAX")
    devices = sorted(devices, key=lambda device: device.process_index)
    return devices[:1] if settings.strategy == "single" else devices


def _has_allowed_tpu() -> bool:
    return hardware.has_tpu() and packages.jax_may_use("tpu")


def _join_hosts() -> None:
    """Without the launcher's variables, JAX asks the scheduler or the TPU slice."""
    if jax.distributed.is_initialized():
        return
    try:
        count, index = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(index) if index else None,
            local_device_ids=cluster.gpus_of_this_task(),
            heartbeat_timeout_seconds=_SECONDS_TO_GIVE_UP,
            shutdown_timeout_seconds=_SECONDS_TO_GIVE_UP,
        )
    except ValueError as error:
        raise UserError(
            "Several processes need JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID, "
            f"but: {error} scripts/launch_hosts.sh sets them."
        ) from error
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"{cluster.LOST_HOST} ({str(error)[:200]})") from error
    except RuntimeError as error:
        raise UserError(f"{cluster.JOIN_FIRST} ({error})") from error
