"""Says why an accelerator cannot be used, and what fixes that."""

import os

from nlnet.config import Config
from nlnet.runtime import choice, environment, hardware, output, packages
from nlnet.runtime.packages import ENGINES

_INSTALL_GPU = "run this in nlnet's source folder: pip install '.[gpu]'"


def report_unused_gpu(engine: str, settings: Config) -> None:
    """Call this when the engine has ended up on the CPU."""
    wants_cpu = settings.cpu_devices > 1 or (
        engine == "jax" and environment.from_user("JAX_PLATFORMS") == "cpu"
    )
    if not wants_cpu and (gpus := hardware.visible_gpus()):
        choice.warn_once(
            f"{ENGINES[engine]} runs on the CPU and not on the {gpus[0].name}. "
            + _gpu_advice(engine, gpus[0])
        )


def report_unjoined_tasks(settings: Config) -> None:
    """Call this when the engine has ended up on one host."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if settings.strategy == "auto" and tasks != "1":
        choice.warn_once(
            f"Each of Slurm's {tasks} tasks works alone. To share one run among them, add "
            "--config.runtime.strategy=multi_worker."
        )


def missing_tpu(engine: str, problem: str) -> str:
    """The message for a local TPU that the engine did not find."""
    chips = hardware.tpu_version()
    if engine == "tensorflow" and chips == "7x":
        advice = "TPU 7x needs JAX. Install it with: scripts/install_tpu.sh jax"
    elif not packages.supports_tpu(engine, chips or ""):
        advice = f"Install its TPU packages with: scripts/install_tpu.sh {engine}"
    elif not chips:
        advice = "This machine has no TPU chips. To use a slice, name it in runtime.tpu."
    elif environment.from_user("TPU_LOAD_LIBRARY") == "0":
        advice = "Unset TPU_LOAD_LIBRARY, which keeps the TPU's runtime from loading."
    elif engine == "tensorflow" and "TPU_LIBRARY_PATH" not in os.environ:
        advice = (
            "TensorFlow was imported before the TPU's variables were set. Restart, and run "
            "`import nlnet.runtime; nlnet.runtime.prepare_tensorflow()` before importing it."
        )
    else:
        advice = (
            "Only one process can use a TPU. End any other, such as a notebook's kernel, or give "
            "this command the CPU with --config.runtime.strategy=single."
        )
    return output.with_startup_output(f"{ENGINES[engine]} cannot use the TPU: {problem}. {advice}")


def _gpu_advice(engine: str, gpu: hardware.Gpu) -> str:
    driver, capability = packages.CUDA_NEEDS[12]
    if gpu.driver < driver:
        found = f"Its driver is version {gpu.driver}" if gpu.driver else "nvidia-smi does not work"
        return (
            f"{found}. Install NVIDIA's driver {driver} or later (on Ubuntu: sudo ubuntu-drivers "
            "install), and start a container with --gpus all."
        )
    if gpu.compute_capability < capability:
        return f"Its compute capability is {gpu.compute_capability}, and {capability} is needed."
    if packages.supports_gpu(engine, gpu):
        return output.with_startup_output(
            "It found no GPU; TF_CPP_MIN_LOG_LEVEL=0 shows why. If this process hid the GPU or "
            f"used runtime.cpu_devices, restart it. Otherwise, {_INSTALL_GPU}"
        )
    able = [other for other in packages.installed_engines() if packages.supports_gpu(other, gpu)]
    switch = f"start with --config.runtime.backend={able[0]}, or " if able else ""
    return f"Its CUDA packages are missing. To use the GPU, {switch}{_INSTALL_GPU}"
