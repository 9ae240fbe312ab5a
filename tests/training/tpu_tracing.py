"""The real TPUStrategy over made-up devices, which can trace graphs but not run them."""

import collections
import re

import tensorflow as tf
from tensorflow.python.tpu.tpu_system_metadata import TPUSystemMetadata

Device = collections.namedtuple("Device", "name")
HOST = "/job:localhost/replica:0/task:0/device:"


class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Looks nothing up."""

    def get_tpu_system_metadata(self):
        return TPUSystemMetadata(2, 1, 2, None, [Device(f"{HOST}TPU:{i}") for i in (0, 1)])


def strategy():
    """Eager mode's soft device placement puts its variables on the CPU."""
    result = tf.distribute.TPUStrategy(Resolver(tf.train.ClusterSpec({})))
    result._enable_packed_variable_in_eager_mode = False
    result.extended._device_input_worker_devices = result.extended._host_input_worker_devices
    return result


class Traced(Exception):
    """Carries a graph out of the call that would have run it."""


def graph_of(call, monkeypatch):
    """The first graph with TPU work that `call()` would run."""
    function_type = type(tf.function(lambda: None))
    run = function_type.__call__

    def trace_instead(function, *arguments):
        if tf.executing_eagerly() and function.python_function.__module__.startswith("nlnet.train"):
            raise Traced(function.get_concrete_function(*arguments))
        return run(function, *arguments)

    with monkeypatch.context() as patches:
        patches.setattr(function_type, "__call__", trace_instead)
        try:
            call()
        except Traced as traced:
            return traced.args[0]
    raise AssertionError("No graph was run.")


def clusters_and_fallbacks(function):
    """After TensorFlow's own TPU passes: the compiled clusters, and the operations on the host."""
    devices = ", ".join(f'"{HOST}{name}"' for name in ("CPU:0", "TPU:0", "TPU:1", "TPU_SYSTEM:0"))
    module = tf.mlir.experimental.convert_function(function, pass_pipeline="")
    module = module.replace("attributes {", f"attributes {{tf.devices = [{devices}], ", 1)
    module = re.sub(r"func.func @__inference_\w+", "func.func @main", module, count=1)
    module = tf.mlir.experimental.run_pass_pipeline(module, "tf-replicated-clustering-bridge-v2")
    # Host operations at a cluster's start or end lose their mark, and keep only the host's device.
    fallbacks = re.findall(r"_xla_outside_compilation|_XlaHostCompute|TPU_REPLICATED_HOST", module)
    return module.count('"tf_device.cluster_func"'), fallbacks
