import os
import signal

import pytest

from tests.support.checks import run_python

pytestmark = pytest.mark.thorough
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")

POOLS = """
    import multiprocessing, os, threading, cpukernels as ck
    from cpukernels.dispatch.family import forget_plans
    from tests.support.calls import OPERATORS, arguments, bits

    def cases():
        large = [(name, arguments(name, 1500)) for name in ("matmul", "conv2d", "softmax", "sort")]
        return [(name, arguments(name)) for name in OPERATORS] + large

    def agrees():
        with multiprocessing.get_context(os.environ["METHOD"]).Pool(2) as pool:
            return pool.starmap_async(bits, cases()).get(timeout=300) == expected

    def keep_busy():
        while not done.is_set():
            for (name, given), right in zip(cases(), expected):
                forget_plans(name)
                same.add(bits(name, given) == right)

    expected, done, same = [bits(*case) for case in cases()], threading.Event(), set()
    callers = [threading.Thread(target=keep_busy, daemon=True) for _ in range(2)]
    for caller in callers:
        caller.start()
    during = agrees()
    done.set()
    for caller in callers:
        caller.join()
    print(during, agrees(), same)
"""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_pools_started_during_and_after_use(method):
    assert run_python(POOLS, METHOD=method, CPUKERNELS_NUM_THREADS=2) == "True True {True}"


NEGATE = """
    import multiprocessing, os, pathlib, signal, sys, threading, numpy as np, cpukernels as ck
    from cpukernels.jit.compiled import compile_listeners
    compiled, context = [], multiprocessing.get_context("fork")
    compile_listeners.append(compiled.append)

    def negate():
        assert ck.negative(np.float32([1, -2])).tolist() == [-1, 2]

    def exit_codes(function, count=1):
        children = [context.Process(target=function, daemon=True) for _ in range(count)]
        for child in children:
            child.start()
        for child in children:
            child.join(300)
        return {child.exitcode for child in children}

    def die_in_the_next_write():
        def write_half(path, content):
            with open(path, "wb") as file:
                file.write(content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        pathlib.Path.write_bytes = write_half
"""


@needs_fork
def test_eight_processes_compile_into_one_cold_cache(tmp_path):
    script = """
    start = context.Barrier(8)
    print(exit_codes(lambda: (start.wait(), negate()), 8))
    negate()
    print(compiled)
    """
    assert run_python(NEGATE + script, CPUKERNELS_CACHE_DIR=tmp_path).split() == ["{0}", "[]"]
    assert not list(tmp_path.glob("kernels/.*"))


@needs_fork
def test_fork_while_another_thread_compiles(tmp_path):
    script = """
    compiling = threading.Event()
    compile_listeners.append(lambda name: compiling.set())
    threading.Thread(target=negate).start()
    compiling.wait()
    print(exit_codes(negate))
    """
    assert run_python(NEGATE + script, CPUKERNELS_CACHE_DIR=tmp_path) == "{0}"


@needs_fork
def test_a_process_killed_while_it_writes_the_cache(tmp_path):
    script = """
    print(*exit_codes(lambda: (die_in_the_next_write(), negate())), *exit_codes(negate))
    negate()
    print(compiled)
    """
    printed = run_python(NEGATE + script, CPUKERNELS_CACHE_DIR=tmp_path)
    assert printed.split() == [str(-signal.SIGKILL), "0", "[]"]


@needs_fork
def test_a_process_killed_while_it_replaces_a_tuning(tmp_path):
    script = """
    from cpukernels.dispatch.explaining import plan_and_key
    from cpukernels.dispatch.layouts import default_layout
    from cpukernels.dispatch.tunings import Tuning, store
    a = np.ones((40, 40), np.float32)

    def keep(algo):
        key = plan_and_key("tune", ck.matmul, (a, a), {})[1]
        store().keep(key, Tuning(algo, default_layout()), {})

    def show():
        print(ck.explain(ck.matmul, a, a).algo, flush=True)

    exit_codes(lambda: keep("naive"))
    print(*exit_codes(lambda: (die_in_the_next_write(), keep("blocked"))), flush=True)
    exit_codes(show)
    exit_codes(lambda: keep("blocked"))
    show()
    """
    printed = run_python(NEGATE + script, CPUKERNELS_TUNING_DIR=tmp_path)
    assert printed.split() == [str(-signal.SIGKILL), "naive", "blocked"]
