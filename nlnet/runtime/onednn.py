"""Whether TensorFlow convolves with oneDNN on CPUs, which it settles when it is imported.

It does so on recent Intel CPUs only, but oneDNN is the faster on AMD's too. There are two
exceptions in TensorFlow 2.22, where with AVX2 it falls back to plain loops that take a hundred
times as long: a batch of one image, and a kernel's gradient on a map that is smaller than it.
"""

import os
import platform

from nlnet.config import Config

FEWEST_IMAGES = 2  # callers that choose it for larger batches fill smaller ones up to this
_KERNEL_SIDE = 3


def variables(train_config: Config | None) -> dict[str, str]:
    """The setting for training with this config, or with None for evaluation and prediction."""
    if platform.machine() != "x86_64":
        return {}
    is_faster = True
    if train_config is not None:
        train = train_config.train
        images = train.batch_size // train.accumulate // train_config.runtime.cpu_devices
        is_faster = images >= FEWEST_IMAGES and _smallest_map(train_config) >= _KERNEL_SIDE
        if is_faster and "TF_CONFIG" in os.environ:  # A device's share is not known yet.
            return {}
    return {"TF_ENABLE_ONEDNN_OPTS": str(int(is_faster))}


def choose(images_at_once: int, smallest_map: int = _KERNEL_SIDE) -> None:
    """The user's own setting wins. `smallest_map` is a side, and matters in training only."""
    if platform.machine() == "x86_64":
        is_faster = images_at_once >= FEWEST_IMAGES and smallest_map >= _KERNEL_SIDE
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(is_faster)))


def choose_for_run(config: Config, training: bool, batch_size: int | None = None) -> None:
    if "TF_CONFIG" in os.environ:  # A device's share of the batch is not known yet.
        return
    batch_size = batch_size or config.train.batch_size // config.train.accumulate
    side = _smallest_map(config) if training else _KERNEL_SIDE
    choose(batch_size // config.runtime.cpu_devices, side)


def _smallest_map(config: Config) -> int:
    if config.task == "segmentation":
        halvings = config.model.depth - 1
    else:
        halvings = 5 if config.model.stem == "imagenet" else 3
    return -(-config.data.image_size // 2**halvings)
