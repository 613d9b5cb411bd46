import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.memory import guarded
from cpukernels.testing.operators.windows import MODES
from cpukernels.testing.strategies import FLOATS, arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check
from tests.support.memory import sparse_file

DTYPES = ["uint8", "float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in FLOATS[1:])]
BLURS = [(ck.gaussian_blur, 1.3), (ck.box_blur, 7)]
modes = st.tuples(*[st.sampled_from(list(MODES))] * 2)


def check_box(image, size, mode, arrange_out=guarded):
    check(ck.box_blur, image, size, mode=mode, arrange_out=arrange_out)


@st.composite
def images(draw, dtype):
    channels = draw(st.sampled_from([(), (1,), (3,), (4,), (19,)]))
    shape = (draw(sizes(1, 33)), draw(sizes(1, 70)), *channels)
    image = draw(arrays(shape, dtype, special=True))
    return guarded(np.ascontiguousarray(image)) if draw(st.booleans()) else image


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data(), mode=modes)
def test_gaussian_agrees_with_the_definition(dtype, data, mode):
    sigma = data.draw(st.tuples(*[st.floats(0.3, 4)] * 2))
    radius = data.draw(st.tuples(*[st.integers(0, 9)] * 2))
    options = {"radius": radius, "mode": mode, "arrange_out": data.draw(arrangements)}
    check(ck.gaussian_blur, data.draw(images(dtype)), sigma, dtype=dtype, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data(), mode=modes, size=st.tuples(*[st.integers(1, 17)] * 2))
def test_box_agrees_with_the_definition(dtype, data, mode, size):
    check_box(data.draw(images(dtype)), size, mode, data.draw(arrangements))


@pytest.mark.parametrize("mode", [*MODES, "grid-mirror", "grid-wrap", "grid-constant"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (40, 1500, 3)])
def test_radius_modes_and_even_boxes_are_scipys(mode, shape):
    image = random_values(shape, "f4")
    wide, options = image.astype("f8"), {"mode": mode, "axes": (0, 1)}
    for sigma in (0.1, 0.875, (0, 2.6)):
        expected = ndimage.gaussian_filter(wide, sigma, **options)
        assert_within(ck.gaussian_blur(image, sigma, mode=mode), expected, 2e-6)
    for size in (1, (2, 7), (12, 36)):
        expected = ndimage.uniform_filter(wide, size, **options)
        assert_within(ck.box_blur(image, size, mode=mode), expected, 2e-6)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("width", [9, 10, 31, 49, 50, 124, 249, 250, 374])
def test_wide_boxes_are_made_of_shorter_sums(width, dtype):
    check_box(guarded(random_values((7, 1100, 3), dtype)), (3, width), ("wrap", "constant"))


@pytest.mark.parametrize("mode", MODES)
def test_filters_longer_than_the_image_are_folded(mode):
    image = random_values((3, 150), "f4")
    check_box(image, (40, 1001), (mode, mode))
    assert ck.explain(ck.gaussian_blur, image, 250_000, mode=mode).flops <= 2 * image.size * 308


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "size"), BLURS)
def test_a_constant_image_stays_exactly_constant(op, size, dtype):
    if dtype == "uint8":
        values = np.arange(256)
    else:
        info = ml_dtypes.finfo(dtype)
        values = [*random_values(20, "f8"), info.max, -info.max, info.smallest_subnormal, np.inf]
    image = np.broadcast_to(np.array(values).astype(dtype), (9, 11, len(values)))
    check(op, image, size, expected=image.astype("f8"), dtype=dtype)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(
    ("op", "size", "options"), [(ck.gaussian_blur, 0.1, {"radius": 5}), (ck.box_blur, 11, {})]
)
def test_one_pixel_reaches_no_further_than_the_filter(op, size, options, value):
    image, outside = np.ones((60, 70), "f4"), np.ones((60, 70), bool)
    image[20, 30], outside[15:26, 25:36] = value, False
    for algo in ck.algorithms(op):
        result = op(image, size, algo=algo, **options)
        assert (result[outside] == 1).all()
        if not np.isfinite(value):
            assert_within(result[~outside], np.full(121, value))


def test_uint8_is_rounded_and_not_truncated():
    image = np.array([[0, 2, 0, 1, 0, 0]], np.uint8)
    check(ck.box_blur, image, (1, 3), expected=[[1, 1, 1, 0, 0, 0]], dtype="u1")


@pytest.mark.parametrize("size", [(89, 91), (151, 201), (3, 257), (3, 259)])
def test_box_rounds_large_sums_of_uint8_exactly(size):
    image = random_values((160, 300), "u1") | 0x80
    image[:5] = 255
    expected = np.rint(ndimage.uniform_filter(image.astype("f8"), size))
    assert ck.explain(ck.box_blur, image, size).algo == "box"
    assert_within(ck.box_blur(image, size), expected)


@pytest.mark.parametrize(("op", "size"), BLURS)
def test_bits_depend_on_neither_threads_nor_strides(op, size):
    image = random_values((130, 400, 3), "f4") ** 9
    assert_same_bits_on_any_threads(op, image, size)
    with ck.config(mode="reproducible"):
        whole = op(image, size).tobytes()
        assert op(np.asfortranarray(image), size).tobytes() == whole
        assert op(image, size, algo="scalar").tobytes() == whole


@pytest.mark.parametrize(("op", "size"), [*BLURS, (ck.box_blur, 101)])
def test_the_workspace_is_a_few_lines_and_honours_its_limit(op, size):
    image = np.broadcast_to(np.float32(0), (4096, 4096, 3))
    with ck.config(threads=1):
        assert ck.explain(op, image, size).workspace < 1 << 20
    with ck.config(workspace_limit=0):
        assert ck.explain(op, image, size).algo == "scalar"


@pytest.mark.parametrize(("op", "size"), BLURS)
def test_empty_images_overlap_and_far_offsets(op, size, tmp_path):
    for shape in ((0, 5), (5, 0), (2**40, 5, 0)):
        for algo in ("separable", "scalar", None):
            assert op(np.empty(shape, "u1"), size, algo=algo).shape == shape
    image = sparse_file(tmp_path / "x", (3, 2**31), "u1")[:, :100]
    image[:] = copy = random_values(image.shape, "u1")
    check(op, image, size, expected=op(copy, size, out=copy), dtype="u1")


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        (ck.gaussian_blur, {"sigma": -1}, ValueError, "sigma must be at least 0"),
        (ck.gaussian_blur, {"sigma": np.nan}, ValueError, "sigma"),
        (ck.gaussian_blur, {"sigma": np.inf}, ValueError, "sigma must be finite"),
        (ck.gaussian_blur, {"sigma": 10**400}, ValueError, "sigma must be finite"),
        (ck.gaussian_blur, {"sigma": 1e308}, ValueError, "radius is over 1,000,000"),
        (ck.gaussian_blur, {"sigma": "1"}, TypeError, "sigma"),
        (ck.gaussian_blur, {"sigma": True}, TypeError, "sigma"),
        (ck.gaussian_blur, {"sigma": (1, 1, 0)}, ValueError, "sigma has 3 values"),
        (ck.gaussian_blur, {"radius": -1}, ValueError, "radius"),
        (ck.gaussian_blur, {"radius": 1.0}, TypeError, "radius"),
        (ck.gaussian_blur, {"mode": "edge"}, ValueError, "mode must be one of reflect"),
        (ck.gaussian_blur, {"image": np.ones(4)}, ValueError, r"shape \(4,\)"),
        (ck.box_blur, {"size": 0}, ValueError, "size"),
        (ck.box_blur, {"size": 2**70}, ValueError, "size"),
        (ck.box_blur, {"size": None}, TypeError, "size"),
        (ck.box_blur, {"mode": None}, ValueError, "mode"),
        (ck.box_blur, {"image": np.ones((4, 4), int)}, TypeError, "dtype int64"),
        (ck.box_blur, {"out": np.zeros((4, 4), "u1")}, TypeError, "out has dtype"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(op, changes, error, message):
    arguments = {"image": np.ones((4, 4), "f4"), "out": np.zeros((4, 4), "f4")}
    arguments |= {"sigma" if op is ck.gaussian_blur else "size": 1} | changes
    with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
        op(**arguments)
    assert not arguments["out"].any()
