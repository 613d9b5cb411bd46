"""The backend of `torch.compile(model, backend="cpukernels")`, and `explain`.

PyTorch traces the model into a graph of ATen operators that changes nothing in place. Then:

    rewrites.py   products take in their neighbours, and a few idioms become one operator
    formulas.py   chains of elementwise operations and reductions become fused functions
    layers.py     the other operators that we have are looked up in a table
    executor.py   the graph becomes a function, with our steps on arrays and the rest on tensors

Only public operators are called.
"""

from cpukernels.torch.backend import backend
from cpukernels.torch.explaining import Explanation, explain

__all__ = ["Explanation", "backend", "explain"]
