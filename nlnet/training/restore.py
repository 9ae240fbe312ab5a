"""Between a checkpoint's arrays and a Keras model."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.models import build_model
from nlnet.runs import Checkpoint, Run


def model_in(
    precision: str, config: Config, num_classes: int, channels: int, pretrained: bool = False
) -> keras.Model:
    """The config's model, computing in this precision. The global policy stays as it was."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        return build_model(config.model, num_classes, channels, pretrained=pretrained)
    finally:
        keras.config.set_dtype_policy(previous)


def restore_model(run: Run, checkpoint: Checkpoint | str = "latest") -> keras.Model:
    """The run's model in float32, with a checkpoint's weights."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = run.checkpoints.read(checkpoint)
    model = model_in("float32", run.config, len(run.metadata.class_names), run.metadata.channels)
    check_weights(checkpoint, model)
    weights = checkpoint.weights()
    for variable in model.variables:
        variable.assign(weights[variable.path])
    return model


def check_weights(checkpoint: Checkpoint, model: keras.Model) -> None:
    check_fit(checkpoint.weights(), {variable.path: variable for variable in model.variables})


def check_fit(stored: Mapping[str, np.ndarray], expected: Mapping[str, Any]) -> None:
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
            f"The checkpoint does not fit the run's config.json in {len(faults)} arrays, such as:"
            + "".join(f"\n  {fault}" for fault in faults[:5])
        )
