"""PReLU with one slope for each channel."""

import keras
from keras import ops

from nlnet.ops.types import Shape, Tensor


@keras.saving.register_keras_serializable("nlnet")
class ChannelPReLU(keras.Layer):
    """x where it is positive, and alpha · x elsewhere. Keras's PReLU runs two ReLUs."""

    def build(self, input_shape: Shape) -> None:
        quarter = keras.initializers.Constant(0.25)
        self.alpha = self.add_weight(input_shape[-1:], quarter, name="alpha")

    def call(self, x: Tensor) -> Tensor:
        positive = ops.relu(x)
        return positive + (x - positive) * self.alpha

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
