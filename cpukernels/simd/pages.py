"""Reading one long stream from memory as fast as several.

The hardware prefetches within each page on its own, so one core reads faster along a few pages at
once than along one. Only the prefetches need go in that order: the loads then find their lines.
"""

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import traced
from cpukernels.simd.memory import CACHE_LINE, prefetch, span_at

PAGE = TARGET.page  # bytes: the hardware prefetches, and matches loads with stores, within so many
_PAGES = 4
_WINDOW = _PAGES * PAGE


@traced
def prefetch_next_window(address: int, nbytes: int) -> None:
    """Called for each stretch of a stream, it brings the next few pages into L2 side by side."""
    for here in (address + i for i in range(0, nbytes, _PAGES * CACHE_LINE)):
        line = span_at((here & -_WINDOW) + ((here & (_WINDOW - 1)) >> _PAGES.bit_length() - 1))
        for page in range(_PAGES):
            prefetch(line + (_WINDOW + page * PAGE), 2)
