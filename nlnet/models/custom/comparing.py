"""Tells whether two models are the same network, as resuming a run must."""

import contextlib
import warnings
from typing import Any

import keras

from nlnet.models.custom.serialization import recovered_arguments
from nlnet.models.structure import (
    all_layers,
    graph_of,
    named_weights,
    nodes,
    trainable_flags,
    unwrap,
)

# Config entries that differ between two builds of one network, or that hold layers' names.
_IGNORED = {
    *("name", "dtype", "seed", "shared_object_id", "module", "registered_name", "build_config"),
    *("inbound_nodes", "input_layers", "output_layers", "synchronized", "trainable"),
}


def same_architecture(first: keras.Model, second: keras.Model) -> bool:
    """Whether two built models have the same layers, settings, connections and frozen parts.

    Weights' values, seeds, precision and the names that Keras made up do not count.
    """
    return _describe(unwrap(first)) == _describe(unwrap(second))


def _describe(model: keras.Model) -> list[Any]:
    shapes = {name: tuple(weight.shape) for name, weight in named_weights(model).items()}
    description: list[Any] = [shapes, trainable_flags(model)]
    for layer in all_layers(model):
        graph = graph_of(layer)
        description.append(connections(graph) if graph else _settings(layer))
    return description


def connections(graph: keras.Function, ignored: str = "") -> list[Any]:
    """Each call's operation and arguments, with numbers in place of the tensors."""
    numbers = {id(x): f"input {number}" for number, x in enumerate(graph.inputs)}
    calls: list[Any] = []
    for node in nodes(graph):
        operation = node.operation
        args, kwargs = node.arguments.fill_in(numbers)
        # Keras records its default values of these two.
        kwargs = {k: v for k, v in kwargs.items() if k not in ("mask", "training") or v}
        kwargs.pop(ignored, None)
        settings = None if isinstance(operation, keras.Layer) else _settings(operation)
        calls.append([settings, _plain(keras.saving.serialize_keras_object([args, kwargs]))])
        numbers |= {id(x): f"tensor {len(calls)}.{i}" for i, x in enumerate(node.outputs)}
    return [calls, [numbers[id(x)] for x in graph.outputs]]


def _settings(operation: keras.Operation) -> Any:
    # A class inside a subclassed model is made by that model's code, so it needs no config.
    config = recovered_arguments(operation)
    with contextlib.suppress(NotImplementedError, TypeError, OSError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`lambda`")
        config = keras.saving.serialize_keras_object(config or operation.get_config())
    return type(operation).__name__, _plain(config)


def _plain(config: Any) -> Any:
    if isinstance(config, dict):
        if config.get("class_name") == "__lambda__":  # its bytecode holds the source file's name
            return "lambda"
        return {key: _plain(value) for key, value in config.items() if key not in _IGNORED}
    return [_plain(item) for item in config] if isinstance(config, list | tuple) else config
