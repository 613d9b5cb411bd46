import numpy as np
import pytest

import cpukernels as ck
from cpukernels.ops.matmul.activations import activation_key
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import random_values
from tests.support.checks import legal_algorithms

ACTIVATIONS = {
    **{name: getattr(ck, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")},
    "gelu_tanh": lambda x: ck.gelu(x, "tanh"),
}


def problem(m=13, n=83, k=40, dtype="float32"):
    return [random_values(shape, dtype, i) for i, shape in enumerate([(m, k), (n, k), (n,)])]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_named_activation_has_the_bits_of_its_operator(name, dtype):
    args, out = problem(dtype=dtype), guarded(np.empty((13, 83), dtype))
    ck.linear(*args, activation=name, out=out, algo="packed")
    assert_within(out, ACTIVATIONS[name](ck.linear(*args, algo="packed")))


@pytest.mark.thorough
@pytest.mark.parametrize("size", [(1, 83, 40), (5, 70, 3000), (200, 3, 40)])
def test_every_algorithm_applies_it_once(size):
    args, activation = problem(*size), ck.fuse(lambda x: x * x + 1.5)
    for algo in legal_algorithms(ck.linear, *args, activation=activation):
        result = ck.linear(*args, activation=activation, algo=algo)
        assert_within(result, activation(ck.linear(*args, algo=algo)), label=algo)


def test_a_fused_activation_has_its_own_constants():
    args = problem()
    plain = ck.linear(*args, algo="packed")
    for slope in (0.1, 0.3, np.float64(0.3)):
        leaky = ck.fuse(lambda x, slope=slope: ck.where(x > 0, x, slope * x))
        result = ck.linear(*args, activation=leaky, algo="packed")
        assert_within(result, np.where(plain > 0, plain, slope * plain).astype("float32"))
    assert_within(ck.linear(*args, activation=ck.fuse(lambda x: x > 0), algo="packed"), plain > 0)


def test_a_fused_activation_sees_the_present_value_of_what_it_reads():
    args, gain = problem(), 1.0
    activation, plain = ck.fuse(lambda x: x * gain), ck.linear(*args, algo="packed")
    for value in (2.0, 0.0, -0.0):
        gain = value
        result = ck.linear(*args, activation=activation_key(activation), algo="packed")
        assert result.tobytes() == (plain * value).tobytes()


def test_bad_activations():
    args = problem()
    for activation in [
        "swish",
        np.tanh,
        ["relu"],
        ck.fuse(lambda x: (x, x)),
        ck.fuse(lambda x: x * 1j),
        ck.fuse(lambda x: x * args[2]),
        ck.fuse(lambda x, y: x * y),
    ]:
        with pytest.raises(ValueError, match="linear: activation"):
            ck.linear(*args, activation=activation)
