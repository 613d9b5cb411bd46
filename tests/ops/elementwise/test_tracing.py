"""A fused function gives what the plain one gives, or refuses."""

import collections
import copy
import functools
import itertools
import math
import random
import sys
import types

import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import cpukernels as ck
from cpukernels.ops.elementwise.symbols import ARRAY
from cpukernels.testing.comparing import assert_within

X, Y = np.float32([0.5, -1, 2]), np.float32([3, 4, 5])
SCALE = 2.0


def assert_same(function, *args, **keywords):
    result, expected = ck.fuse(function)(*args, **keywords), function(*args, **keywords)
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected, strict=True)


def doubling(x):
    weight, total = np.ones(3, "f4"), 0
    for _ in range(3):
        total = total + x * weight
        weight *= 2
    return total


def through_a_view(x):
    buffer = np.ones(6, "f4")
    y = x * buffer[::2] + np.broadcast_to(buffer[1], (2, 3))
    buffer[:] = 0
    return y


def changed_and_restored(x):
    weight = np.ones(3, "f4")
    y = x * weight
    np.negative(weight, weight)
    y = y * weight
    np.negative(weight, weight)
    return y + weight


def aliased(x):
    y = x * 2
    z = y
    y += 1
    return z * y


def aliased_choice(x):
    y = z = np.where(x > 0, x, 0)
    y += 1
    return z * y


@pytest.mark.parametrize("x", [X, np.array(0.5, "f4")], ids=["axes", "no axes"])
@pytest.mark.parametrize(
    "function",
    [
        *(doubling, through_a_view, changed_and_restored, aliased, aliased_choice),
        lambda x: x + isinstance(x, np.ndarray),
        lambda x: x + isinstance(x * 2, np.ndarray),
        lambda x: x + isinstance(x, int | float | list | np.generic),
        lambda x: x + np.isscalar(x) + 2 * np.isscalar(-x),
        lambda x: x + hasattr(x, "detach") + hasattr(x, "__array__"),
    ],
)
def test_it_gives_what_the_plain_function_gives(function, x):
    assert_same(function, x)


def test_an_array_outside_may_change_within_and_between_calls():
    weight = Y.copy()

    def decaying(x):
        y = x * weight
        np.multiply(weight, 0.5, weight)
        return y

    fused, reading = ck.fuse(decaying), ck.fuse(lambda x: x * weight + weight * SCALE)
    for step in range(3):
        assert_within(reading(X), (X + SCALE) * Y / 2**step)
        assert_within(fused(X), X * Y / 2**step)


def test_an_array_that_is_only_an_operand_is_not_copied():
    trace = ck.fuse(lambda x: np.tanh(x * Y)).trace([ARRAY])
    assert trace.captured[0] is Y

    class Scale:
        def __init__(self):
            self.weight = Y.copy()

        def reads(self, x):
            return self.weight * x

        def decay(self):
            np.multiply(self.weight, 0.5, self.weight)
            return 0

        def changes(self, x):
            return self.weight * x + self.decay()

    class Hidden(Scale):
        __neg__ = Scale.decay

        def changes(self, x):
            return self.weight * x + -self

    layer = Scale()
    assert ck.fuse(Scale.reads).trace([layer, ARRAY]).captured[0] is layer.weight
    for kind in (Scale, Hidden):
        assert_within(ck.fuse(kind.changes)(kind(), X), X * Y)


def test_the_class_and_identity_of_arguments():
    def function(x, y):
        return x + 1 if x is y else x + 2 if isinstance(y, list) else x + y

    fused = ck.fuse(function)
    for y in (X, Y, [1, 2, 3], X):
        assert_within(fused(X, y), function(X, y))


def test_type_may_be_asked_of_what_is_no_array():
    def function(x, a, how=None):
        if x is None:
            raise TypeError(f"got {type(x).__name__}")
        return x * a if type(a) is float and not isinstance(how, type) else x

    assert_same(function, X, 2.0)
    assert_same(function, X, a=2)
    with pytest.raises(TypeError, match="isinstance"):
        ck.fuse(function)(X, Y)


def _is_array(x):
    return type(x) is np.ndarray


class Layer:
    def is_array(self, x):
        return _is_array(x)

    def __call__(self, x):
        return x + self.is_array(x)


def changes_a_view(x):
    y = x * 2
    z = y[1:]
    z += 1
    return y


def changes_what_a_view_shows(x):
    y = x * 2
    z = y[1:]
    y += 1
    return z


def changes_a_scalar(x):
    y = z = x.sum(0)
    y += 1
    return z


def caught(attempt):
    def function(x):
        try:
            return attempt(x)
        except Exception:
            return x

    return function


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + (type(x) is np.ndarray),
        lambda x: x + (type(x + 1) in (np.ndarray,)),
        lambda x: x + _is_array(x),
        lambda x, kind=type: x + (kind(x) is np.ndarray),
        functools.partial(lambda test, x: x + test(x), _is_array),
        Layer(),
        Layer().__call__,
        lambda x: x + hasattr(x, "shape"),
        lambda x: x + hasattr(x, "__array_interface__"),
        lambda x: x + getattr(x, "ndim", 0),
        lambda x: x + np.iterable(x),
        lambda x: x * pd.Series(Y),
        lambda x: numba.vectorize(["f4(f4)"])(_named_exp).ufunc(x),
        caught(lambda x: x - x.cumsum()),
        lambda x: x + isinstance(x.sum(0), np.ndarray),
        lambda x: x + np.isscalar(x[0] * 2),
        *(changes_a_view, changes_what_a_view_shows, changes_a_scalar),
        caught(lambda x: x * float(x[0])),
        caught(lambda x: divmod(x, 2)[0]),
        caught(lambda x: x.astype(int, copy=False)),
        caught(lambda x: np.ones_like(x, int)),
        caught(lambda x: copy.copy(x) + 1),
    ],
)
def test_what_a_symbol_cannot_answer_is_refused(function):
    function(X)
    with pytest.raises(TypeError, match="cannot be fused"):
        ck.fuse(function)(X)


def _named_exp(x):
    return x


_named_exp.__name__ = "exp"


def test_changing_an_argument_under_another_name_is_refused():
    state = types.SimpleNamespace(buffer=X.copy())

    def function(x):
        y = x * 2
        state.buffer[:] = 0
        return y

    with pytest.raises(TypeError, match="under another name"):
        ck.fuse(function)(state.buffer[1:])


def test_a_parameter_named_out_is_not_taken_for_ours():
    fused, y = ck.fuse(lambda x, out=1: x * out), Y.copy()
    with pytest.raises(TypeError, match="out= is a keyword"):
        fused(X, out=y)
    assert_within(fused(X, y), X * Y)


def imports(x):
    import settings_of_a_test

    return x * settings_of_a_test.scale


def _scale():
    return SCALE


def _wrapping(function):
    return functools.wraps(np.exp)(lambda *args: function(*args))


def test_every_way_to_a_value_outside_is_followed(monkeypatch):
    module, box, scale = types.ModuleType("settings_of_a_test"), [0.0], 0.0
    monkeypatch.setitem(sys.modules, module.__name__, module)

    class Holder:
        def get(self):
            return self.scale

    def defaults(a=0.0, *, b=0.0):
        return a + b

    wrapped, partial, method = _wrapping(_scale), functools.partial(_scale), Holder().get
    pair, inner = collections.namedtuple("Pair", "box")(box), ck.fuse(lambda x: x * SCALE)
    functions = [
        *(imports, _wrapping(lambda x: x * SCALE), functools.partial(lambda a, x: x * a[0], box)),
        lambda x: x * module.scale,
        lambda x: x * np.scale_of_a_test,
        lambda x: x * _scale(),
        lambda x: x * wrapped(),
        lambda x: x * partial(),
        lambda x: x * method(),
        lambda x: x * Holder.scale,
        lambda x: x * defaults.scale,
        lambda x: x * defaults() / 2,
        lambda x: x * pair.box[0],
        lambda x: inner(x),
        lambda x, get=_scale: x * get(),
        lambda x, box=box: x * box[0],
        lambda x: x * globals()["SCALE"],
        lambda x: x * eval("SCALE"),
        lambda x: x * _scale.__globals__["SCALE"],
        lambda x: sum(x * scale for _ in range(1)),
    ]
    fused = [*map(ck.fuse, functions)]
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setattr(np, "scale_of_a_test", scale, raising=False)
        module.scale = box[0] = Holder.scale = defaults.scale = scale
        defaults.__defaults__, defaults.__kwdefaults__["b"] = (scale,), scale
        for i, each in enumerate(fused):
            assert_within(each(X), X * scale, label=f"function {i}")


def test_state_advances_with_each_call():
    count, ticks, draw = 0, itertools.count(), np.random.random
    opaque = np.frompyfunc(lambda _: next(ticks), 1, 1)

    def counting(x):
        nonlocal count
        count += 1
        return x + count

    for function in (
        counting,
        lambda x: x + next(ticks),
        lambda x: x + opaque(0),
        lambda x: x + draw(),
        lambda x: x + np.random.rand(),
        lambda x: x + np.random.default_rng().random(3),
        lambda x: x + random.random(),
        lambda x: x + int(ck.sample(np.zeros(1 << 16))) + 0.5 * int(ck.sample(np.zeros(1 << 16))),
    ):
        fused = ck.fuse(function)
        assert len({fused(np.zeros(3))[0] for _ in range(3)}) == 3


def test_calls_are_told_apart_by_keywords_and_by_the_types_of_scalars():
    def function(x, a=1, b=1, *rest):
        return x * (5 if isinstance(a, str) or rest else a) + (7 if isinstance(b, str) else b)

    fused, x = ck.fuse(function), np.int8([1, 2])
    calls = [((2, "a"), {}), ((), {"a": 2}), ((2, "b"), {}), ((), {"b": 2})]
    calls += [((each, -0.0), {}) for each in (0.0, -0.0)]
    calls += [((each,), {}) for each in (1, 1.0, True, np.float32(1), np.int64(1))]
    for args, keywords in calls:
        result, expected = fused(x, *args, **keywords), function(x, *args, **keywords)
        assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


def test_a_function_that_is_proved_pure_is_traced_once():
    def function(x, terms=(1, 2), *, shift=0.5):
        if shift is None:
            raise ValueError(f"shift is {shift}")
        total = sum(x * term for term in terms) * _scale() / math.sqrt(math.pi)
        return np.where(x > 0, ck.gelu(total, approximate="tanh"), np.exp(x).astype(np.float32))

    fused = ck.fuse(function)
    fused(X)
    first = fused._latest
    fused(Y)
    assert first is fused._latest is not None


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_arguments_with_arithmetic_of_their_own_go_to_the_plain_function():
    fused, series = ck.fuse(lambda x, y: x * y), pd.Series(Y)
    assert fused(series, series[::-1]).equals(series**2)
    assert ck.explain(fused, X, series).algo == "numpy"
    lenient = type("Lenient", (np.ndarray,), {"sum": lambda self: 7})
    assert ck.fuse(lambda x: (x * 2).sum())(X.view(lenient)) == 7
    for make in (np.matrix, scipy.sparse.csr_matrix):
        matrix = make([[1, 2], [3, 4]])
        assert fused(matrix, matrix)[0, 0] == 7
    with pytest.raises(TypeError, match="out needs plain arrays, got Series"):
        fused(series, series, out=np.empty(3))


@pytest.mark.thorough
def test_tensors_serve_as_arguments_and_as_out():
    import torch

    x, out = torch.from_numpy(X).bfloat16(), (torch.zeros(3), torch.zeros(3))
    assert ck.fuse(lambda x: x * 2)(x, out=out[0]) is out[0]
    assert out[0].tolist() == [1, -2, 4]
    ck.fuse(lambda x: (-x, x * x))(x, out=out)
    assert [each.tolist() for each in out] == [(-X).tolist(), (X * X).tolist()]
    assert ck.fuse(lambda x: x[1:].sum())(x) == 1
    with pytest.raises(TypeError, match="var beside a tensor"):
        ck.fuse(lambda x: (x * 2).var())(x)
