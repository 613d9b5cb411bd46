"""Arrays of random bits, and a check that compares bits: `check` compares numbers."""

import math
from functools import partial

import numpy as np

from tests.support.checks import legal_algorithms, repeated


def random_bits(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(raw, dtype).reshape(shape).copy()


def check_bits(op, *args, expected, arrange_out=None):
    """Run each legal algorithm, also into an `out` so arranged, and return their names."""

    def into_out(algo):
        out = arrange_out(blank)
        assert op(*args, out=out, algo=algo) is out
        return out

    expected = expected.astype(expected.dtype.newbyteorder("="))
    algos = legal_algorithms(op, *args)
    for algo in algos:
        result = repeated(partial(op, *args, algo=algo))
        assert type(result) is np.ndarray
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), algo
        assert result.flags.c_contiguous
        assert result.tobytes() == expected.tobytes(), algo
    if arrange_out:
        blank = random_bits(expected.shape, expected.dtype, seed=99)
        for algo in legal_algorithms(op, *args, out=arrange_out(blank)):
            out = repeated(partial(into_out, algo))
            assert out.astype(expected.dtype).tobytes() == expected.tobytes(), algo
    return algos
