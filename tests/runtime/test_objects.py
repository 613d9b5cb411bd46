import pytest

from cpukernels.runtime import objects
from tests.support.checks import run_python


def test_the_offsets_hold_here():
    assert objects.offsets_hold()


@pytest.mark.parametrize(
    "name", ["_HEADER", "_DATA", "_RANK", "_SHAPE", "_STRIDES", "_DTYPE", "_FLAGS"]
)
def test_a_field_that_has_moved_is_noticed(name, monkeypatch):
    monkeypatch.setattr(objects, name, getattr(objects, name) - 1)
    assert not objects.offsets_hold.__wrapped__()


@pytest.mark.parametrize("name", ["_ITEMS", "_CHARACTERS"])
def test_contents_that_have_moved_are_noticed(name, monkeypatch):
    monkeypatch.setattr(objects, name, getattr(objects, name) - 8)
    assert not objects.offsets_hold.__wrapped__()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "names", ["'matmul', 'take'", pytest.param("*OPERATORS", marks=pytest.mark.thorough)]
)
def test_with_other_offsets_python_gives_the_same_results(names):
    script = f"""
        import hashlib, os, numpy as np, pytest, cpukernels as ck
        from cpukernels.runtime import objects
        from tests.support.calls import OPERATORS, arguments, bits
        if os.environ["MOVED"]:
            objects._RANK -= 1
            objects.Builtin._definition = None  # no builtin can be made
        ck.set_num_threads(2)
        cases = [(name, 3) for name in [{names}]] + [("matmul", 1500)]
        found = [bits(name, arguments(name, n)) for name, n in cases * 2]
        with pytest.raises(IndexError, match="index 7 is out of bounds"):
            ck.take(np.ones((7, 40), np.float32), np.array([0, 7, 1]), 0)
        print(hashlib.sha256(repr(found).encode()).hexdigest())
    """
    assert run_python(script, MOVED="yes") == run_python(script, MOVED="")
