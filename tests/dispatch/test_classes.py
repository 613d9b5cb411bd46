"""A shape that a class serves gets just what the full checks and a plan of its own would give."""

import contextlib
import itertools

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.dispatch.family import forget_plans
from cpukernels.ops.matmul.api import MATMUL
from tests.support.calls import OPERATORS, arguments, bits

# A new shape of these is planned only now and then.
SERVED = ["add", "sum", "softmax", "sort", "transpose"]
SERVED += ["clip", "where"]
SERVED += ["var", "argmax", "cumsum", "log_softmax", "layer_norm", "rms_norm", "argsort", "topk"]
SERVED += ["sample", "take", "take_along_axis", "scatter", "segment_reduce"]
SERVED += ["attention", "paged_attention", "paged_append", "rope"]
SERVED += ["matmul", "linear", "grouped_linear", "moe", "compress", "quantize", "dequantize"]
SERVED += ["conv1d", "conv2d", "conv3d", "conv_transpose2d", "max_pool2d", "box_blur"]
SERVED += ["cross_entropy"]
LIMITS = itertools.count(2**50)


def planned_anew():
    """A setting that no call has had, and that changes no choice."""
    return ck.config(workspace_limit=next(LIMITS))


def outcome(name, given, *, planned):
    """What a call writes or raises."""
    copies = {
        k: x.copy()
        if name.startswith(("scatter", "paged_app")) and isinstance(x, np.ndarray)
        else x
        for k, x in given.items()
    }
    with planned_anew() if planned else contextlib.nullcontext():
        try:
            return bits(name, copies)
        except (ValueError, IndexError) as error:
            return type(error), str(error)


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATORS)
def test_bits_do_not_depend_on_the_shapes_that_came_before(name):
    forget_plans(name)
    for n in (3, 3, 5, 4, 7, 6, 11, 10, 9):
        given = arguments(name, n)
        assert outcome(name, given, planned=False) == outcome(name, given, planned=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_class_refuses_what_the_checks_refuse(name):
    """Each array in turn loses the end of an axis."""
    for n in (3, 3, 5, 4, 6):
        given = arguments(name, n)
        outcome(name, given, planned=False)
    for key, x in given.items():
        for axis in range(x.ndim if isinstance(x, np.ndarray) else 0):
            short = given | {key: np.delete(x, -1, axis)}
            assert outcome(name, short, planned=False) == outcome(name, short, planned=True)


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 17]), min_size=2, max_size=2)


@given(st.lists(st.tuples(shapes, shapes, shapes), min_size=8, max_size=8))
def test_broadcasting_and_out_are_checked_for_any_shapes(calls):
    for a, b, c in calls:
        x, y, out = np.ones(a, "f4"), np.full(b, 2, "f4"), np.zeros(c, "f4")
        try:
            np.add(x, y, out=out.copy())
        except ValueError:
            with pytest.raises(ValueError, match="add: "):
                ck.add(x, y, out=out)
            assert not out.any()
        else:
            assert (ck.add(x, y, out=out) == 3).all()


@pytest.mark.parametrize("name", SERVED)
def test_most_new_shapes_are_not_planned(name, plans):
    forget_plans(name)
    for n in range(100, 200):
        bits(name, arguments(name, n))
    assert 0 < len(plans) < 100 / 3  # the number of paths depends on the CPU


ROWS = np.random.default_rng(0).standard_normal((3, 400), dtype="f4")
ROWS_Q = ROWS.reshape(-1).repeat(32).reshape(-1, 32)
BAND = scipy.sparse.eye_array(400, dtype="f4").tocsr()
VARYING = {  # a row's length, or a float
    "mean": lambda n: ck.mean(ROWS[:, :n], 1),
    "softmax": lambda n: ck.softmax(ROWS[:, :n]),
    "layer_norm": lambda n: ck.layer_norm(ROWS[:, :n], ROWS[0, :n], eps=1 / n),
    "rms_norm": lambda n: ck.rms_norm(ROWS, eps=1 / n),
    "sort": lambda n: ck.sort(ROWS[:, :n]),
    "topk": lambda n: ck.topk(ROWS[:, :n], 4)[1],
    "sample": lambda n: ck.sample(ROWS, temperature=n / 99, top_p=n / 400, min_p=1 / n, rng=n),
    "take": lambda n: ck.take(ROWS[:, :n], np.array([2, 0]), 0),
    "compress": lambda n: ck.compress(ROWS[0, :n] > 0, ROWS[1, :n]),
    "quantize": lambda n: ck.quantize(ROWS_Q[:n], "q8_0").data,
    "dequantize": lambda n: ck.dequantize(
        ck.Quantized.from_blocks(ROWS.view("i1")[:, :n], "int8", (3, n), scale=[1, 2, 3], axis=0)
    ),
    "matmul": lambda n: ck.matmul(BAND[:n, : n + 1], ROWS_Q[: n + 1]),
}


@pytest.mark.parametrize("name", VARYING)
def test_a_new_length_or_float_is_seldom_planned(name, plans):
    forget_plans(name)
    results = {n: VARYING[name](n) for n in range(300, 360)}
    assert 0 < len(plans) < 60 / 4
    for n, x in results.items():
        with planned_anew():
            assert VARYING[name](n).tobytes() == x.tobytes()


def test_calls_within_a_profile_are_served_and_logged(plans):
    forget_plans("sort")
    with ck.profile() as profile:
        for n in range(300, 360):
            assert (ck.sort(ROWS[:, :n]) == np.sort(ROWS[:, :n])).all()
    assert 0 < len(plans) < 60 / 4
    logged = [(call.algo, call.shapes) for call in profile.calls]
    assert logged == [(ck.explain(ck.sort, ROWS[:, :n]).algo, ((3, n),)) for n in range(300, 360)]


def test_a_size_that_never_varied_may_start_to():
    forget_plans("add")
    x = np.arange(600, dtype="f4").reshape(20, 30)
    for rows, columns in [(n, 30) for n in range(2, 8)] + [(5, n) for n in range(20, 31)]:
        part = x[:rows, :columns]
        assert (ck.add(part, x[0, :columns]) == part + x[0, :columns]).all()


IMAGE = np.random.default_rng(1).standard_normal((2, 4, 48, 48), dtype="f4")
FILTERS = np.random.default_rng(2).standard_normal((4, 4, 3, 3), dtype="f4")
LAYERS = {  # the operator, the weight and the keywords
    "implicit": (ck.conv2d, FILTERS, {"padding": "same", "stride": 2}),
    "direct": (ck.conv2d, ck.pack_conv(FILTERS), {"dilation": 2}),
    "winograd": (ck.conv2d, ck.pack_conv(FILTERS), {"padding": 1}),
    "depthwise": (ck.conv2d, FILTERS[:, :1], {"groups": 4}),
    "pointwise": (ck.conv2d, FILTERS[..., :1, :1], {}),
    None: (ck.conv_transpose2d, ck.pack_conv(FILTERS), {"stride": 2}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("algo", LAYERS)
def test_a_convolution_is_seldom_planned_for_new_pixels(algo, plans):
    op, weight, options = LAYERS[algo]
    forget_plans(op.__name__)
    sides = list(itertools.product(range(43, 48), repeat=2))
    results = [op(IMAGE[..., :h, :w], weight, algo=algo, **options) for h, w in sides * 2]
    assert 0 < len(plans) < len(sides) * 2 / 3
    for (h, w), result in zip(sides * 2, results, strict=True):
        with planned_anew():
            assert (op(IMAGE[..., :h, :w], weight, algo=algo, **options) == result).all()
        assert np.allclose(result, op(IMAGE[..., :h, :w], weight, algo="naive", **options), 0, 1e-3)
    with pytest.raises(ValueError, match="x has 3 channels"):
        op(IMAGE[:, :3, :45, :45], weight, algo=algo, **options)


def test_a_class_serves_each_packed_weight_its_own_form():
    for n, factor in zip(range(41, 49), itertools.cycle((1, 2))):
        x, weight = IMAGE[..., :n], ck.pack_conv(factor * FILTERS)
        expected = factor * ck.conv2d(x, FILTERS, algo="implicit")
        assert (ck.conv2d(x, weight, algo="implicit") == expected).all()


@pytest.mark.parametrize("algo", ["winograd", "implicit"])
def test_a_new_shape_may_need_a_second_pass_or_a_detour_in_place(algo):
    """An outlier sends Winograd's tiles to their second pass, and an infinite weight to `naive`."""
    x, weight = IMAGE.copy(), FILTERS.copy()
    x[0, 1, 20, 20] = 1e20
    for n in range(41, 49):
        weight[0, 0, 0, 0] = np.inf if n == 47 else 1
        results = []
        for setting in (contextlib.nullcontext(), contextlib.nullcontext(), planned_anew()):
            with setting:
                out = IMAGE[..., :n].copy()
                ck.conv2d(x[..., :n], weight, padding=1, residual=out, out=out, algo=algo)
                results.append(out.tobytes())
        assert len(set(results)) == 1


@pytest.mark.parametrize("eps", [-1e-9, np.inf, np.nan])
def test_a_class_refuses_a_wrong_float(eps):
    for n in range(1, 5):
        ck.rms_norm(ROWS, eps=1 / n)
    with pytest.raises(ValueError, match="eps must be finite"):
        ck.rms_norm(ROWS, eps=eps)


def test_arguments_that_need_converting_are_served_too(plans):
    forget_plans("sum")
    for n in range(100, 140):
        assert ck.sum([1.0] * n) == n
    assert 0 < len(plans) < 40 / 3


def test_a_class_stops_growing_at_its_limit(monkeypatch):
    monkeypatch.setattr("cpukernels.dispatch.classes._TREE_BYTES", 1)
    forget_plans("matmul")
    for n in range(1, 12):
        assert ck.matmul(np.ones((n, 8), "f4"), np.ones((8, 8), "f4")).sum() == 64 * n
    assert [len(each.paths) for each in MATMUL._shortcuts.classes.table.values()] == [1]


def test_out_may_overlap_an_input_of_a_new_shape():
    forget_plans("negative")
    for n in range(20, 40):
        memory = np.arange(2 * n, dtype="f4")
        start = n if n < 30 else 1
        ck.negative(memory[:n], out=memory[start : start + n])
        assert memory[start : start + n].tolist() == [*range(0, -n, -1)]


def test_a_fault_at_a_new_shape_raises_its_own_error():
    for n in range(20, 30):
        ck.power(np.ones(n, int), np.ones(n, int))
    with pytest.raises(ValueError, match="negative integer powers are not allowed, got -7"):
        ck.power(np.ones(31, int), np.full(31, -7))
