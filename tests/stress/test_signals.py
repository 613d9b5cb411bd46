"""Signals at seeded random times. Each trial is a forked child that has not yet run an operator."""

import os

import pytest

from tests.support.checks import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")

TRIALS = """
    import faulthandler, gc, os, random, signal, sys, tempfile, threading, time, traceback
    import numpy as np, cpukernels as ck

    ck.set_num_threads(3)
    a = np.random.default_rng(0).integers(-9, 9, (300, 300)).astype(np.float32)
    product, swallowed = a @ a, []
    sys.unraisablehook = swallowed.append

    def multiply():
        assert ck.explain(ck.matmul, a, a, algo="packed").threads == 3
        for _ in range(3):
            assert (ck.matmul(a, a, algo="packed") == product).all()

    def negate():
        assert (ck.negative(a[0]) == -a[0]).all()

    def interrupted(work, delay):
        error, raised = random.choice([KeyboardInterrupt, TimeoutError, RuntimeError])(), []
        def handler(*_):
            raised.append(error)
            raise error
        signal.signal(signal.SIGALRM, handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            work()
            while not raised:
                time.sleep(0.001)
        except BaseException as caught:
            assert caught is error
        else:
            raise AssertionError(f"{error!r} was swallowed")

    def reentered(work, delay):
        calls = []
        signal.signal(signal.SIGALRM, lambda *_: calls.append(work()))
        signal.setitimer(signal.ITIMER_REAL, delay)
        work()
        while not calls:
            time.sleep(0.001)

    def in_a_child(disturb, work, delay, cold):
        with tempfile.TemporaryDirectory() as folder:
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            try:
                faulthandler.dump_traceback_later(300, exit=True)
                random.seed(delay)
                if cold:
                    os.environ["CPUKERNELS_CACHE_DIR"] = folder
                disturb(work, delay)
                work()
                gc.collect()
                names = [thread.name for thread in threading.enumerate()]
                assert len(set(names)) == len(names) and not swallowed, (names, swallowed)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

    def trials(disturb, work, count, cold=False):
        for _ in range(1 if cold else 2):
            start = time.perf_counter()
            assert not in_a_child(lambda *_: None, work, 0, cold)
        span, times = time.perf_counter() - start, random.Random(0)
        delays = [span * times.uniform(0.001, 1) for _ in range(count)]
        assert not [delay for delay in delays if in_a_child(disturb, work, delay, cold)]
"""


@pytest.mark.thorough
@pytest.mark.parametrize("disturb", ["interrupted", "reentered"])
@pytest.mark.parametrize("count", [15, pytest.param(60, marks=pytest.mark.thorough)])
def test_a_signal_while_planning_loading_or_starting_workers(disturb, count):
    run_python(TRIALS + f"    trials({disturb}, multiply, {count})")


@pytest.mark.lengthy
@pytest.mark.thorough
@pytest.mark.parametrize("disturb", ["interrupted", "reentered"])
def test_a_signal_while_compiling(disturb):
    run_python(TRIALS + f"    trials({disturb}, negate, 8, cold=True)")


@pytest.mark.thorough
def test_the_thread_that_takes_signals_never_enters_llvm(tmp_path):
    """Not even in a finaliser, where an exception would leave llvmlite's lock taken."""
    script = """
    files = set()
    gc.collect()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    negate()
    gc.collect()
    sys.setprofile(None)
    print(any("cpukernels" in x for x in files), [x for x in files if "llvmlite/binding" in x])
    """
    for _compiling_then_loading in range(2):
        assert run_python(TRIALS + script, CPUKERNELS_CACHE_DIR=tmp_path) == "True []"


def test_exit_after_ctrl_c_lets_the_compiler_finish(tmp_path):
    script = """
    from cpukernels.jit.compiler import MachineCode
    real = MachineCode.compile
    def interrupting(*arguments):
        MachineCode.compile = real
        os.kill(os.getpid(), signal.SIGINT)
        return real(*arguments)
    MachineCode.compile = interrupting
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        negate()
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert run_python(TRIALS + script, CPUKERNELS_CACHE_DIR=tmp_path) == "interrupted"
    assert len(list(tmp_path.glob("kernels/[!._]*"))) == 1
