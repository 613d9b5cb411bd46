"""Which cases a run takes."""

from collections.abc import Sequence

from cpukernels.bench.cases import cases_by_family
from cpukernels.bench.measure.case import Case, dtype_of, operator_of
from cpukernels.tuning.calls import operator_named

# The short selection: each main kernel on a production shape, with some tails and strided inputs.
SHORT = (
    ("matmul float32", "1024x1024x1024"),
    ("matmul float32", "127x131x137"),
    ("matmul float32", "1x3072x768"),
    ("matmul float32", "512x512x512 TN"),
    ("matmul float64", "512x512x512"),
    ("strided inputs", "matmul 500x500, every other column"),
    ("linear, packed", "8x3072x768"),
    ("linear, packed", "128x3072x768"),
    ("GEMV, 4 to 6 bits", "q4_0 1x32768x4096, packed"),
    ("matmul int8", "1024x1024x1024"),
    ("sparse against PyTorch", "CSR at 1%"),
    ("conv 3x3", "3x3 64>64 at 56x56, batch 1, channels last"),
    ("conv, other 2-D", "7x7 3>64 at 224x224 stride 2, batch 1, channels first"),
    ("conv, depthwise", "3x3 144>144 at 56x56 groups 144, batch 1, channels last"),
    ("attention, causal", "12x512x64"),
    ("attention, decode", "32 on 8x4096x128"),
    ("attention, paged", "9 on 3x512x64"),
    ("mla_attention, decode", "16x4096, C=512, R=64"),
    ("rope", "32x512x128"),
    ("moe", "32 tokens"),
    ("softmax and norms", "softmax 8x50257"),
    ("softmax and norms", "layer_norm 128x1024"),
    ("softmax and norms", "rms_norm 128x1024"),
    ("softmax and norms", "group_norm 1x128x32x32"),
    ("sum, mean, max, argmax, cumsum", "sum 4096x4096 axis 0"),
    ("sum, mean, max, argmax, cumsum", "argmax 128x1024 axis 1"),
    ("sum, mean, max, argmax, cumsum", "cumsum 128x1024 axis 1"),
    ("activations", "gelu 128x1024"),
    ("elementwise", "exp 128x1024"),
    ("elementwise", "add 128x1024"),
    ("fuse against numpy", "tanh-GELU 128x1024"),
    ("pools", "max_pool2d 3/2 1x64x112x112 NHWC"),
    ("image filters", "greyscale uint8"),
    ("image filters", "Gaussian 7x7 uint8"),
    ("transpose, other", "128x1024 float32 (1, 0)"),
    ("sort", "1M float32, random"),
    ("topk", "50 of 32x50257"),
    ("sample", "top_p=0.9 of 50257, peaked"),
    ("take rows", "100000 of 1000x64"),
    ("sums of rows against index_add_", "scatter into 1000"),
)
_FEW = 3  # cases of an operator that the short selection lacks


def select(
    names: Sequence[str], *, everything: bool = False, dtype: str | None = None, match: str = ""
) -> list[Case]:
    """Cases of the table, for these operators or families; for all if none is named.

    A name that is both means the operator.
    """
    families = cases_by_family()
    table = [case for cases in families.values() for case in cases]
    chosen: list[Case] = []
    for name in names or [""]:
        found = [case for case in table if not name or operator_of(case) == name]
        found = found or families.get(name, [])
        if not found:
            try:
                operator_named(name)
            except ValueError as error:
                raise ValueError(f"{error}; the families are {', '.join(families)}") from None
        found = [case for case in found if dtype in (None, dtype_of(case))]
        found = [case for case in found if match.lower() in f"{case.group} {case.name}".lower()]
        if not (everything or match):
            places = {(case.group, case.name): case for case in found}
            found = [places[key] for key in SHORT if key in places] or found[:_FEW]
        chosen += found
    return list(dict.fromkeys(chosen))


def relatives(names: Sequence[str]) -> list[str]:
    """The other operators of each family that one of these operators shares its name with."""
    families = cases_by_family() if names else {}
    members = ({*map(operator_of, families.get(name, ()))} for name in names)
    shared = (each for name, each in zip(names, members, strict=True) if name in each)
    return sorted(set().union(*shared) - {*names})
