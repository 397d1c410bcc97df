"""The fused gather: message passing and embedding bags."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment import _ids
from jsegment._arguments import column_advice, edges_for, fill_as, read_ids, values
from jsegment._dtypes import accumulator, is_inexact
from jsegment._edges import Edges
from jsegment._kinds import reduction
from jsegment._options import Implementation, OutSharding, TieRule, Validate, check_modes, one_of
from jsegment._run import Layout, Rule, run
from jsegment._segments import Segments


def gather_reduce(
    table: ArrayLike,
    indices: ArrayLike | Segments,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    *,
    op: Literal["sum", "mean", "sqrt_n", "max", "min"] = "sum",
    weights: ArrayLike | None = None,
    fill_value: ArrayLike | None = 0,
    ties: TieRule = "split",
    tie_atol: float | None = None,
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
        weights: The shape of `indices`, followed by any leading part of `table.shape[1:]`: one
            weight for each edge, for each head or for each channel.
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
    one_of(op, "op", ("sum", "mean", "sqrt_n", "max", "min"))
    check_modes(validate, implementation, out_sharding)
    real_for = f"op={op!r}" if op in ("max", "min") else None
    rows, dtype = values(table, "table", real_for=real_for)
    _ids.check_size(rows.shape[0], "table.shape[0]")
    if not isinstance(indices, Segments):
        indices = _ids.integers(indices, "indices")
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

    if weights is not None:
        weights, weights_dtype = values(weights, "weights", real_for=real_for)
        shapes = [picks.shape + rows.shape[1:end] for end in range(1, rows.ndim + 1)]
        if weights.shape not in shapes:
            raise ValueError(
                f"weights has shape {weights.shape}, but indices has shape {picks.shape} and table "
                f"has shape {rows.shape}. Pass weights of shape {' or '.join(map(str, shapes))}."
            )
        dtype = np.dtype(jnp.result_type(dtype, weights_dtype))
    call = reduction(f"unsorted_segment_{op}", dtype, fill_value, ties, tie_atol)
    fill = fill_as(call.pop("fill_value"), call["dtype"])

    if segment_ids is None:
        result_rows = picks.shape[:-1]
        bags = math.prod(result_rows)
        _ids.check_size(bags, "The number of bags in indices")
        if num_segments is not None and _ids.static_size(num_segments, "num_segments") != bags:
            raise ValueError(
                f"num_segments is {num_segments}, but segment_ids is None and indices has {bags} "
                "bags. Pass segment_ids, or leave num_segments out."
            )
        edges = Edges(ids=None, ids_sorted=True, num_segments=bags, implementation=implementation)
    else:
        edges = edges_for(
            segment_ids, num_segments, check_shape, validate=validate, implementation=implementation
        )
        result_rows = (edges.num_segments,)
    # Last, since this reads every index.
    names = ("indices", "table.shape[0]")
    picks, order, size = read_ids(indices, rows.shape[0], validate, names=names)
    edges = dataclasses.replace(
        edges, indices=picks, indices_order=order, table_rows=size, axis_name=axis_name
    )
    call |= {"inner": call.pop("rule"), "shape": picks.shape}
    return run(
        _rule,
        edges,
        rows,
        fill,
        layout=Layout(0, 1, result_rows, like_edges=segment_ids is None),
        out_sharding=out_sharding,
        arrays={"weights": weights},
        **call,
    )


def _rule(
    edges: Edges,
    table: Array,
    fill: Any,
    dtype: np.dtype,
    *,
    weights: Any,
    inner: Rule,
    shape: tuple[int, ...],
    **options: Any,
) -> Array:
    def promoted(operand: Array) -> Array:
        """Half precision is widened as it is read, and needs no copy."""
        as_read = is_inexact(operand.dtype) and accumulator(operand.dtype) == accumulator(dtype)
        return operand if as_read else operand.astype(dtype)

    if edges.ids is None:
        bags = lax.broadcasted_iota(np.int32, (edges.num_segments, shape[-1]), 0)
        edges = dataclasses.replace(edges, ids=bags.ravel())
    if weights is not None:
        weights = promoted(lax.collapse(weights, 0, len(shape)))
    table = promoted(table)
    if edges.axis_name is not None:
        # The devices' gradients of a shared table must be added before they are rounded.
        table = table.astype(accumulator(table.dtype))
    return inner(edges, table, fill, dtype, weights=weights, **options)
