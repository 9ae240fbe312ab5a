"""The statistics and their gradients.

`forward` returns a statistic and what its `backward` needs. Both work in float32 at least.
"""

import dataclasses

from keras import ops

from nlnet.ops import compilation
from nlnet.ops.compilation import barrier
from nlnet.ops.types import Tensor
from nlnet.ops.windows import (
    COLUMNS,
    EPSILON,
    ROWS,
    Window,
    add,
    distances,
    keep,
    mean_and_variance,
    sums_of_runs,
    wide_type,
    widen,
)


def local_statistic(
    x: Tensor, statistic: str = "std", window: int = 5, mean: str = "centered", strides: int = 1
) -> Tensor:
    """The statistic of the window around every `strides`th pixel of an NHWC tensor."""
    windows = Window(window, strides)
    if mean == "sliding":
        return compilation.apply(Sliding(windows, statistic), x)
    if statistic == "l1":
        return compilation.apply(Pairwise(windows, statistic), x)
    if compilation.is_portable():
        return _from_average_pools(x, windows, statistic)
    separable = Separable(windows, statistic)
    if compilation.on_jax_gpu():
        from nlnet.ops import fused

        return fused.apply(separable, statistic, x)
    if not compilation.has_only_cpus() or x.dtype != wide_type(x):
        return compilation.apply(separable, x)
    # Nine taps cost a CPU less than the temporary tensors that would spare them.
    return compilation.apply((Pairwise if window <= 3 else FromColumnMeans)(windows, statistic), x)


def global_statistic(x: Tensor, statistic: str = "std") -> Tensor:
    """The statistic of each whole map: [N, H, W, C] to [N, C]."""
    wide = widen(x)
    # Distances from one pixel have the same statistic, and are exactly 0 on a flat map.
    wide -= ops.stop_gradient(wide[:, :1, :1])
    residual = wide - ops.mean(wide, (ROWS, COLUMNS), keepdims=True)
    spread = ops.mean(_magnitude(residual, statistic), (ROWS, COLUMNS))
    return ops.cast(_finish(spread, statistic), x.dtype)


@dataclasses.dataclass(frozen=True)
class Separable:
    """The variance or the deviation about each window's own mean, with narrow temporaries."""

    window: Window
    statistic: str

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        offset, variance = self.window.moments(x)
        result = ops.cast(_finish(ops.relu(variance), self.statistic), x.dtype)
        result, offset = barrier(result, ops.cast(offset, x.dtype))
        return result, offset

    def backward(self, x: Tensor, result: Tensor, offset: Tensor, grad: Tensor) -> Tensor:
        share = _slope(grad, result, self.statistic) * self.window.weight(x)
        return ops.cast(self.window.pull(x, offset, share), x.dtype)


@dataclasses.dataclass(frozen=True)
class FromColumnMeans:
    """Separable's statistic for float32 on CPUs, in fewer passes over memory.

    It keeps the mean of each window's middle column, and nothing else. Rounding those means costs
    as much precision as rounding the input once more would.
    """

    window: Window
    statistic: str

    @property
    def _reach(self) -> Window:
        """All the windows that hold a pixel, side by side."""
        return Window(2 * self.window.size - 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The variance is that within a window's columns plus that between their means."""
        window, radius = self.window.dense, self.window.size // 2
        rows, columns = window.inside(x, ROWS), window.inside(x, COLUMNS)
        pixels = window.stored_taps(x, ROWS)
        shift = add(distances(pixels, pixels[radius], rows)) * (1 / add(rows))
        (column_means,) = barrier(self._reach.pad(pixels[radius] + shift, COLUMNS))
        means = self._reach.taps(column_means, COLUMNS)[radius : radius + window.size]
        within = add([d * d for d in distances(pixels, means[radius], rows)]) * (1 / add(rows))
        _, between = mean_and_variance(distances(means, means[radius], columns), columns)
        variance = between + add(window.stored_taps(within, COLUMNS)) * (1 / add(columns))
        return _finish(ops.relu(self.window.centres(variance)), self.statistic), column_means

    def backward(self, x: Tensor, result: Tensor, column_means: Tensor, grad: Tensor) -> Tensor:
        """x · box(share) − box(share · mean), along the rows and then down the columns."""
        window = self.window.dense
        share = _slope(grad, result, self.statistic) * self.window.weight(x)
        # A flat window's two terms cancel, but their rounding errors would not.
        flat = result <= _finish(ops.zeros((), x.dtype), self.statistic)
        share = ops.where(flat, ops.zeros_like(share), share)
        shares = window.stored_taps(self.window.place(share, x), COLUMNS)

        # The mean of each window along the row is this column's, plus weight · run.
        means = self._reach.taps(column_means, COLUMNS)
        own_mean = means[window.size - 1]
        runs = sums_of_runs(distances(means, own_mean, self._reach.inside(x, COLUMNS)), window.size)
        weights = window.taps(window.pad(1 / add(window.inside(x, COLUMNS)), COLUMNS), COLUMNS)
        offsets = add([s * w * run for s, w, run in zip(shares, weights, runs, strict=True)])

        row_share = add(shares)
        total_share = add(window.stored_taps(row_share, ROWS))
        return x * total_share - add(window.stored_taps(row_share * own_mean + offsets, ROWS))


@dataclasses.dataclass(frozen=True)
class Sliding:
    """A statistic of each pixel's distance from the mean of the window around that pixel."""

    window: Window
    statistic: str

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        residual = -self.window.dense.moments(widen(x))[0]
        magnitude = self.window.sum(_magnitude(residual, self.statistic)) * self.window.weight(x)
        result = ops.cast(_finish(magnitude, self.statistic), x.dtype)
        return result, keep(x, residual)[0]

    def backward(self, x: Tensor, result: Tensor, residual: Tensor, grad: Tensor) -> Tensor:
        window, dense = self.window, self.window.dense
        share = _slope(grad, result, self.statistic) * window.weight(x)
        direction = ops.sign(residual) if self.statistic == "l1" else residual
        direct = widen(direction) * dense.sum(window.place(share, x))
        return ops.cast(direct - dense.sum(direct * dense.weight(x)), x.dtype)


@dataclasses.dataclass(frozen=True)
class Pairwise:
    """A centred statistic, summed tap by tap. L1 has no other form, and this one stores least."""

    window: Window
    statistic: str

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        window, weight = self.window, self.window.weight(x)
        centres, pixels = window.centres(widen(x)), window.padded(x, _ones(x))
        mean = centres - window.sum_pairs(centres, pixels, _identity) * weight
        (means,) = window.padded(window.place(mean, x))
        magnitude = ops.abs if self.statistic == "l1" else ops.square
        total = window.sum_pairs(window.centres(window.unpad(means)), pixels, magnitude)
        result = ops.cast(_finish(total * weight, self.statistic), x.dtype)
        return result, means

    def backward(self, x: Tensor, result: Tensor, means: Tensor, grad: Tensor) -> Tensor:
        window, weight = self.window, self.window.weight(x)
        share = _slope(grad, result, self.statistic) * weight
        direction = ops.sign if self.statistic == "l1" else _identity
        shares = window.padded(window.place(share, x))
        dx = window.dense.sum_pairs(widen(x), (means, *shares), direction)
        if self.statistic == "l1":  # unlike distances from the mean, their signs do not cancel
            mean = window.centres(window.unpad(means))
            balance = window.sum_pairs(mean, window.padded(x, _ones(x)), ops.sign)
            dx += window.dense.sum(window.place(share * balance * weight, x))
        return ops.cast(dx, x.dtype)


def _from_average_pools(x: Tensor, window: Window, statistic: str) -> Tensor:
    """The paper's form. Where nothing fuses operations, it is the one with the fewest."""
    wide = widen(x)
    wide -= ops.mean(wide, (ROWS, COLUMNS), keepdims=True)
    mean, mean_square = (
        window.centres(ops.average_pool(v, window.size, 1, "same", "channels_last"))
        for v in (wide, wide * wide)
    )
    return ops.cast(_finish(ops.relu(mean_square - mean * mean), statistic), x.dtype)


def _ones(x: Tensor) -> Tensor:
    return ops.ones((1, *ops.shape(x)[1:3], 1), x.dtype)


def _identity(x: Tensor) -> Tensor:
    return x


def _magnitude(residual: Tensor, statistic: str) -> Tensor:
    # Not abs, whose gradient at 0 differs between the backends.
    return residual * (ops.sign(residual) if statistic == "l1" else residual)


def _finish(mean_magnitude: Tensor, statistic: str) -> Tensor:
    return ops.sqrt(mean_magnitude + EPSILON) if statistic == "std" else mean_magnitude


def _slope(grad: Tensor, result: Tensor, statistic: str) -> Tensor:
    """The gradient before `_finish`, times the 2 that a square's derivative brings."""
    if statistic == "std":
        return widen(grad) / widen(result)
    return widen(grad) * (2.0 if statistic == "variance" else 1.0)
