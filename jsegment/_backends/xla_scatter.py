"""Reduces terms by group with XLA's scatter, in a program no heavier than that of `jax.ops`.

`make gpu-programs` counts what each choice here costs.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.spec import Op, Scale, Spec
from jsegment._backends.xla_tactics import Tactics
from jsegment._dtypes import bound, is_inexact

# From this many rows for each group, on average, a float32 sum is taken in two levels.
LONG = 256
# The fewest rows for each partial sum, on average. The partial sums then add under a tenth to the
# bytes that are moved, and a chain of twice as many roundings is still within 1e-5 × Σ|x|.
ROWS_IN_A_PARTIAL_SUM = 64
_GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio.
_SCATTERS = {Op.sum: lax.scatter_add, Op.prod: lax.scatter_mul}
_SCATTERS |= {Op.max: lax.scatter_max, Op.min: lax.scatter_min}


@dataclasses.dataclass(frozen=True)
class Groups:
    """The group of each term. One outside `range(size)` is dropped."""

    ids: Array
    size: int
    known_sorted: bool = False

    def scatter(self, op: Op, start: Array, terms: Array) -> Array:
        return _SCATTERS[op](
            start,
            self.ids[:, None],
            terms,
            lax.ScatterDimensionNumbers(tuple(range(1, terms.ndim)), (0,), (0,)),
            indices_are_sorted=self.known_sorted,
            mode="drop",
        )

    def combine(self, op: Op, terms: Array) -> Array:
        shape = (self.size, *terms.shape[1:])
        return self.scatter(op, jnp.full(shape, identity(op, terms.dtype)), terms)


def identity(op: Op, dtype: np.dtype) -> np.number:
    return bound(dtype, upper=op is Op.min) if op in (Op.max, Op.min) else dtype.type(op is Op.prod)


def align(leading: Array, like: Array) -> Array:
    """Adds axes at the end, so that `leading` broadcasts against the leading axes of `like`."""
    return jnp.expand_dims(leading, range(leading.ndim, like.ndim))


def scaled(totals: Array, counts: Array, scale: Scale) -> Array:
    """Divides sums as `scale` says."""
    if scale is Scale.none:
        return totals
    divisors = jnp.maximum(counts, 1).astype(totals.dtype)
    totals /= align(jnp.sqrt(divisors) if scale is Scale.sqrt_n else divisors, totals)
    return jnp.sqrt(totals) if scale is Scale.rms else totals


def reduce(
    spec: Spec,
    tactics: Tactics,
    terms: Array,
    live: Array | None,
    groups: Groups,
    fill: Array | None,
) -> Array:
    """Combines each group's terms. `live` marks the rows or the elements that count."""
    if terms.dtype == np.bool_:
        terms = terms.astype(np.uint8)
    if _takes_keys(spec, tactics, terms, live, groups, fill):
        return _by_keys(spec, terms, live, groups, fill)
    start, ones = identity(spec.op, terms.dtype), jnp.ones_like(groups.ids)
    if live is not None:
        terms, ones = jnp.where(align(live, terms), terms, start), live.astype(np.int32)
    if fill is None and spec.scale is Scale.none:
        return _totals(spec, tactics, terms, groups).astype(spec.dtype)

    # A hint would leave most of a GPU's warp idle on one column.
    counts = dataclasses.replace(groups, known_sorted=False).combine(Op.sum, ones)
    occupied = align(counts > 0, terms)
    if (
        fill is not None
        and spec.scale is Scale.none
        and tactics.devices == _lanes(spec, tactics, terms, groups) == 1
    ):
        # Empty groups start from the fill, which saves a pass over the result.
        starts = jnp.where(occupied, start, fill.astype(terms.dtype))
        starts = jnp.broadcast_to(starts, (groups.size, *terms.shape[1:]))
        return groups.scatter(spec.op, starts, terms).astype(spec.dtype)
    totals = scaled(_totals(spec, tactics, terms, groups), counts, spec.scale).astype(spec.dtype)
    return totals if fill is None else jnp.where(occupied, totals, fill)


def _totals(spec: Spec, tactics: Tactics, terms: Array, groups: Groups) -> Array:
    if tactics.stretch:
        return _in_stretches(terms, groups, tactics.stretch)
    if (lanes := _lanes(spec, tactics, terms, groups)) > 1:
        return _in_two_levels(terms, groups, lanes, tactics.devices)
    return groups.combine(spec.op, terms)


def _in_stretches(terms: Array, groups: Groups, rows: int) -> Array:
    """Gives each stretch of rows its own totals, which bounds the roundings whatever the ids."""
    count = -(-len(terms) // rows)
    firsts = np.arange(len(terms), dtype=np.int32) // rows * groups.size
    slots = jnp.where(groups.ids.astype(np.uint32) < groups.size, groups.ids + firsts, -1)
    sums = Groups(slots, count * groups.size).combine(Op.sum, terms)
    # A gather that reads the result would otherwise add them again for each of its rows.
    return lax.optimization_barrier(functools.reduce(jnp.add, jnp.split(sums, count)))


def _lanes(spec: Spec, tactics: Tactics, terms: Array, groups: Groups) -> int:
    """How many partial sums each group gets: a power of two."""
    rows = terms.shape[0]
    if (
        spec.op is not Op.sum
        or spec.verbatim
        or terms.dtype not in (np.float32, np.complex64)
        or any(map(jax.export.is_symbolic_dim, (rows, groups.size)))
        or not 0 < LONG * groups.size <= rows
        or rows % tactics.devices
    ):
        return 1
    return 1 << (rows // groups.size // ROWS_IN_A_PARTIAL_SUM).bit_length() - 1


def _in_two_levels(terms: Array, groups: Groups, lanes: int, devices: int) -> Array:
    """Deals the rows out to `lanes` partial sums for each group, and then adds those up.

    That shortens each chain of roundings, and fewer of a GPU's atomics meet at one address.
    """
    lanes = max(lanes // 2 ** (devices - 1).bit_length(), 1)

    def partial_sums(terms: Array, ids: Array) -> Array:
        # Multiples of the golden ratio fall evenly on the lanes, even at a stride that a remainder
        # would send to one.
        turns = lax.iota(np.uint32, ids.shape[0]) * _GOLDEN
        lane = (turns >> 1 >> 32 - lanes.bit_length()).astype(np.int32)
        slots = jnp.where((ids >= 0) & (ids < groups.size), ids * lanes + lane, -1)
        sums = Groups(slots, groups.size * lanes).combine(Op.sum, terms)
        return sums.reshape(groups.size, lanes, *terms.shape[1:]).sum(1)

    if devices == 1:
        return partial_sums(terms, groups.ids)
    # If the rows are sharded, each device then adds up its own lanes before any crosses.
    blocks = (x.reshape(devices, len(x) // devices, *x.shape[1:]) for x in (terms, groups.ids))
    return jax.vmap(partial_sums)(*blocks).sum(0)


def _takes_keys(
    spec: Spec,
    tactics: Tactics,
    terms: Array,
    live: Array | None,
    groups: Groups,
    fill: Array | None,
) -> bool:
    """Whether an extreme is found among integer keys, the lowest of which marks an empty group."""
    if spec.op not in (Op.max, Op.min) or not is_inexact(terms.dtype):
        return False
    rows, results = terms.shape[0], groups.size * math.prod(terms.shape[1:])
    # Keys take a NaN through the all-reduce of a sharded program.
    if tactics.devices > 1 or any(map(jax.export.is_symbolic_dim, (rows, results))):
        return True
    # They cost a pass that reads and writes the result, in place of a scatter of the counts.
    columns = 1 if live is None else math.prod(live.shape[1:])
    return fill is not None and (tactics.keyed or 2 * results < (rows + 3 * groups.size) * columns)


def _flip(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def to_keys(op: Op, values: Array) -> Array:
    """Integers whose maximum is the floats' maximum or minimum. NaN is the highest of all."""
    info = np.iinfo(f"int{8 * values.dtype.itemsize}")
    keys = _flip((values if op is Op.max else -values).view(info.dtype))
    return jnp.where(jnp.isnan(values), info.max, keys)


def from_keys(op: Op, keys: Array, dtype: np.dtype) -> Array:
    values = _flip(keys).view(dtype)
    return values if op is Op.max else -values


def _by_keys(
    spec: Spec, terms: Array, live: Array | None, groups: Groups, fill: Array | None
) -> Array:
    keys = to_keys(spec.op, terms)
    lowest = np.iinfo(keys.dtype).min
    best = groups.combine(
        Op.max, keys if live is None else jnp.where(align(live, keys), keys, lowest)
    )
    totals = from_keys(spec.op, best, terms.dtype).astype(spec.dtype)
    # Not `== lowest`: XLA would keep the array that the scatter starts from, to compare with.
    return jnp.where(
        best < lowest + 1, identity(spec.op, spec.dtype) if fill is None else fill, totals
    )
