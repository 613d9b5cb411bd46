"""All the formats, by name."""

from typing import Any

from cpukernels.formats.affine import FP8_E4M3, FP8_E5M2, INT4, INT8, UINT8
from cpukernels.formats.block import Format
from cpukernels.formats.iq4 import IQ4_NL, IQ4_XS
from cpukernels.formats.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from cpukernels.formats.microscaling import MXFP4, MXFP8
from cpukernels.formats.q4 import Q4_0, Q4_1
from cpukernels.formats.q5 import Q5_0, Q5_1
from cpukernels.formats.q8_0 import Q8_0

_AFFINE = INT8, UINT8, INT4, FP8_E4M3, FP8_E5M2
_BLOCK = MXFP4, MXFP8, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS
FORMATS = {each.name: each for each in (*_AFFINE, *_BLOCK)}


def format_named(op: str, name: Any) -> Format:
    """Case is ignored, since GGUF writes "Q4_0"."""
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"{op}: format must be one of {', '.join(FORMATS)}; got {name!r}")
    return FORMATS[name.lower()]
