"""The cost model: a machine, and what work takes on it. Time is in flops of a matrix product."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jsegment._backends.choice import SHORT, SMALL_CALL, Platform
from jsegment._programs.ir.atoms import (
    Atom,
    atoms_of,
    bytes_of,
    is_static,
    shape_of,
    size_of,
    variables,
)
from jsegment._programs.primitives import indexing_of, is_plain, products, rule_of
from jsegment._programs.primitives.rule import Indexing, Kind

# By default, blocks start at this part of a device's memory, or else at so many bytes.
_PARTS_OF_MEMORY, UNKNOWN_MEMORY_LIMIT = 4, 2**32
# To hold a byte beyond the cache costs its write, its read and its page fault, and memory is worth
# saving besides. Where it is short, it is worth far more.
_HELD_IN_CACHE, _HELD, _HELD_WHEN_SHORT = 2, 8, 64
# A multiply-add whose operands come from the cache takes as long as so many flops in registers.
_OPERATION = 5
# A block has at least so many rows. Up to _BLOCKS_IN_ONE blocks, a loop is not worth having, unless
# many layers together hold more than glibc would keep from step to step.
_SHORTEST_BLOCK, _BLOCKS_IN_ONE, _REUSED_BYTES = 16, 4, 2**25
# A block costs a pass over the totals that it adds to, so it has an element for every so many.
_TOTALS_PER_ELEMENT = 4
# A table has so many times fewer rows than there are edges, before work moves to it.
_EDGES_PER_NODE = 2
# A tape takes rows in chunks, and its threads take them in tasks. A task lasts long enough to repay
# the adding of its totals, and is short enough that there are many, with little scratch each.
CHUNK_ROWS, _TASK_FLOPS, _FEWEST_TASKS, _LONGEST_TASK, _TASK_BYTES = 32, 2**25, 32, 4096, 2**18
_ROWS_FOR_GRADIENTS, _FEWEST_GRADIENT_TASKS = 512, 8
# On a small graph a task is longer, and keeps totals of its own.
_CACHED_TOTALS_BYTES = 2**19
_OWN_TOTALS_BYTES, _MOST_OWN_TOTALS, _EDGES_PER_OWN_TOTAL = 2**23, 2**17, 16
# To compile one operation of a tape takes as long as so many flops. A tape that saves no memory
# must repay that within so many calls.
_COMPILING, _CALLS_TO_REPAY = 2**19, 1000
# XLA fuses up to so many flops for a row into its scatter, and is then two to five times as fast as
# a tape on scalars. It is ahead on rows of up to so many columns too, in such short segments.
_LIGHT_FLOPS, _LIGHT_COLUMNS, _LIGHT_RUN = 160, 3, 4
MOST_IDS = 256  # That a tape gathers or scatters by, for each row.
# A matrix with a smaller side or fewer entries is taken term by term.
NARROWEST_MATRIX, SPARSEST_MATRIX = 4, 0.3


class Machine(NamedTuple):
    """The defaults are a CPU's, measured on two cores of an AMD EPYC."""

    on_cpu: bool = True
    no_kernels: str | None = None  # Why there are none.
    has_tapes: bool = True
    flops_per_byte: int = 16  # In the time that a byte takes to come from memory.
    call_flops: int = 2**22  # To start a kernel and its threads.
    cache_bytes: int = 2**20  # A core's own.
    block_elements: int = 2**19  # In a block's widest array, so that its few arrays stay cached.
    longest_tape: int = 2**21  # Operations for each row. More would take seconds to compile.
    limit: int | None = None  # The bytes past which blocks are used. `None` uses them for speed.
    block_size: int | None = None

    @property
    def element_flops(self) -> int:
        """To gather or to scatter one."""
        return 4 * self.flops_per_byte

    @property
    def narrow_row(self) -> int:
        """Rows of up to so many bytes are no reason for a loop."""
        return 0 if self.block_size else 32 if self.limit is None else 4


class Limits(NamedTuple):
    """What the caller of `accelerate`, `edge_map` or `edge_reduce` asked for."""

    max_edge_bytes: int | None = None
    block_size: int | None = None
    wants_blocks: bool = False  # On every platform, whenever there are many.
    implementation: str | None = None
    trips: int = 1  # How often the scans around the program run it.
    is_derived: bool = False  # Whether JAX differentiated the call, and not only its program.
    machine: Machine | None = None  # In place of the platform's own, for a test or a benchmark.


# A block must fill the device for far longer than a launch. That is reasoned, and not measured.
DEVICE = Machine(
    on_cpu=False, has_tapes=False, flops_per_byte=128, cache_bytes=0, block_elements=2**24
)


def machine_for(
    limits: Limits,
    platform: Platform = Platform("cpu"),  # noqa: B008
    memory: int | None = None,
    no_kernels: str | None = None,
) -> Machine:
    limit, on_cpu = limits.max_edge_bytes, platform.name == "cpu"
    # XLA cannot split a loop over devices, so there it is the last resort too.
    if limit is None and not limits.wants_blocks and (platform.devices > 1 or not on_cpu):
        limit = default_limit(memory)
    machine = limits.machine or (Machine() if on_cpu else DEVICE)
    no_kernels = machine.no_kernels or no_kernels
    return machine._replace(
        no_kernels=no_kernels,
        has_tapes=machine.has_tapes and no_kernels is None and platform.devices == 1,
        limit=limit and limit * platform.devices,
        block_size=limits.block_size,
    )


def default_limit(memory: int | None) -> int:
    return memory // _PARTS_OF_MEMORY if memory else UNKNOWN_MEMORY_LIMIT


def flops_of(equation: JaxprEqn, density: float = 1) -> float:
    """Its arithmetic. `density` is the share of a product's terms that are not known to be 0."""
    rule = rule_of(equation)
    if rule.kind is Kind.product:
        batch, m, n, k = products.sizes_of(equation)
        is_dense = min(m, n, k) >= NARROWEST_MATRIX and density >= SPARSEST_MATRIX
        return batch * m * n * k * (2 if is_dense else _OPERATION * density)
    return rule.cost * _OPERATION * max(map(size_of, atoms_of(equation)), default=0)


def holding(value: Atom, machine: Machine) -> float:
    """The flops that are worth repeating, so as not to hold it."""
    size = bytes_of(value)
    times = _HELD_IN_CACHE if size <= 2 * machine.cache_bytes else _HELD
    if machine.limit is not None and machine.on_cpu and size * _BLOCKS_IN_ONE**2 > machine.limit:
        times = _HELD_WHEN_SHORT
    return size * machine.flops_per_byte * times


def written_out(equations: Sequence[JaxprEqn]) -> set[Var]:
    """What XLA holds in memory. It fuses any other value into what reads it."""
    values = set[Var]()
    for equation in equations:
        kind = rule_of(equation).kind
        if kind not in (Kind.move, Kind.elementwise, Kind.gather):
            values.update(variables(atoms_of(equation)))
    return values


def peak_bytes(equations: Sequence[JaxprEqn], counted: Collection[Var]) -> int:
    """About the most bytes of these values that XLA would hold at once."""
    solid = written_out(equations)
    last: dict[Var, int] = {}
    changes = [0] * (len(equations) + 1)
    for place, equation in reversed(list(enumerate(equations))):
        made = [x for x in equation.outvars if x in counted and is_static([x])]
        for x in solid.intersection(made):
            changes[place] += bytes_of(x)
            changes[last.get(x, place) + 1] -= bytes_of(x)
        # What is fused is computed where it is read.
        until = max([place, *(last.get(x, place) for x in made if x not in solid)])
        last |= {x: max(until, last.get(x, 0)) for x in variables(equation.invars)}
    return max(itertools.accumulate(changes))


class Load(NamedTuple):
    """The sizes of a region."""

    length: int
    widest: int  # The elements of its largest array.
    totals: int  # The elements that each block would pass over, to add to them.
    held: int  # The bytes that XLA would write out, and blocks would not.
    moved: int  # The bytes of the rows that it reads, gathers, writes and scatters in any case.
    indexed: int  # The rows that it gathers and scatters.
    flops: float
    peak: int  # The bytes of per-edge values that the whole program would hold at once.


def time_on_xla(load: Load, machine: Machine) -> float:
    """It takes gathered rows one at a time, and is slower still on small axes."""
    traffic = (2 * _HELD_IN_CACHE * load.held + load.moved) * machine.flops_per_byte
    return load.flops + traffic + load.indexed * 4 * machine.element_flops


def time_on_tape(load: Load, machine: Machine) -> float:
    lanes = -(-load.length // CHUNK_ROWS) * CHUNK_ROWS / load.length
    idle = 2 if load.length <= CHUNK_ROWS else 1  # One chunk has one thread.
    transposes = load.moved / 2 * _OPERATION
    work = (load.flops + transposes) * lanes * idle
    return machine.call_flops + work + load.moved * machine.flops_per_byte


def is_light(load: Load, segments: int) -> bool:
    """Whether it is a few products on narrow rows, as in a sparse matrix times a vector."""
    columns = _LIGHT_COLUMNS if load.length < _LIGHT_RUN * segments else 1
    return load.widest <= columns * load.length and load.flops <= _LIGHT_FLOPS * load.length


def tape_pays(load: Load, operations: float, machine: Machine) -> bool:
    saved = time_on_xla(load, machine) - time_on_tape(load, machine)
    return saved * _CALLS_TO_REPAY >= operations * _COMPILING


def time_of(equation: JaxprEqn, solid: Collection[Var], machine: Machine) -> float:
    """On XLA, which writes out the `solid` values. It is 0 for what XLA fuses at no cost."""
    if not is_plain(equation):
        return 0
    written = sum(bytes_of(x) for x in equation.outvars if x in solid)
    is_free = rule_of(equation).kind is Kind.move and not written
    traffic = 2 * _HELD_IN_CACHE * written * machine.flops_per_byte
    return (
        0
        if is_free
        else flops_of(equation) + traffic + indexed_rows(equation) * 4 * machine.element_flops
    )


def time_of_kernel(equation: JaxprEqn, machine: Machine) -> float:
    """It reads a row for each id, of which most come from the cache."""
    if not is_plain(equation):
        return 1
    arrays = atoms_of(equation)
    row = max(size_of(x) // shape_of(x)[0] for x in arrays if shape_of(x))
    return (
        size_of(arrays[0]) * row * _OPERATION * 2
        + sum(map(bytes_of, arrays)) * machine.flops_per_byte
    )


def is_large(elements: int, machine: Machine, peak: int = 0) -> bool:
    """Whether a region might run in blocks, by its largest array and the bytes of all regions."""
    is_asked = machine.block_size is not None or machine.limit is not None
    many = machine.on_cpu and peak > _REUSED_BYTES
    return is_asked or elements > machine.block_elements * (1 if many else _BLOCKS_IN_ONE)


def block_length(load: Load, machine: Machine) -> int | None:
    """How much of a region's length a block takes, or `None` for all of it at once."""
    for_totals = min(load.totals // _TOTALS_PER_ELEMENT, load.widest // _BLOCKS_IN_ONE**2)
    size = max(load.length * max(machine.block_elements, for_totals) // load.widest, 1)
    if machine.block_size is not None:
        size = machine.block_size
    elif machine.limit is None:
        size = size if is_large(load.widest, machine, load.peak) else load.length
    elif load.peak > machine.limit:
        size = min(size, max(load.length * machine.limit // load.peak, _SHORTEST_BLOCK))
    else:
        size = load.length
    return size if load.held and size < load.length else None


def task_rows(
    length: int, row_flops: float, totals: Sequence[tuple[int, int]], has_gradients: bool
) -> int:
    """It depends on shapes alone, since it orders the additions. `totals` has the rows of each port
    that ids reduce into, and the bytes of one."""
    row_bytes, nodes = sum(size for _, size in totals), max((rows for rows, _ in totals), default=0)
    rows = min(_TASK_FLOPS / row_flops, _TASK_BYTES / max(row_bytes, 1), _LONGEST_TASK)
    rows = max(rows, _ROWS_FOR_GRADIENTS * has_gradients)
    # Two chunks repay the clearing and adding of a gradient, unless that would leave threads idle.
    fewest = min(2 * CHUNK_ROWS, length / _FEWEST_GRADIENT_TASKS) if has_gradients else 0
    shared_out = max(length / _FEWEST_TASKS, fewest)
    edges_per_total = 1 if nodes * row_bytes <= _CACHED_TOTALS_BYTES else 2.5
    if (
        nodes * edges_per_total < shared_out
        and nodes * row_bytes <= _OWN_TOTALS_BYTES
        and nodes < _MOST_OWN_TOTALS
    ):
        rows = max(rows, min(_EDGES_PER_OWN_TOTAL * nodes, 2 * _MOST_OWN_TOTALS))
    return math.ceil(min(rows, shared_out) / CHUNK_ROWS) * CHUNK_ROWS


def is_small(indexing: Indexing) -> bool:
    """Whether its rows are too few to repay a call."""
    rows = indexing.of_rows
    return math.prod(rows.shape) <= SMALL_CALL or rows.length <= SHORT


def repeats_rows(indexing: Indexing) -> bool:
    return indexing.of_rows.length >= _EDGES_PER_NODE * indexing.of_table.length


def indexed_rows(equation: JaxprEqn) -> int:
    indexing = indexing_of(equation)
    return indexing.of_rows.examples * indexing.of_rows.length if indexing else 0
