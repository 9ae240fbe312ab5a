"""Copies one layer of a user's model."""

from typing import Any

import keras

from nlnet.errors import UserError
from nlnet.models.custom.serialization import CustomObjects, constructor_config, recovered_arguments
from nlnet.models.structure import all_layers, own_weights, set_trainable_flags, trainable_flags


def copy_operation(
    operation: keras.Operation, custom: CustomObjects, changes: dict[str, Any]
) -> keras.Operation:
    """A new layer or operation with the same name and config, but for `changes`."""
    cls = type(operation)
    if cls is keras.layers.Lambda:  # through its config, a lambda would lose its globals
        arguments = (operation._output_shape, operation.mask, operation.arguments)
        return cls(
            operation.function, *arguments, name=operation.name, dtype=operation.dtype_policy
        )
    try:
        config = recovered_arguments(operation) or operation.get_config()
        config = constructor_config(cls, config | changes)
        with keras.saving.custom_object_scope(dict(custom)):
            copy = cls.from_config(config)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UserError(
            f"The layer {operation.name!r} cannot be copied. Give {cls.__name__} a `get_config` "
            f"that returns its arguments, and use named functions in place of lambdas.\n{error}"
        ) from error
    copy.name = operation.name
    return copy


def copy_state(original: keras.Operation, copy: keras.Operation) -> None:
    """Gives a built copy the original's weights, seed state and frozen flags."""
    if not isinstance(original, keras.Layer) or not original.built:
        return
    # A copy without sublayers may have left its activation layer behind.
    variables = original.variables
    if len(all_layers(copy)) == 1 < len(all_layers(original)):
        variables = own_weights(original)
    if [v.shape for v in variables] != [v.shape for v in copy.variables]:
        raise UserError(
            f"A copy of the layer {original.name!r} has other weights. Make its `get_config` "
            "return all arguments of its `__init__`."
        )
    for source, target in zip(variables, copy.variables, strict=True):
        target.assign(source.numpy())
    for layer in all_layers(copy):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # it computes with constants that it makes from its weights
    set_trainable_flags(copy, trainable_flags(original))
