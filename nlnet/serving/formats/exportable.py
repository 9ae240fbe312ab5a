"""What every format is written from."""

from typing import NamedTuple

import keras

from nlnet.data.preprocess import ValueRange
from nlnet.tasks.answers import Answers


class Exportable(NamedTuple):
    model: keras.Model  # in float32, from preprocessed pixels to logits
    channels: int
    answers: Answers  # with the preprocessing and the class names
    value_range: ValueRange  # Unless it is "dtype", an export takes raw values as float32.
