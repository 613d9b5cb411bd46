"""What the kernel is told: sizes, places in the workspace, and the addresses of routines."""

from typing import Any, NamedTuple

from cpukernels.simd import Span


class Room(NamedTuple):
    """A matrix's place in the workspace, in bytes. Each panel may have its own, `size` apart."""

    offset: int
    size: int
    row_stride: int
    column_stride: int


class Source(NamedTuple):
    """The keys, their rotary part or the values."""

    width: int
    addresses: int  # where in the workspace their `Rows` go
    copy: int  # a `copy_block` routine if a step cannot read them in place, and else 0
    copies: Room  # for a converted block


class Form(NamedTuple):
    """A kind of panel: its routine, the rows that this computes, and its matrices."""

    attend: int
    rows: int
    queries: Room
    state: Room


class Splits(NamedTuple):
    """How a long context is shared among tasks. Their states meet in the shared workspace."""

    most: int
    least_keys: int
    row_stride: int  # in bytes; one query's states follow each other


class Nest(NamedTuple):
    """All that is the same for every call with one plan."""

    element: Any  # the `Static` name of the arithmetic's type
    size: int  # of an element
    axes: int  # of the batch
    items: int
    kv_heads: int
    group: int
    queries: int
    depth: int  # of a query
    value_depth: int
    page_size: int  # 0 if there are no pages
    scale: float
    softcap: float
    left: int
    right: int
    hiding: float  # see `Sight`
    panel_heads: int
    panel_queries: int
    panels_across: int  # the heads of a group
    panels: int  # of a key head
    task_panels: int
    query_blocks: int
    key_block: int
    stretch: int  # keys, in whole blocks, after which a panel's state is added to its grand totals
    grand_totals: int  # bytes from a panel's state to those
    splits: Splits
    forms: tuple[Form, ...]  # of a full panel, and of a last one with fewer queries
    sources: tuple[Source, ...]  # keys, rotary part, values
    scores: Room
    mask: Room
    positions: int
    copy_q: int
    copy_mask: int  # 0 if there is no mask
    copy_state: int
    copy_out: int


class Call(NamedTuple):
    """The arrays of one call."""

    geometry: Span  # see `operands.py`
    arrays: tuple[Span, ...]  # q, k, v, mask, rotary, out
    page_table: Span  # with the lengths; see `pages.py`
    partials: Span
