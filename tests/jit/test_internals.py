import pytest
from numba.core.lowering import Lower

from cpukernels.jit.internals import check_numba


def test_a_private_name_that_numba_has_dropped_is_named(monkeypatch):
    check_numba()
    monkeypatch.delattr(Lower, "_find_singly_assigned_variable")
    with pytest.raises(ImportError, match=r"_find_singly_assigned_variable, which Numba 0\.\d+"):
        check_numba()
