"""Counter-based random numbers with Triton's bits, written in the tile language.

The generator is Philox with four words: Salmon et al., "Parallel random numbers: as easy as 1, 2,
3" (2011). The seed is its key, and an element's offset its counter.
"""

import math
from typing import Any

from cpukernels.simt.tile.checks import static_assert
from cpukernels.simt.tile.dtypes import constexpr, get_int_dtype, uint32, uint64
from cpukernels.simt.tile.kernel import jit
from cpukernels.simt.tile.lowering import static_range
from cpukernels.simt.tile.maths import cos, log, maximum, sin, sqrt, umulhi, where
from cpukernels.simt.tile.shapes import cast, to_tensor

# By the bits of a word: the two multipliers, and the two steps of the key.
_CONSTANTS: Any = constexpr(
    {
        32: (0xD2511F53, 0xCD9E8D57, 0x9E3779B9, 0xBB67AE85),
        64: (0xD2E7470EE14C6C93, 0xCA5A826395121157, 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B),
    }
)
# Just under 2**-31 and 2**-63, so that the largest integer stays below 1.
_SCALES: Any = constexpr({32: 4.6566127342e-10, 64: 1.0842020432385337e-19})


@jit
def philox_impl(c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: Any = 10) -> Any:
    m0, m2, step0, step1 = _CONSTANTS[c0.dtype.primitive_bitwidth]
    for _ in static_range(n_rounds):
        c0, c1, c2, c3 = umulhi(c2, m2) ^ c1 ^ k0, c2 * m2, umulhi(c0, m0) ^ c3 ^ k1, c0 * m0
        k0, k1 = k0 + step0, k1 + step1
    return c0, c1, c2, c3


@jit
def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: Any = 10) -> Any:
    static_assert(to_tensor(seed).dtype.is_int(), "a seed is an integer")
    key, word = cast(seed, uint64), get_int_dtype(to_tensor(c0).dtype.primitive_bitwidth, False)
    high = key >> 32 if word == uint32 else key * 0
    counter = [cast(each, word, bitcast=True) for each in (c0, c1, c2, c3)]
    return philox_impl(*counter, key.to(word), high.to(word), n_rounds)


@jit
def randint4x(seed: Any, offset: Any, n_rounds: Any = 10) -> Any:
    low = cast(offset, uint32)
    zero = low * 0
    is_long = to_tensor(offset).dtype.primitive_bitwidth > 32
    high = where(is_long, (cast(offset, uint64) >> 32).to(uint32), zero)
    return philox(seed, low, high, zero, zero, n_rounds)


@jit
def randint(seed: Any, offset: Any, n_rounds: Any = 10) -> Any:
    return randint4x(seed, offset, n_rounds)[0]


@jit
def uint_to_uniform_float(x: Any) -> Any:
    """Fold the upper half of the integers onto the lower, and scale them into [0, 1)."""
    signed = x.to(get_int_dtype(x.dtype.primitive_bitwidth, True), bitcast=True)
    return maximum(signed, ~signed) * _SCALES[x.dtype.primitive_bitwidth]


@jit
def rand4x(seed: Any, offsets: Any, n_rounds: Any = 10) -> Any:
    return [uint_to_uniform_float(each) for each in randint4x(seed, offsets, n_rounds)]


@jit
def rand(seed: Any, offset: Any, n_rounds: Any = 10) -> Any:
    return rand4x(seed, offset, n_rounds)[0]


@jit
def pair_uniform_to_normal(u1: Any, u2: Any) -> Any:
    """The Box-Muller transform."""
    radius, angle = sqrt(log(maximum(u1, 1e-7)) * -2.0), u2 * math.tau
    return radius * cos(angle), radius * sin(angle)


@jit
def randn4x(seed: Any, offset: Any, n_rounds: Any = 10) -> Any:
    uniform = rand4x(seed, offset, n_rounds)
    return pair_uniform_to_normal(*uniform[:2]) + pair_uniform_to_normal(*uniform[2:])


@jit
def randn(seed: Any, offset: Any, n_rounds: Any = 10) -> Any:
    return randn4x(seed, offset, n_rounds)[0]
