"""A `.keras` file: from images that are already cropped and resized to logits."""

from pathlib import Path

import keras

from nlnet.data.preprocess import scale
from nlnet.models import save_network
from nlnet.serving.formats.exportable import Exportable
from nlnet.training.own_model import WITH_VALUE_RANGE


def write(exportable: Exportable, path: Path) -> None:
    model, channels, _, value_range = exportable
    if isinstance(value_range, tuple):  # "per_file" needs the whole image, which this never sees.
        shapes = [each.shape[1:] for each in getattr(model, "inputs", None) or ()]
        values = keras.Input(shapes[0] if shapes else (None, None, channels), name="images")
        logits = model(scale(values, value_range, keras.ops))
        model = keras.Model(values, logits, name=WITH_VALUE_RANGE)
    save_network(model, path)
