"""Checks a user's network by running it, which works for subclassed models as for any other."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from nlnet.errors import UserError
from nlnet.models.custom.comparing import same_architecture
from nlnet.models.structure import all_layers, graph_of, unwrap
from nlnet.ops.types import Shape

_RANDOM_TRIALS = 8
# Keras's augmentation layers that would have to change the targets too.
_MIXING = {"CutMix", "MixUp", "Mosaic"}
_MOVING = {
    *("AugMix", "RandAugment", "RandomCrop", "RandomElasticTransform", "RandomFlip"),
    *("RandomPerspective", "RandomRotation", "RandomShear", "RandomTranslation", "RandomZoom"),
}
_COPY_DIFFERS = (
    "A copy of the model computes something else than the model. Make `get_config` of each "
    "custom class return all arguments of its `__init__`, and keep its state in weights."
)


def check_network(model: keras.Model, input_shape: Shape, output_shape: Shape) -> None:
    """Refuses a model that does not map one batch of images to one tensor of logits.

    An unbuilt model is built. Weights, moving statistics and seed state stay as they are.

    Args:
        model: The network.
        input_shape: One image's (height, width, channels).
        output_shape: One image's logits, as (classes,) or (height, width, classes).

    Raises:
        UserError: The shapes differ, the model ends in a softmax or a sigmoid, or it would train
            wrongly.

    Example:
        >>> check_network(resnet(18, num_classes=5), (224, 224, 3), (5,))
    """
    build_network(model, input_shape)
    with keras.StatelessScope():
        outputs = _run(model, input_shape)
    if not isinstance(outputs, np.ndarray):
        raise UserError(
            f"The model gives a {type(outputs).__name__} of {len(keras.tree.flatten(outputs))} "
            "outputs, and nlnet needs one tensor of logits. Make a model with only that output."
        )
    if outputs.shape[1:] != tuple(output_shape):
        raise UserError(
            f"For images of shape {tuple(input_shape)} the model gives {outputs.shape[1:]}, and "
            f"this data needs logits of shape {tuple(output_shape)}, with its {output_shape[-1]} "
            "classes last. Change the model's last layers."
        )
    if activation := _final_activation(model, input_shape, outputs):
        raise UserError(
            f"The model ends in a {activation}: it gives probabilities, and nlnet needs logits. "
            "Remove that activation; for keras.applications, pass classifier_activation=None."
        )
    _check_augmentation(model, is_per_pixel=len(output_shape) > 1)
    _check_seeds(model, input_shape)


def build_network(model: keras.Model, input_shape: Shape) -> None:
    """Creates the weights that are still missing, or refuses images of this shape."""
    graph = graph_of(unwrap(model))
    if graph is None:
        if not unwrap(model).built:
            _run(model, input_shape)
        return
    if len(graph.inputs) != 1:
        raise UserError(
            f"The model has {len(graph.inputs)} inputs, and nlnet feeds only images. "
            "Make a model with only that input."
        )
    takes = tuple(graph.inputs[0].shape[1:])
    sizes = zip(takes, input_shape, strict=False)
    if len(takes) != len(input_shape) or any(own not in (None, size) for own, size in sizes):
        raise UserError(
            f"The model takes images of shape {takes}, and this data gives {tuple(input_shape)} "
            "(height, width, channels). Change data.image_size or the model's input."
        )


def check_copy(model: keras.Model, copy: keras.Model, input_shape: Shape = ()) -> None:
    """Refuses a copy that differs from its model, as when `get_config` forgets an argument."""
    if not same_architecture(model, copy):
        raise UserError(_COPY_DIFFERS)
    if input_shape and model.built:
        build_network(copy, input_shape)
        check_outputs(model, copy, input_shape)


def check_outputs(model: keras.Model, copy: keras.Model, input_shape: Shape) -> None:
    """Refuses a copy whose outputs differ from its model's."""
    if any(layer.compute_dtype != "float32" for layer in all_layers(model)):
        return  # rounding would hide the difference
    with keras.StatelessScope():
        first, second, copied = (
            np.concatenate([x.ravel() for x in keras.tree.flatten(_run(network, input_shape))])
            for network in (model, model, copy)
        )
    tolerance = 1e-3 * np.abs(first).max()

    def matches(other: np.ndarray) -> bool:
        return other.shape == first.shape and np.allclose(other, first, 0, tolerance)

    if matches(second) and not matches(copied):  # some models are random even at inference
        raise UserError(_COPY_DIFFERS)


def _check_augmentation(model: keras.Model, is_per_pixel: bool) -> None:
    refused = _MIXING | _MOVING if is_per_pixel else _MIXING
    for layer in all_layers(model):
        kind = type(layer).__name__
        if kind in refused and type(layer) is getattr(keras.layers, kind, None):
            raise UserError(
                f"The model's {kind} layer would change the images, and not their labels with "
                "them. Remove it. The config's own augmentation changes both: "
                + ("data.flip and data.scale." if is_per_pixel else "train.mixup and train.cutmix.")
            )


def _check_seeds(model: keras.Model, input_shape: Shape) -> None:
    """Keras's global seed is no part of the model, so each step would draw the same numbers."""
    global_seed = global_seed_generator().state
    with keras.StatelessScope() as scope:
        _run(model, input_shape, training=True)
    if scope.get_current_value(global_seed) is not None:
        raise UserError(
            "The model calls keras.random without a seed. In that layer's `__init__`, set "
            "`self.seed_generator = keras.random.SeedGenerator()`, and pass it as `seed=`."
        )


def _run(model: keras.Model, input_shape: Shape, training: bool = False) -> Any:
    """The model's outputs for two images of noise, in NumPy."""
    pixels = np.random.default_rng(0).integers(0, 256, (2, *input_shape)).astype(np.float32)
    try:
        outputs = model(keras.ops.convert_to_tensor(pixels), training=training)
    except Exception as error:  # the user's code can raise anything
        takes = (unwrap(model).get_build_config() or {}).get("input_shape")
        built = f" It was built for {tuple(takes[1:])}." if takes else ""
        half = model.compute_dtype != "float32"
        raise UserError(
            f"The model fails on this data's images, of shape {tuple(input_shape)}.{built} Change "
            f"data.image_size or the model{', or try runtime.precision=float32' * half}.\n{error}"
        ) from error
    return keras.tree.map_structure(
        lambda x: keras.ops.convert_to_numpy(keras.ops.cast(x, "float32")), outputs
    )


def _final_activation(model: keras.Model, input_shape: Shape, outputs: np.ndarray) -> str:
    """Its name, or "" for logits. These can lie in 0–1 by chance, but not for all weights."""

    def sums_to_one(values: np.ndarray) -> bool:
        return values.shape[-1] > 1 and np.allclose(values.sum(axis=-1), 1, atol=0.02)

    def in_unit_range(values: np.ndarray) -> bool:
        return bool(np.all((values >= 0) & (values <= 1)))

    rng = np.random.default_rng(0)
    trials = [outputs]
    while sums_to_one(trials[-1]) or in_unit_range(trials[-1]):
        if len(trials) > _RANDOM_TRIALS:
            if all(map(sums_to_one, trials)):
                return "softmax"
            return "sigmoid or softmax" if np.any(trials) else ""
        with keras.StatelessScope(_random_weights(model.weights, rng)):
            trials.append(_run(model, input_shape))
    return ""


def _random_weights(
    weights: Sequence[keras.Variable], rng: np.random.Generator
) -> list[tuple[keras.Variable, np.ndarray]]:
    """Large biases, and kernels that keep the activations' scale."""
    replaced = []
    for weight in weights:
        if weight.name in ("bias", "beta"):
            deviation = 10.0
        elif len(weight.shape) > 1 and "float" in weight.dtype:
            deviation = math.prod(weight.shape[:-1]) ** -0.5
        else:
            continue
        replaced.append((weight, deviation * rng.standard_normal(weight.shape, np.float32)))
    return replaced
