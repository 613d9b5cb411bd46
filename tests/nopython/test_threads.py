"""Operators inside @njit, without the GIL, on many threads, and in a later process."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit

import cpukernels as ck
from cpukernels.nopython import table
from tests.support.checks import run_python

X = np.random.default_rng(0).standard_normal((200, 40)).astype(np.float32)

pytestmark = pytest.mark.thorough


@njit(nogil=True)
def softmax(x):
    return ck.softmax(x, algo="three_pass")  # which is illegal in reproducible mode


def is_reproducible():
    try:
        softmax(X)
    except ValueError as error:
        return "reproducible" in str(error)
    return False


def test_config_holds_for_its_thread_alone(served):
    assert not is_reproducible()
    with ck.config(mode="reproducible"), ThreadPoolExecutor(1) as other:
        assert is_reproducible()
        assert not other.submit(is_reproducible).result()
        assert other.submit(contextvars.copy_context().run, is_reproducible).result()
        assert not other.submit(is_reproducible).result()
    assert not is_reproducible()
    served.clear()
    for _ in range(3):
        with ck.config(threads=1, workspace_limit=1 << 30):
            softmax(X)
    assert len(served) == 1


def test_config_holds_for_its_task_alone():
    async def task(mode):
        seen = []
        with ck.config(mode=mode):
            for _ in range(3):
                await asyncio.sleep(0)
                seen += is_reproducible(), is_reproducible()
        return seen

    async def both():
        return await asyncio.gather(task("reproducible"), task("fast"))

    assert asyncio.run(both()) == [[True] * 6, [False] * 6]


def test_a_warm_call_runs_while_another_thread_holds_the_gil():
    @njit(nogil=True)
    def work(x, flags):
        flags[2] = 1
        while not flags[0]:
            ck.sum(x[:1], axis=1)  # a call, so that the flag is read again
        flags[1] = ck.sum(x, axis=1).size

    @njit
    def hold(x, flags):
        flags[0] = 1
        for _ in range(30_000_000):
            ck.sum(x[:1], axis=1)
            if flags[1]:
                return True
        return False

    work(X, np.ones(3, int)), hold(X, np.ones(3, int))
    worker = threading.Thread(target=work, args=(X, flags := np.zeros(3, int)))
    worker.start()
    while not flags[2]:
        worker.join(0.001)
    assert hold(X, flags)
    worker.join()


def test_threads_share_a_table_that_is_replaced_under_them(monkeypatch):
    monkeypatch.setattr(table, "MOST_ENTRIES", 8)

    @njit(nogil=True)
    def run(x, expected, seed):
        np.random.seed(seed)
        for _ in range(300):
            n = np.random.randint(1, 40)
            for _ in range(20):
                if not np.array_equal(ck.sum(x[:n], axis=1), expected[n, :n]):
                    return False
        return True

    expected = np.array([np.resize(ck.sum(X[:n], axis=1), 40) for n in range(40)])
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda seed: run(X, expected, seed), range(4)))


# Each has a process of its own, since Numba's OpenMP layer does not survive a later fork.
def test_prange():
    script = """
        import sys
        import numpy as np, pytest, cpukernels as ck
        from numba import njit, prange

        @njit(parallel=True)
        def rows(x, axes):
            out = np.empty_like(x)
            for i in prange(len(x)):
                ck.softmax(x[i], axes[i], out=out[i], algo="three_pass")
            return out

        x, axes = np.random.default_rng(0).random((8, 200, 40), np.float32), np.ones(8, int)
        expected = np.stack([ck.softmax(each, algo="three_pass") for each in x])
        assert all(np.array_equal(rows(x, axes), expected) for _ in range(3))
        for i in (0, 7):  # the caller's share, and a worker's
            with pytest.raises(np.exceptions.AxisError, match="softmax: axis 2"):
                rows(x, axes + (np.arange(8) == i))
        with ck.profile() as profile:
            rows(x, axes)
        assert len(profile.calls) == 8

        helper = njit(lambda x, axis: ck.softmax(x, axis)[0, 0], inline="always")

        @njit(parallel=True)
        def through_a_helper(x, axes):
            for i in prange(len(x)):
                x[i, 0, 0] = helper(x[i], axes[i])

        sys.unraisablehook = lambda report: print(report.exc_value)
        try:
            through_a_helper(x, axes + (np.arange(8) == 7))
        except SystemError as error:  # the calling thread may have taken that share
            print(error.__cause__)
    """
    assert run_python(script, NUMBA_NUM_THREADS=2).startswith("softmax: axis 2 is out of bounds")


@pytest.mark.thorough
def test_cached_code_runs_in_a_later_process_on_the_pool(tmp_path):
    (tmp_path / "model.py").write_text(
        "import numba, cpukernels as ck\n"
        "halved = ck.fuse(lambda x: x * 0.5)\n"
        "@numba.njit(cache=True, nogil=True)\n"
        "def model(x, weight):\n"
        "    return halved(ck.linear(x, weight))\n"
        "@numba.njit(cache=True, parallel=True)\n"
        "def sums(x, axis):\n"
        "    for i in numba.prange(len(x)):\n"
        "        x[i, 0] = ck.sum(x[i], axis)\n"
    )
    script = f"""
        import sys, threading
        sys.path.insert(0, {str(tmp_path)!r})
        import cpukernels as ck, numpy as np, pytest
        from model import model, sums
        x = np.random.default_rng(0).random((512, 512), np.float32)
        results = [model(x, weight := ck.pack_linear(x)) for _ in range(2)]
        assert any(each.name == "cpukernels-1" for each in threading.enumerate())
        assert all(np.array_equal(y, ck.linear(x, weight) * 0.5) for y in results)
        with pytest.raises(np.exceptions.AxisError):
            sums(x, 1)
        print(len(model.stats.cache_hits), len(sums.stats.cache_hits))
    """
    assert [run_python(script, CPUKERNELS_NUM_THREADS=2) for _ in range(2)] == ["0 0", "1 1"]
