"""The sample and error inputs of PyTorch's `op_db`.

Convolutions, pools and interpolation are tested with their families.
"""

import re

import numpy as np
import pytest

from tests.outside.torch_operators import OPERATORS
from tests.outside.verdicts import Outside, Verdicts, require

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]

# The error of a sum goes with the size of its terms: these are shares of the largest result.
SHARES = dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "nn.functional.linear"), 1.3e-6)
SHARES["nn.functional.scaled_dot_product_attention"] = 1e-5  # its scores reach about 100
# PyTorch's messages for what NumPy's rules allow, and so ours.
ALLOWED = {
    "`out` may overlap an input or itself": "unsupported operation|single memory location",
    "dtypes are promoted": "same dtype|dtype to be equal|out tensor to have|infer output dtype",
    "a Python scalar may stand for an array": "^$",
    "shapes broadcast": "0-dimensional value tensor|source tensor shape must match",
    "`masked_fill` converts its value as an assignment does": "value cannot be converted",
    "any rank is taken": "must be 2-D|must be tuple of Tensors",
}


@pytest.fixture(scope="module")
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {name: next(x for x in op_db if x.full_name == name) for name in OPERATORS}


def converted(sample, change):
    """The positional and keyword arguments, with `change` applied to tensors and dtypes."""
    import torch

    def walk(x):
        if isinstance(x, list | tuple):
            return [walk(each) for each in x] if type(x) is list else tuple(map(walk, x))
        return change(x) if isinstance(x, torch.Tensor | torch.dtype) else x

    return walk((sample.input, *sample.args)), {key: walk(x) for key, x in sample.kwargs.items()}


def to_numpy(x):
    if not hasattr(x, "numpy"):
        return np.dtype(str(x).removeprefix("torch."))
    require(x.ndim <= 64, "more than NumPy's 64 axes")
    return x.detach().numpy()


def widened(x):
    return x.double() if hasattr(x, "double") and x.is_floating_point() else x


def ours(name, sample):
    args, kwargs = converted(sample, to_numpy)
    try:
        return OPERATORS[name](*args, **kwargs)
    except np.exceptions.AxisError as error:
        require(error.ndim, "an axis of a 0-d array")
        raise


def theirs(info, sample):
    args, kwargs = converted(sample, widened)
    if info.name in ("sort", "argsort"):  # otherwise the order of ties is unspecified
        kwargs |= dict(zip(("dim", "descending"), args[1:], strict=False), stable=True)
        args = args[:1]
    return info.op(*args, **kwargs)


def parts(result):
    return [*map(np.asarray, result if isinstance(result, tuple) else [result])]


def test_samples(entries):
    """float32 against PyTorch's float64, within PyTorch's own default tolerance for float32."""
    import torch

    verdicts = Verdicts()
    for name, info in entries.items():
        torch.manual_seed(0)
        for number, sample in enumerate(info.sample_inputs("cpu", torch.float32)):
            with verdicts.case(name, f"sample {number}"):
                results = parts(ours(name, sample))
                for result, expected in zip(results, parts(theirs(info, sample)), strict=True):
                    is_float = expected.dtype.kind == "f"
                    assert result.shape == expected.shape
                    assert result.dtype == ("f4" if is_float else "i8") or "dtype" in sample.kwargs
                    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
                    atol = max(1e-5, SHARES.get(name, 0) * scale)
                    np.testing.assert_allclose(result, expected, 1.3e-6, atol)
    verdicts.conclude(OPERATORS)


def test_errors(entries):
    verdicts = Verdicts()
    for name, info in entries.items():
        for number, error in enumerate(info.error_inputs("cpu") if info.error_inputs_func else ()):
            with verdicts.case(name, f"error {number}"):
                try:
                    ours(name, error.sample_input)
                except (TypeError, ValueError, IndexError):
                    continue
                for reason, messages in ALLOWED.items():
                    if re.search(messages, error.error_regex):
                        raise Outside(reason)
                raise AssertionError(f"accepted, where PyTorch says {error.error_regex!r}")
    verdicts.conclude(["cat", "gather", "scatter", "amax"])
