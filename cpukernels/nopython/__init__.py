"""Operators inside a user's `@njit` function, through one bridge for all of them.

    compiling     `results.py` runs the operator dry on stand-ins, to type its result
    a new call    `sites.py` takes the GIL and calls the operator; `entries.py` notes its launch
    a warm call   `table.py` finds that entry, allocates the results and runs the launch

So results, bits and exceptions are those of Python by construction. `jit/frames.py` describes all
that the user's own machine code knows of this.
"""
