"""What the config in a `.keras` file may hold.

Keras's safe mode is not enough. A global setting turns it off, and Keras 3.12 lets a file call
most public functions of Keras, load a SavedModel and import keras_hub. So every object that a
config names is checked against an allowlist before Keras sees it.
"""

import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import keras

from nlnet.errors import UserError
from nlnet.models.structure import all_layers, graph_of, own_weights

CustomObjects = Mapping[str, Any]

_DATA = {"__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__ellipsis__", "__slice__"}
_MODEL_PARTS = (
    keras.Operation,
    keras.Initializer,
    keras.Regularizer,
    keras.constraints.Constraint,
    keras.DTypePolicy,
)
# These run a stored program, or read a file that their config names.
_UNSAFE = {"TFSMLayer", "TorchModuleWrapper", "IndexLookup", "TextVectorization"}
_NOT_FLOAT32 = ("float16", "bfloat16", "float64")


def custom_objects(model: keras.Model) -> dict[str, Any]:
    """The model's classes and functions that Keras cannot find by itself, by their saved names."""
    parts: list[Any] = []
    for layer in all_layers(model):
        graph = graph_of(layer)
        parts += [layer, *vars(layer).values(), *(graph.operations if graph else ())]
        parts += [part for w in own_weights(layer) for part in (w.regularizer, w.constraint)]
    found: list[Any] = [part for part in parts if isinstance(part, types.FunctionType)]
    found += [type(part) for part in parts if hasattr(type(part), "from_config")]
    found = [item for item in found if not _is_in(item.__module__, "keras", "nlnet")]
    # Keras 3.12 saves even its own functions by their bare names.
    found += [part.function for part in parts if isinstance(part, keras.layers.Lambda)]
    named = (item for item in found if hasattr(item, "__name__"))
    return {keras.saving.get_registered_name(item): item for item in named}


def constructor_config(cls: Any, config: dict[str, Any]) -> dict[str, Any]:
    """The config without the arguments that Keras adds and a user's `__init__` may not take."""
    init = inspect.getfullargspec(cls.__init__)
    if init.varkw or not _is_in(cls.from_config.__module__, "keras"):
        return config
    unwanted = {"name", "trainable", "dtype"} - {*init.args, *init.kwonlyargs}
    return {key: value for key, value in config.items() if key not in unwanted}


def recovered_arguments(model: keras.Operation) -> dict[str, Any] | None:
    """The arguments of a subclassed model's `__init__`, from its attributes of the same names.

    Keras records them for a layer, but not for a model. None where the class has its own
    `get_config`, or a required argument is not there.
    """
    if not isinstance(model, keras.Model) or type(model).get_config is not keras.Model.get_config:
        return None
    arguments = {}
    for name, parameter in inspect.signature(model.__init__).parameters.items():
        value = getattr(model, name, parameter.empty)
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if all(isinstance(x, str | int | float | None) for x in keras.tree.flatten(value)):
            arguments[name] = value
        elif parameter.default is parameter.empty and not is_variadic:
            return None
    return arguments


def safe_config(config: Any, custom: CustomObjects, layer: str = "") -> Any:
    """A copy of a saved config that is safe to load on either backend, with float32 weights.

    Raises:
        UserError: It holds code, or names something that is unknown or no part of a model.
    """
    if isinstance(config, list):
        return [safe_config(item, custom, layer) for item in config]
    if not isinstance(config, dict):
        return config
    config = {key: value for key, value in config.items() if key != "compile_config"}
    if "class_name" in config and "config" in config:
        kind, arguments = config["class_name"], config["config"]
        if kind == "__lambda__":
            raise UserError(
                f"The layer {layer!r} holds a Python lambda, which is saved as code, and nlnet "
                "runs no code from a file. Use a built-in layer such as Rescaling, keras.ops on "
                "the tensor itself, or a named function (def) in its place."
            )
        if kind == "function":
            _check_function(arguments, config.get("module"), custom)
        elif kind not in _DATA:
            cls = _find_class(config, custom)
            layer = arguments.get("name", layer) if issubclass(cls, keras.Layer) else layer
            config["config"] = _portable(cls, constructor_config(cls, arguments))
    return {key: safe_config(value, custom, layer) for key, value in config.items()}


def _portable(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    if issubclass(cls, keras.layers.BatchNormalization) and arguments.get("synchronized"):
        return arguments | {"synchronized": False}  # JAX refuses it; see allow_synchronization
    if issubclass(cls, keras.DTypePolicy) and arguments.get("name") in _NOT_FLOAT32:
        return arguments | {"name": "float32"}
    if cls is keras.layers.InputLayer and arguments.get("dtype") in (*_NOT_FLOAT32, "uint8"):
        return arguments | {"dtype": "float32"}
    return arguments


def _find_class(config: dict[str, Any], custom: CustomObjects) -> type:
    """The class that Keras will take, looked up in the same order but without an import."""
    name = config["class_name"]
    if "module" not in config:  # Keras would hand it to its legacy loader
        raise UserError(f"{name} is saved in Keras 2's format. Save the model with Keras 3.")
    cls = keras.saving.get_registered_object(config.get("registered_name", name), custom)
    is_builtin = cls is None
    if is_builtin and _is_in(config["module"], "keras"):
        cls = getattr(sys.modules.get(config["module"]), name, None)
    if cls is None:
        raise _unknown("class", name)
    is_part = isinstance(cls, type) and (not is_builtin or issubclass(cls, _MODEL_PARTS))
    if not is_part or any(base.__name__ in _UNSAFE for base in cls.__mro__):
        raise UserError(
            f"The model holds a {name}, and loading that could run code or read other files. "
            "Build the network from Keras layers."
        )
    return cls


def _check_function(name: str, module: str | None, custom: CustomObjects) -> None:
    if keras.saving.get_registered_object(name, custom) is not None:
        return
    module = "keras.activations" if module == "builtins" else module
    is_allowed = _is_in(module, "keras.activations", "keras.ops") or (
        _is_in(module, "keras.applications") and name == "preprocess_input"
    )
    exists = hasattr(sys.modules.get(str(module)), name)
    if not (is_allowed and exists) or name in ("get", "deserialize"):
        raise _unknown("function", name)


def _unknown(kind: str, name: str) -> UserError:
    return UserError(
        f"The model uses the {kind} {name}, which this process does not know, and nlnet imports "
        "nothing that a file names. Decorate it with @keras.saving.register_keras_serializable() "
        "before the model is saved, or wrap the call in "
        f"`with keras.saving.custom_object_scope({{{name!r}: {name}}})`. Either way, define or "
        "import it first and call nlnet from Python."
    )


def _is_in(module: str | None, *packages: str) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))
