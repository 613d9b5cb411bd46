"""The backend of `torch.compile(model, backend="cpukernels")`, and `explain`.

PyTorch traces the model into a graph of ATen operators that changes nothing in place. Then
`compiling.py` runs these:

    frozen.py     what depends only on frozen weights is set apart, to be computed once
    rewrites.py   products take in their neighbours, and a few idioms become one operator
    layers.py     the other layers that we have are looked up in a table
    training.py   so are the gradients, and the layers that save something for them
    formulas.py   chains of elementwise operations and reductions become fused functions
    memory.py     a step of training saves less, and takes less workspace
    executor.py   the graph becomes a function, with our steps on arrays and the rest on tensors

Only public operators and their gradients are called.
"""

from cpukernels.torch.compiling import backend
from cpukernels.torch.explaining import Explanation, explain

__all__ = ["Explanation", "backend", "explain"]
