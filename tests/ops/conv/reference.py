"""Convolutions by their definitions, a tap at a time, in a wider type. Channels come first."""

import itertools
from functools import partial

import numpy as np

import cpukernels as ck
from tests.support.checks import assert_within, legal_algorithms, poisoned, repeated, rounding_error

# The docs' multiple of eps * conv(abs(x), abs(weight)) for `winograd`, in place of k + 2.
WINOGRAD = 4096


def wide(x):
    return np.asarray(x).astype(np.float64).astype(np.longdouble)


def _pairs(starts, ends, kernel, strides, dilations, befores):
    """For each tap: where it reads in the large array, and which places of the small one do so."""
    for tap in itertools.product(*map(range, kernel)):
        large, small = [], []
        for n, m, t, s, d, before in zip(
            starts, ends, tap, strides, dilations, befores, strict=True
        ):
            positions = np.arange(m) * s + t * d - before
            inside = (positions >= 0) & (positions < n)
            large.append(positions[inside])
            small.append(np.flatnonzero(inside))
        yield (..., *tap), (..., *np.ix_(*large)), (..., *np.ix_(*small))


def _by_group(x, groups, axis):
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def convolve(x, weight, stride, padding, dilation, groups):
    """`padding` holds a (before, after) pair for each axis."""
    space, kernel = x.shape[2:], weight.shape[2:]
    axes = zip(space, kernel, stride, padding, dilation, strict=True)
    outputs = [(n + sum(pad) - (k - 1) * d - 1) // s + 1 for n, k, s, pad, d in axes]
    out = np.zeros((len(x), groups, len(weight) // groups, *outputs), x.dtype)
    x, filters = _by_group(x, groups, 1), _by_group(weight, groups, 0)
    befores = [before for before, _ in padding]
    for tap, read, written in _pairs(space, outputs, kernel, stride, dilation, befores):
        out[written] += np.einsum("ngc...,gfc->ngf...", x[read], filters[tap])
    return out.reshape(len(x), len(weight), *outputs)


def convolve_transposed(x, weight, stride, padding, dilation, groups, output_padding):
    space, kernel = x.shape[2:], weight.shape[2:]
    axes = zip(space, kernel, stride, padding, dilation, output_padding, strict=True)
    outputs = [(n - 1) * s + (k - 1) * d + 1 - sum(pad) + more for n, k, s, pad, d, more in axes]
    out = np.zeros((len(x), groups, weight.shape[1], *outputs), x.dtype)
    x, filters = _by_group(x, groups, 1), _by_group(weight, groups, 0)
    befores = [before for before, _ in padding]
    for tap, written, read in _pairs(outputs, space, kernel, stride, dilation, befores):
        out[written] += np.einsum("ngc...,gcf->ngf...", x[read], filters[tap])
    return out.reshape(len(x), groups * weight.shape[1], *outputs)


def result_and_bounds(define, x, weight, addends, dtype, **options):
    """The exact result, the bound for a sum of products, and the bound for `winograd`."""
    widen = wide if np.dtype(dtype).itemsize == 8 else lambda a: np.asarray(a).astype(np.float64)
    x, weight, addends = widen(x), widen(weight), [widen(each) for each in addends]
    with np.errstate(all="ignore"):
        exact = sum(addends, define(x, weight, **options))
    x, weight, *addends = (
        np.abs(np.nan_to_num(a, posinf=0, neginf=0)) for a in (x, weight, *addends)
    )
    size = sum(addends, define(x, weight, **options))
    info = np.finfo(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)
    transposed = define is convolve_transposed
    by_filter = _by_group(weight, options["groups"], 0).swapaxes(1, 1 + transposed)
    k = np.prod(by_filter.shape[2:])
    rounding = rounding_error(np.nan_to_num(exact, posinf=0, neginf=0), dtype)
    unit, underflow = float(info.eps) * size, (k + 2) * float(info.smallest_subnormal)
    direct = (k + 2) * unit + underflow + rounding
    return exact, direct, max(k + 2, WINOGRAD) * unit + 32 * underflow + rounding


def check_convolution(
    op, x, weight, bias=None, *, dtype="float32", residual=None, arrange_out=None, **kwargs
):
    """Run each legal algorithm, with the weight plain and packed, each within its own bound."""
    rank, last = weight.ndim - 2, kwargs.get("channels_last", False)
    transposed = op is ck.conv_transpose2d
    defaults = {"stride": 1, "padding": 0, "dilation": 1} | (
        {"output_padding": 0} if transposed else {}
    )
    options = {name: kwargs.get(name, value) for name, value in defaults.items()}
    options = {name: [v] * rank if isinstance(v, int) else v for name, v in options.items()}
    options["padding"] = [np.broadcast_to(each, 2) for each in options["padding"]]
    options["groups"] = groups = kwargs.get("groups", 1)

    def first(a):
        a = a.reshape((1,) * (rank + 2 - a.ndim) + a.shape)
        return np.moveaxis(a, -1, 1) if last else a

    addends = [] if bias is None else [bias.reshape(-1, *[1] * rank)]
    if residual is not None:
        addends.append(first(residual))
        kwargs["residual"] = residual
    define = convolve_transposed if transposed else convolve
    found = result_and_bounds(define, first(x), weight, addends, dtype, **options)
    expected, bound, looser = (np.moveaxis(each, 1, -1) if last else each for each in found)
    expected = np.maximum(expected, 0) if kwargs.get("activation") else expected

    def run(form, out, algo):
        if out is None:
            return op(x, form, bias, algo=algo, **kwargs)
        out[...] = np.nan
        assert op(x, form, bias, out=out, algo=algo, **kwargs) is out
        return out.copy()

    for form in (weight, ck.pack_conv(weight, groups=groups)):
        for out in [None] + ([arrange_out(poisoned(expected.shape, dtype))] if arrange_out else []):
            for algo in legal_algorithms(op, x, form, bias, out=out, **kwargs):
                result = repeated(partial(run, form, out, algo))
                assert out is not None or result.dtype == dtype, algo
                assert_within(result, expected, looser if algo == "winograd" else bound, algo)
