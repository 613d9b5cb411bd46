"""Every algorithm against NumPy in a wider type."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.floats import rounding_error
from cpukernels.testing.strategies import FLOATS, INTEGERS, arrangements, arrays, random_values
from tests.ops.reduce.drawing import any_axes, shapes, single_axes, thorough, wide, work_eps
from tests.support.checks import check

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references' own


def check_float(name, x, arrange_out=None, **kwargs):
    exact, dtype = wide(x), x.dtype.newbyteorder("=")
    expected = getattr(np, name)(exact, **kwargs)
    if name in ("sum", "mean", "cumsum"):
        factor = 1e-6 if name == "cumsum" and dtype != np.float64 else 20
        bound = factor * getattr(np, name)(abs(exact), **kwargs)
    else:
        bound = abs(expected) * (exact.size if name == "prod" else 40)
    bound = np.nan_to_num(work_eps(dtype) * bound + rounding_error(expected, dtype))
    op = getattr(ck, name)
    check(op, x, expected=expected, dtype=dtype, bound=bound, arrange_out=arrange_out, **kwargs)


@pytest.mark.parametrize("dtype", ["float32", *thorough(*FLOATS[1:])])
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "var", "std", "cumsum"])
@given(data=st.data())
def test_float_sums(name, dtype, data):
    x = data.draw(arrays(data.draw(shapes), dtype, special=True))
    kwargs = {"axis": data.draw((single_axes if name == "cumsum" else any_axes)(x.ndim))}
    if name != "cumsum":
        kwargs["keepdims"] = data.draw(st.booleans())
    if name in ("var", "std"):
        kwargs["ddof"] = data.draw(st.sampled_from([0, 1, 0.5]))
    if name == "prod" and dtype == "float16":
        x[...] = np.clip(x, -1, 1)  # or some products overflow
    check_float(name, x, data.draw(arrangements), **kwargs)


@pytest.mark.parametrize(
    "dtype",
    ["float32", "uint8", *thorough(*FLOATS[1:], "bool", "int8", "int32", "int64", "uint64")],
)
@pytest.mark.parametrize("name", ["max", "argmin", *thorough("min", "argmax")])
@given(data=st.data())
def test_extremes(name, dtype, data):
    x = data.draw(arrays(data.draw(shapes.filter(all)), dtype, special=True))
    axis = data.draw((single_axes if name.startswith("arg") else any_axes)(x.ndim))
    kwargs = {"axis": axis, "keepdims": data.draw(st.booleans())}
    expected = getattr(np, name)(wide(x) if dtype in FLOATS else x, **kwargs)
    kwargs |= {"dtype": np.intp if name.startswith("arg") else dtype}
    check(getattr(ck, name), x, expected=expected, arrange_out=data.draw(arrangements), **kwargs)


@pytest.mark.parametrize("dtype", ["int16", *thorough("bool", *INTEGERS[::4], "int64", "uint64")])
@pytest.mark.parametrize("name", ["sum", "prod", "cumsum", *thorough("mean", "std")])
@given(data=st.data())
def test_integers_wrap_or_become_float64(name, dtype, data):
    x = data.draw(arrays(data.draw(shapes), dtype))
    axis = data.draw((single_axes if name == "cumsum" else any_axes)(x.ndim))
    expected = getattr(np, name)(x, axis=axis)
    bound = 1e-13 * np.abs(wide(x)).max(initial=0) if expected.dtype.kind == "f" else 0
    check(getattr(ck, name), x, axis=axis, expected=expected, dtype=expected.dtype, bound=bound)


@pytest.mark.parametrize("name", ["sum", "var", "cumsum"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 70001), 1), ((70001, 3), 0), ((1100, 1100), 0), ((3, 900, 50), None)]
)
def test_rows_of_many_blocks_and_segments(name, shape, axis):
    x = random_values(shape, "float32") + np.linspace(5, 9, shape[-1], dtype="f4")
    check_float(name, x, axis=axis)
    check_float(name, x[..., ::-1], axis=axis)


@pytest.mark.parametrize("ways", [2, 12, *thorough(*range(4, 12))])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_short_innermost_axis_is_shuffled_in_registers(ways, axis):
    x = random_values((1500, ways), "float32")
    assert ways > 4 or ck.explain(ck.cumsum, x, axis).layout["staged"]
    check_float("cumsum", x, axis=axis)
    check_float("sum", x, axis=axis)
