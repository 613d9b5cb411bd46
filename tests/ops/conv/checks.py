import cpukernels as ck
from tests.support.checks import check


def check_convolution(op, x, weight, bias=None, *, dtype="float32", **kwargs):
    """Run each legal algorithm, with the weight plain and packed."""
    for form in (weight, ck.pack_conv(weight, groups=kwargs.get("groups", 1))):
        check(op, x, form, bias, dtype=dtype, **kwargs)
