"""PyTorch's own sample and error inputs."""

import inspect

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from tests.support.checks import legal_algorithms
from tests.support.op_db import pytorch_entry

pytestmark = pytest.mark.thorough

NAMES = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def arrays_of(sample):
    return [None if each is None else each.numpy() for each in (sample.input, *sample.args)]


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, dtype):
    import torch

    info, op = pytorch_entry(f"nn.functional.{name}"), getattr(ck, name)
    samples = list(info.sample_inputs("cpu", getattr(torch, dtype)))
    assert len(samples) > 4
    for sample in samples:
        tensors = [None if x is None else x.double() for x in (sample.input, *sample.args)]
        expected, arrays = info.op(*tensors, **sample.kwargs).numpy(), arrays_of(sample)
        bound = 100 * eps(dtype) * np.abs(expected).max(initial=1)
        for algo in legal_algorithms(op, *arrays, **sample.kwargs):
            assert_within(op(*arrays, algo=algo, **sample.kwargs), expected, bound, algo)


def is_a_stated_difference(error):
    """We promote mixed dtypes, and take "same" padding with a stride."""
    arrays = [each for each in arrays_of(error.sample_input) if each is not None]
    mixed = len({each.dtype for each in arrays}) > 1 and all(x.dtype.kind != "c" for x in arrays)
    return mixed or "not supported for strided" in error.error_regex


@pytest.mark.parametrize("name", NAMES[:3])
def test_errors(name):
    op, errors = getattr(ck, name), list(pytorch_entry(f"nn.functional.{name}").error_inputs("cpu"))
    refused = [each.sample_input for each in errors if not is_a_stated_difference(each)]
    assert len(refused) > 4
    for sample in refused:
        inspect.signature(op).bind(*arrays_of(sample), **sample.kwargs)
        with pytest.raises((ValueError, TypeError), match=name):
            op(*arrays_of(sample), **sample.kwargs)
