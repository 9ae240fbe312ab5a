"""Chooses where `add_context` puts NLConv and NLPool."""

import collections
import difflib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
from keras import layers
from keras.src.ops.numpy import Mean

from nlnet.errors import UserError
from nlnet.layers import GlobalNLPool, LocalStatistic
from nlnet.models.structure import Node, all_layers, graph_of, nodes
from nlnet.ops.types import Tensor

Choice = Iterable[str] | Callable[[keras.Layer], bool] | None

# Only these very classes: a subclass may pad or activate in a way of its own.
CONVOLUTIONS = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D)
_GLOBAL_POOLS = (layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D)
_BETWEEN_POOL_AND_HEAD = (layers.Dropout, layers.Flatten, layers.Reshape, layers.Identity)
_AFTER_STATISTIC = (*CONVOLUTIONS, layers.Cropping2D, layers.MaxPooling2D)


class Placement:
    """The calls of convolutions and global pools that get context, in a model and those in it."""

    def __init__(self, model: keras.Model, choice: Choice) -> None:
        graphs = [graph for layer in all_layers(model) if (graph := graph_of(layer))]
        self.nodes = [node for graph in graphs for node in nodes(graph)]
        self._consumers = collections.defaultdict(list)
        for node in self.nodes:
            for x in node.input_tensors:
                self._consumers[id(x)].append(node)

        candidates = [node for node in self.nodes if _is_convolution(node) or _is_pool(node)]
        for node in candidates:
            if getattr(node.operation, "data_format", "") == "channels_first":
                raise UserError(
                    f"The layer {node.operation.name!r} is channels_first. NLConv and NLPool "
                    "need a model that is built with data_format='channels_last'."
                )
        if choice is None:
            chosen = _by_default(model, candidates)
        elif callable(choice):
            chosen = [node for node in candidates if _has_map(node) and choice(node.operation)]
        else:
            chosen = _by_name(candidates, [choice] if isinstance(choice, str) else list(choice))
        if not chosen:
            raise UserError(
                "There is nothing to add context to: no Conv2D, DepthwiseConv2D, SeparableConv2D "
                "or global pool on a map larger than 1×1 was found or chosen. Layers inside a "
                "subclassed layer are out of reach; add nlnet.layers.NLConv in its code."
            )
        self.convolutions = [n for n in chosen if _is_convolution(n) and not self._has_nlconv(n)]
        # An average and a max pool of one map share one NLPool.
        pools = {id(n.input_tensors[0]): n for n in reversed(chosen) if _is_pool(n)}
        self.pools = [node for node in pools.values() if not self._has_nlpool(node)]

    def path_to_head(self, pool: Node) -> list[Node]:
        """The calls after a pool up to the dense layer that alone reads it, or [] without one."""
        path, x = [], pool.outputs[0]
        while len(consumers := self._consumers[id(x)]) == 1:
            path += consumers
            layer = path[-1].operation
            is_pointwise = type(layer) is layers.Conv2D and layer.kernel_size == (1, 1)
            if type(layer) is layers.Dense or (is_pointwise and layer.groups == 1):
                return path
            x = path[-1].outputs[0]
            if type(layer) not in _BETWEEN_POOL_AND_HEAD or set(x.shape[1:-1]) - {1}:
                break
        return []

    def _has_nlconv(self, convolution: Node) -> bool:
        """Whether it is itself NLConv's 1×1 convolution, or is added to one."""
        (output,) = convolution.outputs
        sums = [n for n in self._consumers[id(output)] if type(n.operation).__name__ == "Add"]
        return any(map(_is_context, [output, *(x for n in sums for x in n.input_tensors)]))

    def _has_nlpool(self, pool: Node) -> bool:
        consumers = self._consumers[id(pool.input_tensors[0])]
        return any(isinstance(node.operation, GlobalNLPool) for node in consumers)


def producer(x: Tensor) -> Node:
    operation, index, _ = x._keras_history
    return operation._inbound_nodes[index]


def _is_context(x: Tensor) -> bool:
    node = producer(x)
    while isinstance(node.operation, _AFTER_STATISTIC) and _window_area(node) == 1:
        node = producer(node.input_tensors[0])
    return isinstance(node.operation, LocalStatistic)


def _window_area(node: Node) -> int:
    layer = node.operation
    return math.prod(getattr(layer, "kernel_size", getattr(layer, "pool_size", ())))


def _is_convolution(node: Node) -> bool:
    return type(node.operation) in CONVOLUTIONS


def _is_pool(node: Node) -> bool:
    if isinstance(node.operation, Mean) and node.input_tensors[0].ndim == 4:
        return {axis % 4 for axis in node.operation.axis or ()} == {1, 2}
    return isinstance(node.operation, _GLOBAL_POOLS)


def _has_map(node: Node) -> bool:
    """One pixel has no deviation, so context there could never learn."""
    return tuple(node.input_tensors[0].shape[1:3]) != (1, 1)


def _by_default(model: keras.Model, candidates: list[Node]) -> list[Node]:
    gates: set[Node] = set()
    graph: Any = graph_of(model)
    _find_gates(graph, [_Origin(True, frozenset())] * len(graph.inputs), gates)
    convolutions = [node for node in candidates if _is_convolution(node) and _has_map(node)]
    spatial = [node for node in convolutions if _window_area(node) > 1]
    pools = [n for n in candidates if _is_pool(n) and _has_map(n) and n not in gates]
    return (spatial or convolutions) + pools


class _Origin(NamedTuple):
    unpooled: bool  # some path from the image to this tensor passes no global pool
    pools: frozenset[Node]  # the global pools on the other paths


def _find_gates(graph: keras.Function, inputs: list[_Origin], gates: set[Node]) -> list[_Origin]:
    """Collects the pools whose result returns to a feature map, as in squeeze-and-excitation."""
    origins = dict(zip(map(id, graph.inputs), inputs, strict=False))
    for node in nodes(graph):
        sources = [origins[id(x)] for x in node.input_tensors]
        pools = frozenset[Node]().union(*(source.pools for source in sources))
        if nested := graph_of(node.operation):
            results = _find_gates(nested, sources, gates)
        elif _is_pool(node):
            results = [_Origin(False, pools | {node})]
        else:
            unpooled = any(source.unpooled for source in sources)
            results = [_Origin(unpooled, pools)] * len(node.outputs)
            if unpooled and any(x.ndim == 4 for x in node.outputs):
                gates |= pools
        origins.update(zip(map(id, node.outputs), results, strict=True))
    return [origins[id(x)] for x in graph.outputs]


def _by_name(candidates: list[Node], names: list[str]) -> list[Node]:
    known = [node.operation.name for node in candidates if _has_map(node)]
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(str(name), set(known)) or known[:3]
            raise UserError(
                f"The model has no convolution or global pool named {name!r} on a map larger "
                f"than 1×1. Choose from names such as {', '.join(similar) or 'none here'}."
            )
    return [node for node in candidates if node.operation.name in names and _has_map(node)]
