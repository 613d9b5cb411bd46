"""Operators inside @njit have the results, bits and exceptions that they have in Python."""

import gc
import itertools
import re
import weakref

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import TypingError, njit

import cpukernels as ck
from cpukernels.dispatch.family import forget_plans
from cpukernels.nopython import sites, table
from tests.support.calls import OPERATORS, arguments, parameters

RNG = np.random.default_rng(0)


def random(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def bits(result):
    if isinstance(result, tuple):
        return [*map(bits, result)]
    x = np.asarray(result)
    return result is not None and (x.dtype, x.shape, x.tobytes())


def agree(function, *args):
    """Compare with the same source in Python, for a new call and for a warm one."""
    expected = bits(function.py_func(*args))
    assert [bits(function(*args)) for _ in range(2)] == [expected] * 2


def shuffled(x):
    """Other data that are valid too."""
    if isinstance(x, tuple):
        return tuple(map(shuffled, x))
    return RNG.permuted(x.ravel()).reshape(x.shape) if isinstance(x, np.ndarray) else x


ONE_OF_A_KIND = "linear attention rope layer_norm var argsort topk take scatter where sample"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ONE_OF_A_KIND.split() else pytest.mark.thorough)
        for name in OPERATORS
    ],
)
def test_every_operator(name, served):
    example = {key: tuple(x) if type(x) is list else x for key, x in arguments(name).items()}
    example |= {f"x{i}": x for i, x in enumerate(example.pop("operands", ()))}
    variables = {key: x for key, x in example.items() if not isinstance(x, str)}
    if name == "tensordot":
        del variables["axes"]  # it decides the result's rank
    spelled = [
        ("" if key not in parameters(name) or parameters(name)[key].kind == 0 else f"{key}=")
        + (key if key in variables else repr(x))
        for key, x in example.items()
    ]
    function = njit(eval(f"lambda {', '.join(variables)}: ck.{name}({', '.join(spelled)})"))
    if name in ("quantize", "convert"):  # Numba has neither result
        with pytest.raises(TypingError, match=f"{name}: the result would"):
            function(*variables.values())
        return
    for _ in range(3):
        ours = shuffled(tuple(variables.values()))
        theirs = [x.copy() if isinstance(x, np.ndarray) else x for x in ours]
        if name == "sample":  # a seed that differs from call to call, as the data do
            ours, theirs = (*ours[:-1], len(served)), (*theirs[:-1], len(served))
        assert bits(function(*ours)) == bits(function.py_func(*theirs))
        assert all(bits(x) == bits(y) for x, y in zip(ours, theirs, strict=True) if x is not y)
    if name in sites.REPEATABLE - {"conv_transpose2d"} or name == "where":
        assert len(served) == 1


@njit
def row_sums(x):
    return ck.sum(x, axis=1)


@njit
def product(a, b, out):
    return ck.matmul(a, b, out=out)


@njit
def scaled(x, factor, out):
    return ck.multiply(x, factor, out=out)


@njit
def dense(x, weight, bias):
    return ck.linear(x, weight, bias, activation="relu")


@given(st.integers(0, 40), st.integers(0, 40), st.sampled_from([1, -1, 2]), st.booleans())
def test_any_shape_and_strides(m, n, step, transposed):
    x = random(2 * m, n)[::step]
    agree(row_sums, x.T[::-1] if transposed else x[::-1])


def test_results_are_typed_as_they_come():
    @njit
    def several(x, axis):
        kept = ck.sum(x, (0, 1), keepdims=True)
        wide = ck.sum(x, axis, np.float64)
        return ck.sum(x), kept, wide, ck.exp(x.T), ck.matmul(x.T, x).reshape(-1)

    for axis in (0, 1, -1):
        ours, theirs = several(x := random(5, 7), axis), several.py_func(x, axis)
        assert bits(ours[1:]) == bits(theirs[1:])
        assert ours[0] == theirs[0]
        assert ours[3].flags.f_contiguous
    (signature,) = several.nopython_signatures
    assert signature.return_type[0] == numba.float32
    assert [x.layout for x in signature.return_type.types[1:]] == ["C", "C", "A", "C"]


def test_out_is_returned_and_may_overlap():
    out = np.empty((6, 6), np.float32)
    assert product(a := random(6, 6), a, out) is out
    for start in (20, 0, 3, 20, 0, 3):  # apart, the same, and overlapping
        ours = random(40)
        theirs = ours.copy()
        scaled(ours[:20], 2.0, ours[start : start + 20])
        scaled.py_func(theirs[:20], 2.0, theirs[start : start + 20])
        assert bits(ours) == bits(theirs)
    for _ in range(2):
        expected = ck.matmul(a := random(6, 6), a)
        assert bits(product(a, a, a)) == bits(expected)


def test_a_scalar_that_changes_needs_no_python(served):
    x, small = random(9), np.arange(9, dtype=np.int8)
    for factor in (0.0, 0.1, -2.5, np.inf, 1e-50):
        agree(scaled, x, factor, None)
    for factor in (0, 3, -128):
        agree(scaled, small, factor, None)
    assert len(served) == 2
    with pytest.raises(OverflowError):
        scaled(small, 128, None)
    with pytest.warns(RuntimeWarning, match="overflow"):
        scaled(x, 1e300, None)

    clipped = njit(lambda x, low, high: ck.clip(x, max=high, min=low))
    raised = njit(lambda x, exponent: ck.power(x, exponent))
    for low, high in ((0.5, 0.5), (-0.5, 0.25), (2.0, 3.0), (0.5, 0.5)):
        agree(clipped, x, low, high)
        agree(raised, abs(x), low)


def test_a_fault_raises_as_in_python(served):
    row = njit(lambda x, i: ck.take(x, i, axis=0))
    x = random(7, 40)
    for i in range(-7, 7):
        agree(row, x, i)
    assert len(served) == 1
    with pytest.raises(IndexError, match="take: index 7 is out of bounds"):
        row(x, 7)


def test_wrong_shapes_raise_as_in_python():
    read_only = np.broadcast_to(random(2, 4), (2, 4))
    wrong_axis = njit(lambda x: ck.sum(x, axis=2))
    wrong_rank = njit(lambda x: ck.conv2d(x, x))
    for function, *args in (
        (product, random(2, 3), random(4, 5), None),
        (product, random(2, 3), random(3, 5), random(2, 4)),
        (product, random(2, 3), random(3, 4), read_only),
        (wrong_axis, random(2, 3)),
        (wrong_rank, random(2, 3)),
    ):
        with pytest.raises(ValueError, match=r"\w+: ") as expected:
            function.py_func(*args)
        with pytest.raises(expected.type, match=re.escape(str(expected.value))):
            function(*args)


def test_try_catches_an_exception():
    @njit
    def fits(a, b):
        try:
            ck.matmul(a, b)
        except Exception:
            return False
        return True

    assert [fits(random(2, 3), random(k, 2)) for k in (3, 4, 3)] == [True, False, True]


GLOBAL_WEIGHT = ck.Quantized.from_blocks(np.ones((2, 2), np.int8), "int8", (2, 2), scale=1.0)


@pytest.mark.parametrize(
    ("function", "option", "message"),
    [
        (lambda x, keep: ck.sum(x, 0, keepdims=keep), True, "sum: keepdims decides the type"),
        (lambda x, name: ck.gelu(x, name), "tanh", "gelu: got a string variable"),
        (lambda x, axis: ck.sum(x, dim=axis), 0, "sum: got an unexpected keyword argument 'dim'"),
        (lambda x, axis: ck.sum(x, [axis]), 0, "sum: got list"),
        (lambda x, axis: ck.sum(x, axis), 0.5, "sum: axis must be"),
        (lambda x, _: ck.linear(x, GLOBAL_WEIGHT), 0, "cannot be a global here; pass it in"),
    ],
)
def test_what_cannot_be_typed_is_refused(function, option, message):
    with pytest.raises(TypingError, match=message):
        njit(function)(random(2, 2), option)


@pytest.mark.thorough
def test_weights_are_passed_in_and_not_kept(served):
    x, bias = random(1, 64), random(24)
    makers = ck.pack_linear, lambda w: ck.quantize(w, "q8_0")
    for make in (*makers, lambda w: ck.pack_linear(ck.quantize(w, "q8_0"))):
        for _ in range(3):  # a new weight may well get the address of the last
            weight, before = make(random(24, 64)), len(served)
            agree(dense, x, weight, bias)
            assert len(served) == before + 1
            memory = weakref.ref(
                getattr(weight, "panels", None) if "P" in repr(weight) else weight.data
            )
            del weight
            gc.collect()
            assert memory() is None


def test_weights_go_in_tuples_and_lists_and_come_back():
    @njit
    def last_of(x, weights):
        for weight in weights:
            x = ck.linear(x, weight)
        return x, weight, weight.shape

    x, weights = random(1, 64), [ck.pack_linear(random(n, 64)) for n in (64, 24)]
    for given_as in (tuple, numba.typed.List):
        y, weight, shape = last_of(x, given_as(weights))
        assert bits(y) == bits(ck.linear(ck.linear(x, weights[0]), weights[1]))
        assert weight is weights[1]
        assert shape == (24, 64)


@pytest.mark.thorough
def test_winograd_is_warm_unless_it_has_to_redo_tiles(served):
    @njit
    def layer(x, weight, residual, out):
        return ck.conv2d(x, weight, padding=1, residual=residual, out=out, algo="winograd")

    weight = ck.pack_conv(random(16, 16, 3, 3))
    for _ in range(2):
        agree(layer, random(1, 16, 12, 12), weight, None, None)
    assert len(served) == 1
    x = random(1, 16, 12, 12)
    for value in (0.0, np.inf):
        x[0, 3, 5, 5] = value
        agree(layer, x, weight, None, None)
        expected = layer.py_func(x, weight, skip := random(1, 16, 12, 12), None)
        assert bits(layer(x, weight, skip, skip)) == bits(expected)


def test_fused_functions(served):
    gain, ticks = random(7), itertools.count()
    both = ck.fuse(lambda x, y, a: (a * x + y, x * y))
    activation = ck.fuse(lambda x: x * 0.5)
    function = njit(lambda x, y: both(x, y, a=0.5))
    for _ in range(2):
        agree(function, random(5, 7), random(7))
    assert len(served) == 1
    agree(njit(lambda x, w: ck.linear(x, w, activation=activation)), random(1, 64), random(24, 64))

    capturing = ck.fuse(lambda x: x * gain)
    function = njit(lambda x: capturing(x))
    for _ in range(2):
        gain += 1
        agree(function, random(5, 7))
    counting = ck.fuse(lambda x: x * next(ticks))
    function = njit(lambda x: counting(x))
    assert len({function(np.ones(1, np.float32))[0] for _ in range(3)}) == 3


def test_closures_and_optional_arguments():
    @njit
    def function(x, flag):
        def normalised(y, weight):
            return ck.rms_norm(y, weight)

        weight = x[0] if flag else None
        return x if weight is None else normalised(x, weight)

    for flag in (True, False):
        agree(function, random(3, 40), flag)


def test_a_profile_sees_every_call():
    row_sums(x := random(5, 7))
    with ck.profile() as profile:
        row_sums(x), row_sums(x)
    assert [(call.op, call.shapes) for call in profile.calls] == [("sum", ((5, 7),))] * 2


def test_ragged_calls_are_warm_and_memory_is_bounded(served, monkeypatch):
    x = random(300, 7)
    forget_plans("sum")
    for n in [*range(300)] * 2:
        assert bits(row_sums(x[:n])) == bits(ck.sum(x[:n], axis=1))
    assert len(served) == 300
    monkeypatch.setattr(table, "MOST_ENTRIES", 16)
    for n in range(100):
        agree(row_sums, x.reshape(-1, 3)[:n])
        assert len(table.table.entries) <= 16
    assert not table.table._retired
