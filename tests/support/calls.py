"""One small valid call of each operator, for the tests that hold for all of them."""

import functools
import inspect

import numpy as np

import cpukernels as ck
from cpukernels.tuning.calls import operator_names
from cpukernels.tuning.examples import example_calls

OPERATORS = operator_names()


@functools.cache
def parameters(name):
    return inspect.signature(getattr(ck, name)).parameters


def arguments(name, n=3):
    """New arguments by name, the same at each call, for a batch of `n`."""
    _, given, keywords = next(example_calls(name, "float32", n, 40))
    if name == "einsum":
        given = given[0], [*given[1:]]
    return dict(zip(parameters(name), given, strict=False)) | keywords


def call(name, given, through=None):
    """The operator's result, or that of `through(operator, ...)`."""
    op, keywords = getattr(ck, name), dict(given)
    first = [keywords.pop(x.name) for x in parameters(name).values() if x.kind == x.POSITIONAL_ONLY]
    if name == "einsum":
        operands = keywords.pop("operands")
        first += operands if type(operands) is list else [operands]
    return through(op, *first, **keywords) if through else op(*first, **keywords)


def written(name, given):
    """The arrays that a call returns or, if it works in place, all that it was given."""
    result = call(name, given)
    if isinstance(result, ck.Quantized):
        return [result.data, np.asarray(result.scale)]
    if result is None:
        return [x for x in given.values() if isinstance(x, np.ndarray)]
    return list(result) if isinstance(result, tuple) else [result]


def bits(name, given):
    """What a call writes, for comparing exactly."""
    return [(x.shape, x.tobytes()) for x in written(name, given)]


def with_batch(name, change):
    """The arguments, with `change` applied to the arrays whose first axis grows with the batch."""
    small, large = arguments(name), arguments(name, 4)
    return {
        key: change(x) if isinstance(x, np.ndarray) and len(x) != len(large[key]) else x
        for key, x in small.items()
    }
