"""PyTorch's table of operators, with their sample and error inputs."""

import pytest


def pytorch_entry(full_name):
    pytest.importorskip("expecttest")
    entries = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    return next(each for each in entries if each.full_name == full_name)
