"""`winograd`: a 3 by 3 kernel with 2.25 or 4 times fewer multiplications.

A 2 by 2 kernel, which is what a transposed 4 by 4 one comes to, saves a factor of 1.8 or 2.8.
`scheme.py` has the mathematics, and `driver.py` the loops.

The transforms mix all inputs of a tile, so a large one would spoil outputs that never read it, and
they round sums of integers. `guard.py` marks the tiles at risk, and those are done again directly.
"""
