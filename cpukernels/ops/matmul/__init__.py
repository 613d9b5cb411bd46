"""Matrix products. To learn how a fast one works, read these in order:

1. `gemm.py`: the five loops.
2. `pack.py`: the copies of A and B that they make.
3. `microkernel.py`: the loop of FMAs on a tile in registers.
4. `blocking.py`: the sizes of the tile and of the blocks.

`api.py` checks a call and states a `product.py`. Each algorithm in `table.py` proposes strategies
for it, and `plan.py` prices them and turns the best into the loops' parameters.
"""
