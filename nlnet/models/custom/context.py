"""Adds NLConv and NLPool to a copy of a user's model."""

import itertools
from typing import Any

import keras
from keras import layers as keras_layers

from nlnet.errors import UserError
from nlnet.layers import GlobalNLPool, LocalStatistic, NLConv
from nlnet.models.blocks import NLCONV_SUFFIX
from nlnet.models.custom.checks import check_outputs
from nlnet.models.custom.copying import copy_operation, copy_state
from nlnet.models.custom.placement import Choice, Placement, producer
from nlnet.models.custom.serialization import custom_objects
from nlnet.models.custom.training_mode import confine_training_argument, is_confined
from nlnet.models.structure import Node, all_layers, graph_of, nodes
from nlnet.ops.types import Tensor

_NO_CROP = ((0, 0), (0, 0))
_CHANNELS_LAST = {"data_format": "channels_last"}


def add_context(
    model: keras.Model,
    layers: Choice = None,
    *,
    statistic: str = "std",
    window: int = 5,
    mean: str = "centered",
) -> keras.Model:
    """Copies a model, with NLConv beside its convolutions and NLPool beside its global pool.

    The new weights start at zero, so the copy at first computes exactly what the model does.
    They are trainable, also beside frozen layers. Layers that already have context get no more.

    Args:
        model: A functional or a built sequential model, with channels last. It is not changed.
        layers: The names of the convolutions and global pools that get context, at any depth of
            nesting, or a function that says so for each of them. By default, each convolution
            larger than 1×1 and each global pool outside squeeze-and-excitation blocks.
        statistic: "std", "variance" or "l1".
        window: The side of NLConv's window, odd.
        mean: "centered" or "sliding"; see `nlnet.layers.LocalStatistic`.

    Returns:
        An uncompiled functional model with copies of the model's weights and frozen flags.

    Raises:
        UserError: The model is subclassed, unbuilt or channels-first, or a name is unknown.

    Example:
        >>> grown = add_context(model)
        >>> late = add_context(model, lambda layer: layer.name.startswith("conv5"), window=3)
    """
    if isinstance(model, keras.Sequential) and not model.built:
        raise UserError("The model is not built. Make keras.Input(shape) its first layer.")
    graph = graph_of(model)
    if graph is None:
        raise UserError(
            f"add_context needs a functional or sequential model, not a {type(model).__name__}. "
            "In a subclassed model, add nlnet.layers.NLConv and GlobalNLPool in its code."
        )
    options: dict[str, Any] = {"statistic": statistic, "window": window, "mean": mean}
    LocalStatistic(**options)  # checks them, even if no convolution is chosen
    custom = custom_objects(model)
    rewriter = _Rewriter(Placement(model, layers), options, custom)
    grown = rewriter.rewrite(model)
    grown._trainable = True  # a frozen model would hide its new weights; its layers stay frozen
    for original, copy in rewriter.copies.items():
        copy_state(original, copy)
    if is_confined(model):
        for layer in all_layers(grown):
            confine_training_argument(layer)
    if custom and len(graph.inputs) == 1 and None not in graph.inputs[0].shape[1:]:
        check_outputs(model, grown, graph.inputs[0].shape[1:])
    return grown


class _Rewriter:
    """Replays a model's graph on copies of its layers, adding context on the way."""

    def __init__(self, placement: Placement, options: dict[str, Any], custom: dict) -> None:
        self.placement, self.options, self.custom = placement, options, custom
        self.copies: dict[keras.Operation, keras.Operation] = {}
        self._models: dict[keras.Model, keras.Model] = {}
        self._nlconvs: dict[keras.Layer, list[keras.Layer]] = {}
        self._names = {node.operation.name for node in placement.nodes}
        paths = {pool: placement.path_to_head(pool) for pool in placement.pools}
        # Each NLPool joins the result of the head, or without one that of the pool itself.
        self._pools = {(path or [pool])[-1]: (pool, path[:-1]) for pool, path in paths.items()}
        # These layers' fused activations move behind the sum.
        joined = [*placement.convolutions, *self._pools]
        self._unfused = {node.operation for node in joined if hasattr(node.operation, "activation")}

    def rewrite(self, model: keras.Model) -> keras.Model:
        graph: Any = graph_of(model)
        tensors = {
            id(x): keras.Input(batch_shape=x.shape, dtype=x.dtype, name=producer(x).operation.name)
            for x in graph.inputs
        }
        for node in nodes(graph):
            outputs = keras.tree.flatten(self._call(node, tensors))
            tensors.update(zip(map(id, node.outputs), outputs, strict=True))

        def copied(structure: Any) -> Any:
            return keras.tree.map_structure(lambda x: tensors[id(x)], structure)

        copy = keras.Model(copied(graph.input), copied(graph.output), name=model.name)
        copy._trainable = model.trainable  # the setter would overwrite its layers' flags
        if pyramid := vars(model).get("pyramid_outputs"):
            vars(copy)["pyramid_outputs"] = copied(pyramid)
        return copy

    def _call(self, node: Node, tensors: dict[int, Tensor]) -> Any:
        layer = node.operation
        args, kwargs = node.arguments.fill_in(tensors)
        result = self._copy(layer)(*args, **kwargs)
        if node in self.placement.convolutions:
            result = self._add(layer, result, self._nlconv(node, tensors))
        if node in self._pools:
            result = self._add(layer, result, self._nlpool(node, tensors))
        return self._activate(layer, result) if layer in self._unfused else result

    def _copy(self, layer: keras.Operation) -> keras.Operation:
        if graph_of(layer):
            if layer not in self._models:
                self._models[layer] = self.rewrite(layer)
            return self._models[layer]
        if layer not in self.copies:
            unfused = {"activation": None, "activity_regularizer": None}
            changes = unfused if layer in self._unfused else {}
            self.copies[layer] = copy_operation(layer, self.custom, changes)
        return self.copies[layer]

    def _new(
        self, beside: keras.Operation, suffix: str, cls: type, *args: Any, **kwargs: Any
    ) -> keras.Layer:
        """A new layer, with a free name and the precision of the one that it stands beside."""
        stem = beside.name + suffix
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return cls(*args, **kwargs, name=name, dtype=getattr(beside, "dtype_policy", None))

    def _add(self, layer: keras.Operation, result: Tensor, context: Tensor) -> Tensor:
        return self._new(layer, "_with_context", keras_layers.Add)([result, context])

    def _activate(self, layer: keras.Layer, x: Tensor) -> Tensor:
        activation, linear = layer.activation, keras.activations.linear
        if isinstance(activation, keras.Layer):
            x, activation = self._copy(activation)(x), linear
        if activation is linear and layer.activity_regularizer is None:
            return x
        options = {"activity_regularizer": layer.activity_regularizer}
        return self._new(layer, "_activation", keras_layers.Activation, activation, **options)(x)

    def _nlconv(self, node: Node, tensors: dict[int, Tensor]) -> Tensor:
        """NLConv at the centre of each of the convolution's windows."""
        conv = node.operation
        source, crop = _alignment(node)
        # Without a crop, the statistic is computed only where the stride lands.
        calls = [other for other in self.placement.convolutions if other.operation is conv]
        is_aligned = all(_alignment(call)[1] == _NO_CROP for call in calls)
        is_strided = is_aligned and conv.strides[0] == conv.strides[1]
        if conv not in self._nlconvs:  # a shared convolution gets a shared NLConv
            stride = conv.strides[0] if is_strided else 1
            self._nlconvs[conv] = self._nlconv_layers(conv, node.outputs[0].shape[-1], stride)

        x = tensors[id(source)]
        for layer in self._nlconvs[conv]:
            x = layer(x)
        if crop != _NO_CROP:
            x = self._new(conv, "_crop", keras_layers.Cropping2D, crop, **_CHANNELS_LAST)(x)
        if not is_strided and max(conv.strides) > 1:
            options = {"pool_size": 1, "strides": conv.strides} | _CHANNELS_LAST
            x = self._new(conv, "_subsample", keras_layers.MaxPooling2D, **options)(x)
        return x

    def _nlconv_layers(self, conv: keras.Layer, filters: int, stride: int) -> list[keras.Layer]:
        """NLConv mixes only the channels that the convolution mixes, to stay small beside it."""
        options = self.options | {"strides": stride}
        arguments: dict[str, Any]
        if isinstance(conv, keras_layers.DepthwiseConv2D):
            cls, arguments = keras_layers.DepthwiseConv2D, {"depthwise_initializer": "zeros"}
            arguments |= {"depth_multiplier": conv.depth_multiplier}
        elif getattr(conv, "groups", 1) > 1:
            cls, arguments = keras_layers.Conv2D, {"kernel_initializer": "zeros"}
            arguments |= {"filters": filters, "groups": conv.groups}
        else:
            options |= {"kernel_initializer": "zeros"}
            return [self._new(conv, NLCONV_SUFFIX, NLConv, filters, **options)]
        arguments |= _CHANNELS_LAST
        return [
            self._new(conv, "_statistic", LocalStatistic, **options),
            self._new(conv, NLCONV_SUFFIX, cls, kernel_size=1, use_bias=False, **arguments),
        ]

    def _nlpool(self, node: Node, tensors: dict[int, Tensor]) -> Tensor:
        """NLPool and a dense layer, in the shape of this call's result."""
        pool, between = self._pools[node]
        layer, shape = node.operation, node.outputs[0].shape
        x = tensors[id(pool.input_tensors[0])]
        x = self._new(layer, "_global_statistic", GlobalNLPool, self.options["statistic"])(x)
        for step in between:
            if isinstance(step.operation, keras_layers.Dropout):
                x = self._new(layer, "_dropout", keras_layers.Dropout, step.operation.rate)(x)
        options = {"use_bias": False, "kernel_initializer": "zeros"}
        x = self._new(layer, "_nlpool", keras_layers.Dense, shape[-1], **options)(x)
        if len(shape) > 2:
            x = self._new(layer, "_reshape", keras_layers.Reshape, shape[1:])(x)
        return x


def _alignment(node: Node) -> tuple[Tensor, tuple[tuple[int, int], ...]]:
    """The map to measure, and its margins that are no centre of the convolution's windows."""
    conv, (source,) = node.operation, node.input_tensors
    if conv.padding == "same":
        return source, _NO_CROP
    spans = [(k - 1) * rate for k, rate in zip(conv.kernel_size, conv.dilation_rate, strict=True)]
    crop = tuple((span // 2, span - span // 2) for span in spans)
    padding = producer(source)
    if type(padding.operation) is keras_layers.ZeroPadding2D:
        # Measure the map before its padding, whose zeros would look like an edge.
        margins = zip(crop, padding.operation.padding, strict=True)
        rest = tuple((own[0] - pad[0], own[1] - pad[1]) for own, pad in margins)
        if min(map(min, rest)) >= 0:
            return padding.input_tensors[0], rest
    return source, crop
