"""Elementwise operators, `fuse`, and the reductions that are formulas.

Each is a formula (`formula.py`) over the steps in `operations.py`. NumPy's rules type it into a
program (`program.py`), which is expanded into the body of one loop (`vector.py`).
`driver.py` runs that loop on blocks, and `fusion.py` makes a formula from a user's function.

A program with views or reductions is cut into passes (`passes.py`). Each is such a loop or a
reduction of its values (`folding.py`), and `chain.py` joins them into one launch.
"""
