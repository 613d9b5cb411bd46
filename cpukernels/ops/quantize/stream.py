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
from cpukernels.formats.table import FORMATS
from cpukernels.loops.tasks import parallel_range
from cpukernels.ops.quantize.codecs import (
    NOT_FINITE,
    Decode,
    Elements,
    Encode,
    SideBySide,
    bind_int4,
    decode_blocks,
    decode_elements,
    encode_blocks,
    encode_elements,
    pack_int4,
    unpack_int4,
)
from cpukernels.ops.quantize.scaling import (
    Affine,
    Rescale,
    ScaleLayout,
    Scales,
    not_finite,
    rescale_runs,
    scale_layout,
)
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
    """A stage that is left out is null."""

    values: int
    source_bytes: int  # of a chunk
    target_bytes: int
    decode: Decode
    rescale: Rescale
    encode: Encode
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
    scales = Scales(p.layout, scale, zero_point, status)
    parallel_range(team, p.values, _task, (p, source, scales, target), _CHUNK)


@inline
def _task(
    first: int, stop: int, buffer: Span, p: StreamParameters, source: Span, s: Scales, target: Span
) -> None:
    for start in range(first, stop, _CHUNK):
        count, chunk = minimum(stop - start, _CHUNK), start // _CHUNK
        floats, end = source + chunk * p.source_bytes, target + chunk * p.target_bytes
        if p.decode:
            decoded = end if not p.rescale and not p.encode else buffer
            p.decode(count, floats, decoded)
            floats = decoded
        if p.rescale:
            p.rescale(start, count, floats, buffer if p.encode else end, s)
            floats = buffer
        if p.encode:
            p.encode(count, floats, end, p.low, p.high, s.status)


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
    adapt: Callable[[Launch], Run] = lambda launch: launch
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


def _stages(p: Recoding, lanes: int) -> tuple[Decode, Rescale, Encode]:
    decode, rescale, encode, quantizes = Decode(), Rescale(), Encode(), p.target in FORMATS
    if _is_block_format(p.source):
        decode = decode_blocks.of(SideBySide(FORMATS[p.source], lanes))
    elif p.source != "float32":
        rounds_again = p.source in ("float64", "bfloat16") and p.target != "float32"
        final = quantizes or not rounds_again
        decode = decode_elements.of(Elements(_element(p.source), lanes, final))
    if p.grid:
        rescale = rescale_runs.of(Affine(quantizes, "int" in p.target, p.has_zero_point, lanes))
    if _is_block_format(p.target):
        encode = encode_blocks.of(FORMATS[p.target])
    elif p.target != "float32" or p.high < math.inf or not (decode or rescale):
        encode = encode_elements.of(Elements(_element(p.target), lanes))
    return decode, rescale, encode


def _refuse(format: str, status: int, *_: Any) -> None:
    if status.to_bytes(8, sys.byteorder)[NOT_FINITE]:
        raise not_finite("quantize", "x")
    raise ValueError(f"quantize: x is too large for {format}: a scale overflows float16")


def _bind(p: Recoding, lanes: int, threads: int) -> Launch:
    values, layout = math.prod(p.shape), scale_layout(p.grid or Grid((1,)))
    sizes = values, _nbytes(p.source, _CHUNK), _nbytes(p.target, _CHUNK)
    parameters = StreamParameters(*sizes, *_stages(p, lanes), float(p.low), float(p.high), layout)
    launch = recode.bind(parameters, ["uint8"] * 5, threads, _WORKSPACE)
    launch = launch.on(*arguments(4), STATUS).raising(partial(_refuse, p.target))
    # The stages take "int4" as int8, since a row of odd length ends in the middle of a byte.
    (source, scale, zero_point, target), codes = arguments(4), temporary(values)
    if p.source == "int4":
        unpack = bind_int4(unpack_int4, p.shape).on(source, codes)
        return sequence(unpack, launch.on(codes, scale, zero_point, target))
    if p.target == "int4":
        pack = bind_int4(pack_int4, p.shape).on(codes, target)
        return sequence(launch.on(source, scale, zero_point, codes), pack)
    return launch


def schedule(lanes: int, p: Recoding, _: Settings) -> Schedule:
    """Plan `stream` or, with one lane, `naive`."""
    values = math.prod(p.shape)
    return Schedule(
        (8 * values + 100) / lanes,
        lambda threads: p.adapt(_bind(p, lanes, threads) if values else Launch()),
        _WORKSPACE,
        cdiv(values, _CHUNKS_PER_THREAD * _CHUNK),
        {"lanes": lanes},
    )
