"""Low precision. To learn how it works, read `formats/block.py`, a format, then `stream.py`."""

from cpukernels.formats.checkpoint import Weights, load_weights
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.saved import save_weights
from cpukernels.ops.quantize.api import convert, dequantize, quantize
from cpukernels.ops.quantize.calibrate import calibrate

__all__ = [
    "Quantized",
    "Weights",
    "calibrate",
    "convert",
    "dequantize",
    "load_weights",
    "quantize",
    "save_weights",
]
