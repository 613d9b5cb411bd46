"""Arrays with special memory. The arrangements are in `cpukernels.testing.memory`."""

import numpy as np


def read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


def sparse_file(path, shape, dtype):
    """Zeros that take no room until they are written, for offsets past 2**31."""
    return np.memmap(path, dtype, "w+", shape=shape)
