"""Norms and softmax: a reduction of `ops/reduce`, and then a formula applied to each element."""

from cpukernels.ops.norm.api import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
)

__all__ = [
    "batch_norm",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "rms_norm",
    "softmax",
]
