"""`cpukernels.testing`: it accepts what is right, and catches what is not."""

import ast
import doctest
import inspect
import textwrap

import mpmath as mp
import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from numba import njit

import cpukernels as ck
from cpukernels.testing import assert_close, calls, check, reference
from cpukernels.testing.bounds import Bounds
from cpukernels.testing.comparing import assert_expected, expected_of
from cpukernels.testing.table import ROWS, WITHOUT_REFERENCE
from cpukernels.tuning.calls import operator_names
from tests.support.checks import ROOT, needs_long_double, run_python
from tools.sweep_errors import EXACT


def test_every_operator_has_a_row_or_a_reason():
    assert sorted([*ROWS, *WITHOUT_REFERENCE]) == operator_names()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ROWS)
@settings(max_examples=6)
@given(data=st.data())
def test_drawn_calls_are_valid_and_their_references_run_no_kernel(name, data):
    op = getattr(ck, name)
    args, kwargs = data.draw(calls(op, min_side=0, max_side=9))
    ck.explain(op, *args, **kwargs)
    with ck.profile() as profile:
        assert_close(reference(op, *args, **kwargs), op, *args, **kwargs)
    assert not profile.calls


@pytest.mark.thorough
@pytest.mark.parametrize("name", ROWS)
@settings(max_examples=15)
@given(data=st.data())
def test_each_operator_is_within_its_bound(name, data):
    op = getattr(ck, name)
    args, kwargs = data.draw(calls(op, dtypes="float32"))
    expected = expected_of(op, *args, **kwargs)
    result = op(*args, **kwargs)
    result = args[: len(expected)] if result is None else result
    parts = result if isinstance(result, tuple) else (result,)
    assert [x.dtype for x in parts] == [x.dtype for x in expected]
    assert_expected(parts if len(parts) > 1 else parts[0], expected, name)


@pytest.mark.parametrize(("op", "options"), [(ck.dot, {}), (ck.tensordot, {"axes": 1})])
def test_the_reference_keeps_a_nan_that_meets_a_lone_zero(op, options):
    a, b = np.array([[np.nan], [1]], "f4"), np.zeros((1, 1), "f4")
    np.testing.assert_array_equal(reference(op, a, b, **options), [[np.nan], [0]])


@njit
def right_matmul(a, b):
    c = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for p in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, p] * b[p, j]
    return c


def test_an_njit_function_takes_one_line():
    assert check(right_matmul, like=ck.matmul, examples=30) == (30, ("float32",), (2,), False, ())


def test_a_dropped_tail_is_caught_and_shrunk():
    def dropped(a, b):
        k = len(b) if len(b) < 16 else len(b) // 16 * 16
        return a[:, :k] @ b[:k]

    with pytest.raises(AssertionError, match=r"matmul: 1 of 1 values are wrong") as caught:
        check(dropped, like=ck.matmul)
    (a, b), _ = caught.value.call
    assert (a.shape, b.shape) == ((1, 17), (17, 1))
    assert "The call was matmul(float32[1, 17], float32[17, 1])." in caught.value.__notes__


def test_a_running_float32_sum_is_caught_and_a_float64_one_is_not():
    @njit
    def running(x, total):
        for i in range(x.size):
            total += x[i]
        return total

    check(lambda x: running(x, 0.0), like=ck.sum, contiguous=True)
    with pytest.raises(AssertionError, match="times the bound"):
        check(lambda x: running(x, np.float32(0)), like=ck.sum, contiguous=True)


def one_pass_variance(x):
    return np.mean(x * x) - np.mean(x) ** 2


@pytest.mark.parametrize(
    ("function", "op", "message"),
    [
        (lambda x: np.where(x > 0, x, 0), ck.relu, "got 0.0, expected nan"),
        (lambda x: np.fmax.reduce(x), ck.max, "expected nan"),
        (lambda x: x.max(initial=0), ck.max, "got 0.0, expected -"),
        (lambda x: x.size - 1 - x[::-1].argmax(), ck.argmax, "must be exact"),
        (lambda x: np.exp(x) / np.exp(x).sum(), ck.softmax, "softmax: "),
        (one_pass_variance, ck.var, "var: "),
        (lambda a, b: (a @ b).ravel(), ck.matmul, "the shape is"),
        (lambda x, k: np.sort(x)[::-1][:k], ck.topk, "expected 2 arrays"),
    ],
)
def test_other_planted_faults_are_caught(function, op, message):
    with pytest.raises(AssertionError, match=message):
        check(function, like=op, max_side=20)


def test_strides_are_tried_unless_the_function_refuses_them():
    with pytest.raises(AssertionError, match="negative"):
        check(lambda x: -x.ravel("K").reshape(x.shape), like=ck.negative, ndim=2)
    typed = njit("float64[:, ::1](float64[:, ::1])")(lambda x: -x)
    assert check(typed, like=ck.negative, examples=9) == (9, ("float64",), (2,), True, ())
    with pytest.raises(TypeError, match="No matching definition"):
        check(typed, like=ck.negative, dtypes="float32")


def test_the_signature_says_which_arguments_are_drawn():
    def layer(x, w, b, *, activation=None, unknown=3):
        assert b is not None
        return reference(ck.linear, x, w, b, activation=activation)

    def largest(x, axis=0):
        assert type(axis) is int
        return x.max(axis)

    assert check(layer, like=ck.linear, examples=20).keywords == ("activation", "bias")
    assert check(largest, like=ck.max, examples=20)[2:] == ((1, 2, 3), False, ("axis",))
    assert check(np.max, like=ck.max, examples=20).keywords == ("axis", "keepdims")
    assert check(lambda x: x.max(1), like=ck.max, axis=1, examples=20).ndim == (2,)
    check(lambda x: reference(ck.topk, x, 3), like=ck.topk, k=3, examples=9)
    check(np.subtract, like=ck.subtract, broadcast=True, examples=20)


def test_a_result_may_be_left_in_out_or_in_place():
    def into(a, b, c):
        c[...] = a @ b

    def onto(a, b, c):
        c += a @ b

    def in_place(x):
        x.sort()

    check(into, like=ck.matmul, examples=9)
    check(in_place, like=ck.sort, examples=9)
    check(np.add.at, like=ck.scatter, reduce="sum", examples=9)
    with pytest.raises(AssertionError, match="got nan"):
        check(onto, like=ck.matmul)
    with pytest.raises(AssertionError, match="transpose"):
        check(lambda x: (x.fill(0), x.T)[1], like=ck.transpose)


@given(calls(ck.conv2d, dtypes=["f2", "f8"], max_side=13, ndim=4, contiguous=True, groups=2))
def test_calls_keep_their_limits(call):
    (x, weight), kwargs = call
    assert x.dtype == weight.dtype in ("f2", "f8")
    assert (x.ndim, x.flags.c_contiguous, kwargs["groups"]) == (4, True, 2)
    assert x.shape[2 if kwargs["channels_last"] else 3] <= 13


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x, _: 129 in x.shape,
        lambda x, _: np.isnan(x).any(),
        lambda x, _: min(x.strides) < 0,
        lambda x, kwargs: x.dtype == "f8" and isinstance(kwargs["axis"], tuple),
    ],
)
def test_calls_reach_edges_special_values_strides_and_options(wanted):
    only_generate = settings(max_examples=3000, phases=["generate"])
    (x,), kwargs = find(calls(ck.sum), lambda c: wanted(*c[0], c[1]), settings=only_generate)
    assert wanted(x, kwargs)


def test_assert_close_says_where_and_by_how_much():
    x = np.ones((4, 40), "f4")
    y = np.full((4, 40), np.e, "f4")
    assert_close(y, ck.exp, x)
    y[1:3, 32:] += 1e-5
    y[2, 35] = 3
    message = (
        r"16 of 160 .* \[1:3, 32:40\].\nAt \[2, 35\], got 3.0, expected 2.718.* 2.17e\+05 times"
    )
    with pytest.raises(AssertionError, match=message):
        assert_close(y, ck.exp, x)


def test_only_inputs_beyond_the_range_excuse_a_value():
    x = np.float32([[3e38, 3e38, -3e38], [1, np.inf, 1], [1, 2, 3]])
    assert_close([np.nan, np.inf, 6], ck.sum, x, 1)
    for wrong in ([0, np.nan, 6], [0, -np.inf, 6], [0, 3e38, 6], [0, np.inf, np.inf]):
        with pytest.raises(AssertionError, match="1 of 3"):
            assert_close(wrong, ck.sum, x, 1)


def test_the_bound_follows_the_dtype_the_algorithm_and_out():
    x, weight = np.ones((1, 4, 4), "f4"), np.ones((1, 1, 3, 3), "f4")
    near = np.full((1, 2, 2), 9.001)
    assert_close(near, ck.conv2d, x, weight)
    assert_close(near, ck.conv2d, x.astype("f2"), weight.astype("f2"), algo="direct")
    assert_close(near, ck.conv2d, x, weight, algo="direct", out=near.astype("f2"))
    for arguments, algo in (((x, weight), "direct"), ((x.astype("f8"), weight), None)):
        with pytest.raises(AssertionError):
            assert_close(near, ck.conv2d, *arguments, algo=algo)


def test_references_take_what_the_operators_take_and_change_nothing():
    x = np.float32([[3, 1], [2, 4]])
    assert reference(ck.sort, x=x.tolist(), descending=True).tolist() == [[3, 1], [4, 2]]
    assert reference(ck.linear, x, ck.pack_linear(x)).tolist() == [[10, 10], [10, 20]]
    assert reference(ck.scatter, x, [0, 0], 1, reduce="sum").tolist() == [[5, 3], [2, 4]]
    assert reference(ck.add, x, 2**-30)[0, 0] == 3 + 2**-30
    assert reference(ck.sum, np.int8([100, 100])).dtype == np.int64
    assert x.tolist() == [[3, 1], [2, 4]]


@pytest.mark.parametrize("name", ["erf", "sigmoid", "silu", "gelu", "gelu_tanh"])
@needs_long_double
def test_our_own_special_functions_are_right_to_the_last_place(name):
    x = np.r_[np.linspace(-20, 9, 99), np.linspace(-3, 3, 50), 1e-200]
    with mp.workdps(40):
        exact = [float(EXACT[name](mp.mpf(each))) for each in x]
    ours = reference(ck.gelu, x, "tanh") if name == "gelu_tanh" else reference(getattr(ck, name), x)
    np.testing.assert_array_max_ulp(ours, np.array(exact), 1)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: reference(ck.sample, [1.0]), TypeError, "sample has no reference: .* random"),
        (lambda: calls(np.matmul), TypeError, "expected an operator .* got 'matmul'"),
        (lambda: check(abs, like=ck.tune), TypeError, "got 'tune'"),
        (lambda: reference(ck.sum, [1.0], axes=0), TypeError, "sum: .*'axes'"),
        (lambda: reference(ck.exp, [1.0], None, 3), TypeError, "exp: too many"),
        (lambda: reference(ck.softmax, [1j]), TypeError, "complex128"),
        (lambda: calls(ck.sum, axes=0), TypeError, "sum has no option 'axes'"),
        (lambda: calls(ck.sum, dtypes="real"), TypeError, "sum: dtype"),
        (lambda: calls(ck.sum, max_side=0), ValueError, "sum: max_side"),
        (lambda: calls(ck.conv2d, ndim=2), ValueError, "conv2d: ndim must be from 3 to 4"),
        (lambda: check(3, like=ck.sum), TypeError, "must be callable"),
        (lambda: check(lambda a: a, like=ck.matmul), TypeError, "takes no 'b'"),
        (lambda: check(lambda x, *, n: x, like=ck.exp), TypeError, "nothing to pass as 'n'"),
        (lambda: check(lambda x: 1 // 0, like=ck.exp), ZeroDivisionError, "The call was exp"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_only_calls_and_check_need_hypothesis():
    printed = run_python("""
        import sys
        sys.modules["hypothesis"] = None
        import cpukernels as ck
        print("cpukernels.testing" in sys.modules)
        from cpukernels import testing
        testing.assert_close(testing.reference(ck.gelu, [1.0]), ck.gelu, [1.0])
        try:
            testing.check(abs, like=ck.abs)
        except ImportError as error:
            print(*error.__notes__)
    """)
    assert printed == "False\ncalls and check need it: pip install 'cpukernels[testing]'"


def test_the_docstrings_examples_run():
    for function in (assert_close, calls, check, reference):
        names = {"ck": ck, "np": np}
        example = doctest.DocTestParser().get_doctest(function.__doc__, names, "example", None, 0)
        outcome = doctest.DocTestRunner().run(example)
        assert outcome.attempted
        assert not outcome.failed


def table_of_bounds():
    """A row for each method of `Bounds`, with the formulas as they stand in its source."""
    yield "| Operators | Largest absolute error | Range | Symbols |\n|---|---|---|---|"
    source = textwrap.dedent(inspect.getsource(Bounds))
    for method in ast.parse(source).body[0].body[2:]:
        operators, _, symbols = " ".join(ast.get_docstring(method).split()).partition(": ")
        formulas = (ast.get_source_segment(source, x) for x in method.body[1].value.args)
        cells = [f"`{x.replace('self.', '').replace('np.', '')}`" for x in formulas] + ["All"]
        yield f"| {operators} | {cells[0]} | {cells[1]} | {symbols[:1].upper()}{symbols[1:]} |"


def test_the_manuals_table_is_the_codes():
    table = "\n".join(table_of_bounds())
    assert f"\n\n{table}\n\n" in (ROOT / "docs/testing.md").read_text(), f"It is now:\n{table}"
