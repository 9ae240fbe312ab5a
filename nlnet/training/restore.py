"""Builds a run's Keras model, and fills it from a checkpoint."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from nlnet import models
from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.runs import Checkpoint, Run
from nlnet.runs.run import NETWORK


def model_in(
    precision: str, config: Config, num_classes: int, channels: int, pretrained: bool = False
) -> keras.Model:
    """The config's built-in network in this precision. The global policy stays as it was."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        return models.build_model(config.model, num_classes, channels, pretrained=pretrained)
    finally:
        keras.config.set_dtype_policy(previous)


def run_model(run: Run, precision: str) -> keras.Model:
    """The run's network, built in or the user's own, before any checkpoint is loaded."""
    if run.config.model.file:
        return models.load_network(run.path / NETWORK, precision)
    return model_in(precision, run.config, len(run.metadata.class_names), run.metadata.channels)


def restore_model(run: Run, checkpoint: Checkpoint | str | int = "latest") -> keras.Model:
    """The run's model in float32, with a checkpoint's weights."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = run.checkpoints.read(checkpoint)
    model = run_model(run, "float32")
    weights, variables = checkpoint.weights(), models.named_weights(model)
    check_shapes(weights, variables)
    for name, variable in variables.items():
        variable.assign(weights[name].astype(variable.dtype))
    return model


def check_shapes(stored: Mapping[str, np.ndarray], expected: Mapping[str, Any]) -> None:
    """Refuses stored arrays that differ from the expected ones in name, shape or number."""
    found, needed = (
        {name: tuple(array.shape) for name, array in arrays.items()}
        for arrays in (stored, expected)
    )
    faults = [
        f"{name}: stored {found.get(name, 'nothing')}, needed {needed.get(name, 'nothing')}"
        for name in sorted(found | needed)
        if found.get(name) != needed.get(name)
    ]
    if faults:
        raise UserError(
            f"The checkpoint does not fit the run's network in {len(faults)} arrays, such as:"
            + "".join(f"\n  {fault}" for fault in faults[:5])
        )
