"""The fused gather: message passing and embedding bags."""

import math
from collections.abc import Hashable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._dtypes import accumulator, is_inexact, real_part
from jsegment._frontend.arrays import HostOrDevice, fill_as, values
from jsegment._frontend.canonical import Graph, Layout, run
from jsegment._frontend.ids import check_size, column_advice, integers, static_size
from jsegment._frontend.options import (
    Implementation,
    Options,
    OutSharding,
    TieRule,
    Validate,
    non_negative,
    one_of,
)
from jsegment._frontend.segments import Segments, read_ids
from jsegment._ops.descriptions import MAX, MEAN, MIN, SQRT_N, SUM, Reduction
from jsegment._ops.moments import Variance
from jsegment._primitive.edges import Edges
from jsegment._pytree import pytree, static

REDUCTIONS = {"sum": SUM, "mean": MEAN, "sqrt_n": SQRT_N, "max": MAX, "min": MIN}
_SPREADS = ("var", "std")


def gather_reduce(
    table: ArrayLike,
    indices: ArrayLike | Segments,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    *,
    op: Literal["sum", "mean", "sqrt_n", "max", "min", "var", "std"] = "sum",
    weights: ArrayLike | None = None,
    fill_value: ArrayLike | None = 0,
    ties: TieRule = "split",
    tie_atol: float | None = None,
    ddof: float = 0,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Reduces weighted rows of a table: `out[s] = op(weights[e] × table[indices[e]])` over the
    edges `e` whose `segment_ids[e] == s`.

    The kernels never hold the gathered rows, forward or backward. The result is differentiable in
    `table` and in `weights`. Arguments not listed are those of `unsorted_segment_max`.

    Args:
        table: The rows to gather, along axis 0.
        indices: Which row each edge takes, in any shape. A negative index is padding, and is not
            counted. A `Segments` over the table's rows also gives the table's gradient its sort.
        segment_ids: Each edge's segment, in the shape of `indices`. `None` reduces the last axis
            of `indices`, so that bags `[B, L]` give `[B, D]`.
        op: The reduction. `"mean"` and `"sqrt_n"` divide by the count, whatever the weights.
            `"var"` and `"std"` are those of `segment_var`, with its `ddof`.
        weights: The shape of `indices`, followed by any leading part of `table.shape[1:]`: one
            weight for each edge, for each head or for each channel. An axis of size 1 broadcasts.
        axis_name: An axis that the edges are split over. `indices` point into each device's own
            `table`, which is usually the same on all.

    Returns:
        An array with a row for each segment, of `jnp.result_type(table, weights)`.

    Examples:
        >>> table = jnp.array([[1.0, 2.0], [10.0, 20.0]])
        >>> jsegment.gather_reduce(table, [0, 1, 1], [0, 0, 1], weights=[1, 2, 3]).tolist()
        [[21.0, 42.0], [30.0, 60.0]]
        >>> jsegment.gather_reduce(table, [[0, 1], [1, -1]], op="mean").tolist()
        [[5.5, 11.0], [10.0, 20.0]]
    """
    options = Options(
        name="gather_reduce",
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
    )
    one_of(op, "op", (*REDUCTIONS, *_SPREADS))
    # A variance has the dtypes and the fill of a mean.
    reduction, ddof = REDUCTIONS.get(op, MEAN).with_ties(ties, tie_atol), non_negative(ddof, "ddof")
    real_for = f"op={op!r}" if reduction.ties else None
    rows, dtype = values(table, "table", real_for=real_for)
    check_size(rows.shape[0], "table.shape[0]")
    if not isinstance(indices, Segments):
        indices = integers(indices, "indices")
    picks = indices.ids if isinstance(indices, Segments) else indices
    if not picks.shape:
        raise ValueError("indices is a scalar, but needs an axis of edges. Pass an array.")

    def check_shape(shape: tuple[int, ...]) -> None:
        if shape != picks.shape:
            raise ValueError(
                f"segment_ids has shape {shape}, but indices has shape {picks.shape}. Pass one id "
                "for each index; nothing broadcasts. "
                f"{column_advice(shape, 'segment_ids') or column_advice(picks.shape, 'indices')}"
            )

    factors = None
    if weights is not None:
        factors, weights_dtype = values(weights, "weights", real_for=real_for)
        shapes = [picks.shape + rows.shape[1:end] for end in range(1, rows.ndim + 1)]
        if not leads(factors.shape, picks.shape, rows.shape[1:]):
            raise ValueError(
                f"weights has shape {factors.shape}, but indices has shape {picks.shape} and table "
                f"has shape {rows.shape}. Pass weights of shape {' or '.join(map(str, shapes))}, "
                "in which a later axis may be 1."
            )
        dtype = np.dtype(jnp.result_type(dtype, weights_dtype))
    terms = reduction.dtype(dtype)
    dtype = real_part(terms) if op in _SPREADS else terms
    fill = fill_as(reduction.fill(fill_value, dtype), dtype)

    if segment_ids is None:
        bags = math.prod(picks.shape[:-1])
        check_size(bags, "The number of bags in indices")
        if num_segments is not None and static_size(num_segments, "num_segments") != bags:
            raise ValueError(
                f"num_segments is {num_segments}, but segment_ids is None and indices has {bags} "
                "bags. Pass segment_ids, or leave num_segments out."
            )
        ids, layout = None, Layout(0, 1, picks.shape[:-1], like_edges=True)
    else:
        ids = read_ids(segment_ids, num_segments, validate, check_shape)
        layout = Layout(0, 1, (ids.bound,))
    # Last, since this reads every index.
    checked = read_ids(indices, rows.shape[0], validate, names=("indices", "table.shape[0]"))
    inner = Variance(ddof, root=op == "std") if op in _SPREADS else reduction
    formula = Gathered(inner, factors, picks.ndim, terms)
    return run(formula, Graph(ids, checked), rows, fill, dtype, layout, options)


def leads(shape: tuple[int, ...], edges: tuple[int, ...], row: tuple[int, ...]) -> bool:
    """Whether `shape` is that of the edges, and then broadcasts to a leading part of a row's."""
    later = shape[len(edges) :]
    fits = (size in (1, whole) for size, whole in zip(later, row, strict=False))
    return shape[: len(edges)] == edges and len(later) <= len(row) and all(fits)


@pytree
class Gathered:
    reduction: Reduction | Variance
    weights: HostOrDevice | None
    edge_axes: int = static()
    term_dtype: np.dtype = static()

    def __call__(self, edges: Edges, table: Array, fill: Array | None, dtype: np.dtype) -> Array:
        table = promoted(table, self.term_dtype, edges)
        if self.weights is None:
            return self.reduction(edges, table, fill, dtype)
        weights = lax.collapse(jnp.asarray(self.weights), 0, self.edge_axes)
        # The axes that the weights have must lead.
        shared = [
            axis for axis in range(1, weights.ndim) if weights.shape[axis] != table.shape[axis]
        ]
        own = [axis for axis in range(weights.ndim) if axis not in shared]
        order = [*own, *(axis for axis in range(table.ndim) if axis not in own)]
        weights = promoted(weights.squeeze(tuple(shared)), self.term_dtype, edges.local())
        result = self.reduction(edges, table.transpose(order), fill, dtype, weights)
        return result.transpose([order.index(axis) for axis in range(table.ndim)])


def promoted(operand: Array, dtype: np.dtype, edges: Edges) -> Array:
    """Half precision is widened as it is read, and needs no copy."""
    as_read = is_inexact(operand.dtype) and accumulator(operand.dtype) == accumulator(dtype)
    operand = operand if as_read else operand.astype(dtype)
    # The devices' gradients of a shared table must be added before they are rounded.
    return operand if edges.axis_name is None else operand.astype(accumulator(operand.dtype))
