"""What is rewritten in a whole program, and in what blocks it runs, with the thresholds."""

import math
from typing import NamedTuple

import numpy as np

from jsegment._backends.choice import SHORT, SMALL_CALL, Platform

# A block of edges has this many elements in its widest array. On CPU, its few arrays then stay in
# the cache. Elsewhere it must fill the device for far longer than a launch, which is reasoned and
# not measured. Up to _BLOCKS_IN_ONE blocks, the memory is not worth computing anything twice.
_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS, _BLOCKS_IN_ONE = 2**19, 2**24, 4
# Unless many layers together hold more than this, which glibc would map anew at every step.
_REUSED_BYTES = 2**25
_SHORTEST_BLOCK = 16  # However low `max_edge_bytes` is.
# A block costs a pass over the totals that it adds to, so it has an element for every so many.
_TOTALS_PER_ELEMENT = 4
# Rows of up to so many bytes gain no speed from blocks. Where memory is short, only scalars stay.
_NARROW_ROW, _SCALAR_ROW = 32, 4
_COLUMNS_PER_WEIGHT = 8  # A wider factor is still a weight, with one for each head.
# The flops that are worth repeating to hold a byte less: for speed, and where memory is short.
_PRICE, _SHORT_PRICE = 128, 1024
TAPE_PRICE = 512  # A tape repeats its work at a fraction of what the same costs XLA.
# By default, blocks start at this part of a device's memory, or else at so many bytes.
_PARTS_OF_MEMORY, _UNKNOWN_MEMORY_BYTES = 4, 2**32
# On CPU, a product does this many flops while an element is gathered or scattered.
_FLOPS_PER_ELEMENT = 64
# A product moves from the edges to the nodes if the edges are so many times more.
_EDGES_PER_NODE = 2

# From so many groups, a kernel is ahead of `lax.ragged_dot`, and from so many columns, of `BCOO`.
_FEWEST_GROUPS, _NARROWEST_DENSE = 2, 2
_NARROWEST_FOR_CSR = 40  # jaxlib has a kernel of its own for `BCSR`, which needs no row ids.
# XLA's fused gather and scatter keeps up on rows under this width, in segments under this length.
_FUSED_WIDTH, _FUSED_RUN = 4, 16
# In a block, XLA waits for each row that it gathers. A kernel prefetches, and is ahead from this
# width.
_NARROWEST_COPIED_ROW = 32
# A table is copied to give it a row of fills, up to so many elements for each edge.
_COPIED_PER_EDGE = 4

# `accelerate` must add its sum to what a scatter starts from, where XLA works in place. That pass
# costs little beside a scatter of this many times as many rows.
ROWS_FOR_A_COPY = 4
LARGEST_CONSTANT = 2048  # The elements of an array that a tape can fold.
# A tape multiplies by a constant matrix with up to so many entries in a row.
_SPARSE_ENTRIES = 8
_NARROWEST_TAPE_ROW = 32  # Narrower rows cannot repay a tape's transposes.
# In the time that a tape takes to read an element, it does so many multiply-adds. A call of the C
# library takes as long as so many elements.
_OPERATIONS_PER_ELEMENT, _FUNCTION_COST = 16, 8
# The operations and the elements of one edge. A longer tape would take many seconds to compile.
_LONGEST_TAPE = 2**21
# A block on a tape has a multiple of so many edges, so that threads share whole vectors of them.
TAPE_EDGES = 64


class Limits(NamedTuple):
    """What the caller of `accelerate`, `edge_map` or `edge_reduce` asked for."""

    max_edge_bytes: int | None = None
    block_size: int | None = None
    wants_blocks: bool = False  # On every platform, whenever there are many.
    implementation: str | None = None


class Widths(NamedTuple):
    """What is held for all the edges in any case."""

    narrow: int  # Rows of up to so many bytes.
    short: int  # Up to so many rows.


class Policy(NamedTuple):
    """How a program is rewritten for one platform."""

    on_cpu: bool
    no_kernels: str | None  # Why there are none.
    limit: int | None  # The bytes past which blocks are used. `None` uses them for speed.
    block_size: int | None
    widths: Widths
    price: int
    kernels_in_loops: bool  # Tapes and gathers.


class Load(NamedTuple):
    """The sizes of a region."""

    length: int
    widest: int  # The elements of its largest array.
    totals: int  # The elements that each block would pass over, to add to them.
    held: int  # The bytes that blocks would save.
    peak: int  # The bytes of per-edge values that the whole program would hold at once.


def choose_policy(
    limits: Limits, platform: Platform, memory: int | None, no_kernels: str | None
) -> Policy:
    limit, on_cpu = limits.max_edge_bytes, platform.name == "cpu"
    # XLA cannot split a loop over devices, so there it is the last resort too.
    if limit is None and not limits.wants_blocks and (platform.devices > 1 or not on_cpu):
        limit = memory // _PARTS_OF_MEMORY if memory else _UNKNOWN_MEMORY_BYTES
    for_speed = limit is None and limits.block_size is None
    return Policy(
        on_cpu=on_cpu,
        no_kernels=no_kernels,
        limit=limit and limit * platform.devices,
        block_size=limits.block_size,
        widths=Widths(_NARROW_ROW, SHORT) if for_speed else widths_to_repeat(limits),
        price=price(limit),
        kernels_in_loops=on_cpu and no_kernels is None and platform.devices == 1,
    )


def widths_to_repeat(limits: Limits) -> Widths:
    """What a gradient never computes again."""
    return Widths(0, 1) if limits.block_size else Widths(_SCALAR_ROW, SHORT)


def price(limit: int | None) -> int:
    return _PRICE if limit is None else _SHORT_PRICE


def is_large(elements: int, limits: Limits, on_cpu: bool = True, peak: int = 0) -> bool:
    """Whether a region might run in blocks, by its largest array and the bytes of all regions."""
    block = _BLOCK_ELEMENTS if on_cpu else _DEVICE_BLOCK_ELEMENTS
    given = limits.block_size is not None or limits.max_edge_bytes is not None
    many = on_cpu and peak > _REUSED_BYTES
    return given or elements > block * (1 if many else _BLOCKS_IN_ONE)


def block_length(load: Load, policy: Policy) -> int | None:
    """How much of a region's length a block takes, or `None` for all of it at once."""
    elements = _BLOCK_ELEMENTS if policy.on_cpu else _DEVICE_BLOCK_ELEMENTS
    elements = max(
        elements, min(load.totals // _TOTALS_PER_ELEMENT, load.widest // _BLOCKS_IN_ONE**2)
    )
    size = max(load.length * elements // load.widest, 1)
    if policy.block_size is not None:
        size = policy.block_size
    elif policy.limit is None:
        size = size if is_large(load.widest, Limits(), policy.on_cpu, load.peak) else load.length
    elif load.peak > policy.limit:
        size = min(size, max(load.length * policy.limit // load.peak, _SHORTEST_BLOCK))
    else:
        size = load.length
    return size if load.held and size < load.length else None


class Effort(NamedTuple):
    """The work of a candidate for a tape, in elements for each edge."""

    moved: int  # What the tape would read and write.
    slow: int  # What XLA writes out on the way.
    costly: int  # Exponentials and their like.
    operations: int


def takes_tape(effort: Effort) -> bool:
    arithmetic = _FUNCTION_COST * effort.costly + effort.operations // _OPERATIONS_PER_ELEMENT
    return effort.slow >= effort.moved + arithmetic


def fits_tape(effort: Effort) -> bool:
    return effort.moved + effort.operations <= _LONGEST_TAPE


def is_tape_row(width: int) -> bool:
    return width >= _NARROWEST_TAPE_ROW


def is_table_of_constants(value: object) -> bool:
    """Whether it becomes part of the program, so that a tape can fold it, as Clebsch-Gordan
    coefficients must. Data should not, since a change of it would compile the program again."""
    if not isinstance(value, np.ndarray) or value.dtype not in (np.float32, np.float64):
        return False
    small = 0 < value.size <= LARGEST_CONSTANT
    return bool(small and np.count_nonzero(value) <= max(value.size / 2, 1))


def is_sparse(entries: int, rows: int) -> bool:
    return entries <= _SPARSE_ENTRIES * rows


def is_long(rows: int) -> bool:
    return rows > SHORT


def is_weight(elements: int, row: int, dtype: np.dtype) -> bool:
    """Whether a factor of a row is small enough to be held for a kernel."""
    return elements * dtype.itemsize <= _NARROW_ROW or elements * _COLUMNS_PER_WEIGHT <= row


def repeats_rows(edges: int, nodes: int) -> bool:
    return edges >= _EDGES_PER_NODE * nodes


def saved_by_moving(flops: int, policy: Policy) -> int:
    """What it is worth, in elements held, to spare the edges a product. A GPU counts only bytes."""
    return 1 + (flops // _FLOPS_PER_ELEMENT if policy.on_cpu else 0)


def is_small(shape: tuple[int, ...], axis: int) -> bool:
    """Whether rows of this shape, along `axis`, are too few to repay a call."""
    return math.prod(shape) <= SMALL_CALL or shape[axis] <= SHORT


def worth_replacing(shape: tuple[int, ...], axis: int, table_rows: int) -> bool:
    """Whether `accelerate` takes such rows. A kernel writes a whole table, or its gradient."""
    return not is_small(shape, axis) and table_rows <= shape[axis]


def opens_ragged_product(elements: int, groups: int) -> bool:
    """XLA multiplies every row by every group's matrix."""
    return groups >= _FEWEST_GROUPS and elements > SMALL_CALL


def opens_sparse_product(entries: int, width: int, csr: bool = False) -> bool:
    return width >= (_NARROWEST_FOR_CSR if csr else _NARROWEST_DENSE) and not is_small(
        (entries, width), 0
    )


def fuses_gather(width: int, edges: int, segments: int) -> bool:
    """Whether a kernel is ahead of XLA's own fusion of a gather and a scatter."""
    return width >= _FUSED_WIDTH or edges >= _FUSED_RUN * segments


def copies_rows_in_kernel(width: int, policy: Policy) -> bool:
    return policy.kernels_in_loops and width >= _NARROWEST_COPIED_ROW


def copies_table(elements: int, edges: int) -> bool:
    return elements <= _COPIED_PER_EDGE * edges
