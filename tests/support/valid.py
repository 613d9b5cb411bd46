"""What each operator may accept in place of one argument of its example call.

These rules restate the manual and share no code with the operators' checks. Whatever they do not
allow must be refused.
"""

import math
import numbers

import numpy as np

from tests.support.calls import arguments, parameters


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# A letter for each axis of the example: it is free (f), may broadcast (b), or is fixed (x). With
# "*" in front, axes may come or go there, and with "*" behind, at the end.
_SHAPES = {
    **_each("x x1 x2 gate up condition y", "*bb"),  # beside another operand
    **_each("layer_norm.x rms_norm.x matmul.a linear.x", "*fx"),
    **_each("batch_norm.x group_norm.x", "fxf*"),
    **_each("attention.mask linear.residual scatter.values scatter_along_axis.values", "*bb"),
    **_each("masked_fill.mask where.y linear.bias", "*b"),
    **_each("max_pool2d.x avg_pool2d.x adaptive_avg_pool2d.x", "*ffff"),
    **_each("max_pool1d.x avg_pool1d.x interpolate.x", "*fff"),
    **_each("max_pool3d.x avg_pool3d.x", "*fffff"),
    **_each("conv1d.x conv_transpose1d.x", "*fxf"),
    **_each("conv1d.weight conv_transpose1d.weight", "xxf"),
    **_each("conv3d.x conv_transpose3d.x", "*fxfff"),
    **_each("conv3d.weight conv_transpose3d.weight", "xxfff"),
    **_each("conv2d.x conv_transpose2d.x", "*fxff"),
    **_each("conv2d.weight conv_transpose2d.weight", "xxff"),
    **_each("take_along_axis.arr take_along_axis.indices scatter_along_axis.target", "bf"),
    **_each("paged_append.page_table paged_attention.page_table", "xf"),
    **_each("grouped_linear.x scatter.target", "fx"),
    **_each("mla_attention.w_uv moe.w_down", "xfx"),
    **_each("rope.positions scatter.indices", "*x"),
    **_each("take.indices compress.condition", "*f"),
    **{"attention.q": "*bfxx", "attention.k": "*bxxx", "attention.v": "*bxxf", "rope.x": "*ffxf"},
    **{"paged_attention.q": "xffx", "paged_attention.v_pages": "xxxf", "moe.x": "xx"},
    **{"matmul.b": "*xf", "masked_fill.x": "*fb", "grouped_linear.bias": "*xx"},
    **{"dot.a": "*fx", "dot.b": "*xf", "tensordot.a": "*fx", "tensordot.b": "xf*"},
    **{"searchsorted.a": "f", "bincount.x": "x", "vecdot.x1": "*bx", "vecdot.x2": "*bx"},
    **{"cross_entropy.logits": "xf"},
    **{"segment_reduce.values": "xf*", "scatter_along_axis.indices": "bx"},
}
_ALONE = ("take.a", "compress.a", "searchsorted.v")  # of any shape, like the only array of a call
_PRODUCTS = ("matmul", "dot", "vecdot", "tensordot", "einsum")
_INTEGERS = ("indices", "segment_ids", "experts", "group_sizes", "page_table", "starts", "lengths")
_INTEGERS += ("targets",)
_ONLY_MOVED = ("transpose.a", "concatenate.arrays", "compress.condition")  # so of any dtype
_ONLY_MOVED += ("stack.arrays", "pad.array")


def _fits(shape, good, pattern):
    letters, order = pattern.strip("*"), -1 if pattern.startswith("*") else 1
    axes = zip(shape[::order], good[::order], letters[::order], strict=False)
    fits = all(n == own or how == "f" or (how == "b" and n == 1) for n, own, how in axes)
    return fits and ("*" in pattern or len(shape) == len(good))


def _array_is_valid(name, key, value):
    good, full = arguments(name), f"{name}.{key}"
    if full in _ONLY_MOVED:
        return True
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    kind = "i" if type(value) is int or not array.size else array.dtype.kind
    if kind not in ("biu" if key in _INTEGERS else "biufc" if name in _PRODUCTS else "biuf"):
        return False
    arrays = [each for each in good if type(good[each]) is np.ndarray]
    if key not in arrays or arrays == [key] or full in _ALONE:
        return True
    pattern = _SHAPES.get(full) or _SHAPES.get(key) or "x" * good[key].ndim
    return _fits(array.shape, good[key].shape, pattern)


def _plain(x):
    return x[()] if isinstance(x, np.ndarray) and not x.ndim else x


def _whole(low=-math.inf, high=math.inf):
    def test(x):
        x = _plain(x)
        return isinstance(x, numbers.Integral) and type(x) is not bool and low <= x <= high

    return test


def _real(low=-math.inf, high=math.inf):
    def test(x):
        x = _plain(x)
        is_real = isinstance(x, numbers.Real) and type(x) is not bool
        return is_real and -1e308 < x < 1e308 and low <= x <= high

    return test


def _among(*choices):
    return lambda x: (x is None or isinstance(x, str)) and x in choices


def _either(*tests):
    return lambda x: any(test(x) for test in tests)


def _per_axis(test):
    def each(x):
        several = isinstance(x, tuple | list | range) or np.ndim(_plain(x)) == 1
        return all(map(test, x)) if several else test(x)

    return each


def _is_dtype(x):
    try:
        return np.dtype(x) is not None
    except (TypeError, ValueError):
        return False


def _flag(x):
    return type(x) in (bool, int) and x in (0, 1)


_NONE = _among(None)
_OPTIONS = {
    **_each("keepdims causal ceil_mode count_include_pad channels_last saturate", _flag),
    **_each("normalize interleaved largest stable return_indices align_corners antialias", _flag),
    "descending": _either(_NONE, _flag),
    **_each("kernel_size stride dilation size", _per_axis(_whole(1))),
    **_each("groups block top_k rotary_dim", _whole(1)),
    **_each("k num_segments", _whole(0)),
    **_each("eps temperature", _real(0)),
    **_each("softcap base", _real(1e-300)),
    **_each("top_p min_p label_smoothing", _real(0, 1)),
    **_each("scale ddof", _real()),
    **_each("axis axes", _either(_NONE, _per_axis(_whole(-2, 1)))),
    **_each("radius window", _per_axis(_either(_NONE, _whole(0)))),
    **_each("out algo mode approximate format q", lambda _: False),
    "padding": _either(_among("same"), _per_axis(_whole(0))),
    "output_padding": _per_axis(_whole(0, 0)),
    "output_size": _per_axis(_either(_NONE, _whole(1))),
    "scale_factor": lambda _: False,  # the example has a size
    "sigma": _per_axis(_real(0)),
    "dtype": _is_dtype,
    **_each("subscripts method side reflect_type stat_length end_values", lambda _: False),
    **{"overwrite_input": _flag, "optimize": _either(_NONE, _flag), "minlength": _whole(0)},
    "ignore_index": _whole(),
    "stack.axis": _whole(-3, 2),
    "kth": _per_axis(_whole(-40, 39)),
    "pad_width": _either(lambda x: type(x) is dict, lambda x: np.asarray(x).dtype.kind in "iu"),
    "constant_values": lambda x: np.asarray(x).astype("f4").size <= 4,
    "activation": _among("relu"),
    **_each("reduce reduction", _among("sum")),
    "kind": lambda x: isinstance(x, str) and x[:1] in ("q", "h", "m", "s"),  # as NumPy reads it
    "rng": lambda x: np.random.default_rng(x) is not None,
}


def is_valid(name, key, value):
    """Whether a call may succeed with this value in place of one argument."""
    parameter = parameters(name)[key]
    if value is None and parameter.default is None:
        return True
    if "array" in str(parameter.annotation).lower() and key != "out":
        return _array_is_valid(name, key, value)
    return _OPTIONS.get(f"{name}.{key}", _OPTIONS[key])(value)
