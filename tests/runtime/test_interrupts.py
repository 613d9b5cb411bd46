import _thread
import sys
import threading

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.shortcuts import Shortcuts
from cpukernels.jit.compiler import COMPILER_LOCK
from cpukernels.jit.interrupts import uninterrupted
from cpukernels.runtime.results import RECYCLED, new_array


def test_it_runs_elsewhere_with_the_callers_settings_and_hands_back_an_error():
    assert uninterrupted(threading.get_ident) != threading.get_ident()
    with ck.config(threads=77):
        assert uninterrupted(ck.get_num_threads) == 77
    with pytest.raises(ZeroDivisionError):
        uninterrupted(divmod, 1, 0)


def test_it_runs_here_within_the_compiler():
    with COMPILER_LOCK:
        assert uninterrupted(threading.get_ident) == threading.get_ident()


@pytest.mark.skipif(sys.platform == "win32", reason="it refuses a stack that cannot be had")
def test_it_runs_here_when_no_thread_can_start():
    size = threading.stack_size(1 << 60)
    try:
        with pytest.raises(RuntimeError):
            _thread.start_new_thread(int, ())
        assert uninterrupted(threading.get_ident) == threading.get_ident()
    finally:
        threading.stack_size(size)


def test_ctrl_c_while_an_option_is_hashed_comes_out():
    class Option:
        def __hash__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Shortcuts().runner(lambda *_: None)((None,), (Option(),), None, None, None)


def test_freeing_a_large_result_runs_no_python_that_could_swallow_ctrl_c():
    result, calls = new_array((RECYCLED.start,), np.dtype("uint8")), []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    del result
    sys.setprofile(None)
    assert "call" not in calls
