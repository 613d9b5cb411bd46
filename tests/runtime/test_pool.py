import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import threadpoolctl

import cpukernels as ck
from cpukernels.jit.compiled import _SWAP_MODE
from cpukernels.jit.float_mode import DEFAULT_MODE
from cpukernels.runtime import pool
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import arguments, sequence
from cpukernels.runtime.tasks import parallel
from cpukernels.runtime.workspace import ALIGNMENT, Workspace, borrow
from cpukernels.simd import TARGET, address_of, atomic_add, atomic_load, inline, pause
from tests.support.checks import run_python


class Job(NamedTuple):
    tasks: int
    meet: int


@inline
def _count(index, workspace, job, runs, places):
    atomic_add(runs, 0, 1)
    while atomic_load(runs, 0) < job.meet:  # ends only if that many tasks run at once
        pause()
    atomic_add(runs, 1 + index, 1)
    places[index] = address_of(workspace)


@kernel
def count(team, job, runs, places):
    parallel(team, job.tasks, _count, (job, runs, places))


def launch(tasks, threads, meet=0):
    runs, places = np.zeros(1 + tasks, np.int64), np.zeros(tasks, np.int64)
    count.bind(Job(tasks, meet), ("int64", "int64"), threads, Workspace(100))(runs, places)
    return runs[1:], places


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_task_runs_once(threads):
    for tasks in (0, 1, 2, 3, 1000):
        runs, places = launch(tasks, threads)
        assert (runs == 1).all()
        assert len(set(places)) <= threads


def test_threads_run_at_once_each_with_its_own_aligned_workspace():
    _, places = launch(3, 3, meet=3)
    assert np.diff(np.sort(places)).min() >= 100
    assert not (places % ALIGNMENT).any()


def test_one_launch_wakes_workers_that_have_gone_to_sleep_since():
    run = count.bind(Job(3, 3), ("int64", "int64"), 3)
    for rest in (0, 0, 0.05, 0, 0.05, 0.001):
        time.sleep(rest)
        runs = np.zeros(4, np.int64)
        run(runs, np.zeros(3, np.int64))
        assert runs.tolist() == [3, 1, 1, 1]


def test_a_later_step_wakes_workers_that_fell_asleep_during_a_serial_one():
    runs, places = arguments(2)
    serial = count.bind(Job(1_000_000, 0), ("int64", "int64"))
    together = count.bind(Job(3, 3), ("int64", "int64"), 3)
    long = np.zeros(1_000_001, np.int64)
    run, met = (
        sequence(serial.on(long, long.copy()), together.on(runs, places)),
        np.zeros(4, np.int64),
    )
    run(met, np.zeros(3, np.int64))
    assert met.tolist() == [3, 1, 1, 1]


def test_no_wake_up_is_lost_as_workers_fall_asleep():
    run = count.bind(Job(2, 2), ("int64", "int64"), 2)
    for rest in np.random.default_rng(0).uniform(0, 1e-3, 1000):
        until, runs = time.perf_counter() + rest, np.zeros(3, np.int64)
        while time.perf_counter() < until:
            pass
        run(runs, np.zeros(2, np.int64))
        assert runs.tolist() == [2, 1, 1]


@inline
def _divide(index, workspace, job, runs, x):
    atomic_add(runs, 0, 1)
    while atomic_load(runs, 0) < job.meet:
        pause()
    x[2 * index] /= 3
    x[2 * index + 1] /= 10


@kernel
def divide(team, job, runs, x):
    parallel(team, job.tasks, _divide, (job, runs, x))


@pytest.mark.skipif(not (TARGET.is_x86 or TARGET.is_arm), reason="its modes are not known")
def test_workers_flush_and_round_as_their_caller_does():
    flushing, towards_zero = (1 << 15, 3 << 13) if TARGET.is_x86 else (1 << 24, 3 << 22)
    run, swap = divide.bind(Job(3, 3), ("int64", "float64"), 3), _SWAP_MODE.entry_point(int)
    given, outcomes = np.tile([sys.float_info.min, 1.0], (3, 1)), set()
    for mode in (DEFAULT_MODE | bits for bits in (flushing, 0, towards_zero, flushing, 0)):
        x, before = given.copy(), swap(mode)
        try:
            run(np.zeros(1, np.int64), x)
            expected = given / [3.0, 10.0]
        finally:
            after = swap(before)
        assert (x.tobytes(), after) == (expected.tobytes(), mode)
        outcomes.add(x.tobytes())
    assert len(outcomes) == 3


def test_a_launch_refuses_the_wrong_number_of_arrays():
    with pytest.raises(TypeError):
        count.bind(Job(0, 0), ("int64", "int64"))(None)


def test_callers_never_share_workspace():
    with ThreadPoolExecutor(1) as other:
        theirs, mine = other.submit(borrow, 1000).result()[0], borrow(1000)[0]
    assert not np.shares_memory(theirs, mine)


def test_many_callers_at_once():
    def caller(seed):
        a = np.random.default_rng(seed).integers(-9, 9, (150, 150)).astype(np.float32)
        with ck.config(threads=3):
            results = [ck.matmul(a, a, algo="packed") for _ in range(30)]
        return (results == a @ a).all()

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(caller, range(6)))


def test_idle_workers_use_no_cpu():
    launch(8, 4)
    used = []
    while len(used) < 50 and min(used, default=1) > 0.01:  # other libraries' workers spin too
        before = time.process_time()
        time.sleep(0.1)
        used.append(time.process_time() - before)
    assert min(used) <= 0.01


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_fork_during_use_and_exit_during_use():
    printed = run_python("""
        import os, threading, numpy as np, cpukernels as ck
        ck.set_num_threads(2)
        a = np.ones((300, 300), np.float32)
        def busy():
            while True:
                ck.matmul(a, a)
        ck.matmul(a, a)
        threading.Thread(target=busy, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                right = (ck.matmul(a, a) == 300).all() and threading.active_count() == 2
                os._exit(int(not right))
            print(os.waitpid(child, 0)[1], end="")
    """)
    assert printed == "00000"


def test_threadpoolctl_steers_the_pool():
    before = ck.get_num_threads()
    with threadpoolctl.threadpool_limits(before + 1, user_api="cpukernels"):
        assert ck.get_num_threads() == before + 1
    with threadpoolctl.threadpool_limits(1):
        assert ck.explain(ck.matmul, np.ones((500, 500)), np.ones((500, 500))).threads == 1
    assert ck.get_num_threads() == before


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.delenv("CPUKERNELS_NUM_THREADS", raising=False)
    for text, expected in (("1,4", 1), ("9999", ck.machine().cores), ("x", ck.machine().cores)):
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        assert pool._default_threads() == expected
    monkeypatch.setenv("CPUKERNELS_NUM_THREADS", " 7 ")
    assert pool._default_threads() == 7
    for text in ("0", "many", "-2", "1.5"):
        monkeypatch.setenv("CPUKERNELS_NUM_THREADS", text)
        with pytest.raises((TypeError, ValueError), match="CPUKERNELS_NUM_THREADS must be"):
            pool._default_threads()


@pytest.mark.parametrize("bad", [0, -1, 1025, 2.0, True, "2", None])
def test_a_bad_thread_count_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="from 1 to 1024"):
        ck.set_num_threads(bad)
