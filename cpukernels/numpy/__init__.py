"""All of NumPy, with our kernels for large calls: `import cpukernels.numpy as np`.

`_table.py` lists the functions that are replaced. Every other name is NumPy's own object.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    import importlib

    importlib.import_module("cpukernels.numpy._namespace").install(globals())
    del importlib, TYPE_CHECKING
