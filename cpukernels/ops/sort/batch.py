"""What the steps of a sort hand to each other.

    source --encode--> keys --tag--> words --sort--> words --decode or untag--> target

Without tags the keys are the words, and the words lie in the target if they have its item size.
"""

from typing import NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix
from cpukernels.simd import Span

# The int64 cells of a survey, which encoding fills in.
LOW, HIGH, LOSSY, SURVEY_CELLS = range(4)


class Batch(NamedTuple):
    """The same columns of some rows, in each of their forms. All rows are contiguous."""

    rows: int
    start: int
    stop: int
    source: Matrix
    keys: Matrix
    words: Matrix
    target: Matrix
    scratch: Span  # room for a word for each column
    survey: Span


class Order(NamedTuple):
    """How elements become words."""

    flip: int  # xor-ed into each key: -1 reverses the order
    nan: int  # the key of every NaN
    tag_bits: int = 0
    sort_run: int = 0  # the address of a `sort_words` routine for any number of words


@interface
def run_step(routine: int, batch: Batch, order: Order) -> None:
    """Take a batch from one form to the next."""
