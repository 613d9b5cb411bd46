"""`any`, `all`, `count_nonzero`, and the reductions that skip NaN."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.strategies import arrangements, random_values
from tests.ops.reduce.drawing import any_axes, assert_reproducible_rows, every_way, shapes
from tests.support.checks import assert_same_bits_on_any_threads, check

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references'
EXACT = ["any", "all", "count_nonzero", "nanmin", "nanmax"]
ROUNDED = ["nansum", "nanmean", "nanvar", "nanstd"]
NAN, INF = np.nan, np.inf


def with_gaps(shape, dtype, share, gap=NAN):
    x = random_values(shape, dtype)
    return np.where(np.random.default_rng(1).random(shape) < share, np.array(gap, dtype), x)


def bound_of(name, x, exact, options):
    if name in ("nansum", "nanmean"):
        return 20 * eps(x.dtype) * np.nan_to_num(getattr(np, name)(abs(x.astype(float)), **options))
    return 40 * eps(x.dtype) * np.nan_to_num(exact) if name in ROUNDED else 0


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in EXACT + ROUNDED]
    + [pytest.param(x, "float64", marks=pytest.mark.thorough) for x in ("nanmean", "nanstd")],
)
@given(data=st.data(), shape=shapes, share=st.sampled_from([0, 0.02, 0.5, 0.98, 1]))
def test_any_axes_and_arrangement(name, dtype, data, shape, share):
    x = data.draw(arrangements)(with_gaps(shape, dtype, share, NAN if "nan" in name else 0))
    options = {"axis": data.draw(any_axes(len(shape))), "keepdims": data.draw(st.booleans())}
    if name in ("nanvar", "nanstd"):
        options["ddof"] = data.draw(st.sampled_from([0, 1, 2.5]))
    try:
        exact = getattr(np, name)(x.astype(np.longdouble), **options)
    except ValueError:
        with pytest.raises(ValueError, match=f"{name}: .*no element"):
            getattr(ck, name)(x, **options)
        return
    expected = {"expected": exact, "bound": bound_of(name, x, exact, options)}
    kind = dtype if "nan" in name else np.asarray(exact).dtype
    check(
        getattr(ck, name), x, dtype=kind, arrange_out=data.draw(arrangements), **expected, **options
    )


@pytest.mark.parametrize("name", EXACT + ROUNDED)
def test_infinities_count_and_only_nan_is_skipped(name):
    rows = np.float32([[INF, 1, NAN], [INF, -INF, 0], [NAN] * 3, [-INF, NAN, NAN], [0, -0.0, 0]])
    for result in every_way(getattr(ck, name), rows):
        np.testing.assert_array_equal(result, getattr(np, name)(rows, axis=1), strict=True)


def test_a_variance_is_centred_and_its_squares_do_not_overflow():
    rows = np.float32([[30000, 30001, NAN, 30002, 30005], [0.1] * 5, [3e20, -3e20, NAN, NAN, NAN]])
    for result in every_way(ck.nanstd, rows):
        assert result.tolist() == np.float32([3.5**0.5, 0, 3e20]).tolist()


def test_sums_and_counts_do_not_stall():
    ones = np.broadcast_to(np.ones(1024, "f4"), (2**15, 1024))
    assert (ck.nanmean(ones), ck.nansum(ones), ck.count_nonzero(ones)) == (1, 2**25, 2**25)


@pytest.mark.parametrize("name", EXACT + ROUNDED)
def test_the_result_has_numpys_dtype(name):
    """As far as the plan, which compiles nothing."""
    for dtype in ("bool", "int8", "uint16", "int64", "float16", "float64"):
        x = np.ones((3, 5), dtype)
        expected = getattr(np, name)(x, axis=0)
        assert ck.explain(getattr(ck, name), x, 0).bytes == x.nbytes + expected.nbytes, dtype


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *[(name, "complex64", {}) for name in EXACT + ROUNDED],
        ("nansum", "float32", {"dtype": "complex128"}),
        ("nanmean", "int16", {"dtype": "int32"}),
        ("nanvar", "longdouble", {"ddof": 1}),
        ("any", "bool", {}),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [
                *[("count_nonzero", "bool", {}), ("all", "int64", {}), ("nanmin", "uint8", {})],
                *[("nansum", "int8", {}), ("nansum", "int8", {"dtype": "int8"})],
                *[("nanvar", "int16", {}), ("nanmax", "float16", {})],
                ("nanmean", "float32", {"dtype": "float64"}),
            ]
        ),
    ],
)
def test_other_dtypes(name, dtype, options):
    x = random_values((5, 150), dtype)
    result, expected = (getattr(each, name)(x, 1, **options) for each in (ck, np))
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=1e-12)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_bits_do_not_depend_on_the_threads(axis):
    x = with_gaps((2000, 300), "float32", 0.1)
    assert_same_bits_on_any_threads(ck.nanmean, x, axis)
    assert_within(ck.nanmean(x, axis), np.nanmean(x.astype(float), axis), 20 * eps("f4"))


def test_reproducible_mode_keeps_a_rows_bits():
    assert_reproducible_rows(ck.nansum, with_gaps((5, 7, 1500), "float32", 0.1))
