"""Checks timm's config.json: weights of the usual shapes can belong to another network."""

import json
from typing import Any

import numpy as np
from etils import epath

from nlnet.config.fields import RESNETS
from nlnet.errors import UserError
from nlnet.layers.pixels import IMAGENET_MEAN, IMAGENET_STD

# Arguments of timm's ResNet that act only in training, or that show in the weights' shapes.
_HARMLESS = {
    *("num_classes", "in_chans", "zero_init_last"),
    *("drop_rate", "drop_path_rate", "drop_block_rate"),
}


def check_timm_config(path: epath.Path, weights: str) -> None:
    """Refuses weights whose network computes something else than nlnet's ResNet would."""
    try:
        config = json.loads(path.read_bytes())
        differences = _differences(config) if isinstance(config, dict) else []
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} should describe the weights {weights}, but it is damaged ({error}). "
            "Restore it, or move the weights to a folder of their own."
        ) from error
    if differences:
        raise UserError(
            f"The weights {weights} are not of the standard ResNet on ImageNet's pixel statistics, "
            f"and would compute something else in nlnet's. Their config.json says: "
            f"{'; '.join(differences)}. Choose weights such as timm/resnet50.a1_in1k."
        )


def _differences(config: dict[str, Any]) -> list[str]:
    # Older configs have the pixel statistics at the top level.
    arguments = config.get("model_args") or {}
    settings = config | (config.get("pretrained_cfg") or {}) | arguments
    found = [name for name in arguments if name not in (*_HARMLESS, "global_pool")]
    if settings.get("architecture", RESNETS[0]) not in RESNETS:
        found.append("architecture")
    if settings.get("global_pool", "avg") not in ("avg", "fast", "", None):
        found.append("global_pool")
    for name, ours in ("mean", IMAGENET_MEAN / 255), ("std", IMAGENET_STD / 255):
        theirs = np.ravel(settings.get(name, ours))
        if not np.allclose(theirs, ours if len(theirs) == 3 else ours.mean(), rtol=0, atol=1e-3):
            found.append(name)
    return [f"{name} is {settings[name]}" for name in found]
