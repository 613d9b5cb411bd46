"""`mode="reproducible"`, on sums long enough to be cut into blocks."""

import hashlib

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.memory import ARRANGEMENTS
from cpukernels.testing.strategies import random_values
from tests.support.checks import run_python

pytestmark = pytest.mark.thorough

BATCH = 70
LAYOUT = """
version = 1
[matmul]
mc = 24
kc = 56
nc = 64
[conv]
mc = 16
kc = 8
[attention]
query_block = 16
key_block = 32
"""


def _values(*shape):
    return random_values(shape, "float32", len(shape))


# The shapes of one item of the batch, and a function of the batched arrays.
CASES = {
    "matmul": ([(1100,)], lambda x: ck.matmul(x, _values(1100, 75))),
    "linear": (
        [(1100,)],
        lambda x: ck.linear(x, _values(75, 1100), _values(75), activation="gelu"),
    ),
    "conv2d": ([(40, 9, 11)], lambda x: ck.conv2d(x, _values(20, 40, 3, 3), padding=1)),
    "attention": (
        [(4, 5, 24), (2, 300, 24), (2, 300, 20)],
        lambda q, k, v: ck.attention(q, k, v, causal=True),
    ),
    "group_norm": ([(6, 700)], lambda x: ck.group_norm(x, 2)),
    **{
        op.__name__: ([(5003,)], lambda x, op=op: op(x, axis=-1))
        for op in (
            *(ck.layer_norm, ck.rms_norm, ck.softmax, ck.log_softmax, ck.logsumexp),
            *(ck.sum, ck.mean, ck.var, ck.cumsum),
        )
    },
}


def result(name, change=np.asarray, **settings):
    shapes, function = CASES[name]
    with ck.config(mode="reproducible", **settings):
        return function(*(change(_values(BATCH, *shape)) for shape in shapes))


def digests():
    return " ".join(f"{x}:{hashlib.sha256(result(x).tobytes()).hexdigest()[:16]}" for x in CASES)


@pytest.mark.parametrize("name", CASES)
def test_bits_depend_on_neither_batch_threads_strides_nor_layout(name, tmp_path):
    expected = result(name, threads=1)
    assert np.isfinite(expected).all()
    for rows in (slice(69, 70), slice(3, 8), slice(10, 43)):
        assert result(name, lambda x, rows=rows: x[rows]).tobytes() == expected[rows].tobytes()
    for threads in (2, 5):
        assert result(name, threads=threads).tobytes() == expected.tobytes()
    for how in ("Fortran, before a guard page", "strided", "unaligned"):
        assert result(name, ARRANGEMENTS[how]).tobytes() == expected.tobytes(), how
    (tmp_path / "small.toml").write_text(LAYOUT)
    assert result(name, layout=tmp_path / "small.toml").tobytes() == expected.tobytes()


@pytest.mark.skipif(ck.machine().isa != "avx512", reason="needs a CPU with two vector widths")
def test_avx2_gives_the_bits_of_avx512():
    printed = run_python(
        """
        from tests.stress.test_reproducible import ck, digests
        print(ck.machine().isa, digests())
        """,
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma,+f16c,+bmi2",
    )
    assert printed.split() == ["avx2", *digests().split()]
