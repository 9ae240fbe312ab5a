"""Which TPU and which other hosts a process is meant to work with."""

import os

from nlnet.config import Config
from nlnet.runtime import environment, hardware

LOCAL = "local"


def tpu_target(settings: Config) -> str | None:
    """LOCAL for this machine's chips, the name or address of a slice's servers, or None."""
    if settings.strategy not in ("auto", "tpu"):
        return None
    if settings.tpu:
        return settings.tpu
    if settings.strategy == "auto" and settings.cpu_devices > 1:
        return None
    name, has_chips = os.environ.get("TPU_NAME", ""), hardware.has_tpu()
    # Platforms also set TPU_NAME as a mere label. A slice's client leaves the chips to a server.
    is_client = not has_chips or environment.from_user("TPU_LOAD_LIBRARY") == "0"
    if name and (is_client or name.startswith("grpc://")):
        return name
    return LOCAL if has_chips or settings.strategy == "tpu" else None


def launched_engines(settings: Config) -> list[str]:
    """The engines that the environment tells how to find the other hosts."""
    if settings.strategy not in ("auto", "multi_worker"):
        return []
    variables = {"tensorflow": "TF_CONFIG", "jax": "JAX_COORDINATOR_ADDRESS"}
    engines = [engine for engine, name in variables.items() if name in os.environ]
    is_scheduled = "SLURM_JOB_ID" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if not engines and settings.strategy == "multi_worker" and (is_scheduled or hardware.has_tpu()):
        return ["jax"]  # It asks the scheduler or the TPU slice.
    return engines
