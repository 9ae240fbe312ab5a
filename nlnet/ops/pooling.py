"""A max pool for JAX on GPUs, where XLA's own gradient is a scatter with atomic additions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nlnet.ops.windows import add


def max_pool(x: Array, side: int) -> Array:
    """Over windows of `side` 2 or 3, at stride 2 and without padding."""
    return _max_pool(x, side, x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _max_pool(x: Array, side: int, shape: tuple[int, ...]) -> Array:
    return _with_argmax(x, side, shape)[0]


def _with_argmax(x: Array, side: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The maxima, and the position of each one's first occurrence in its window, as int8."""
    _, height, width, _ = shape
    taps = [
        x[:, row : height - side + row + 1 : 2, column : width - side + column + 1 : 2]
        for row, column in np.ndindex(side, side)
    ]
    best, argmax = taps[0], jnp.zeros_like(taps[0], jnp.int8)
    for position, tap in enumerate(taps[1:], start=1):
        best, argmax = jnp.maximum(best, tap), jnp.where(tap > best, position, argmax)
    return lax.optimization_barrier((best, argmax))


def _gather(side: int, shape: tuple[int, ...], argmax: Array, grad: Array) -> tuple[Array]:
    """The gradient as a gather: each 2×2 cell of pixels reads the windows that overlap it."""
    batch, height, width, channels = shape
    rows, columns = -(-height // 2), -(-width // 2)
    positions = np.full((4, 4), -1, np.int8)
    positions[:side, :side] = np.arange(side * side).reshape(side, side)

    def from_windows(up: int, left: int) -> Array:
        spare = rows - grad.shape[1], columns - grad.shape[2]
        margins = (0, 0), (up, spare[0] - up), (left, spare[1] - left), (0, 0)
        won, values = (jnp.pad(t, margins)[:, :, None, :, None] for t in (argmax, grad))
        cell = positions[2 * up : 2 * up + 2, 2 * left : 2 * left + 2]
        return jnp.where(won == cell.reshape(1, 1, 2, 1, 2, 1), values, 0)

    cells = add([from_windows(up, left) for up, left in np.ndindex(side - 1, side - 1)])
    return (cells.reshape(batch, 2 * rows, 2 * columns, channels)[:, :height, :width],)


_max_pool.defvjp(_with_argmax, _gather)
