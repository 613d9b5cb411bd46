"""Products in wider arithmetic, and the bounds that the error analysis gives."""

import numpy as np

from tests.support.checks import eps, rounding_error


def product_and_bound(a, b, dtype, *addends):
    """The documented bound. Each step may lose eps / 2 of the size, or half a subnormal step."""
    if np.dtype(dtype).kind in "biu":
        return np.matmul(a, b, dtype=np.dtype(dtype).type), 0
    wide, summed_in = (np.longdouble, "f8") if dtype == np.float64 else (np.float64, "f4")
    a, b, *addends = (each.astype(wide) for each in (a, b, *addends))
    with np.errstate(all="ignore"):
        exact = np.matmul(a, b) + sum(addends)
        size = np.matmul(np.abs(a), np.abs(b)) + sum(map(np.abs, addends))
        steps, tiny = a.shape[-1] + len(addends), np.finfo(summed_in).smallest_subnormal
        bound = steps * (eps(summed_in) * size + tiny)
        return exact, bound + (rounding_error(exact, dtype) if dtype != np.dtype(summed_in) else 0)
