"""Norms and softmax: a reduction of `ops/reduce`, and then a formula applied to each element."""
