"""`bitonic`: short rows, padded to a power of two, sorted a block of registers at a time.

Elements become keys as they are loaded and elements again as they are stored, so that a sort is
one pass in which memory and the network work at the same time.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.batch import LOSSY, Batch, Order, run_step
from cpukernels.ops.sort.keys import AHEAD, Coding, bits_of, is_lossy, keys_of, load_bits
from cpukernels.ops.sort.network import REGISTERS, network_cycles, sort_vectors
from cpukernels.ops.sort.words import Method, Word, sort_words
from cpukernels.simd import ALL, Span, first, minimum, prefetch, select, store, traced, view
from cpukernels.simd.compress import any_true


class Block(NamedTuple):
    """A block's shape, fixed at compile time."""

    coding: Coding
    size: int  # of a padded row: a power of two, and at least a vector
    full: bool  # whether the rows need no padding

    @property
    def rows(self) -> int:
        # Half of the registers keep every port busy, and leave room for the permutations.
        return max(REGISTERS // 2 * self.coding.lanes // self.size, 1)

    def is_whole(self, i: int) -> bool:
        """Whether the vector at `i` has no padding. A row is more than half of its padded size."""
        return self.full or i + self.coding.lanes <= self.size // 2


@traced
def _sort_block(
    block: Block, row: int, rows: int, n: int, source: Matrix, target: Matrix, order: Order
) -> Any:
    """Return whether a key was lossy. The last row stands in for those that are missing."""
    coding, starts = block.coding, range(0, block.size, block.coding.lanes)
    masks = {i: ALL if block.is_whole(i) else first(n - i, coding.lanes) for i in starts}
    places = [(minimum(row + j, rows - 1), i) for j in range(block.rows) for i in starts]
    padded, lossy = [], first(0, coding.lanes)
    for j, i in places:
        prefetch(at(source, j, 0) + (i * coding.size + AHEAD), 2)
        bits = load_bits(coding, at(source, j, 0), i, masks[i])
        keys, lossy = keys_of(coding, bits, order), lossy | is_lossy(coding, bits)
        padded.append(keys if masks[i] is ALL else select(masks[i], keys, coding.key.largest))
    for (j, i), keys in zip(places, sort_vectors(padded, block.size), strict=True):
        prefetch(at(target, j, 0) + (i * coding.size + AHEAD), 2)
        store(at(target, j, 0, coding.bits), i, bits_of(coding, keys, order), masks[i])
    return any_true(lossy)


@run_step.routine()
def sort_elements(block: Block, batch: Batch, order: Order) -> None:
    """All the way from the source to the target."""
    lossy = False
    for row in range(0, batch.rows, block.rows):
        lossy |= _sort_block(block, row, batch.rows, batch.stop, batch.source, batch.target, order)
    view(batch.survey, "int64")[LOSSY] = lossy


@sort_words.routine()
def sort_blocks(block: Block, rows: int, n: int, words: Matrix, _bits: int, _: Span) -> None:
    """Words are integers that are their own keys."""
    for row in range(0, rows, block.rows):
        _sort_block(block, row, rows, n, words, words, Order(0, 0, 0, 0))


def bitonic(word: Word, n: int, key_bits: int) -> Method:
    """The cost does not depend on the data."""
    size = max(1 << (n - 1).bit_length(), word.lanes)
    return Method(
        lambda: sort_blocks.address(Block(Coding(word.element), size, n == size)),
        network_cycles(word, size) * size / max(n, 1),
        lambda element: sort_elements.address(Block(Coding(element), size, n == size)),
    )
