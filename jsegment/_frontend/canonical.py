"""Runs a formula as one program, between the caller's shapes and the canonical ones."""

import functools
import math
import numbers
from collections.abc import Hashable
from types import FunctionType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._frontend import explicit
from jsegment._frontend.arrays import HostOrDevice, fill_as
from jsegment._frontend.ids import Ids, column_advice
from jsegment._frontend.masks import Formula, Masking, by_element, keeping, read_mask
from jsegment._frontend.options import Options, OutSharding
from jsegment._frontend.segments import Segments, read_ids
from jsegment._primitive.edges import Edges


class Layout(NamedTuple):
    """`data` has `row_axes` axes of rows from `axis` on. The result has `rows` in their place."""

    axis: int
    row_axes: int
    rows: tuple[int, ...]
    like_edges: bool = False  # Whether those are the leading axes of the ids or the indices.
    same_columns: bool = True  # Whether the axes after them are those of `data`.

    def sharding(self, edges: HostOrDevice, data: Array) -> jax.P:
        """What the result inherits. Segments are replicated, since any device may add to any."""
        spec = explicit.spec_of(data)
        before, after = spec[: self.axis], spec[self.axis + self.row_axes :]
        choices: list[tuple[Hashable, ...]] = [(None,) * len(self.rows)]
        if self.like_edges:
            if data.shape[self.axis : self.axis + self.row_axes] == self.rows:
                choices.append(spec[self.axis : self.axis + self.row_axes])
            own = explicit.spec_of(edges)
            if set(jax.tree.leaves(own)).isdisjoint(jax.tree.leaves((before, after))):
                choices.append(own[: len(self.rows)])
        columns = after if self.same_columns else ()
        return jax.P(*before, *next(filter(any, choices), choices[0]), *columns)


class Graph(NamedTuple):
    """Checked ids in the caller's shape. Without `ids`, each vector of `indices` is a segment."""

    ids: Ids | None
    indices: Ids | None = None

    def edges(self, implementation: str | None, axis_name: Hashable) -> Edges:
        ids, indices = jax.tree.map(jnp.ravel, self)
        if ids is None:
            assert self.indices
            *bags, length = self.indices.array.shape
            numbers = lax.broadcasted_iota(np.int32, (math.prod(bags), length), 0)
            ids = Ids(numbers.ravel(), math.prod(bags), known_sorted=True)
        return Edges(
            ids=ids.array,
            num_segments=ids.bound,
            ids_order=ids.order,
            ids_sorted=ids.known_sorted,
            indices=indices and indices.array,
            indices_order=indices and indices.order,
            table_rows=indices.bound if indices else 0,
            implementation=implementation,
            axis_name=axis_name,
        )


class _Plan(NamedTuple):
    """Everything static about a call."""

    name: str
    dtype: np.dtype
    layout: Layout
    implementation: str | None
    axis_name: Hashable
    out_sharding: OutSharding
    masking: Masking


def over_segments(
    formula: Formula,
    data: HostOrDevice,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None,
    dtype: np.dtype,
    options: Options,
    *,
    row_shaped: bool = False,
    needs_order: bool = False,
    masking: Masking = by_element,
) -> Array:
    """Runs a formula on checked `data`. It gives a row for each segment, unless `row_shaped`."""
    axis, fill = normal_axis(options.axis, data.shape, "data"), fill_as(options.fill_value, dtype)
    check_shape = functools.partial(check_rows, data.shape, axis)
    sorted_op = options.name if needs_order else None
    ids = read_ids(segment_ids, num_segments, options.validate, check_shape, sorted_op=sorted_op)
    rows = ids.array.shape if row_shaped else (ids.bound,)
    layout = Layout(axis, ids.array.ndim, rows, like_edges=row_shaped)
    return run(formula, Graph(ids), data, fill, dtype, layout, options, masking)


def normal_axis(axis: int, shape: tuple[int, ...], name: str) -> int:
    if not isinstance(axis, numbers.Integral) or not -len(shape) <= int(axis) < len(shape):
        raise ValueError(
            f"axis is {axis!r}, but {name} has shape {shape}. "
            f"Pass an int from {-len(shape)} to {len(shape) - 1}."
        )
    return int(axis) % len(shape)


def check_rows(data_shape: tuple[int, ...], axis: int, ids_shape: tuple[int, ...]) -> None:
    if ids_shape != data_shape[axis : axis + len(ids_shape)] or not ids_shape:
        raise ValueError(
            f"segment_ids has shape {ids_shape}, but data has shape {data_shape}. Pass one id for "
            f"each row from axis {axis} on; nothing broadcasts. "
            f"{column_advice(ids_shape, 'segment_ids')}".strip()
        )


def run(
    formula: Formula,
    graph: Graph,
    data: HostOrDevice,
    fill: HostOrDevice | None,
    dtype: np.dtype,
    layout: Layout,
    options: Options,
    masking: Masking = by_element,
) -> Array:
    formula = jax.tree_util.Partial(formula) if isinstance(formula, FunctionType) else formula
    plan = _Plan(
        name=options.name,
        dtype=dtype,
        layout=layout,
        implementation=options.implementation,
        axis_name=options.axis_name,
        out_sharding=options.out_sharding,
        masking=masking,
    )
    mask = read_mask(options.where, data.shape)
    return _sharded(plan, graph, data, mask, fill, formula)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _sharded(
    plan: _Plan, graph: Graph, data: Array, mask: Array | None, fill: Array | None, formula: Formula
) -> Array:
    graph, data, *others = jax.tree.map(jnp.asarray, (graph, data, mask, fill, formula))
    default = plan.layout.sharding(jax.tree.leaves(graph)[0], data)
    function = explicit.sharded(functools.partial(_flattened, plan), plan.out_sharding, default)
    with jax.named_scope(plan.name):  # For `explain`, and for profilers.
        return function(graph, data, *others)


def _flattened(
    plan: _Plan, graph: Graph, data: Array, mask: Array | None, fill: Array | None, formula: Formula
) -> Array:
    edges, fill = graph.edges(plan.implementation, plan.axis_name), lax.stop_gradient(fill)
    row_axes = plan.layout.row_axes

    def flat(rows: Array, mask: Array | None) -> Array:
        shape, rows = rows.shape, lax.collapse(rows, 0, row_axes)
        if mask is None:
            return formula(edges, rows, fill, plan.dtype)
        if rows.ndim > 1 and all(size == 1 for size in mask.shape[row_axes:]):
            kept = jnp.broadcast_to(mask.reshape(mask.shape[:row_axes]), shape[:row_axes])
            return formula(keeping(edges, kept.ravel()), rows, fill, plan.dtype)
        mask = jnp.broadcast_to(mask, shape).reshape(rows.shape)
        return plan.masking(formula, edges, rows, fill, plan.dtype, mask)

    def example(axes: int, rows: Array, mask: Array | None) -> Array:
        if not axes:
            result = flat(rows, mask)
            return result.reshape(plan.layout.rows + result.shape[1:])
        inner = functools.partial(example, axes - 1)
        if mask is not None and mask.shape[0] == 1:
            return jax.vmap(inner, (0, None))(rows, mask[0])
        return jax.vmap(inner)(rows, mask)

    return example(plan.layout.axis, data, mask)
