"""Every operator's error bound. The table in docs/testing.md is generated from `Bounds`."""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.testing.floats import DType, has_long_double, wide, work_dtype


class Bound(NamedTuple):
    """The largest absolute error of each value, and whether its inputs are in the bound's range."""

    error: Any
    in_range: Any = True


class Expected(NamedTuple):
    """An exact result, the dtype in which the operator gives it, and how far that may be off."""

    value: Array
    dtype: DType
    bound: Bound = Bound(0)  # which leaves only the rounding to `dtype`


def exactly(value: Any) -> Expected:
    """A result that NumPy gives without error, in the right dtype."""
    return Expected(np.asarray(value), np.asarray(value).dtype)


class Bounds:
    """The bounds for a result's dtype. `y` is always the exact result.

    A docstring names the operators, and after a colon explains the other symbols.
    """

    def __init__(self, dtype: Any) -> None:
        info = np.finfo(work_dtype(dtype))
        self.eps, self.tiny, self.huge = wide([info.eps, info.smallest_subnormal, info.max], dtype)
        if info.bits == 64 and not has_long_double():  # the reference has errors like ours
            self.eps *= 4096

    def product(self, k: Any, size: Any) -> Bound:
        """`matmul`, `linear`, `einsum` and their kin: a sum has `k` terms, and `size` is
        `abs(a) @ abs(b)`. A bias or residual is one more term."""
        return Bound(k * (self.eps * size + self.tiny), size < self.huge / 2)

    def integer_dot(self, error: Any, peak: Any, w: Any) -> Bound:
        """The same with quantised weights `w` and `integer_dot`: `error` is that for float32, and
        `peak` the largest `abs(x)` in each value's group of 32."""
        return Bound(error + np.maximum(peak, 2.0**-119) @ abs(w).T / 253)

    def convolution(self, k: Any, size: Any) -> Bound:
        """Convolutions: a sum has `k` products, and `size` is
        `conv(abs(x), abs(weight)) + abs(bias) + abs(residual)`."""
        return Bound((k + 2) * (self.eps * size + self.tiny), size < self.huge / 2)

    def winograd(self, k: Any, size: Any) -> Bound:
        """The same with `winograd`: it applies to the kernels that suit it, unless `algo` names
        another algorithm."""
        return Bound(
            max(k + 2, 4096) * self.eps * size + 32 * (k + 2) * self.tiny, size < self.huge / 2
        )

    def activation(self, error: Any, y: Any) -> Bound:
        """A product or convolution with an `activation` other than `relu`: `error` is that without
        it."""
        return Bound(1.13 * error + 4 * (self.eps * abs(y) + self.tiny))

    def attention(self, s: Any, v: Any, q: Any, keys: int) -> Bound:
        """`attention`, `paged_attention`, `mla_attention`: `q` and `v` are the largest
        `abs(scale * q)` and `abs(v)`, and `s` the largest
        `(abs(scale * q) + tiny / eps) @ abs(k).T + abs(mask)`. Where a score's `D` products are all
        alike, they count `max(1, D / 16)` times."""
        return Bound(
            8 * self.eps * (2 + s) * v + keys * self.tiny,
            np.maximum(np.maximum(s, q), 2 * keys * v) < self.huge / 2,
        )

    def rope(self, length: Any, angle: Any) -> Bound:
        """`rope`: a pair of this `length` is turned by `angle`."""
        return Bound(
            (4 * self.eps + 2.0**-51 * abs(angle)) * length + 2 * self.tiny, length < self.huge / 2
        )

    def moe(self, width: int, hidden: int, k: int, size: Any) -> Bound:
        """`moe` with `k` experts a token, if no product underflows: `size` is the layer on absolute
        values, without `silu`."""
        return Bound(
            (2.2 * width + hidden + k + 8) * self.eps / 2 * size + self.tiny, size < self.huge / 2
        )

    def moe_route(self, y: Any, spread: Any) -> Bound:
        """`moe_route`: `spread` is the range of the row's finite logits."""
        return Bound((12 + spread) * self.eps * y + 2 * self.tiny)

    def layer_norm(self, y: Any) -> Bound:
        """`layer_norm`, `group_norm`: before the weight and bias."""
        return Bound((20 * abs(y) + 4) * self.eps)

    def rms_norm(self, y: Any) -> Bound:
        """`rms_norm`: before the weight."""
        return Bound(20 * abs(y) * self.eps + self.tiny)

    def batch_norm(self, y: Any, gain: Any) -> Bound:
        """`batch_norm`: before the bias. `gain` is `abs(weight) / sqrt(var + eps)`, or 1 if that
        is 0."""
        return Bound(
            4 * (abs(y) * self.eps + self.tiny),
            (abs(y) < self.huge / 2) & (gain >= 2.0**-1022) & (gain < self.huge),
        )

    def weighted(self, error: Any, y: Any, weight: Any) -> Bound:
        """A norm's weight: `error` and `y` are those before it."""
        return Bound(error * abs(weight) + (1 + abs(y)) * self.tiny)

    def biased(self, error: Any, bias: Any) -> Bound:
        """A norm's bias: `error` is that before it."""
        return Bound(error + self.eps * abs(bias) + self.tiny)

    def softmax(self, y: Any, gap: Any) -> Bound:
        """`softmax`: `gap` is `max(x) - x`."""
        return Bound((20 + gap) * y * self.eps + 2 * self.tiny)

    def log_softmax(self, y: Any) -> Bound:
        """`log_softmax`, `logsumexp`"""
        return Bound((20 + abs(y)) * self.eps)

    def cross_entropy(self, y: Any, n: Any) -> Bound:
        """`cross_entropy` of a row of `n` logits"""
        return Bound(20 * (1 + y) * self.eps, n * y < self.huge / 2)

    def sum(self, size: Any) -> Bound:
        """`sum`, `nansum`: `size` is `sum(abs(x))`."""
        return Bound(20 * self.eps * size, size < self.huge / 2)

    def mean(self, size: Any, n: Any) -> Bound:
        """`mean`, `nanmean` of `n` values: `size` is `sum(abs(x))`."""
        return Bound(20 * self.eps * size / n + self.tiny, size < self.huge / 2)

    def var(self, y: Any) -> Bound:
        """`var`, `std`, `nanvar`, `nanstd`"""
        return Bound(40 * self.eps * y + self.tiny)

    def prod(self, y: Any, n: Any) -> Bound:
        """`prod` of `n` values"""
        return Bound(n * self.eps * abs(y) + self.tiny)

    def cumsum(self, y: Any, size: Any, n: int) -> Bound:
        """`cumsum` of `n` values, unless float64: `size` is `cumsum(abs(x))`."""
        return Bound(self.eps / 2 * abs(y) + n * 2.0**-52 * size, size < self.huge / 2)

    def cumsum_of_float64(self, size: Any) -> Bound:
        """`cumsum` of float64"""
        return Bound(300 * self.eps * size, size < self.huge / 2)

    def quantile(self, y: Any, peak: Any, n: int) -> Bound:
        """`median`, `quantile` of `n` values: `peak` is the row's largest magnitude."""
        return Bound(self.eps * abs(y) + n * 2.0**-50 * peak + self.tiny, peak < self.huge / 2)

    def function(self, y: Any) -> Bound:
        """`power`, `exp`, `log`, `sin`, `tanh`, `erf`, `gelu` and their kin"""
        return Bound(4 * (self.eps * abs(y) + self.tiny))

    def gated(self, error: Any, y: Any, up: Any) -> Bound:
        """`swiglu`, `geglu`: `error` is that of the activation."""
        return Bound(error * abs(up) + self.eps / 2 * abs(y) + self.tiny)

    def average(self, sides: int, size: Any, n: Any) -> Bound:
        """Mean pools of `n` cells: `sides` is the window's depth times its height, plus its width,
        and `size` is `sum(abs(window))`."""
        return Bound(sides * self.eps * size / n + self.tiny, size < self.huge / 2)

    def interpolation(self, taps: int, peak: Any) -> Bound:
        """`interpolate`: `taps` adds up the cells that an output reads along each axis, and `peak`
        is their largest magnitude."""
        return Bound(2 * (taps + 8) * (self.eps * peak + self.tiny), peak < self.huge / 4)

    def blur(self, height: int, width: int, peak: Any) -> Bound:
        """Blurs: `height` and `width` are the filter's, and `peak` is `abs(image).max()`."""
        return Bound(
            (height + width + 4) * (self.eps * peak + self.tiny),
            height * width * peak < self.huge / 4,
        )

    def greyscale(self, size: Any, peak: Any) -> Bound:
        """`greyscale`: `size` is that of `abs(image)`, and `peak` the pixel's largest magnitude."""
        return Bound(2 * (self.eps * size + self.tiny), peak < self.huge / 4)

    def uint8_image(self) -> Bound:
        """Blurs and `greyscale` of uint8"""
        return Bound(0.501)

    def scatter(self, size: Any, n: Any) -> Bound:
        """Scatters that add `n` values to a cell: `size` is the sum of their magnitudes and its."""
        return Bound(n * self.eps * size, size < self.huge / 2)

    def segment(self, y: Any, size: Any, n: Any) -> Bound:
        """`segment_reduce`, a sum or mean of `n` values: `size` is `sum(abs(x))`."""
        return Bound(self.eps / 2 * abs(y) + n * 2.0**-52 * size + self.tiny, size < 2.0**1023)
