"""`cpukernels.numpy` without its least sizes, so that small tests reach the kernels."""

import types

import numpy as np

from cpukernels.numpy._namespace import names_for
from cpukernels.numpy._table import TABLE


def eager_numpy(dtypes="fdFl?"):
    """Only these dtypes have kernels, since each takes time to compile."""
    module, kept = types.ModuleType("numpy"), {*map(np.dtype, dtypes)}
    table = {k: x._replace(least=0, threads=1, dtypes=x.dtypes & kept) for k, x in TABLE.items()}
    vars(module).update(names_for(table))
    return module
