"""Arguments that are not plain arrays, and NumPy's names for arguments."""

import array
import inspect
import itertools
import json

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import cpukernels as ck
from cpukernels.runtime.arrays import element_of
from tests.support.calls import OPERATORS, arguments, bits, call, parameters, written

NUMPYS = [name for name in OPERATORS if hasattr(np, name)]
ALSO_X = [name for name in NUMPYS if "x" in parameters(name) and "x" not in arguments(name)]
SPARSE_METHODS = {"sum", "mean", "max", "min", "argmax", "argmin", "transpose", "abs", "negative"}
SPARSE_METHODS |= {"sqrt", "expm1", "log1p", "sin", "tanh", "tan", "arcsin", "arctan", "sinh"}
IN_PLACE = {"scatter": "target", "scatter_along_axis": "target", "paged_append": "v_pages"}

pytestmark = pytest.mark.thorough


def thorough(value):
    return pytest.param(value, marks=pytest.mark.thorough)


def converted(given, convert):
    """The arguments, with `convert` applied to those of float32."""

    def each(x):
        if type(x) is list:
            return [*map(each, x)]
        return convert(x) if type(x) is np.ndarray and x.dtype == np.float32 else x

    return {key: each(x) for key, x in given.items()}


def with_nan(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 7 == 3, np.nan, x)


def labelled(x):
    """The order of the labels depends on the values, so it differs between arguments."""
    labels = np.argsort(x.reshape(len(x), -1)[:, 0])
    return (pd.Series if x.ndim == 1 else pd.DataFrame)(with_nan(x), labels)


def chunked(x):
    import dask.array as da

    return da.from_array(x, chunks=2)


@pytest.fixture
def torch():
    import torch

    return torch


KINDS = {
    "pandas": labelled,
    "xarray": lambda x: xr.DataArray(labelled(x), dims=["row", "column"][-x.ndim :]),
    "dask": chunked,
}
NOT_LEFT_TO_IT = {
    *itertools.product(["nansum", "nanmean", "nanvar", "nanstd"], ["pandas", "xarray"]),
    *itertools.product(["take_along_axis", "sort", "partition"], ["pandas", "xarray"]),
    *[("argsort", "pandas"), ("take", "xarray"), ("compress", "xarray")],
}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The `numpy.*` function is not implemented by Dask")
@pytest.mark.parametrize("kind", ["pandas", "xarray", thorough("dask")])
@pytest.mark.parametrize("name", NUMPYS)
def test_an_object_with_its_own_rules_gets_numpys_answer(name, kind):
    given = converted(arguments(name), KINDS[kind])
    if "axis" in given:
        given["axis"] %= 2
    if (name, kind) in NOT_LEFT_TO_IT:
        assert bits(name, given) == bits(name, converted(arguments(name), with_nan))
        return
    try:
        expected = getattr(np, name)(
            *[*given.values()][: -1 if name == "einsum" else None], *given.get("operands", ())
        )
    except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
        with pytest.raises(type(error)):
            call(name, given)
        return
    result = call(name, given)
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected)
    if not isinstance(expected, np.ndarray):
        assert call(name, given, ck.explain).algo == "numpy"


class Protocols:
    """It answers with the name of the function that it was left."""

    def __array_ufunc__(self, ufunc, *_, **__):
        return ufunc.__name__

    def __array_function__(self, function, *_):
        return function.__name__


@pytest.mark.parametrize("name", NUMPYS)
def test_numpys_protocols_are_followed_with_any_option(name):
    given = converted(arguments(name), lambda _: Protocols())
    for option in ({}, {"axis": None}, {"dtype": "float16"}, {"algo": "numpy"}):
        if option.keys() <= parameters(name).keys():
            assert call(name, given | option) == getattr(np, name).__name__
    with pytest.raises(ValueError, match=f"{name}: algo='naive' is illegal here.*legal: numpy"):
        call(name, given | {"algo": "naive"})


def test_series_beside_arrays_scalars_and_options():
    s, x = pd.Series([1, np.nan, 3], list("abc")), np.arange(3.0)
    with ck.profile() as profile:
        assert ck.mean(s) == 2
    assert [(each.op, each.algo) for each in profile.calls] == [("mean", "numpy")]
    assert ck.std(s, ddof=1) == np.std(s, ddof=1)
    assert ck.subtract(x, s).equals(x - s)
    assert ck.power(s, 2).equals(s**2)
    assert ck.clip(s, 2).equals(s.clip(2))
    assert ck.clip(s, max=2).equals(s.clip(None, 2))
    assert ck.take(x=s, indices=[2], axis=0).equals(s[["c"]])
    with pytest.raises(TypeError, match="sum: out must be an ndarray or a tensor, got Series"):
        ck.sum(x, out=s)
    with pytest.raises(TypeError, match="add: masked"):
        ck.add(s, np.ma.array(x))


def test_other_operators_take_the_values_but_never_pair_different_labels():
    s = pd.Series([1.0, 2.0], ["a", "b"])
    np.testing.assert_array_equal(ck.softmax(s), ck.softmax(s.values), strict=True)
    np.testing.assert_array_equal(ck.swiglu(s, s + 1), ck.swiglu(s.values, s.values + 1))
    square = xr.DataArray(np.eye(2), dims=["x", "y"])
    for pair in [(s, s[::-1]), (square, square.T)]:
        with pytest.raises(TypeError, match=r"swiglu: .* different labels"):
            ck.swiglu(*pair)


@pytest.mark.parametrize("make", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
@pytest.mark.parametrize("name", sorted({*OPERATORS} - {"matmul", "dequantize"}))
def test_a_sparse_array_gets_numpys_answer_or_is_refused(name, make):
    sparse = make(np.float32([[0.25, 0], [0.5, 1]]))
    given = converted(arguments(name), lambda _: sparse)
    if name in SPARSE_METHODS:
        result, expected = call(name, given), getattr(np, name)(*given.values())
        assert type(result) is type(expected)
        assert not (result != expected).sum()
        return
    with pytest.raises(TypeError, match=f"{name}: got a sparse {make.__name__}"):
        call(name, given)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_is_its_values_unless_it_has_rules_of_its_own():
    class Lenient(np.ndarray):
        def sum(self, *args, **keywords):
            return np.nansum(np.asarray(self), *args, **keywords)

    x = np.array([[1, np.nan], [2, 3]])
    assert ck.sum(x.view(Lenient)) == 6
    np.testing.assert_array_equal(ck.sum(np.matrix(x), 0), x.sum(0), strict=True)
    assert type(ck.add(x.view(Lenient), np.matrix(x))) is np.ndarray


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATORS)
def test_tensors_serve_as_arguments_and_as_out(name, torch):
    given = arguments(name)
    results = written(name, converted(given, torch.from_numpy))
    expected = bits(name, arguments(name))
    if name in IN_PLACE:
        results = [x for x in given.values() if isinstance(x, np.ndarray)]
    assert [(x.shape, x.tobytes()) for x in results] == expected
    if "out" in parameters(name):
        out = torch.from_numpy(np.zeros_like(results[0]))
        assert call(name, given | {"out": out}) is out
        np.testing.assert_array_equal(out.numpy(), results[0])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_tensors_are_read_and_written_in_place(name, torch):
    wide = torch.linspace(-3, 3, 24).reshape(4, 6)
    x = wide.to(getattr(torch, name))
    np.testing.assert_array_equal(ck.convert(x.T[::2], "float32"), x.T[::2].float().numpy())
    assert ck.transpose(x[0, 0]).dtype == getattr(ml_dtypes, name)
    out = torch.zeros_like(x)
    assert ck.convert(wide, name, out=out) is out
    assert torch.equal(out.float(), x.float())


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_that_is_more_than_its_values_is_refused(dtype, torch):
    x = torch.ones(2, 2, dtype=getattr(torch, dtype))
    weight = torch.nn.Parameter(x)
    for bad in (weight, x.to_sparse(), x.to("meta")):
        with pytest.raises(TypeError, match="transpose: got a Tensor"):
            ck.transpose(bad)
    with torch.no_grad():
        assert ck.transpose(weight).tolist() == x.tolist()


class Careless:
    """It gives a view of a new copy, even if asked for none."""

    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return self.x.copy()[...]


class Cached(Careless):
    """It gives the same copy each time, and admits that it is one."""

    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("it needs a copy")
        return self.x[...]


@pytest.mark.parametrize("make", [Careless, Cached, np.ndarray.tolist, thorough(chunked)])
@pytest.mark.parametrize(("name", "key"), IN_PLACE.items())
@pytest.mark.filterwarnings("ignore:Can't acquire a memory view")
def test_a_target_that_would_be_copied_is_refused(name, key, make):
    given = arguments(name)
    with pytest.raises(TypeError, match=f"{name}: {key} must be an array .* has to copy"):
        call(name, given | {key: make(given[key])})


def test_a_target_that_can_be_viewed_is_updated():
    for target in (array.array("f", [0, 0]), xr.DataArray(np.zeros(2, "f4"))):
        ck.scatter(target, [1, 1], np.float32(2), reduce="sum")
        assert list(target) == [0, 4]


@pytest.mark.parametrize("name", NUMPYS)
def test_arguments_have_numpys_names_and_places(name):
    try:
        theirs = inspect.signature(getattr(np, name)).parameters
    except ValueError:
        pytest.skip("this NumPy gives its builtins no signature")
    not_offered = {"casting", "correction", "initial", "mean", "mode", "order", "where"}
    not_offered |= {"weights"} - {*parameters(name)}
    not_offered |= {"dtype", "subok", "signature", "axes", "axis", "keepdims", "kwargs"} - {
        *parameters(name)
    }
    for place, (key, each) in enumerate(theirs.items()):
        if key in not_offered or each.kind is each.POSITIONAL_ONLY:
            continue
        ours = parameters(name)[key]
        assert ours.kind is not ours.POSITIONAL_ONLY
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            assert ([*parameters(name)].index(key), ours.kind) == (place, each.kind)


@pytest.mark.parametrize("name", ALSO_X)
def test_x_is_another_name_and_the_one_that_is_stored(name, tmp_path):
    given = arguments(name)
    (key,) = given.keys() & {"a", "arr"}
    rest = {k: x for k, x in given.items() if k != key}
    with ck.profile() as profile:
        assert bits(name, rest | {"x": given[key]}) == bits(name, given)
    profile.save_trace(tmp_path / "trace.json")
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        assert event["args"]["arguments"].keys() & {key, "x"} == {"x"}
    with pytest.raises(TypeError, match=f"{name}: got both {key} and x"):
        call(name, given | {"x": given[key]})
    with pytest.raises(TypeError, match=f"{name}: a required argument is missing"):
        call(name, rest)


def test_dtypes_that_compare_equal_are_served_alike():
    """Caches are keyed by dtypes, and where `long double` is `double`, those two are equal."""
    for one, other in itertools.permutations(map(np.dtype, np.typecodes["All"]), 2):
        if one == other:
            assert element_of.__wrapped__(one) == element_of.__wrapped__(other)
            assert ck.transpose(np.zeros(3, one)).dtype.char == one.char
    ck.add(np.ones(3, np.longdouble), 1)
    assert ck.explain(ck.add, np.ones(3), 1).algo != "numpy"
