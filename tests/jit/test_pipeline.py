import numpy as np
import pytest
from numba import njit
from numba.core import compiler
from numba.core.errors import TypingError

from cpukernels.jit.compiled import Native
from cpukernels.simd import inline
from tests.support.checks import run_python


def compiled(function):
    """A local function is never kept on disk."""
    return Native(function, holds_gil=True).entry_point(int, int)


@inline
def scaled(x, factor=None):
    return x if factor is None else x * factor


def test_plain_loops_and_tuples_need_only_the_short_way(monkeypatch):
    def function(a, b):
        pair, total = (a, 0.5), 0
        for i in range(b):
            a, b = b, a  # each is the other's last value
            if i & 1:
                late = scaled(a, 3)
            while total % 7 != 3 and -i < 0:
                total += 1
            total += scaled(b) + pair[0]
        return total + (late if pair[0] > 100 else 0) + pair[1]

    monkeypatch.setattr(compiler, "compile_extra", None)
    run = compiled(function)
    monkeypatch.setitem(globals(), "scaled", scaled.function)
    for arguments in ((1, 0), (4, 1), (5, 9), (101, 6)):
        assert run(*arguments) == function(*arguments)


def test_numba_s_whole_pipeline_does_the_rest():
    def function(a, b):
        def half(x):
            return x / 2

        return np.floor(half(a)) + b

    assert compiled(function)(7, 1) == 4.0


def test_a_mistake_gets_numba_s_error():
    with pytest.raises(TypingError, match="Unknown attribute 'size'"):
        compiled(lambda a, b: a.size)


def test_an_njit_function_may_call_a_helper():
    assert njit(lambda x: scaled(x, 3) + scaled(x))(2) == 8


def test_numba_is_whole_after_a_kernel_has_used_only_its_scalars():
    script = """
        import sys, numba, numpy as np
        from cpukernels.jit.compiled import Native
        print(Native(lambda a: a + 1, holds_gil=True).entry_point(int)(1))
        print("numba.np.linalg" in sys.modules)
        print(numba.njit(lambda n: np.arange(n).max())(4))
    """
    assert run_python(script).split() == ["2", "False", "3"]
