"""Convolution in one, two and three dimensions, and its transpose.

Start with `patch.py`, `driver.py` and `microkernel.py`, which most algorithms share.
"""

from cpukernels.ops.conv.api import conv1d, conv2d, conv3d, pack_conv
from cpukernels.ops.conv.transposed import conv_transpose2d

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose2d", "pack_conv"]
