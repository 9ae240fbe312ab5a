"""Sets the precision of a model that is already built, without the global policy."""

import keras

from nlnet.layers import NormalizePixels
from nlnet.models.structure import Float32Logits, all_layers, graph_of, sublayers


def with_precision(model: keras.Model, precision: str) -> keras.Model:
    """Changes the model's layers, and returns a model that gives float32 logits."""
    layers = [layer for layer in all_layers(model) if not layer.quantization_mode]
    if precision == "float32":
        for layer in layers:
            layer.dtype_policy = "float32"
        return model
    # In a model that was written for mixed precision, a float32 layer is the author's choice.
    is_mixed = any(layer.compute_dtype != "float32" for layer in layers)
    head = _head(model)
    for layer in layers:
        chosen = is_mixed and layer.compute_dtype == "float32" and not sublayers(layer)
        stays = chosen or layer in head or _handles_pixels(layer)
        layer.dtype_policy = "float32" if stays else f"mixed_{precision}"
    return Float32Logits(model)


def _handles_pixels(layer: keras.Layer) -> bool:
    """Rescaling, Normalization and the like. bfloat16 has too few digits for values of 0–255."""
    is_preprocessing = type(layer).__module__.startswith("keras.src.layers.preprocessing")
    return is_preprocessing or isinstance(layer, NormalizePixels)


def _head(model: keras.Layer) -> list[keras.Layer]:
    """The last layer with weights and those after it, as far as a graph shows their order."""
    head: list[keras.Layer] = []
    for layer in reversed(sublayers(model) if graph_of(model) else []):
        head += _head(layer) if sublayers(layer) else [layer]
        if layer.weights:
            break
    return head
