"""`bitonic`: short rows, padded to a power of two, go through a sorting network in registers.

Each step of the network orders the pairs of elements whose indices differ in one bit. If that bit
tells registers apart, a step is a minimum and a maximum for each pair of registers. If it tells
lanes apart, it first trades places with a bit that tells registers apart, and stays there:

    bit 2 picks the register        bit 0 picks the register
    a: 0 1 2 3                      a: 0 4 2 6
    b: 4 5 6 7          ->          b: 1 5 3 7          now min(a, b) orders 0:1, 4:5, 2:3, 6:7

A layout lists the bit of the index that each bit of a place holds, the lanes' bits first. All of
this happens at compile time, and leaves only shuffles, minima and maxima.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.driver import Method
from cpukernels.ops.sort.keys import (
    FAR_AHEAD,
    LOSSY,
    Batch,
    Encoding,
    Order,
    Pass,
    SortWords,
    Word,
    bits_of,
    is_lossy,
    keys_of,
    load_bits,
)
from cpukernels.ops.sort.merge import merge_rows
from cpukernels.ops.sort.plan import Rows
from cpukernels.simd import (
    ALL,
    TARGET,
    Span,
    Vector,
    first,
    minimum,
    prefetch,
    select,
    shuffle,
    store,
    traced,
    view,
)
from cpukernels.simd.arithmetic import lanewise
from cpukernels.simd.compress import any_true

REGISTERS = 16  # in a network. Even where that is all there are, spills cost less than partitions
_ASCENDING = Order(flip=0, nan=0)


class Network(NamedTuple):
    """The rows that one network sorts, fixed at compile time."""

    encoding: Encoding
    size: int  # of a padded row: a power of two, and at least a vector
    full: bool  # whether the rows need no padding, and so no masks, which cost up to 8%

    @property
    def rows(self) -> int:
        # Half of the registers keep every port busy, and leave room for the permutations.
        return max(REGISTERS // 2 * self.encoding.lanes // self.size, 1)

    def is_whole(self, i: int) -> bool:
        """Whether the vector at `i` has no padding. A row is more than half of its padded size."""
        return self.full or i + self.encoding.lanes <= self.size // 2


@Pass.routine()
def sort_elements(network: Network, batch: Batch, order: Order) -> None:
    """Encode, sort and decode in registers, which takes up to a fifth less than three passes."""
    lossy = False
    for row in range(0, batch.rows, network.rows):
        lossy |= _sort_rows(network, row, batch.rows, batch.stop, batch.source, batch.target, order)
    view(batch.stats, "int64")[LOSSY] = lossy


@SortWords.routine()
def bitonic_rows(
    network: Network, rows: int, n: int, words: Matrix, _bits: int, _rank: int, _: Span
) -> None:
    """Sort words, as integers that are their own keys."""
    for row in range(0, rows, network.rows):
        _sort_rows(network, row, rows, n, words, words)


@traced
def _sort_rows(
    network: Network,
    row: int,
    rows: int,
    n: int,
    source: Matrix,
    target: Matrix,
    order: Order = _ASCENDING,
) -> Any:
    """Sort a network's worth, and return whether a key was lossy. The last row fills any gap."""
    encoding, starts = network.encoding, range(0, network.size, network.encoding.lanes)
    masks = {i: ALL if network.is_whole(i) else first(n - i, encoding.lanes) for i in starts}
    places = [(minimum(row + j, rows - 1), i) for j in range(network.rows) for i in starts]
    padded, lossy = [], first(0, encoding.lanes)
    for j, i in places:
        prefetch(at(source, j, 0) + (i * encoding.size + FAR_AHEAD), 2)
        bits = load_bits(encoding, at(source, j, 0), i, masks[i])
        keys, lossy = keys_of(encoding, bits, order), lossy | is_lossy(encoding, bits)
        padded.append(keys if masks[i] is ALL else select(masks[i], keys, encoding.key.largest))
    for (j, i), keys in zip(places, sort_vectors(padded, network.size), strict=True):
        prefetch(at(target, j, 0) + (i * encoding.size + FAR_AHEAD), 2)
        store(at(target, j, 0, encoding.bits), i, bits_of(encoding, keys, order), masks[i])
    return any_true(lossy)


@traced
def sort_vectors(unsorted: Sequence[Vector], size: int) -> tuple[Vector, ...]:
    """Sort each `size` consecutive integers in two or more vectors. All are powers of two."""
    vectors, stages = list(unsorted), size.bit_length() - 1
    lane_bits = vectors[0].lanes.bit_length() - 1
    natural = list(range(lane_bits + len(vectors).bit_length() - 1))
    # Unsorted elements can be numbered at will: the low bits, most used, go to the registers.
    layout = natural[:stages][::-1] + natural[stages:]
    steps = [(bit, bit == stage) for stage in range(stages) for bit in range(stage, -1, -1)]
    bits = [bit for bit, _ in steps] + natural[lane_bits:]
    for number, (bit, starts_a_merge) in enumerate(steps):
        held, layout = _indices(layout), _across_registers(layout, lane_bits, bits[number:])
        wanted = _indices(layout)
        if starts_a_merge:  # two sorted runs are bitonic once the second is reversed
            wanted = [i ^ ((1 << bit) - 1) if i >> bit & 1 else i for i in wanted]
        vectors, apart = _moved(vectors, held, wanted), 1 << layout.index(bit) - lane_bits
        for i in range(len(vectors)):
            if not i & apart:
                vectors[i], vectors[i + apart] = _ordered(vectors[i], vectors[i + apart])
    for bit in natural[lane_bits:]:
        held = _indices(layout)
        layout = _across_registers(layout, lane_bits, [bit, *natural[lane_bits:]])
        vectors = _moved(vectors, held, _indices(layout))
    return tuple(_moved(vectors, _indices(layout), _indices(natural)))


def _indices(layout: Sequence[int]) -> list[int]:
    """List the index of the element at each place."""
    indices = [0]
    for bit in layout:
        indices += [index | 1 << bit for index in indices]
    return indices


def _moved(vectors: Sequence[Vector], held: list[int], wanted: list[int]) -> list[Vector]:
    """Bring the elements into another order, in which each register draws on two at most."""
    lanes, place_of = vectors[0].lanes, {index: place for place, index in enumerate(held)}
    moved = []
    for start in range(0, len(wanted), lanes):
        sources = [divmod(place_of[index], lanes) for index in wanted[start : start + lanes]]
        a, b = min(sources)[0], max(sources)[0]
        picks = [lane + lanes * (register != a) for register, lane in sources]
        stays = picks == list(range(lanes))
        moved.append(vectors[a] if stays else shuffle(vectors[a], vectors[b], picks))
    return moved


def _across_registers(layout: list[int], lane_bits: int, bits: list[int]) -> list[int]:
    """Make `bits[0]` pick the register, in place of the bit that is needed last."""
    if bits[0] in layout[lane_bits:]:
        return layout
    evicted = max(layout[lane_bits:], key=lambda bit: [*bits, bit].index(bit))
    return [{bits[0]: evicted, evicted: bits[0]}.get(bit, bit) for bit in layout]


def _ordered(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    low = lanewise("smin", a, b)
    # On AVX-512 one port takes minima and maxima, but two take a three-way xor.
    return low, a ^ b ^ low if TARGET.isa == "avx512" else lanewise("smax", a, b)


def longest_row(word: Word) -> int:
    """Give the most words that a network sorts."""
    return REGISTERS * word.lanes


def network_cycles(word: Word, size: int) -> float:
    """Estimate the cycles for each of `size` words. Only AVX-512 has a 64-bit minimum."""
    stages = size.bit_length() - 1
    step = 1.5 if word.size == 4 or word.lanes == 8 else 2.5
    return stages * (stages + 1) / 2 * step / (2 * word.lanes)


def bitonic(encoding: Encoding, n: int) -> Method:
    """Propose a network for this length. Its cost does not depend on the data."""
    word = encoding.word
    size = max(1 << (n - 1).bit_length(), word.lanes)
    sort = bitonic_rows.of(Network(Encoding(word.element), size, n == size))
    fused = sort_elements.of(Network(encoding, size, n == size))
    return Method(sort, network_cycles(word, size) * size / max(n, 1), merge_rows.of(word), fused)


def fits_the_registers(p: Rows) -> str | None:
    """`bitonic` is legal if one network holds a row."""
    longest = longest_row(p.encoding.word)
    return f"a row of over {longest} does not fit the registers" if p.n > longest else None
