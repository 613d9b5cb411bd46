"""Kernels that ask what Triton does. tools/compare_with_triton.py records its answers.

Each gets 16 integers and 16 floats, and fills rows of `out` with 16 values and their type.
"""

import numpy as np

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl

INTEGERS = [-7, 7, -1, 0, 1, 2, -128, 127, 255, 300, -300, 2**31 - 1, -(2**31), 65536, 5, -6]
FLOATS = [-7.5, 7.5, -0.0, 0.1, 1 / 3, 2.5, -2.5, 1e-3, 1000.7, 65519, 3.5, 0.999, 100, -1, 9, 2049]
SCALE = tl.constexpr(3)
PROBES = {}


def probe(kernel):
    PROBES[kernel.fn.__name__] = kernel
    return kernel


def answer(kernel):
    """The rows that a probe fills."""
    out = np.zeros((40, 17))
    kernel[(1,)](np.array(INTEGERS, np.int32), np.array(FLOATS, np.float32), out, -7, 2**31, 0.1)
    return out[out[:, 16] != 0]


@triton.jit
def put(out, row, x):
    """The type is its bits, plus 100 if it is a signed integer and 200 if it is a float."""
    tl.store(out + row * 17 + tl.arange(0, 16), x)
    tl.store(out + row * 17 + 16, x.dtype.primitive_bitwidth)
    if x.dtype.is_int_signed():
        tl.store(out + row * 17 + 16, x.dtype.primitive_bitwidth + 100)
    if x.dtype.is_floating():
        tl.store(out + row * 17 + 16, x.dtype.primitive_bitwidth + 200)


@triton.jit
def both(ints, floats):
    return tl.load(ints + tl.arange(0, 16)), tl.load(floats + tl.arange(0, 16))


@triton.jit
def sign(x):
    if x < 0:
        return -1
    return 1


@probe
@triton.jit
def integers(ints, floats, out, n, big, real):
    i, _ = both(ints, floats)
    put(out, 0, i // 2)
    put(out, 1, i % 3)
    put(out, 2, i // -3)
    put(out, 3, i % -3)
    put(out, 4, i / 4)
    put(out, 5, i * i)
    put(out, 6, i >> 1)
    put(out, 7, i.to(tl.uint32) >> 1)
    put(out, 8, i << 3)
    put(out, 9, ~i)
    put(out, 10, -i)
    put(out, 11, i & 5 | 8 ^ i)
    put(out, 12, tl.cdiv(i // 2, 4))
    put(out, 13, n // 2)
    put(out, 14, n % 4)
    put(out, 15, n * 0 + -7 // 2)
    put(out, 16, big)
    put(out, 17, tl.abs(i // 2))
    put(out, 18, i >> tl.full((16,), 1, tl.uint32))
    put(out, 19, (i > 0) + (i > 2))
    put(out, 20, (i > 0) * 3)
    put(out, 21, (i > 0) ^ (i > 2))
    put(out, 22, min(n, 3))
    put(out, 23, max(i, n, 2))
    put(out, 24, i * SCALE)


@probe
@triton.jit
def promotion(ints, floats, out, n, big, real):
    i, f = both(ints, floats)
    h = f.to(tl.float16)
    b = f.to(tl.bfloat16)
    put(out, 0, i.to(tl.int8) + 1)
    put(out, 1, i.to(tl.int8) + i.to(tl.uint8))
    put(out, 2, i.to(tl.int8) + i.to(tl.int16))
    put(out, 3, i + i.to(tl.uint32))
    put(out, 4, i.to(tl.uint32) + big)
    put(out, 5, i + 0.5)
    put(out, 6, h + 0.1)
    put(out, 7, h * 3)
    put(out, 8, h + i % 100)
    put(out, 9, h / 3)
    put(out, 10, h + f)
    put(out, 11, h + b)
    put(out, 12, b + 0.1)
    put(out, 13, b + i % 100)
    put(out, 14, b * b)
    put(out, 15, h + real)
    put(out, 16, f.to(tl.float64) * 0.1)
    put(out, 17, f.to(tl.float64) * real)
    put(out, 18, h == 0.1)
    put(out, 19, f.to(tl.float64) == 0.1)
    put(out, 20, i < i.to(tl.uint32) * 0)
    put(out, 21, i.to(tl.int8) < 200)
    put(out, 22, tl.maximum(h, 0.1))
    put(out, 23, tl.maximum(b, b))
    put(out, 24, tl.minimum(i.to(tl.int8), 3))
    put(out, 25, tl.where(i > 0, h, 0.1))
    put(out, 26, tl.where(i > 0, 1, 2.5))
    put(out, 27, tl.where(i > 0, i.to(tl.int8), 0))
    put(out, 28, f % 2)
    put(out, 29, h % 2)


@probe
@triton.jit
def casts(ints, floats, out, n, big, real):
    i, f = both(ints, floats)
    h = f.to(tl.float16)
    b = f.to(tl.bfloat16)
    put(out, 0, f.to(tl.int32))
    put(out, 1, f.to(tl.int1))
    put(out, 2, i.to(tl.int1))
    put(out, 3, i.to(tl.uint8))
    put(out, 4, i.to(tl.uint64))
    put(out, 5, i.to(tl.float32))
    put(out, 6, h)
    put(out, 7, b)
    put(out, 8, f.to(tl.int32, bitcast=True))
    put(out, 9, h.to(tl.int16, bitcast=True))
    put(out, 10, b.to(tl.uint16, bitcast=True))
    put(out, 11, (i > 0).to(tl.float32))
    put(out, 12, (f * 1e8).to(tl.int32))
    put(out, 13, tl.full((16,), 0.1, tl.float64))
    put(out, 14, tl.cast(n, tl.int64))


@probe
@triton.jit
def maths(ints, floats, out, n, big, real):
    _, f = both(ints, floats)
    put(out, 0, tl.exp(f % 8))
    put(out, 1, tl.exp2(f % 8))
    put(out, 2, tl.log(f))
    put(out, 3, tl.log2(f))
    put(out, 4, tl.sqrt(f))
    put(out, 5, tl.rsqrt(tl.abs(f) + 1))
    put(out, 6, tl.sin(f))
    put(out, 7, tl.cos(f))
    put(out, 8, tl.erf(f))
    put(out, 9, tl.sigmoid(f))
    put(out, 10, tl.floor(f))
    put(out, 11, tl.math.ceil(f))
    put(out, 12, tl.fma(f, f, 1.0))
    put(out, 13, tl.clamp(f, -1.0, 3.0))
    put(out, 14, tl.maximum(tl.sqrt(f), 1.0))
    put(out, 15, tl.minimum(tl.sqrt(f), 1.0, tl.PropagateNan.ALL))
    put(out, 16, 1 / -(f * f * 0))


@probe
@triton.jit
def reductions(ints, floats, out, n, big, real):
    i, f = both(ints, floats)
    h = f.to(tl.float16)
    put(out, 0, tl.sum(i))
    put(out, 1, tl.sum(i.to(tl.int8)))
    put(out, 2, tl.sum(i > 0))
    put(out, 3, tl.sum((i % 8).to(tl.float16)))
    put(out, 4, tl.max(h))
    put(out, 5, tl.min(i.to(tl.uint8)))
    put(out, 6, tl.max(tl.sqrt(f)))
    put(out, 7, tl.argmax(i % 3, 0))
    put(out, 8, tl.argmin(f, 0))
    put(out, 9, tl.max(h, 0, return_indices=True)[0])
    put(out, 10, tl.cumsum(i, 0))
    put(out, 11, tl.cumsum(i > 0, 0, reverse=True))
    put(out, 12, tl.sum(i[:, None] * tl.arange(0, 4)[None, :], axis=-1))
    put(out, 13, (i.reshape(4, 4) - i.reshape(4, 4).max(1, keep_dims=True)).ravel())


@probe
@triton.jit
def shapes(ints, floats, out, n, big, real):
    i, f = both(ints, floats)
    h = f.to(tl.float16)
    put(out, 0, tl.ravel(tl.trans(tl.reshape(i, (2, 8)))))
    put(out, 1, i.reshape(2, 2, 4).permute(2, 0, 1).reshape(16))
    put(out, 2, tl.ravel(tl.arange(0, 4)[:, None] * 10 + tl.arange(4, 8)))
    put(out, 3, tl.split(tl.join(i, -i))[1])
    put(out, 4, tl.ravel(tl.broadcast_to(tl.expand_dims(tl.arange(0, 2), 1), (2, 8))))
    put(out, 5, tl.zeros_like(h) + h.shape[0])


@probe
@triton.jit
def masks(ints, floats, out, n, big, real):
    _, f = both(ints, floats)
    k = tl.arange(0, 16)
    put(out, 0, tl.load(floats + k, mask=k < 5))
    put(out, 1, tl.load(floats + k, mask=k < 5, other=-1))
    put(out, 2, tl.load(ints + k, mask=k < 5, other=2.7))
    put(out, 3, tl.load(ints + k, k % 2 == 0, f))
    put(out, 4, tl.load(ints + 15 - k))
    put(out, 5, tl.load(k + ints, mask=n > 0, other=4))
    put(out, 6, tl.load(ints + 99, mask=n > 0, other=4))
    put(out, 7, tl.load(tl.where(k < 8, ints + k, ints)))
    put(out, 8, tl.load(ints.to(tl.pointer_type(tl.int8)) + k))
    put(out, 9, tl.load(ints + k.to(tl.uint8)))


@probe
@triton.jit
def atomics(ints, floats, out, n, big, real):
    k = tl.arange(0, 16)
    put(out, 0, tl.atomic_add(ints + k, 3))
    put(out, 1, tl.atomic_max(ints + k, k))
    put(out, 2, tl.atomic_min(ints + k, 100))
    put(out, 3, tl.atomic_xor(ints + k, 6))
    put(out, 4, tl.atomic_and(ints + k, 29))
    put(out, 5, tl.atomic_or(ints + k, 64))
    put(out, 6, tl.atomic_xchg(ints + k, k % 3))
    put(out, 7, tl.atomic_cas(ints + k, k % 2, k + 50))
    put(out, 8, tl.atomic_add(ints + k, 0))
    put(out, 9, tl.atomic_max(floats + k, -2.0))
    put(out, 10, tl.atomic_add(floats + k, 0.5))
    put(out, 11, tl.atomic_min(floats + k, 0.0))


@probe
@triton.jit
def products(ints, floats, out, n, big, real):
    i, f = both(ints, floats)
    x, eye = f[:, None] + tl.zeros((16, 16), tl.float32), (i[:, None] == i[None, :]).to(tl.float32)
    put(out, 0, tl.max(tl.dot(x, eye, input_precision="ieee"), 1))
    put(out, 1, tl.max(tl.dot(x, eye, input_precision="tf32"), 1))
    put(out, 2, tl.sum(tl.dot(x.to(tl.float16), eye.to(tl.float16), eye), 1))
    put(out, 3, tl.max(tl.dot(x.to(tl.bfloat16), eye.to(tl.bfloat16)), 1))
    small = (i[:, None] + tl.arange(0, 32)[None, :]).to(tl.int8)
    put(out, 4, tl.sum(tl.dot(small, small.T), 1))
    put(out, 5, tl.sum(tl.dot(f[None, :], eye, input_precision="ieee"), 0))


@probe
@triton.jit
def control(ints, floats, out, n, big, real):
    assigned = -7
    kept: tl.constexpr = -7
    put(out, 0, assigned // 2)
    put(out, 1, n * 0 + kept // 2)
    tenth = 0.1
    put(out, 2, tl.zeros((16,), tl.float16) + tenth)
    total, digits = 0, tl.zeros((16,), tl.int32)
    for k in range(9, n, -4):
        total = total * 10 + k
    put(out, 3, total)
    for k in tl.static_range(1, 4):
        digits = digits * 10 + tl.sum(tl.arange(0, 2**k))
    put(out, 4, digits)
    while total > 10 and n < 0:
        total //= 3
    put(out, 5, total)
    put(out, 6, sign(n) * 10 + sign(big))
    put(out, 7, 2 if n > 0 else 3)
    for wide in tl.range(big, big + 2, num_stages=2):
        put(out, 8, wide)
    for _ in range(n):
        total = -1
    put(out, 9, total)
    put(out, 10, not n > 0 or big < 0)


# Triton refuses each of the following.


@probe
@triton.jit
def odd_arange(ints, floats, out, n, big, real):
    put(out, 0, tl.sum(tl.arange(0, 12)))


@probe
@triton.jit
def odd_shape(ints, floats, out, n, big, real):
    put(out, 0, tl.sum(tl.zeros((3,), tl.int32)))


@probe
@triton.jit
def assigned_size(ints, floats, out, n, big, real):
    size = 16
    put(out, 0, tl.arange(0, size))


@probe
@triton.jit
def loop_changes_type(ints, floats, out, n, big, real):
    total = 0
    for _ in range(n):
        total += real
    put(out, 0, total)


@probe
@triton.jit
def loop_changes_shape(ints, floats, out, n, big, real):
    total = 0
    for _ in range(n):
        total += tl.arange(0, 16)
    put(out, 0, total)


@probe
@triton.jit
def branches_differ(ints, floats, out, n, big, real):
    if n > 0:  # noqa: SIM108
        x = 1
    else:
        x = real
    put(out, 0, x + 1)


@probe
@triton.jit
def set_on_one_side(ints, floats, out, n, big, real):
    if n < 0:
        x = 1
    put(out, 0, x)


@probe
@triton.jit
def set_in_a_loop(ints, floats, out, n, big, real):
    for k in range(3):
        x = k
    put(out, 0, x)


@probe
@triton.jit
def tile_as_condition(ints, floats, out, n, big, real):
    if tl.arange(0, 16) > 3:
        put(out, 0, n)


@probe
@triton.jit
def leaves_a_loop(ints, floats, out, n, big, real):
    for k in range(3):
        if k > n:
            break


@probe
@triton.jit
def returns_in_a_loop(ints, floats, out, n, big, real):
    for k in range(3):
        if k > n:
            return


@probe
@triton.jit
def mixed_signs(ints, floats, out, n, big, real):
    put(out, 0, n // n.to(tl.uint32))


@probe
@triton.jit
def literal_too_large(ints, floats, out, n, big, real):
    put(out, 0, n.to(tl.int8) + 200)


@probe
@triton.jit
def negative_unsigned(ints, floats, out, n, big, real):
    put(out, 0, n.to(tl.uint32) * -1)


@probe
@triton.jit
def floor_of_floats(ints, floats, out, n, big, real):
    put(out, 0, real // 2)


@probe
@triton.jit
def power(ints, floats, out, n, big, real):
    put(out, 0, real**2)


@probe
@triton.jit
def exp_of_half(ints, floats, out, n, big, real):
    put(out, 0, tl.exp(real.to(tl.float16)))


@probe
@triton.jit
def indexed(ints, floats, out, n, big, real):
    put(out, 0, tl.arange(0, 16)[3])


@probe
@triton.jit
def chained(ints, floats, out, n, big, real):
    put(out, 0, -9 < n < 0)


@probe
@triton.jit
def plain_global(ints, floats, out, n, big, real):
    put(out, 0, n + len(FLOATS))


@probe
@triton.jit
def other_without_mask(ints, floats, out, n, big, real):
    put(out, 0, tl.load(ints, other=1))


@probe
@triton.jit
def tile_through_one_pointer(ints, floats, out, n, big, real):
    tl.store(out, tl.arange(0, 16))


@probe
@triton.jit
def integer_mask(ints, floats, out, n, big, real):
    tl.store(out, 1, mask=n)


@probe
@triton.jit
def float_offset(ints, floats, out, n, big, real):
    tl.store(out + real, 1)


@probe
@triton.jit
def shallow_dot(ints, floats, out, n, big, real):
    x = tl.zeros((16, 8), tl.float16)
    put(out, 0, tl.sum(tl.dot(x, x.T), 0))


@probe
@triton.jit
def mixed_dot(ints, floats, out, n, big, real):
    x = tl.zeros((16, 16), tl.float16)
    put(out, 0, tl.sum(tl.dot(x, x.to(tl.float32)), 0))


@triton.jit
def affine(scale, shift, later_scale, later_shift):
    return scale * later_scale, shift * later_scale + later_shift


@triton.jit
def larger(x, y):
    if x > y:
        return x
    return y


@triton.jit
def halved_if_even(x, y):
    if x % 2 == 0:
        x = x // 2
    return x + y if y > 0 else x


@triton.constexpr_function
def doubled(n):
    return 2 * n


@probe
@triton.jit
def random_bits(ints, floats, out, n, big, real):
    i, _ = both(ints, floats)
    k = tl.arange(0, 16)
    words, reals = tl.randint4x(123, i), tl.rand4x(big, k)
    long = tl.philox(7, i.to(tl.int64), big, big, big)[0]
    put(out, 0, tl.randint(123, k))
    put(out, 1, tl.randint(n, i))
    put(out, 2, tl.randint(big * 12345, i.to(tl.int64) << 20))
    put(out, 3, tl.randint(5, k, 7))
    put(out, 4, words[1])
    put(out, 5, words[2])
    put(out, 6, words[3])
    put(out, 7, tl.rand(0, k))
    put(out, 8, tl.rand(n, n))
    put(out, 9, reals[3])
    put(out, 10, long >> 32)
    put(out, 11, long.to(tl.uint32))
    put(out, 12, tl.uint_to_uniform_float(long))
    put(out, 13, tl.umulhi(i, i + 3))
    put(out, 14, tl.umulhi(i.to(tl.uint32), 0xD2511F53))


@probe
@triton.jit
def random_normals(ints, floats, out, n, big, real):
    k = tl.arange(0, 16)
    four = tl.randn4x(9, k)
    put(out, 0, tl.randn(123, k))
    put(out, 1, four[1])
    put(out, 2, four[2])
    put(out, 3, four[3])


@probe
@triton.jit
def orders(ints, floats, out, n, big, real):
    i, x = both(ints, floats)
    k = tl.arange(0, 16)
    square = i.reshape(4, 4)
    row, column = tl.swizzle2d(k // 4, k % 4, 4, 4, 3)
    even, odd = x.reshape(8, 2).split()
    put(out, 0, tl.sort(i))
    put(out, 1, tl.sort(x, descending=True))
    put(out, 2, tl.sort(square).ravel())
    put(out, 3, tl.cat(tl.topk(i, 8), tl.topk(i, 8), can_reorder=True).sum())
    put(out, 4, tl.interleave(tl.topk(x, 8), odd))
    put(out, 5, tl.flip(x, 0))
    put(out, 6, tl.flip(square, 0).ravel())
    put(out, 7, tl.gather(x, k * 5 % 16, 0))
    put(out, 8, tl.gather(square, (k * k % 3).reshape(4, 4), 0).ravel())
    put(out, 9, tl.histogram(k * k % 16, 16))
    put(out, 10, tl.histogram(k % 4, 16, mask=i > 0))
    put(out, 11, tl.interleave(odd, even))
    put(out, 12, row * 10 + column)
    put(out, 13, tl.xor_sum(i, 0))
    put(out, 14, tl.reduce_or(i & 0x1F0, 0))
    put(out, 15, tl.cumprod(k % 3 + 1))
    put(out, 16, tl.cumprod((k % 2 + 1).to(tl.float32), reverse=True))


@probe
@triton.jit
def combinations(ints, floats, out, n, big, real):
    i, x = both(ints, floats)
    k = tl.arange(0, 16)
    scale, shift = tl.associative_scan((k % 3 - 2, i % 5), 0, affine)
    back = tl.associative_scan((k % 2 * 2 - 1, i % 5), 0, affine, reverse=True)[1]
    put(out, 0, scale)
    put(out, 1, shift)
    put(out, 2, back)
    put(out, 3, tl.reduce(x, 0, larger))
    put(out, 4, tl.reduce(i.reshape(4, 4), None, larger))
    put(
        out,
        5,
        (
            tl.reduce(i.reshape(4, 4), 0, larger, keep_dims=True) + tl.zeros((4, 4), tl.int32)
        ).ravel(),
    )
    put(out, 6, tl.associative_scan(i.reshape(4, 4), 0, larger).ravel())
    put(out, 7, tl.associative_scan(x.to(tl.float16), 0, larger))
    put(out, 8, tl.map_elementwise(halved_if_even, i, k - 4))


@probe
@triton.jit
def normalised(ints, floats, out, n, big, real):
    _i, x = both(ints, floats)
    k = tl.arange(0, 16)
    put(out, 0, tl.softmax(k * 0.25))
    put(out, 1, tl.softmax((k * 0.25).reshape(4, 4)).ravel())
    put(out, 2, tl.softmax((k * 0.25).reshape(4, 4), 1, keep_dims=True).ravel())
    put(out, 3, tl.fdiv(x, 3.0))
    put(out, 4, tl.div_rn(x, x + 0.5))


@probe
@triton.jit
def narrow_floats(ints, floats, out, n, big, real):
    _i, x = both(ints, floats)
    e5, e4 = x.to(tl.float8e5), x.to(tl.float8e4nv)
    rows = (x[:, None] * 0.01 + tl.arange(0, 32)[None, :] % 3).to(tl.int32) % 5
    put(out, 0, e5.to(tl.float32))
    put(out, 1, e4.to(tl.float32))
    put(out, 2, e5.to(tl.uint8, bitcast=True))
    put(out, 3, e4.to(tl.uint8, bitcast=True))
    put(out, 4, (x * 1e38).to(tl.float8e5).to(tl.float32))
    put(out, 5, (x * 1e38).to(tl.float8e4nv).to(tl.float32))
    put(out, 6, (x * 1e-3).to(tl.float8e4nv).to(tl.float16))
    put(out, 7, x.to(tl.float16).to(tl.float8e5).to(tl.float32))
    put(out, 8, x.to(tl.float16, fp_downcast_rounding="rtz"))
    put(out, 9, x.to(tl.bfloat16, fp_downcast_rounding="rtz"))
    put(
        out,
        10,
        tl.sum(
            tl.dot(rows.to(tl.float32).to(tl.float8e5), rows.T.to(tl.float32).to(tl.float8e4nv)), 1
        ),
    )


@probe
@triton.jit
def scaled_products(ints, floats, out, n, big, real):
    rows, inner = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :]
    nibbles = (rows * 37 + tl.arange(0, 32)[None, :] * 11).to(tl.uint8)
    scales = (126 + (rows + tl.arange(0, 2)[None, :]) % 3).to(tl.uint8)
    small = ((rows + inner) % 5 - 2).to(tl.float32)
    put(
        out,
        0,
        tl.sum(tl.dot_scaled(nibbles, scales, "e2m1", small.T.to(tl.bfloat16), None, "bf16"), 1),
    )
    put(
        out,
        1,
        tl.sum(
            tl.dot_scaled(small.to(tl.float8e4nv), scales, "e4m3", nibbles.T, scales, "e2m1"), 1
        ),
    )


@probe
@triton.jit
def block_pointers(ints, floats, out, n, big, real):
    block = tl.make_block_ptr(ints, (3, 5), (5, 1), (1, 2), (4, 4), (1, 0))
    turned = tl.make_block_ptr(floats, (4, 4), (1, 4), (0, 0), (4, 4), (0, 1))
    target = tl.make_block_ptr(out + 17 * 5, (13,), (1,), (0,), (8,), (0,))
    for _ in range(2):
        tl.store(target, tl.arange(0, 8).to(target.dtype.element_ty), boundary_check=(0,))
        target = tl.advance(target, (8,))
    tl.store(out + 17 * 5 + 16, 1)
    put(out, 0, tl.load(block, boundary_check=(0, 1), padding_option="zero").ravel())
    put(
        out,
        1,
        tl.load(block.advance((-2, -3)), boundary_check=(0, 1), padding_option="zero").ravel(),
    )
    put(out, 2, tl.load(turned).ravel())
    put(
        out,
        3,
        tl.load(tl.advance(turned, (1, 0)), boundary_check=(0,), padding_option="nan").ravel(),
    )


@probe
@triton.jit
def descriptors(ints, floats, out, n, big, real):
    source = tl.make_tensor_descriptor(floats, [3, 4], [4, 1], [2, 8])
    nans = tl.make_tensor_descriptor(floats, [3, 4], [4, 1], [4, 4], padding_option="nan")
    whole = tl.make_tensor_descriptor(ints, [3, 4], [4, 1], [4, 4])
    whole.store([1, 0], tl.arange(0, 16).reshape(4, 4))
    put(out, 0, source.load([0, 0]).ravel())
    put(out, 1, source.load([2, 0]).ravel())
    put(out, 2, source.load([-1, -4]).ravel())
    put(out, 3, nans.load([1, 0]).ravel())
    put(out, 4, source.shape[0])
    put(out, 5, source.strides[0])
    put(out, 6, source.block_shape[1] + n)


@probe
@triton.jit
def addresses(ints, floats, out, n, big, real):
    _i, x = both(ints, floats)
    k = tl.arange(0, 16)
    address = ints.to(tl.int64)
    words = (address + 4 * (15 - k)).to(tl.pointer_type(tl.int32))
    put(out, 0, tl.load(words))
    put(out, 1, (ints + k).to(tl.int64) - address)
    put(out, 2, tl.load(floats.to(tl.pointer_type(tl.int32)) + k))
    put(out, 3, tl.atomic_cas(floats + k, x, x + 1))


@probe
@triton.jit
def libdevice_exact(ints, floats, out, n, big, real):
    i, x = both(ints, floats)
    k = tl.arange(0, 16)
    put(out, 0, tl.extra.cuda.libdevice.rint(x))
    put(out, 1, tl.extra.cuda.libdevice.llrint(x))
    put(out, 2, tl.extra.cuda.libdevice.round(x))
    put(out, 3, tl.extra.cuda.libdevice.float2int_rd(x))
    put(out, 4, tl.extra.cuda.libdevice.float2uint_ru(x))
    put(out, 5, tl.extra.cuda.libdevice.popc(i))
    put(out, 6, tl.extra.cuda.libdevice.clz(i.to(tl.int64)))
    put(out, 7, tl.extra.cuda.libdevice.mulhi(i, i))
    put(out, 8, tl.extra.cuda.libdevice.mulhi(i.to(tl.uint32), i.to(tl.uint32)))
    put(out, 9, tl.extra.cuda.libdevice.div_rz(x, 3.0))
    put(out, 10, tl.extra.cuda.libdevice.isnan(x))
    put(out, 11, tl.extra.cuda.libdevice.signbit(x))
    put(out, 12, tl.extra.cuda.libdevice.float_as_uint(x))
    put(out, 13, tl.extra.cuda.libdevice.fmod(x, 2.0))
    put(out, 14, tl.extra.cuda.libdevice.abs(i))
    put(out, 15, tl.extra.cuda.libdevice.ldexp(x, k))
    put(out, 16, tl.extra.cuda.libdevice.int2float_ru(i))
    put(out, 17, tl.extra.cuda.libdevice.saturatef(x))


@probe
@triton.jit
def libdevice_close(ints, floats, out, n, big, real):
    x = tl.arange(0, 16) * 0.06 + 0.01
    put(out, 0, tl.extra.cuda.libdevice.tanh(x))
    put(out, 1, tl.extra.cuda.libdevice.asin(x))
    put(out, 2, tl.extra.cuda.libdevice.pow(x, 2.5))
    put(out, 3, tl.extra.cuda.libdevice.pow(x, 3))
    put(out, 4, tl.extra.cuda.libdevice.rsqrt(x))
    put(out, 5, tl.extra.cuda.libdevice.erfinv(x))
    put(out, 6, tl.extra.cuda.libdevice.log1p(x.to(tl.float64)))
    put(out, 7, tl.extra.cuda.libdevice.fast_expf(x))
    put(out, 8, tl.extra.cuda.libdevice.fast_dividef(x, 3.0))
    put(out, 9, tl.extra.cuda.libdevice.cyl_bessel_i0(x))
    put(out, 10, tl.extra.cuda.libdevice.cyl_bessel_i1(x))
    put(out, 11, tl.extra.cuda.libdevice.norm3d(x, x, x))
    put(out, 12, tl.extra.cuda.libdevice.rhypot(x, x))


@probe
@triton.jit
def libdevice_of_half(ints, floats, out, n, big, real):
    put(out, 0, tl.extra.cuda.libdevice.tanh(real.to(tl.float16)))


@probe
@triton.jit
def python_at_compile_time(ints, floats, out, n, big, real):
    k = tl.arange(0, doubled(8))
    parts = [k * each for each in (1, 2, 3)]
    put(out, 0, parts[2])
    put(out, 1, k + isinstance(k, tl.tensor) + 2 * hasattr(k, "shape"))
    put(out, 2, k + k.dtype.is_int32() + 2 * real.dtype.is_fp32() + 4 * real.dtype.is_bf16())
    put(
        out,
        3,
        k
        + tl.float16.fp_mantissa_width
        + tl.float8e4nv.exponent_bias
        + tl.int16.get_int_min_value(),
    )
    put(out, 4, tl.sum(k[None, :], 1).item())


@probe
@triton.jit
def narrow_descriptor(ints, floats, out, n, big, real):
    put(out, 0, tl.make_tensor_descriptor(floats, [8, 4], [4, 1], [8, 2]).load([0, 0]).ravel())


@probe
@triton.jit
def masked_block_pointer(ints, floats, out, n, big, real):
    put(out, 0, tl.load(tl.make_block_ptr(ints, (16,), (1,), (0,), (16,), (0,)), mask=n < 0))


@probe
@triton.jit
def sorts_columns(ints, floats, out, n, big, real):
    put(out, 0, tl.sort(tl.arange(0, 16).reshape(4, 4), 0).ravel())
