"""Lower bounds on the memory that a traced TensorFlow computation needs."""

from collections.abc import Iterable

import tensorflow as tf

_READ_ONLY_SHAPES = {"Shape", "ShapeN", "Size", "ZerosLike"}
_SHARE_THEIR_INPUT = {"Identity", "IdentityN", "Reshape", "StopGradient"}


def saved_activations(forward: set[tf.Operation], gradients: Iterable[tf.Tensor]) -> int:
    """The bytes of the forward pass's tensors that the backward pass reads."""
    pending = [gradient.op for gradient in gradients]
    seen, saved = set(), {}
    while pending:
        operation = pending.pop()
        if operation in seen or operation.type in _READ_ONLY_SHAPES:
            continue
        seen.add(operation)
        for tensor in operation.inputs:
            if tensor.op not in forward:
                pending.append(tensor.op)
                continue
            while tensor.op.type in _SHARE_THEIR_INPUT:
                tensor = tensor.op.inputs[tensor.value_index]
            if tensor.op in forward:  # not a weight, which is in memory already
                saved[tensor.name] = size(tensor)
    return sum(saved.values())


def largest_convolution(graph: tf.Graph) -> int:
    """The bytes of the largest feature map that a convolution writes."""
    convolutions = (op for op in graph.get_operations() if "Conv2" in op.type)
    return max((size(op.outputs[0]) for op in convolutions), default=0)


def size(tensor: tf.Tensor | tf.TensorSpec) -> int:
    """In bytes; 0 if the shape is not known."""
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size
