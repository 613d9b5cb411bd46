import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import FLOATS, arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms
from tests.support.memory import sparse_file

DTYPES = ["uint8", "float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in FLOATS[1:])]


def check_greyscale(image, arrange_out=guarded):
    """uint8 is exact, which is more than the bound says."""
    exact = (image[..., :3] @ [299, 587, 114] + 500) // 1000 if image.dtype == np.uint8 else None
    check(ck.greyscale, image, expected=exact, dtype=image.dtype.name, arrange_out=arrange_out)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_formula(dtype, data):
    lead = data.draw(st.lists(st.integers(0, 3), max_size=2))
    shape = (*lead, data.draw(sizes(0, 200)), data.draw(st.sampled_from([3, 4])))
    check_greyscale(data.draw(arrays(shape, dtype, special=True)), data.draw(arrangements))


@pytest.mark.parametrize("dtype", DTYPES)
def test_vectors_read_each_format_up_to_a_guard_page(dtype):
    for width in (*range(2, 20), *range(60, 76), 135, 20_000):
        for at_start in (False, True):
            rgb, rgba, planes, short = (
                guarded(random_values(shape, dtype), at_start=at_start)
                for shape in ((width, 3), (width, 4), (3, width), 4 * width - 1)
            )
            no_last_alpha = np.lib.stride_tricks.sliding_window_view(short, 3)[::4]
            for image in (rgb, rgb[:, ::-1], rgba, rgba[:, ::-1], planes.T, no_last_alpha):
                assert "vectors" in legal_algorithms(ck.greyscale, image)
                check_greyscale(image)


def test_every_colour_of_uint8_is_rounded_exactly():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(256, 256, 256, 4)
    blue, green, red = np.ogrid[:256, :256, :256]
    expected = 299 * red.astype("i4") + 587 * green.astype("i4") + 114 * blue.astype("i4") + 500
    assert np.array_equal(ck.greyscale(colours), expected // 1000)


@pytest.mark.parametrize("dtype", FLOATS)
def test_white_stays_white_and_alpha_has_no_effect(dtype):
    image = np.ones((100, 4), dtype)
    image[:, 3] = np.nan
    check(ck.greyscale, image, expected=np.ones(100), dtype=dtype)


def test_one_pixel_gives_a_scalar():
    check_greyscale(np.array([1, 2, 250], np.uint8), np.copy)


def test_bits_depend_on_neither_threads_nor_algorithm():
    image = random_values((300, 400, 3), "f4")
    assert_same_bits_on_any_threads(ck.greyscale, image)
    assert ck.greyscale(image).tobytes() == ck.greyscale(image, algo="scalar").tobytes()


def test_offsets_past_2_to_the_31(tmp_path):
    image = sparse_file(tmp_path / "x", (3, 2**29, 3), "u1")[:, :100]
    image[:] = random_values(image.shape, "u1")
    check_greyscale(image)


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (np.ones((4, 5)), ValueError, r"shape \(4, 5\), expected \(..., 3 or 4\)"),
        (1.0, ValueError, r"shape \(\)"),
        (np.ones((4, 3), np.uint16), TypeError, "dtype uint16"),
        (None, TypeError, "dtype object"),
    ],
)
def test_a_bad_image_is_named(image, error, message):
    with pytest.raises(error, match=f"greyscale: image has {message}"):
        ck.greyscale(image)
