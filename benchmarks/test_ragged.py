"""Shapes that change from call to call, and calls on a few elements."""

import time
from functools import partial

import numpy as np
import pytest
import scipy.sparse

import cpukernels as ck
from cpukernels.bench import ragged
from cpukernels.bench.measure.case import OURS
from cpukernels.dispatch.family import forget_plans
from cpukernels.ops.matmul.plan import _memory
from cpukernels.tuning.calls import operator_names, random_array
from cpukernels.tuning.examples import example_calls

X = random_array((ragged.MOST_ROWS, ragged.WIDTH), "float32")
BATCHES = [n for n in ragged.ROWS if n <= 200]


@pytest.mark.parametrize("case", [*ragged.cases()], ids=lambda case: f"{case.group} {case.name}")
def test_ragged(compare, case):
    compare(case)


@pytest.fixture
def novelty(note, threads, plans):
    """Notes what each call takes more the first time than the third, from no plans at all.

    The median is over the last half of the calls. The mean includes all planning in Python.
    """

    def measure(name, op, calls):
        extra = []
        with ck.config(threads=threads):
            for call in calls:  # so that nothing is left to compile
                call()
            forget_plans(op), _memory.cache_clear(), plans.clear()
            for call in calls:
                times = [time.perf_counter()]
                for _ in range(3):
                    call()
                    times.append(time.perf_counter())
                extra.append(1e6 * (times[1] - times[0] - (times[3] - times[2])))
        usual, mean = np.median(extra[len(extra) // 2 :]), np.mean(extra)
        added = f"{usual:.1f} us, {mean:.0f} in the mean, and {extra[0]:,.0f} at first"
        note(f"{name}, threads={threads}: adds {added}; {len(plans)} of {len(calls)} are planned")

    return measure


@pytest.mark.parametrize("op", ragged.operators(with_torch=False))
def test_new_rows(novelty, op):
    call = ragged.operators(with_torch=False)[op][OURS]
    family = call.__name__ if op == "fuse" else op.split()[0]
    novelty(f"new rows of {op}", family, [partial(call, X[:n]) for n in ragged.ROWS])


@pytest.mark.parametrize("op", operator_names())
def test_a_new_batch_of_any_operator(novelty, op):
    calls = (next(example_calls(op, "float32", n, 40)) for n in BATCHES)
    novelty(f"a new batch of {op}", op, [partial(f, *args, **kwargs) for f, args, kwargs in calls])


@pytest.mark.parametrize("op", ["conv1d", "conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("stride", [1, 2])
def test_new_pixels(novelty, op, stride):
    """A signal of up to 1,000 samples, or an image of 33 to 64 pixels each way."""
    rank = 1 if op == "conv1d" else 2
    weight = ck.pack_conv(random_array((16, 16, *[3] * rank), "float32"))
    x = random_array((1, 16, 1000) if rank == 1 else (1, 16, 64, 64), "float32")
    parts = (
        x[..., :n] if rank == 1 else x[..., : 33 + n // 32, : 33 + n % 32] for n in ragged.ROWS
    )
    calls = [partial(getattr(ck, op), each, weight, stride=stride, padding=1) for each in parts]
    novelty(f"new pixels of {op}, stride {stride}", op, calls[: 1000 // rank])


def test_a_new_sparse_matrix(novelty):
    a = scipy.sparse.random_array((200, len(X)), density=0.01, format="csr", dtype="f4", rng=0)
    novelty("a new sparse matrix", "matmul", [partial(ck.matmul, a[:n], X) for n in BATCHES])


def test_new_rows_in_a_profile(novelty):
    with ck.profile():
        novelty("new rows in a profile", "softmax", [partial(ck.softmax, X[:n]) for n in BATCHES])


FLOATS = {
    "sample": ("temperature", X[0]),
    "rms_norm": ("eps", X[:4]),
    "attention": ("scale", *[X[None, :4]] * 3),
}


@pytest.mark.parametrize("op", FLOATS)
def test_a_new_float(novelty, op):
    name, *arrays = FLOATS[op]
    calls = [partial(getattr(ck, op), *arrays, **{name: n / 1000}) for n in ragged.ROWS]
    novelty(f"a new {name} of {op}", op, calls)
