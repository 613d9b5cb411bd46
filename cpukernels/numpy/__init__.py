"""All of NumPy, with our kernels for large calls: `import cpukernels.numpy as np`.

`_table.py` lists the functions that are replaced. Every other name is NumPy's own object.
"""

import typing

if typing.TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    import importlib

    del typing  # NumPy has a submodule of that name
    importlib.import_module("cpukernels.numpy._namespace").install(globals())
    del importlib
