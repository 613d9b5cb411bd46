"""The operators on pictures: greyscale and blurs."""

from cpukernels.ops.image.api import box_blur, gaussian_blur, greyscale

__all__ = ["box_blur", "gaussian_blur", "greyscale"]
