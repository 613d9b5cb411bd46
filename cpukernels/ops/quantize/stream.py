"""The one kernel behind `convert`, `quantize` and `dequantize`.

    source --decode--> float32 --rescale--> float32 --encode--> target

It takes a chunk at a time, so the floats stay in L1. Each stage is a routine, or is left out, so
a dozen types and formats cost two routines each, and not one kernel for every pair.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.affine import Grid
from cpukernels.formats.table import FORMATS
from cpukernels.ops.quantize.codecs import (
    BlockRun,
    Elements,
    decode,
    decode_blocks,
    decode_elements,
    encode,
    encode_blocks,
    encode_elements,
)
from cpukernels.ops.quantize.scaling import Cells, Scaling, Step, cells_of, rescale, rescale_runs
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, minimum, native_lanes

_CHUNK = 4096  # values: a block of 256 for each of 16 lanes
_TASK = 8 * _CHUNK
_WORKSPACE = Workspace(4 * _CHUNK)


class Recoding(NamedTuple):
    """A call of any of the three. `source` and `target` name an element type or a block format."""

    results: tuple[Result, ...]
    values: int
    source: str
    target: str
    wrap: Callable[[Launch], Launch]  # from the kernel's arguments to the operator's
    low: float = -math.inf
    high: float = math.inf
    grid: Grid | None = None  # if there is an affine step
    to_codes: bool = False
    has_zero_point: bool = False
    exotic: bool = False

    @property
    def flops(self) -> int:
        return self.values * (1 + self.has_zero_point) if self.grid else 0

    @property
    def bytes(self) -> int:
        return _nbytes(self.source, self.values) + _nbytes(self.target, self.values)


def _is_block_format(name: str) -> bool:
    return name in FORMATS and not FORMATS[name].affine


def _nbytes(name: str, count: int) -> int:
    if _is_block_format(name):
        return count // FORMATS[name].size * FORMATS[name].nbytes
    return count * dtype_named(name).itemsize


class _Stream(NamedTuple):
    values: int
    source_bytes: int  # of a chunk
    target_bytes: int
    decode: int  # the addresses of the routines; 0 for a stage that is left out
    rescale: int
    encode: int
    low: float
    high: float
    cells: Cells


@inline
def _task(index: int, buffer: Span, s: _Stream, source: Span, target: Span, by: Scaling) -> None:
    for start in range(index * _TASK, minimum((index + 1) * _TASK, s.values), _CHUNK):
        count, chunk = minimum(s.values - start, _CHUNK), start // _CHUNK
        floats, end = source + chunk * s.source_bytes, target + chunk * s.target_bytes
        if s.decode:
            decoded = buffer if s.rescale or s.encode else end
            decode(s.decode, count, floats, decoded)
            floats = decoded
        if s.rescale:
            rescale(s.rescale, start, count, floats, buffer if s.encode else end, by)
            floats = buffer
        if s.encode:
            encode(s.encode, count, floats, end, s.low, s.high, by.status)


@kernel
def recode(
    team: Team, s: _Stream, source: Span, target: Span, scale: Span, zero_point: Span, status: Span
) -> None:
    """Both arrays are contiguous."""
    scaling = Scaling(s.cells, scale, zero_point, status)
    parallel(team, (s.values + _TASK - 1) // _TASK, _task, (s, source, target, scaling))


def _stages(p: Recoding, lanes: int) -> tuple[int, int, int]:
    decoder = scaler = encoder = 0
    if _is_block_format(p.source):
        decoder = decode_blocks.address(BlockRun(FORMATS[p.source], lanes))
    elif p.source != "float32":
        rounds_again = p.grid is None and p.target != "float32" and p.target not in FORMATS
        final = not (rounds_again and p.source in ("float64", "bfloat16"))
        decoder = decode_elements.address(Elements(p.source, lanes, final))
    if p.grid:
        rounds = p.to_codes and "int" in p.target
        scaler = rescale_runs.address(Step(p.to_codes, rounds, p.has_zero_point, lanes))
    if _is_block_format(p.target):
        encoder = encode_blocks.address(FORMATS[p.target])
    elif p.target != "float32" or p.high < math.inf or not (decoder or scaler):
        encoder = encode_elements.address(Elements(p.target, lanes))
    return decoder, scaler, encoder


def _schedule(lanes: int, p: Recoding, _: Settings) -> Schedule:
    def bind(threads: int) -> Launch:
        if not p.values:
            return p.wrap(lambda *arrays: None)
        sizes = p.values, _nbytes(p.source, _CHUNK), _nbytes(p.target, _CHUNK)
        cells = cells_of(p.grid or Grid((1,)))
        stream = _Stream(*sizes, *_stages(p, lanes), float(p.low), float(p.high), cells)
        return p.wrap(recode.bind(stream, ("uint8",) * 5, threads, _WORKSPACE))

    cost = p.values * 8 / lanes + 100 / lanes
    return Schedule(cost, bind, _WORKSPACE, cdiv(p.values, _TASK), {"lanes": lanes})


RECODINGS: tuple[Algorithm[Any], ...] = (
    Algorithm("stream", functools.partial(_schedule, native_lanes("float32"))),
    Algorithm("naive", functools.partial(_schedule, 1)),
)
