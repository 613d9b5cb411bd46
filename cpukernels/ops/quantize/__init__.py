"""Low precision. To learn how it works, read `formats/block.py`, a format, then `stream.py`."""

from cpukernels.formats.checkpoint import Weights, load_weights
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.saved import save_weights
from cpukernels.ops.quantize.calibrate import calibrate
from cpukernels.ops.quantize.convert import convert
from cpukernels.ops.quantize.dequantize import dequantize
from cpukernels.ops.quantize.quantize import quantize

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
