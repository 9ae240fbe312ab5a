"""Walks through any Keras model. Keras has no public names for its sublayers and graph nodes."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.utils.naming import to_snake_case

from nlnet.layers import BottleneckEnd

Node = Any  # one call of a layer or operation in a functional graph


class Float32Logits(keras.Model):
    """Runs a mixed-precision network and casts its logits. It adds nothing to weights' names."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__(name=network.name, dtype=network.dtype_policy, autocast=False)
        self.network = network
        self.built = True

    def call(self, images: Any, training: bool = False) -> Any:
        logits = self.network(images, training=training)
        return keras.tree.map_structure(lambda x: keras.ops.cast(x, "float32"), logits)


def unwrap(model: keras.Model) -> keras.Model:
    return model.network if isinstance(model, Float32Logits) else model


def graph_of(layer: keras.Operation) -> keras.Function | None:
    """The graph of a functional or a built sequential model, and None for anything else."""
    if getattr(type(layer), "call", None) not in (Functional.call, keras.Sequential.call):
        return None
    return layer._functional if isinstance(layer, keras.Sequential) else layer


def nodes(graph: keras.Function) -> list[Node]:
    """The graph's calls, each after those that it depends on."""
    by_depth = graph._nodes_by_depth
    ordered = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in ordered if not node.is_input]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    children = layer.layers if isinstance(layer, keras.Model) else layer._layers
    return [child for child in children if not isinstance(child, keras.layers.InputLayer)]


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it at any depth, once each, parents first."""
    return list(dict.fromkeys(layer for _, layer in _walk(model, "")))


def named_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """Every weight once, under a unique name that is the same in every process.

    Names follow the nesting, as in "backbone/conv1/kernel". Where Keras numbered a layer or a
    weight from its process-wide counter, the number counts its siblings instead. Seed state is
    left out.

    Args:
        model: A built model.

    Returns:
        The variables by name. For nlnet's own networks the names are the variables' paths.

    Example:
        >>> named_weights(resnet(18))["stem_conv/kernel"].shape
    """
    named: dict[str, keras.Variable] = {}
    seen: set[int] = set()
    for prefix, layer in _walk(unwrap(model), ""):
        for weight in own_weights(layer):
            if id(weight) in seen:
                continue
            seen.add(id(weight))
            name = stem = re.sub(r"^variable_\d+$", "variable", weight.name)
            copies = 1
            while prefix + name in named:  # the end stays, as weight decay looks for "kernel"
                name, copies = f"{copies}_{stem}", copies + 1
            named[prefix + name] = weight
    return named


def trainable_flags(model: keras.Layer) -> dict[str, bool]:
    """Whether each layer and each weight is trainable, by name."""
    return {name: part.trainable for name, part in _parts(model).items()}


def set_trainable_flags(model: keras.Layer, flags: dict[str, bool]) -> None:
    for name, part in _parts(model).items():  # parents first, as they overwrite their children
        if name in flags:
            part.trainable = flags[name]


def _parts(model: keras.Layer) -> dict[str, Any]:
    return dict(_walk(model, "")) | named_weights(model)


def _walk(layer: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Layer]]:
    yield prefix, layer
    # Only these save their sublayers' names. Any other layer makes new ones when it is loaded.
    keeps_names = isinstance(layer, keras.Function | keras.Sequential | BottleneckEnd)
    if isinstance(layer, BottleneckEnd):  # its sublayers are named as if it were not there
        prefix = prefix.removesuffix(f"{layer.name}/")
    counts: collections.Counter[str] = collections.Counter()
    for child in sublayers(layer):
        name, kind = child.name, to_snake_case(type(child).__name__)
        if not keeps_names or re.fullmatch(rf"{re.escape(kind)}(_\d+)?", name):
            name = f"{kind}_{counts[kind]}"
            counts[kind] += 1
        yield from _walk(child, f"{prefix}{name}/")
