"""`vjp`, and a rule for each operator that has a gradient.

A rule runs its operator, and gives the result with a function from `dy` to the gradients by name.
Most gradients are forward kernels on other strides. The few kernels of their own lie with their
families in `ops/`: `conv/weight_gradient.py`, `attention/backward.py` and `norm/backward.py`.

Elementwise operators, reductions and fused functions are formulas. `differentiation.py` turns
each into one more, with the table in `derivatives.py`.
"""
