"""The one kernel behind `convert`, `quantize` and `dequantize`.

    source --decode--> float32 --rescale--> float32 --encode--> target

It takes a chunk at a time, so the floats stay in L1. Each stage is a routine, or is left out, so
a dozen types and formats cost two routines each, and not one kernel for every pair.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Run, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.affine import CODES, Grid
from cpukernels.formats.interleave import SideBySide
from cpukernels.formats.table import FORMATS
from cpukernels.loops.tasks import parallel_range
from cpukernels.ops.quantize import stages
from cpukernels.ops.quantize.scaling import not_finite, too_large
from cpukernels.ops.quantize.stages import Affine, Chunk, Elements, ScaleLayout, Stage
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments, sequence, temporary
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, minimum

_CHUNK = 4096  # values: a block of 256 for each of 16 lanes
_CHUNKS_PER_THREAD = 8  # at the least
_WORKSPACE = Workspace(4 * _CHUNK)


class StreamParameters(NamedTuple):
    """The sizes of a call, and its stages."""

    values: int
    source_bytes: int  # of a chunk
    target_bytes: int
    stages: tuple[Stage, ...]  # three, of which those after the last are null
    last: int
    low: float
    high: float
    layout: ScaleLayout


@kernel
def recode(
    team: Team,
    p: StreamParameters,
    source: Span,
    scale: Span,
    zero_point: Span,
    target: Span,
    status: Span,
) -> None:
    """Take each chunk through the stages. All arrays are contiguous."""
    whole = Chunk(0, p.values, source, target, p.layout, scale, zero_point, p.low, p.high, status)
    parallel_range(team, p.values, _task, (p, whole), _CHUNK)


@inline
def _task(first: int, stop: int, buffer: Span, p: StreamParameters, whole: Chunk) -> None:
    for start in range(first, stop, _CHUNK):
        size, number = minimum(stop - start, _CHUNK), start // _CHUNK
        source = whole.source + number * p.source_bytes
        for i in range(p.last + 1):
            target = whole.target + number * p.target_bytes if i == p.last else buffer
            p.stages[i](Chunk(start, size, source, target, *whole[4:]))
            source = target


class Recoding(NamedTuple):
    """A checked call of any of the three. `source` and `target` name a dtype or a format."""

    results: tuple[Result, ...]
    shape: tuple[int, ...]
    source: str
    target: str
    low: float = -math.inf  # the values are clipped to this range
    high: float = math.inf
    grid: Grid | None = None  # if one of the formats is affine
    has_zero_point: bool = False
    # Makes a launch on (source, scale, zero_point, target) take the operator's own arguments.
    adapt: Callable[[Run], Run] = lambda launch: launch
    exotic: bool = False

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * (1 + self.has_zero_point) if self.grid else 0

    @property
    def bytes(self) -> int:
        return sum(_nbytes(name, math.prod(self.shape)) for name in (self.source, self.target))


def _is_block_format(name: str) -> bool:
    return name in FORMATS and not FORMATS[name].affine


def _element(name: str) -> str:
    return CODES[name].dtype if name in CODES else name


def _nbytes(name: str, count: int) -> int:
    if _is_block_format(name):
        return count // FORMATS[name].size * FORMATS[name].nbytes
    return count * dtype_named(_element(name)).itemsize


def _stages(p: Recoding, lanes: int) -> list[Stage]:
    chosen, quantizes = [], p.target in FORMATS
    if _is_block_format(p.source):
        chosen.append(stages.decode_blocks.of(SideBySide(FORMATS[p.source], lanes)))
    elif p.source != "float32":
        rounds_again = p.source in ("float64", "bfloat16") and p.target != "float32"
        final = quantizes or not rounds_again
        chosen.append(stages.decode_elements.of(Elements(_element(p.source), lanes, final)))
    if p.grid:
        affine = Affine(quantizes, "int" in p.target, p.has_zero_point, lanes)
        chosen.append(stages.rescale_runs.of(affine))
    if _is_block_format(p.target):
        chosen.append(stages.encode_blocks.of(FORMATS[p.target]))
    elif p.target != "float32" or p.high < math.inf or not chosen:
        chosen.append(stages.encode_elements.of(Elements(_element(p.target), lanes)))
    return chosen


def _refuse(format: str, status: int, *_: Any) -> None:
    if status.to_bytes(8, sys.byteorder)[stages.NOT_FINITE]:
        raise not_finite("quantize", "x")
    raise too_large(format)


def _bind(p: Recoding, lanes: int, threads: int) -> Launch:
    values, layout = math.prod(p.shape), stages.scale_layout(p.grid or Grid((1,)))
    sizes = values, _nbytes(p.source, _CHUNK), _nbytes(p.target, _CHUNK)
    chosen, limits = _stages(p, lanes), (float(p.low), float(p.high))
    padded = (*chosen, Stage(), Stage())[:3]
    parameters = StreamParameters(*sizes, padded, len(chosen) - 1, *limits, layout)
    launch = recode.bind(parameters, ["uint8"] * 5, threads, _WORKSPACE)
    launch = launch.on(*arguments(4), STATUS).raising(partial(_refuse, p.target))
    (source, scale, zero_point, target), codes = arguments(4), temporary(values)
    if p.source == "int4":
        unpack = stages.bind_int4(stages.unpack_int4, p.shape).on(source, codes)
        return sequence(unpack, launch.on(codes, scale, zero_point, target))
    if p.target == "int4":
        pack = stages.bind_int4(stages.pack_int4, p.shape).on(codes, target)
        return sequence(launch.on(source, scale, zero_point, codes), pack)
    return launch


def schedule(lanes: int, p: Recoding, _: Settings) -> Schedule:
    """Plan `stream` or, with one lane, `scalar`."""
    values = math.prod(p.shape)
    return Schedule(
        (8 * values + 100) / lanes,
        lambda threads: p.adapt(_bind(p, lanes, threads) if values else Launch()),
        _WORKSPACE,
        cdiv(values, _CHUNKS_PER_THREAD * _CHUNK),
        {"lanes": lanes},
    )
