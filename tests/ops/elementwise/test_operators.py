import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.dispatch.signature import OPERATORS as PUBLIC
from cpukernels.jit.compiled import compile_listeners
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import ARRANGEMENTS
from cpukernels.testing.strategies import (
    FLOATS,
    INTEGERS,
    arrangements,
    arrays,
    broadcasting_to,
    random_values,
    sizes,
)
from tests.support.checks import assert_same_bits_on_any_threads, bits_of, check, fast_algorithms
from tests.support.memory import read_only, sparse_file

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references'
DTYPES = (*FLOATS, *INTEGERS, "bool")
EXACT = {
    **dict.fromkeys(["negative", "abs", "square"], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "maximum", "minimum"], 2),
    **dict.fromkeys(["where", "clip"], 3),
}


def _gelu(x):
    return x * scipy.special.ndtr(x)


def _silu(x):
    return x * scipy.special.expit(x)


ROUNDED = {
    **{x: getattr(np, x) for x in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "silu": _silu,
    "gelu": _gelu,
}
shapes = st.lists(sizes(0, 6), max_size=3).flatmap(
    lambda lead: sizes(0, 700).map(lambda n: (*lead, n))
)


def thorough_unless(quick, values):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.thorough) for x in values]


def assert_as_numpy(name, *args):
    """The same values and dtype, or the same kind of exception."""
    try:
        expected = getattr(np, name)(*args)
    except (TypeError, OverflowError, ValueError) as error:
        kind = next(x for x in (TypeError, OverflowError, ValueError) if isinstance(error, x))
        with pytest.raises(kind, match=name):
            getattr(ck, name)(*args)
        return
    result = getattr(ck, name)(*args)
    assert (type(result), result.dtype) == (type(expected), expected.dtype), (name, args)
    assert_within(result, expected, label=f"{name}{args}")


@pytest.mark.parametrize(
    "dtype", thorough_unless(["float32"], ["float32", "int8", "float16", "int64"])
)
@given(data=st.data(), shape=shapes, order=st.randoms())
def test_any_broadcast_and_arrangement(dtype, data, shape, order):
    shape = tuple(order.sample(shape, len(shape)))
    x, y = (data.draw(arrays(data.draw(broadcasting_to(shape)), dtype, special=True)) for _ in "xy")
    out = data.draw(arrangements)
    check(ck.subtract, x, y, expected=x - y, dtype=dtype, arrange_out=out)


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("shape", [(70, 300), (3000, 3), (2, 5001)])
def test_several_blocks_in_each_arrangement(arrange, shape):
    x, y = random_values(shape, "float32"), random_values(shape, "float32", 1)
    check(ck.subtract, arrange(x), y, expected=x - y, dtype="float32", arrange_out=arrange)


@given(data=st.data(), shape=shapes)
def test_operands_of_different_sizes(data, shape):
    mask, x, y = (data.draw(arrays(shape, dtype)) for dtype in ("bool", "int16", "float64"))
    check(ck.where, mask, x, y, expected=np.where(mask, x, y), dtype="float64")


@pytest.mark.parametrize("dtype", thorough_unless(["float32", "bool"], DTYPES))
@pytest.mark.parametrize("name", EXACT)
def test_exact_operators_agree_with_numpy(name, dtype):
    args = [random_values(333, dtype, seed) for seed in range(EXACT[name])]
    if dtype in FLOATS:
        for i, x in enumerate(args):
            x[i :: 5 + i][:12] = [np.nan, np.inf, -np.inf, 0] * 3
    if (name, dtype) == ("clip", "bfloat16"):  # NumPy has no such loop, and gives float32
        check(ck.clip, *args, expected=np.clip(*args), dtype=dtype)
    else:
        assert_as_numpy(name, *args)


@pytest.mark.parametrize(
    "dtype", thorough_unless(["float32"], [*FLOATS, "int8", "uint16", "int64"])
)
@pytest.mark.parametrize("name", ROUNDED)
def test_functions_agree_with_float64(name, dtype):
    x = (random_values(333, "float64") * 3).astype(dtype)
    result, exact = getattr(ck, name)(x), ROUNDED[name](x.astype(np.float64))
    floats = x.dtype if dtype in FLOATS else np.float64
    assert result.dtype == (getattr(np, name)(x).dtype if hasattr(np, name) else floats)
    # 16-bit results are rounded once. SciPy's float64 tails are no better than 2e-14.
    relative = {2: eps(result.dtype) / 2 + 5e-7, 4: 4 * eps("f4"), 8: 2e-14}[result.itemsize]
    exact = np.where(np.isinf(exact.astype(result.dtype)), exact * np.inf, exact)
    assert_within(result, exact, relative * np.abs(exact) + (6e-8 if result.itemsize == 2 else 0))


@pytest.mark.parametrize("name", thorough_unless(["exp", "gelu"], ROUNDED))
def test_all_algorithms_and_positions_give_the_same_bits(name):
    x, op = random_values((5, 200), "float32") * 4, getattr(ck, name)
    for part in (slice(None), slice(3, 6)):
        for algo in fast_algorithms(op, x[:, part]):
            assert bits_of(op(x[:, part], algo=algo)) == bits_of(op(x)[:, part]), algo


def test_gated_activations():
    gate, up = np.split(random_values((9, 200), "float32") * 3, 2, axis=1)
    wide = gate.astype(np.float64)
    tanh_form = wide * scipy.special.expit(np.sqrt(8 / np.pi) * (wide + 0.044715 * wide**3))
    for result, exact in [
        (ck.swiglu(gate, up), _silu(wide) * up),
        (ck.geglu(gate, up), _gelu(wide) * up),
        (ck.geglu(gate, up, "tanh"), tanh_form * up),
        (ck.gelu(gate, approximate="tanh"), tanh_form),
    ]:
        assert result.dtype == np.float32
        assert_within(result, exact, 4.5 * eps("float32") * np.abs(exact) + 1e-43)


def test_relu_keeps_nan_and_integers():
    check(
        ck.relu, np.float32([-1, np.nan, 2, -np.inf]), expected=[0, np.nan, 2, 0], dtype="float32"
    )
    check(ck.relu, np.int8([-128, 127]), expected=[0, 127], dtype="int8")


@pytest.mark.parametrize("first", thorough_unless(["uint8"], DTYPES))
def test_promotion_of_arrays_and_scalars(first):
    x = random_values(40, first)
    for second in DTYPES:
        assert_as_numpy("add", x, random_values(40, second, 1))
    for scalar in (
        True,
        3,
        -3,
        300,
        2**63,
        2**70,
        0.1,
        1j,
        np.float64(0.1),
        np.int16(3),
        np.array(2.5),
    ):
        assert_as_numpy("subtract", scalar, x)


def test_scalars_lists_and_odd_shapes():
    assert_as_numpy("add", 1, 2.5)
    assert_as_numpy("add", np.float32(1), 0.1)
    assert_as_numpy("add", [[1.0], [2.0]], (1.0, 2.0))
    assert_as_numpy("add", np.ones((0, 3)), np.ones(3))
    assert_as_numpy("add", np.ones((3, 0)).T, 1.0)
    assert_as_numpy("add", np.ones((2, *[1] * 62, 3)), np.ones(3))
    assert_as_numpy("add", np.ones(2), np.ones(3))
    assert_as_numpy("where", True, 1, 2.0)
    assert_as_numpy("where", np.float32([0, np.nan]), np.float32([1, 2]), -np.inf)
    assert_as_numpy("multiply", np.float16([1.001, 3.3]), 0.1)


def test_a_new_scalar_needs_no_new_code_or_plan(monkeypatch):
    x, compiled = np.float32([1, 2]), []
    ck.multiply(x, 0.5)
    monkeypatch.setattr(ck.multiply._family, "_analyse", None)
    compile_listeners.append(compiled.append)
    for value in (0.0, -0.0, 1e10, np.inf):
        assert ck.multiply(x, value).tobytes() == (x * value).tobytes()
    compile_listeners.pop()
    assert not compiled


@pytest.mark.parametrize("dtype", thorough_unless(["int32"], INTEGERS))
def test_integer_powers_wrap_around(dtype):
    x, y = random_values(100, dtype), np.abs(random_values(100, dtype, 1) // 2)
    for exponent in (y, y % 9, 0, 2, 3, 4, 7):
        assert_as_numpy("power", x, exponent)


def test_a_negative_integer_power_is_refused_before_anything_is_written():
    out = np.int32([7, 7])
    for exponent in (-1, -2, np.int32([1, -1]), np.int32(-1)):
        with pytest.raises(ValueError, match="power: integers to negative"):
            ck.power(np.int32([1, 2]), exponent, out=out)
    assert out.tolist() == [7, 7]


def test_float_powers():
    x = np.abs(random_values(100, "float32"))
    for exponent in (2, 3, 4.0, 0.5, -1, 2.5):
        exact = x.astype(np.float64) ** exponent
        assert_within(ck.power(x, exponent), exact, 2 * eps("float32") * exact)


def test_clip_takes_numpys_bounds():
    x = np.uint8([0, 5, 255])
    for bounds in [(None, 9), (3, None), (None, None), (-1, 300), (9, 3), (300, 400), (0.5, 6)]:
        assert_as_numpy("clip", x, *bounds)
    assert ck.clip(x, max=4).tolist() == [0, 4, 4]
    assert ck.clip(x) is not x
    with pytest.raises(ValueError, match="not both"):
        ck.clip(x, 1, max=4)


def test_masked_fill():
    x, mask = random_values((3, 50, 50), "float32"), random_values((50, 50), "bool")
    expected = x.copy()
    expected[:, mask] = -np.inf
    check(ck.masked_fill, x, mask, -np.inf, expected=expected, dtype="float32")
    check(ck.masked_fill, x, mask, np.array(-np.inf), expected=expected, dtype="float32")
    assert ck.masked_fill(x, mask, np.float64(-np.inf), out=x) is x
    assert_within(x, expected)
    assert ck.masked_fill([1j, 2j], [True, False], 3).tolist() == [3, 2j]
    with pytest.raises(TypeError, match="masked_fill: mask has dtype int64, expected bool"):
        ck.masked_fill([1.0], [1], 0)
    with pytest.raises(OverflowError, match="masked_fill"):
        ck.masked_fill([1], [True], -np.inf)


def test_exotic_dtypes_go_to_numpy():
    z = np.array([1 + 2j, -1j])
    assert ck.explain(ck.exp, z).algo == "numpy"
    for args in [
        ("exp", z),
        ("abs", z),
        ("clip", np.longdouble([1, 5]), 2, 3),
        ("where", [True, False], z, 0),
        ("add", np.array([1, 2], object), 2**70),
        ("add", ["a"], "bc"),
        ("add", np.datetime64("2020-01-01"), np.array([1, 2])),
        ("negative", 1j),
    ]:
        result, expected = getattr(ck, args[0])(*args[1:]), getattr(np, args[0])(*args[1:])
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())
    with pytest.raises(TypeError, match="gelu takes real floats"):
        ck.gelu(z)


def test_out_may_overlap():
    for target, first, second in [
        (np.s_[:], np.s_[:], np.s_[:]),
        (np.s_[1:], np.s_[:-1], np.s_[1:]),
        (np.s_[:], np.s_[::-1], np.s_[:]),
        (np.s_[:], np.s_[:], np.s_[:1]),
        (np.s_[::2], np.s_[::2], np.s_[1::2]),
    ]:
        x = random_values(5000, "float32")
        expected = x[first] - x[second]
        assert_within(ck.subtract(x[first], x[second], out=x[target]), expected)


def test_out_may_be_larger_or_of_another_dtype():
    assert ck.add(np.float32([1, 2]), 1, np.empty((2, 2), "f4")).tolist() == [[2, 3]] * 2
    assert ck.add(np.float32([1, 2]), 1, np.empty((2, 2), "f8")).tolist() == [[2, 3]] * 2


def test_bad_arguments():
    x = np.ones(3)
    for error, message, call in [
        (ValueError, "exp: out has shape", lambda: ck.exp(x, out=np.ones(4))),
        (TypeError, "exp: out has dtype", lambda: ck.exp(x, out=np.ones(3, int))),
        (ValueError, "exp: out is read-only", lambda: ck.exp(x, out=read_only(x))),
        (ValueError, "legal: buffered, scalar, naive", lambda: ck.exp(x[::2], algo="vector")),
        (TypeError, "masked arrays", lambda: ck.exp(np.ma.array(x))),
        (TypeError, "add: ", lambda: ck.add(x, "a")),
        (TypeError, "NoneType", lambda: ck.add(x, None)),
        (TypeError, "where", lambda: ck.exp(x, where=True)),
        (ValueError, "approximate must be", lambda: ck.gelu(x, True)),
        (ValueError, "approximate must be", lambda: ck.geglu(x, x, x)),
    ]:
        with pytest.raises(error, match=message):
            call()
    long = np.broadcast_to(1.0, 2**40)
    with pytest.raises(ValueError, match="too big"):
        ck.add(long, long[:, None])


@pytest.mark.parametrize("dtype", thorough_unless(["float16"], ["float16", "float64", "int8"]))
def test_streamed_at_every_alignment_and_in_place(dtype):
    x = random_values((2, 4500), dtype)
    for offset in range(0, 300, 7):
        block = np.zeros(x.nbytes + 600, np.uint8)
        out = block[offset : offset + x.nbytes].view(dtype).reshape(x.shape)
        assert_within(ck.subtract(x, x[:, :1], out=out, algo="streamed"), x - x[:, :1])
        assert not block[:offset].any()
        assert not block[offset + x.nbytes :].any()
    assert_within(ck.negative(out, out=out, algo="streamed"), x[:, :1] - x)


def test_a_broadcast_block_is_reused_only_while_it_is_the_same():
    x, y = random_values((5, 700, 3), "float32"), random_values((5, 1, 3), "float32", 1)
    for other in (y, y[0], np.broadcast_to(y[0, 0, ::-1], x.shape)):
        check(
            ck.subtract,
            x[:, :-1],
            other[..., :699, :],
            expected=x[:, :-1] - other[..., :699, :],
            dtype="float32",
        )


def test_the_result_keeps_the_inputs_order():
    x = random_values((4, 50, 6), "float32").transpose(2, 0, 1)
    assert ck.exp(x).strides == np.exp(x).strides
    assert ck.explain(ck.exp, x).layout["axes"] == (1, x.size)
    assert ck.subtract(x, x.copy()).flags.c_contiguous


def test_the_default_suits_the_strides():
    x = np.empty((1000, 1000), "float32")
    assert ck.explain(ck.add, x, x[0]).algo == "vector"
    assert ck.explain(ck.add, x, x.T).algo == "buffered"
    with ck.config(workspace_limit=0):
        assert ck.explain(ck.add, x, x.T).algo == "scalar"


@pytest.mark.parametrize("shape", [(3, 100, 1001), (300_001,), (100_000, 3)])
def test_threads_change_no_bit(shape):
    x = random_values(shape, "float32")
    assert_same_bits_on_any_threads(ck.subtract, x, x[-1].copy())
    assert_within(ck.subtract(x, x[-1].copy()), x - x[-1])


def test_there_is_no_temporary():
    x = random_values((1000, 1000), "float32")
    for args in [(x, x.T), (x, x.astype("int16")), (x, x[0])]:
        out = ck.subtract(*args)
        tracemalloc.start()
        ck.subtract(*args, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 10


def test_offsets_past_2_to_the_31(tmp_path):
    x = sparse_file(tmp_path / "x", (3, 2**30 + 64), "int8")[:, -40:]
    x[2] = 5
    for algo in ("vector", "buffered", "scalar"):
        ck.negative(x, out=x, algo=algo)
    assert x.sum(axis=1).tolist() == [0, 0, -200]


def test_operators_pickle_by_name():
    for name in ["fuse", *PUBLIC]:
        assert pickle.loads(pickle.dumps(getattr(ck, name))) is getattr(ck, name)


@pytest.mark.parametrize("distance", [0, 4, 128, 1024, 1028, 4092])
def test_streaming_is_right_at_any_distance_within_a_page(distance):
    memory = np.zeros(8 * 4096, np.float32)
    x, out = memory[:3000], memory[4096 + distance // 4 :][:3000]
    x[:] = np.arange(3000)
    ck.negative(x, out=out, algo="streamed")
    assert (out == -x).all()
    assert np.count_nonzero(memory) == 2 * 2999


SCALARS = [
    *(0, 1, True, 0.0, -0.0, 1.0, 0.1, 1e-45, 3.5e38, np.inf, np.nan, -1, 2, 127, 128, 256, -129),
    *(2**24 + 1, 2**53 + 2**29 + 1, 2**63 - 1, 2**63, -(2**63) - 1, 10**400),
    *(np.float64(0.1), np.float32(0.1), np.int8(-3), np.uint64(2**63), np.uint64(5)),
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u8", "?"])
def test_a_scalar_is_converted_as_numpy_does_whatever_came_before(dtype):
    x, mask = np.zeros(2, dtype), np.array([False, True])

    def outcome(function, *arguments):
        try:
            return function(*arguments).tobytes()
        except (OverflowError, ValueError, RuntimeWarning) as error:
            return type(error)

    for value in SCALARS * 3:
        expected = outcome(lambda each: np.array([0, np.array(each, dtype)], dtype), value)
        if not isinstance(value, np.generic) or x.dtype.kind == "f":
            assert outcome(ck.masked_fill, x, mask, value) == expected, value


def test_known_kinds_of_scalars_are_packed_in_compiled_code(monkeypatch):
    x = np.float32([-4, 0.5, 9])
    for _ in range(2):
        ck.clip(x, 0, 1.0)
    monkeypatch.setattr("cpukernels.ops.elementwise.table.packer", None)
    assert ck.clip(x, -3, 2.5).tolist() == [-3, 0.5, 2.5]


def test_threads_do_not_see_each_others_scalars():
    x = np.ones(20_000, "f4")

    def is_right(value):
        return all((ck.multiply(x, value) == value).all() for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, (1.5, 2.5, 3.5, 4.5)))


def test_a_negative_exponent_is_refused_after_positive_ones():
    x = np.arange(3)
    for exponent in (5, 6, 7):
        assert ck.power(x, exponent).tolist() == [0, 1, 2**exponent]
    with pytest.raises(ValueError, match="got -5"):
        ck.power(x, -5)
