"""What `accelerate` puts in place of an equation: a tree of calls, and the functions they name.

The tree is a pytree whose leaves are the program's variables, so equal layers are traced once.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode

from jsegment._backends.spec import Op
from jsegment._backends.xla import narrow
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import accumulator
from jsegment._ops.gather import Gathered
from jsegment._ops.verbatim import bounded, reduction
from jsegment._primitive.edges import Edges
from jsegment._pytree import pytree, static

Node = Any  # A variable or a `Call` while a program is matched, and an array once that runs.
Shape = tuple[int, ...]
Dimensions = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]  # As in `lax.dot_general`.


@pytree
class Call:
    function: Callable[..., Array] = static()
    arguments: tuple[Node, ...]
    options: tuple[tuple[str, Hashable], ...] = static()


def call(function: Callable[..., Array], *arguments: Node, **options: Hashable) -> Call:
    return Call(function, arguments, tuple(options.items()))


def evaluate(tree: Node) -> Node:
    def one(node: Node) -> Node:
        if not isinstance(node, Call):
            return node
        return node.function(*evaluate(node.arguments), **dict(node.options))

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Call))


@pytree
class Index:
    """The indices of a gather or a scatter of whole rows."""

    array: Node
    bound: int = static()
    mode: GatherScatterMode = static()
    batch: Shape = static(default=())  # Of the axes before the edges', or () if they share it.
    ordered: bool = static(default=False)

    def at(self, axis: int) -> Array:
        return self.array.reshape(*self.batch or (1,) * axis, -1)


@pytree
class Rows:
    """`table`, gathered along `axis` into an array of `shape`."""

    table: Node
    index: Index
    axis: int = static()
    shape: Shape = static()
    fill: float | None = static(default=None)


def _each(axes: int, function: Callable[..., Array], *arrays: Array | None) -> Array:
    """Maps a function over leading axes, which broadcast."""
    if not axes:
        return function(*arrays)
    size = max(len(x) for x in arrays if x is not None)
    mapped = [None if x is None or len(x) == 1 else 0 for x in arrays]
    given = [x[0] if x is not None and len(x) == 1 else x for x in arrays]
    inner = functools.partial(_each, axes - 1, function)
    return jax.vmap(inner, mapped, axis_size=size)(*given)


def _extended(rows: Rows, table: Array, index: Array) -> tuple[Array, Array]:
    """The table with a row for what the gather finds out of range, and indices that stay in it."""
    size, index, mode = len(table), narrow(index), rows.index.mode
    if mode is GatherScatterMode.CLIP:
        return table, jnp.clip(index, 0, size - 1)
    if mode is GatherScatterMode.FILL_OR_DROP:
        extra = jnp.full_like(table, rows.fill or 0, shape=(1, *table.shape[1:]))
        return jnp.concatenate([table, extra]), jnp.where((index < 0) | (index > size), size, index)
    # These have the values of the last and the first row, but pass no gradient on to them.
    extra = table.at[_beyond(size)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.concatenate([table, extra]), with_ends(index, size=size)


def _beyond(size: int) -> Array:
    return jnp.where(lax.iota(np.int32, 2) == 0, size, -1)


def with_ends(index: Array, *, size: int) -> Array:
    """Sends what is too high to one more row, and what is negative to another."""
    return jnp.where(index < 0, size + 1, jnp.minimum(narrow(index), size))


def without_ends(totals: Array, *, axis: int) -> Array:
    """Drops those two rows as the scatter would have, whose transpose clamps."""
    kept, ends = jnp.split(totals, [totals.shape[axis] - 2], axis)
    places = kept.at[(*[slice(None)] * axis, _beyond(kept.shape[axis]))]
    return places.add(ends, mode="promise_in_bounds", wrap_negative_indices=False)


def _readable(rows: Rows, table: Array, index: Array) -> tuple[Array, Array]:
    """A table and indices that give the gather's rows, where the primitive clamps."""
    if rows.index.mode is GatherScatterMode.FILL_OR_DROP:
        return _extended(rows, table, index)
    return table, bounded(index, len(table), rows.index.mode)[0]


def _into(to: Index, ids: Array) -> Edges:
    ids, clamps = bounded(ids, to.bound, to.mode)
    return Edges(ids, to.bound, ids_sorted=to.ordered, clamped=("ids",) * clamps, verbatim=True)


def multiplied(*factors: Array) -> Array:
    wide = accumulator(factors[0].dtype)
    return functools.reduce(operator.mul, (factor.astype(wide) for factor in factors))


def scattered(to: Index, rows: Rows | None, factor: Array | None, *, axis: int, op: Op) -> Array:
    """Reduces `rows × factor` by the index. Either may be missing."""

    def one(ids: Array, table: Array | None, index: Array | None, factor: Array | None) -> Array:
        edges = _into(to, ids)
        if rows is None or table is None or index is None:
            assert factor is not None
            return reduction(op)(edges, factor, None, factor.dtype)
        zero = rows.index.mode is GatherScatterMode.FILL_OR_DROP and rows.fill == 0
        if not (zero and op is Op.sum and factor is None):
            table, index = _readable(rows, table, index)
            edges = replace(edges, clamped=(*edges.clamped, "indices"))
        edges = replace(edges, indices=index, table_rows=len(table))
        return Gathered(reduction(op), factor, 1, table.dtype)(edges, table, None, table.dtype)

    table, index = (rows.table, rows.index.at(axis)) if rows else (None, None)
    return _each(axis, one, to.at(axis), table, index, factor)


def whole(rows: Rows) -> Index:
    """An index that sends every edge to one row."""
    zeros = call(jnp.zeros, shape=rows.shape[rows.axis], dtype=np.int32)
    return Index(zeros, 1, GatherScatterMode.PROMISE_IN_BOUNDS)


def dotted(a: Rows, b: Rows, *, axes: int) -> Array:
    """The product of two gathers, summed over its last `axes`."""

    def one(table: Array, indices: Array, other: Array, ids: Array) -> Array:
        (table, indices), (other, ids) = _readable(a, table, indices), _readable(b, other, ids)
        edges = Edges(ids, len(other), clamped=("ids", "indices"), verbatim=True)
        edges = replace(edges, indices=indices, table_rows=len(table))
        table, other = (lax.collapse(x, x.ndim - axes) for x in (table, other))
        return edges.dot(table.dtype, table, other, None)

    return _each(a.axis, one, a.table, a.index.at(a.axis), b.table, b.index.at(a.axis))


def gathered(rows: Rows) -> Array:
    def one(table: Array, index: Array) -> Array:
        mode: Any = rows.index.mode
        return table.at[index].get(mode=mode, fill_value=rows.fill, wrap_negative_indices=False)

    return _each(rows.axis, one, rows.table, rows.index.at(rows.axis))


def _used(rows: Rows) -> tuple[Array, Edges]:
    """An extended table, and the edges to its rows. Those with none are 0, since 0 × inf is not."""
    table, index = _extended(rows, jnp.moveaxis(rows.table, rows.axis, 0), rows.index.at(0))
    edges = Edges(index, len(table), clamped=("ids",), verbatim=True)
    table = jnp.where(align(edges.counts() > 0, table), table, 0)
    return jnp.moveaxis(table, 0, rows.axis), edges


def contracted(a: Array, b: Array, *, side: int, dimensions: Dimensions, precision: Any) -> Array:
    """`lax.dot_general`, with `a` as its operand number `side`."""
    return lax.dot_general(*((b, a) if side else (a, b)), dimensions, precision)


def projected(rows: Rows, matrix: Array, *, axis: int, **product: Any) -> Array:
    """Each gathered row times a matrix, taken before the gather. The edges end up on `axis`."""
    table, edges = _used(rows)
    return jnp.take(contracted(table, matrix, **product), edges.ids, axis, mode="clip")


def correlated(rows: Rows, other: Array, *, axis: int, **product: Any) -> Array:
    """The transpose of `projected` in its matrix. The edges are on `axis` of `other`."""
    table, edges = _used(rows)
    to = Index(edges.ids, edges.num_segments, GatherScatterMode.PROMISE_IN_BOUNDS)
    return contracted(table, scattered(to, None, other, axis=axis, op=Op.sum), **product)


def reshaped(x: Array, *, tail: Shape, keeps: int) -> Array:
    return x.reshape(x.shape[:keeps] + tail)


def sliced(x: Array, *, tail: tuple[tuple[int, int, int], ...]) -> Array:
    return x[(..., *(slice(*bounds) for bounds in tail))]


def padded(x: Array, *, widths: tuple[tuple[int, int, int], ...]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), widths)


def joined(*parts: Array, axis: int) -> Array:
    return lax.concatenate(parts, axis)


def added(*parts: Array) -> Array:
    return functools.reduce(operator.add, parts)


def shaped(x: Array, *, shape: Shape, dtype: np.dtype) -> Array:
    return jnp.broadcast_to(x.astype(dtype), shape)


def joint(shapes: Sequence[Shape]) -> int:
    """The size of the product of arrays of these shapes, or 0 if there are none."""
    return math.prod(np.broadcast_shapes(*shapes)) if shapes else 0
