"""Scans within segments, in `lax`. Rows are sorted by id, scanned, and put back.

Padding rows scan among themselves, and the caller discards their results.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Rows = TypeVar("Rows")  # An array, or a tuple of arrays that are scanned together.
Unit = int | tuple[int, int]  # The identity of each.
Combine = Callable[[Rows, Rows], Rows]
Scan = Callable[[Rows, Array], Rows]


class Blocks(NamedTuple):
    """How many blocks of rows to sort apart, so that sharded rows can stay on their devices."""

    number: int
    segments: int


def cumsum(x: Array, ids: Array, blocks: Blocks, *, reverse: bool, exclusive: bool) -> Array:
    scan = functools.partial(_scan, jnp.add, 0, reverse=reverse)
    within, across = (functools.partial(scan, exclusive=flag) for flag in (exclusive, True))
    return _in_blocks(jnp.add, 0, within, across, x, ids, blocks)


def others_polynomial(x: Array, ids: Array, blocks: Blocks | None = None) -> Array:
    """The product of each row's fellow rows, by multiplication alone: its derivatives are right."""
    around = functools.partial(_around, jnp.multiply, 1)
    return _in_blocks(jnp.multiply, 1, around, around, x, ids, blocks)


def others(x: Array, ids: Array, blocks: Blocks) -> Array:
    """The same, with exponents kept apart so that no partial product overflows or underflows."""
    if jnp.iscomplexobj(x):
        return others_polynomial(x, ids, blocks)

    def multiply(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        mantissa, exponent = a[0] * b[0], jnp.clip(a[1] + b[1], -(2**29), 2**29)
        small = jnp.abs(mantissa) < 0.5
        return jnp.where(small, 2 * mantissa, mantissa), jnp.where(small, exponent - 1, exponent)

    around = functools.partial(_around, multiply, (1, 0))
    return jnp.ldexp(*_in_blocks(multiply, (1, 0), around, around, jnp.frexp(x), ids, blocks))


def _in_blocks(
    combine: Combine[Rows],
    identity: Unit,
    within: Scan[Rows],
    across: Scan[Rows],
    x: Rows,
    ids: Array,
    blocks: Blocks | None,
) -> Rows:
    """Scans `within` each block, and joins to that the scan `across` the blocks' totals."""
    rows = ids.shape[0]
    if rows == 0:
        return x
    if (
        blocks is None
        or blocks.number == 1
        or any(map(jax.export.is_symbolic_dim, (rows, blocks.segments)))
        or rows % blocks.number
        or blocks.segments == 0
    ):
        return _in_order(within, x, ids)

    def totals(x: Rows, ids: Array) -> Rows:
        x, ids, _ = _sorted(x, ids)
        running = _scan(combine, identity, x, ids, reverse=False, exclusive=False)
        ids = ids.ravel()
        ends = jnp.where(jnp.pad(ids[1:], (0, 1), constant_values=-1) != ids, ids, -1)

        def place(leaf: Array, unit: int) -> Array:
            empty = jnp.full((blocks.segments, *leaf.shape[1:]), unit, leaf.dtype)
            return empty.at[ends].set(leaf, mode="drop", wrap_negative_indices=False)

        return jax.tree.map(place, running, identity)

    def finish(x: Rows, ids: Array, carried: Rows) -> Rows:
        carried = jax.tree.map(lambda leaf: leaf.at[ids].get(mode="clip"), carried)
        return combine(carried, _in_order(within, x, ids))

    shape = (blocks.number, rows // blocks.number)
    x, ids = jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), (x, ids))
    one_segment = jnp.zeros((blocks.number,) + (1,) * (jax.tree.leaves(x)[0].ndim - 1), np.int32)
    result = jax.vmap(finish)(x, ids, across(jax.vmap(totals)(x, ids), one_segment))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), result)


def _sorted(x: Rows, ids: Array) -> tuple[Rows, Array, Array]:
    ids, order = lax.sort_key_val(ids, lax.iota(np.int32, ids.shape[0]))
    ids = jnp.expand_dims(ids, range(1, jax.tree.leaves(x)[0].ndim))
    return jax.tree.map(lambda leaf: leaf[order], x), ids, order


def _in_order(scan: Scan[Rows], x: Rows, ids: Array) -> Rows:
    x, ids, order = _sorted(x, ids)
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf).at[order].set(leaf, unique_indices=True), scan(x, ids)
    )


def _around(combine: Combine[Rows], identity: Unit, x: Rows, ids: Array) -> Rows:
    before = _scan(combine, identity, x, ids, reverse=False, exclusive=True)
    return combine(before, _scan(combine, identity, x, ids, reverse=True, exclusive=True))


def _scan(
    combine: Combine[Rows], identity: Unit, x: Rows, ids: Array, *, reverse: bool, exclusive: bool
) -> Rows:
    rows = ids.shape[0]
    position = lax.broadcasted_iota(np.int32, ids.shape, 0)

    def keep(where: Array, x: Rows) -> Rows:
        return jax.tree.map(lambda leaf, unit: jnp.where(where, leaf, unit), x, identity)

    def earlier(x: Rows, distance: Array | np.ndarray | int) -> Rows:
        """The row that comes `distance` before each in the scan, if it is of the same segment."""
        shift = -distance if reverse else distance
        source = position - shift
        same = (source >= 0) & (source < rows) & (jnp.roll(ids, shift, 0) == ids)
        return keep(same, jax.tree.map(lambda leaf: jnp.roll(leaf, shift, 0), x))

    def step(a: tuple[Array, Rows], b: tuple[Array, Rows]) -> tuple[Array, Rows]:
        # Selecting before combining keeps one segment's NaN out of another's derivatives.
        return b[0], combine(keep(a[0] == b[0], a[1]), b[1])

    if exclusive:
        x = earlier(x, 1)
    symbolic = jax.export.is_symbolic_dim(rows)
    if symbolic or rows <= 4096:
        # Doubling the distance is more work, but compiles far sooner and needs no known length.
        distances = 1 << np.arange(31 if symbolic else (rows - 1).bit_length(), dtype=np.int32)
        return lax.scan(lambda x, far: (combine(earlier(x, far), x), None), x, distances)[0]
    return lax.associative_scan(step, (ids, x), reverse=reverse)[1]
