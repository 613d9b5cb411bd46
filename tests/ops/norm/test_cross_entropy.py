import numpy as np
import pytest
from hypothesis import given

import cpukernels as ck
from cpukernels import testing
from tests.support.checks import assert_same_bits_on_any_threads, check

each_algorithm = pytest.mark.parametrize("algo", ck.algorithms(ck.cross_entropy))


@given(testing.calls(ck.cross_entropy, min_side=0, dtypes=["float32", "float64", "float16"]))
def test_every_algorithm_agrees_with_the_definition(call):
    check(ck.cross_entropy, *call[0], **call[1])


def test_long_rows_whose_peak_rises_from_block_to_block():
    logits = np.linspace(-30, 30, 40 * 9000, dtype=np.float32).reshape(9000, 40).T.copy()
    check(ck.cross_entropy, logits, np.arange(40) * 200, label_smoothing=0.2)
    logits[0, :5000] = -np.inf
    check(ck.cross_entropy, logits, np.arange(40) + 6000, reduction="none")
    assert_same_bits_on_any_threads(ck.cross_entropy, logits, np.arange(40) + 6000)


@each_algorithm
def test_a_tiny_loss_keeps_its_digits(algo):
    assert ck.cross_entropy(np.float32([1000, 970]), 0, algo=algo) == pytest.approx(
        np.exp(-30), 1e-5, 0
    )


@each_algorithm
@pytest.mark.parametrize("target", [3, -1])
def test_a_target_out_of_range_is_refused_before_anything_is_written(algo, target):
    out = np.ones(2, np.float32)
    with pytest.raises(IndexError, match=f"a target is {target}, expected 0 to 2"):
        ck.cross_entropy(np.ones((2, 3), "f4"), [0, target], reduction="none", out=out, algo=algo)
    assert (out == 1).all()
