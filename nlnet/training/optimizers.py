"""Update rules as pure functions, which Keras's optimisers are not on TensorFlow."""

import dataclasses
from collections.abc import Callable, Sequence

from keras import ops

from nlnet.config import Config
from nlnet.ops.types import Tensor

_ADAM_SECOND_DECAY, _ADAM_EPSILON = 0.999, 1e-8
_ADADELTA_EPSILON = 1e-6

Update = tuple[Tensor, Sequence[Tensor]]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """`rule(train config, gradient, slots, count of updates)` gives a direction and new slots."""

    slots: tuple[str, ...]
    rule: Callable[[Config, Tensor, Sequence[Tensor], Tensor], Update]
    decouples_decay: bool = False


def _sgd(train: Config, gradient: Tensor, slots: Sequence[Tensor], count: Tensor) -> Update:
    velocity = train.momentum * slots[0] + gradient
    return (gradient + train.momentum * velocity if train.nesterov else velocity), [velocity]


def _adam(train: Config, gradient: Tensor, slots: Sequence[Tensor], count: Tensor) -> Update:
    mean = moving_average(slots[0], gradient, train.momentum)
    square = moving_average(slots[1], ops.square(gradient), _ADAM_SECOND_DECAY)
    spread = ops.sqrt(square / (1 - _ADAM_SECOND_DECAY**count))
    return mean / (1 - train.momentum**count) / (spread + _ADAM_EPSILON), [mean, square]


def _adadelta(train: Config, gradient: Tensor, slots: Sequence[Tensor], count: Tensor) -> Update:
    square = moving_average(slots[0], ops.square(gradient), train.momentum)
    change = gradient * ops.sqrt((slots[1] + _ADADELTA_EPSILON) / (square + _ADADELTA_EPSILON))
    return change, [square, moving_average(slots[1], ops.square(change), train.momentum)]


def moving_average(average: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    return average + (1 - decay) * (value - average)


OPTIMIZERS = {
    "sgd": Optimizer(("velocity",), _sgd),
    "adamw": Optimizer(("mean", "square"), _adam, decouples_decay=True),
    "adadelta": Optimizer(("square", "change_square"), _adadelta),
}
