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
from jsegment._primitive.edges import Edges, Terms
from jsegment._programs.jaxprs import Shape
from jsegment._programs.policy import copies_table
from jsegment._pytree import pytree, static

Node = Any  # A variable or a `Call` while a program is matched, and an array once that runs.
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

    def can_be_read(self) -> bool:
        """By a kernel that clamps. To add rows of fills must cost less than the gather."""
        return (
            self.index.mode is not GatherScatterMode.FILL_OR_DROP
            or self.index.bound <= self.shape[self.axis]
        )


def _each(axes: int, function: Callable[..., Array], *arrays: Array | None) -> Array:
    """Maps a function over leading axes, which broadcast."""
    if not axes:
        return function(*arrays)
    size = max(len(x) for x in arrays if x is not None)
    mapped = [None if x is None or len(x) == 1 else 0 for x in arrays]
    given = [x[0] if x is not None and len(x) == 1 else x for x in arrays]
    inner = functools.partial(_each, axes - 1, function)
    return jax.vmap(inner, mapped, axis_size=size)(*given)


def raveled(indices: Array, *, sizes: Shape, places: Shape, clips: bool) -> Array:
    """One id for several, which are each clamped, or else make it -1 if any is out of range."""
    parts = [narrow(lax.index_in_dim(indices, x, -1)) for x in range(len(sizes))]
    inside = [jnp.clip(x, 0, sizes[place] - 1) for x, place in zip(parts, places, strict=True)]
    ids = added(
        *(x * math.prod(sizes[place + 1 :]) for x, place in zip(inside, places, strict=True))
    )
    valid = functools.reduce(operator.and_, map(operator.eq, parts, inside))
    return ids if clips else jnp.where(valid, ids, -1)


def repeating(own: Shape, edges: Shape) -> Index:
    """The place of each edge in an array that is broadcast to the edges' axes."""
    places = call(lax.reshape, call(lax.iota, dtype=np.int32, size=math.prod(own)), new_sizes=own)
    ordered = all(
        x == y or math.prod(own[i:]) == 1 for i, (x, y) in enumerate(zip(own, edges, strict=True))
    )
    ids = call(jnp.broadcast_to, places, shape=edges)
    return Index(ids, math.prod(own), GatherScatterMode.PROMISE_IN_BOUNDS, ordered=ordered)


def with_ends(to: Index) -> Index:
    """An index into two more rows: the first for what is negative, the last for the too high."""
    array = call(_shifted, to.array, size=to.bound, clips=to.mode is GatherScatterMode.CLIP)
    return Index(array, to.bound + 2, GatherScatterMode.PROMISE_IN_BOUNDS, to.batch, to.ordered)


def _shifted(index: Array, *, size: int, clips: bool) -> Array:
    return jnp.clip(narrow(index), *((0, size - 1) if clips else (-1, size))) + 1


def without_ends(totals: Array, *, axis: int) -> Array:
    return lax.slice_in_dim(totals, 1, -1, axis=axis)


def _with_ends(rows: Rows, table: Array, axis: int) -> Array:
    """The table with those two rows, which hold what the gather finds there."""
    if rows.index.mode is GatherScatterMode.FILL_OR_DROP:
        widths = [(int(each == axis), int(each == axis), 0) for each in range(table.ndim)]
        return lax.pad(table, np.array(rows.fill or 0, table.dtype), widths)
    first, last = (lax.index_in_dim(table, end, axis) for end in (0, -1))
    return lax.concatenate([first, table, last], axis)


def _readable(rows: Rows, table: Array, index: Array, axis: int = 0) -> tuple[Array, Array]:
    """A table and indices that give the gather's rows, if the indices are clamped."""
    if rows.index.mode is GatherScatterMode.FILL_OR_DROP:
        return _with_ends(rows, table, axis), _shifted(index, size=rows.index.bound, clips=False)
    return table, index


def _into(to: Index, ids: Array) -> Edges:
    ids, clamps = bounded(ids, to.bound, to.mode)
    clamped = ("ids",) if clamps else ()
    return Edges(ids, to.bound, ids_sorted=to.ordered, clamped=clamped, verbatim=True)


def multiplied(*factors: Array) -> Array:
    wide = accumulator(factors[0].dtype)
    return functools.reduce(operator.mul, (factor.astype(wide) for factor in factors))


def scattered(to: Index, rows: Rows | None, factor: Array | None, *, axis: int, op: Op) -> Array:
    """Reduces `rows × factor` by the index, on a kernel. Either may be missing."""

    def result(x: Array) -> np.dtype:
        return accumulator(x.dtype) if op is Op.sum else x.dtype

    def one(ids: Array, table: Array | None, index: Array | None, factor: Array | None) -> Array:
        edges = _into(to, ids)
        if rows is None or table is None or index is None:
            assert factor is not None
            return reduction(op)(edges, factor, None, result(factor))
        fills = rows.index.mode is GatherScatterMode.FILL_OR_DROP and op is Op.sum
        apart = fills and (rows.fill == 0 or not copies_table(table.size, len(index)))
        if not apart:
            table, index = _readable(rows, table, index)
        clamped = (*edges.clamped, "indices") if not apart else edges.clamped
        both = replace(edges, indices=index, table_rows=len(table), clamped=clamped)
        total = Gathered(reduction(op), factor, 1, table.dtype)(both, table, None, result(table))
        if not apart or rows.fill == 0:
            return total
        # The kernel dropped the edges that read a fill.
        filled = jnp.asarray(rows.fill, total.dtype) * (
            1 if factor is None else factor.astype(total.dtype)
        )
        missing = (index < 0) | (index >= len(table))
        terms = jnp.where(missing if factor is None else align(missing, factor), filled, 0)
        return total + align(reduction(op)(edges, terms, None, total.dtype), total)

    table, index = (rows.table, rows.index.at(axis)) if rows else (None, None)
    return _each(axis, one, to.at(axis), table, index, factor)


def looked_up(table: Array, indices: Array, *, mode: GatherScatterMode, fill_value: Any) -> Array:
    """A gather of whole rows, on a kernel."""
    fills = mode is GatherScatterMode.FILL_OR_DROP
    edges = Edges(narrow(indices).ravel(), len(table), clamped=() if fills else ("ids",))
    rows = edges.map(table.dtype, Terms(segments=table), fill_value if fills else None)
    return rows.reshape(*indices.shape[:-1], *table.shape[1:])


def summed(to: Index, rows: Array, *, axis: int) -> Array:
    """The same sum as XLA's own scatter, which may yet run in blocks."""

    def one(ids: Array, rows: Array) -> Array:
        zeros = jnp.zeros_like(rows, shape=(to.bound, *rows.shape[1:]))
        options: Any = {"indices_are_sorted": to.ordered, "mode": to.mode}
        return zeros.at[ids].add(rows, wrap_negative_indices=False, **options)

    rows = rows.astype(accumulator(rows.dtype))
    if to.batch:
        return _each(axis, one, to.at(axis), rows)
    return jnp.moveaxis(one(to.at(0), jnp.moveaxis(rows, axis, 0)), 0, axis)


def counts(to: Index, *, axis: int) -> Array:
    return _each(axis, lambda ids: _into(to, ids).counts(), to.at(axis))


def counted(to: Index, *, axis: int, rank: int, dtype: np.dtype) -> Array:
    """A sum of ones, in rows of so many axes."""
    totals = counts(to, axis=axis).astype(accumulator(dtype))
    return lax.expand_dims(totals, range(axis + 1, rank))


def where_reached(to: Index, x: Array, *, axis: int) -> Array:
    """Zeros in the rows that no edge has, since 0 × inf is not 0."""
    return jnp.where(align(counts(to, axis=axis) > 0, x), x, 0)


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


def contracted(
    a: Array, b: Array, *, side: int, dimensions: Dimensions, precision: Any, wide: bool = False
) -> Array:
    """`lax.dot_general`, with `a` as its operand number `side`. A float32 sum stays one."""
    dtype = max(a.dtype, b.dtype, key=lambda x: x.itemsize)
    precision = precision if a.dtype == b.dtype else lax.Precision.HIGHEST
    a, b = a.astype(dtype), b.astype(dtype)
    result = accumulator(dtype) if wide else dtype
    return lax.dot_general(*((b, a) if side else (a, b)), dimensions, precision, result)


def projected(rows: Rows, matrix: Array, *, axis: int, **product: Any) -> Array:
    """Each gathered row times a matrix, taken before the gather. The edges end up on `axis`."""
    table, index = _readable(rows, rows.table, rows.index.at(0), rows.axis)
    places = contracted(table, matrix, **product).at[(*[slice(None)] * axis, index)]
    return places.get(mode="clip", wrap_negative_indices=False)


def correlated(rows: Rows, to: Index, totals: Array, **product: Any) -> Array:
    """Gathered rows times other rows, summed over the edges, from the others' totals by `to`."""
    table = where_reached(to, _with_ends(rows, rows.table, rows.axis), axis=rows.axis)
    return contracted(table, totals, **product)


def reshaped(x: Array, *, tail: Shape, keeps: int) -> Array:
    return x.reshape(x.shape[:keeps] + tail)


def sliced(x: Array, *, tail: tuple[tuple[int, int, int], ...]) -> Array:
    return x[(..., *(slice(*bounds) for bounds in tail))]


def copied(x: Array, *, start: int, end: int, axis: int) -> Array:
    """A slice that XLA cannot fuse into a cuBLAS call, which would then reserve 32 MB."""
    return lax.optimization_barrier(lax.slice_in_dim(x, start, end, axis=axis))


def padded(x: Array, *, widths: tuple[tuple[int, int, int], ...]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), widths)


def joined(*parts: Array, axis: int) -> Array:
    dtype = max((part.dtype for part in parts), key=lambda x: x.itemsize)
    return lax.concatenate([part.astype(dtype) for part in parts], axis)


def added(*parts: Array) -> Array:
    wide = accumulator(parts[0].dtype)
    return functools.reduce(operator.add, (part.astype(wide) for part in parts))


def joint(shapes: Sequence[Shape]) -> int:
    """The size of the product of arrays of these shapes, or 0 if there are none."""
    return math.prod(np.broadcast_shapes(*shapes)) if shapes else 0
