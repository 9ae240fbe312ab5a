"""The inputs that every implementation is given, as NumPy arrays."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from nlnet.config import Config

LEARNING_RATE = 0.01


@dataclasses.dataclass(frozen=True)
class FeatureMaps:
    """A layer's input, as after a ReLU, and its output's gradient. One image fills the batch."""

    shape: tuple[int, int, int, int]
    dtype: str

    def image_and_gradient(self) -> tuple[np.ndarray, np.ndarray]:
        x, grad = np.random.default_rng(0).standard_normal((2, 1, *self.shape[1:]), np.float32)
        return np.maximum(x, 0), grad


@dataclasses.dataclass(frozen=True)
class StepInputs:
    config: Config
    precision: str
    weights: Mapping[str, np.ndarray]
    batch: Mapping[str, np.ndarray]

    def weight_update(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        """The change of all trainable weights, as one vector."""
        trainable = (path for path in self.weights if "moving_" not in path)
        return np.concatenate(
            [weights[path].ravel() - self.weights[path].ravel() for path in trainable]
        )
