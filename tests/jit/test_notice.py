import io
import logging
import sys
import time

import pytest

from cpukernels.jit import notice
from tests.support.checks import run_python

TEXT = "compiling gemm for its first use"


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def compile_until(monkeypatch):
    """Stands for a compilation that lasts until a condition holds."""
    monkeypatch.setattr(notice, "_last_ended", -1e9)
    monkeypatch.setattr(notice, "_PATIENCE", 0.5)

    def compile_until(condition):
        deadline = time.monotonic() + 30
        with notice.announcing("gemm"):
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.01)

    return compile_until


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_long_wait_shows_one_line_and_erases_it(kind, compile_until, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := kind())
    compile_until(screen.getvalue)
    line = f"cpukernels: {TEXT}"
    assert screen.getvalue() == f"\r{line}\r{' ' * len(line)}\r"


@pytest.mark.parametrize("stream", [io.StringIO(), None])
def test_elsewhere_it_is_logged(stream, compile_until, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", stream)
    caplog.set_level(logging.INFO, "cpukernels")
    compile_until(lambda: caplog.records)
    assert caplog.record_tuples == [("cpukernels", logging.INFO, TEXT)]
    assert stream is None or not stream.getvalue()


def test_a_short_wait_shows_nothing(compile_until, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(notice, "_PATIENCE", 60)
    end = time.monotonic() + 0.1
    compile_until(lambda: time.monotonic() > end)
    assert not screen.getvalue()


def test_short_compilations_in_a_row_are_one_wait(compile_until, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    for _ in range(100):
        compile_until(iter([False] * 5 + [True]).__next__)
        if screen.getvalue():
            break
    assert TEXT in screen.getvalue()


@pytest.mark.thorough
def test_a_real_compilation_is_announced_unless_someone_listens(tmp_path):
    script = """
        import logging, sys, numpy as np, cpukernels as ck
        from cpukernels.jit import compiled, notice
        logging.basicConfig(stream=sys.stdout, level=logging.INFO)
        notice._PATIENCE = 0.01
        ck.negative(np.ones(9, np.float32))
        print("listening")
        compiled.compile_listeners.append(len)
        ck.negative(np.ones(9))
    """
    lines = run_python(script, CPUKERNELS_CACHE_DIR=tmp_path).splitlines()
    assert lines[0].startswith("INFO:cpukernels:compiling ")
    assert lines[-1] == "listening"
