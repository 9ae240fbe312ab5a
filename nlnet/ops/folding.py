"""A 1×1 convolution with its batch normalisation folded in, for JAX on GPUs.

The moments of a linear map's output follow from those of its input. Where the input has fewer
channels, that saves six passes over the output, which is never stored unnormalised.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def is_faster(x: Array) -> bool:
    """Folding trades memory traffic for C×C matrix products, so it needs many pixels."""
    return x.dtype == "bfloat16" and x.size >= 32 * x.shape[-1] ** 2


def output_moments(x: Array, kernel: Array) -> tuple[Array, Array]:
    """The mean and the mean square of each channel of x @ kernel."""
    mean = jnp.mean(x, (0, 1, 2), jnp.float32)
    covariance = _gram(x) * (x.shape[-1] / x.size) - mean[:, None] * mean
    output_mean = jnp.sum(mean[:, None] * kernel, 0)
    return output_mean, jnp.sum(kernel * (covariance @ kernel), 0) + output_mean**2


@jax.custom_jvp
def _gram(x: Array) -> Array:
    return _correlate(x, x)


@_gram.defjvp
def _gram_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # By symmetry, one product in bfloat16 rather than two in float32.
    half = jnp.einsum("nhwi,nhwj->ij", *tangents, *primals).astype(jnp.float32)
    return _gram(*primals), half + half.T


def project(x: Array, kernel: Array, shift: Array, shortcut: Array) -> Array:
    """relu(x @ kernel + shift + shortcut), for a float32 kernel and shift."""

    def like_x(weight: Array) -> Array:  # inside shard_map, its gradient differs by device
        axes = jax.typeof(x).manual_axis_type.varying - jax.typeof(weight).manual_axis_type.varying
        return lax.pcast(weight, tuple(axes), to="varying") if axes else weight

    return _project(x, like_x(kernel), like_x(shift), shortcut)


def _forward(x: Array, kernel: Array, shift: Array, shortcut: Array) -> tuple[Array, tuple]:
    total = _convolve(x, kernel) + shift.astype(x.dtype) + shortcut
    # The barrier makes the gradient read the stored result and not recompute the sum.
    result = lax.optimization_barrier(jnp.maximum(total, 0))
    return result, (x, kernel, result)


def _backward(saved: tuple, grad: Array) -> tuple[Array, ...]:
    x, kernel, result = saved
    grad = jnp.where(result > 0, grad, 0)
    # In float32, because the normalisation's gradient cancels much of these two.
    kernel_grad, shift_grad = _correlate(x, grad), jnp.sum(grad, (0, 1, 2), jnp.float32)
    return _convolve(grad, kernel.T), kernel_grad, shift_grad, grad


_project = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_project.defvjp(_forward, _backward)


def _correlate(a: Array, b: Array) -> Array:
    return jnp.einsum("nhwi,nhwj->ij", a, b, preferred_element_type=jnp.float32)


def _convolve(x: Array, matrix: Array) -> Array:
    """A convolution and not a matrix product, since cuDNN fuses the additions and the ReLU."""
    kernel, layouts = matrix.astype(x.dtype)[None, None], ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layouts)
