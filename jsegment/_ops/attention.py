"""Dot products between the ends of edges, and attention by them."""

import math
from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._backends.xla_scatter import align
from jsegment._dtypes import accumulator, floating, summed
from jsegment._frontend.arrays import HostOrDevice, as_array, fill_as, values
from jsegment._frontend.canonical import Graph, Layout, run
from jsegment._frontend.options import Implementation, Options, Validate
from jsegment._frontend.segments import Segments, read_ends
from jsegment._ops.descriptions import SUM
from jsegment._ops.gather import leads, promoted
from jsegment._ops.softmax import softmax
from jsegment._primitive.edges import Edges, Terms
from jsegment._pytree import pytree, static


def gather_dot(
    sources: ArrayLike,
    senders: ArrayLike | Segments,
    targets: ArrayLike,
    receivers: ArrayLike | Segments,
    *,
    fill_value: ArrayLike | None = 0,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """Scores each edge: `out[e] = (sources[senders[e]] * targets[receivers[e]]).sum(-1)`.

    Tables `[V, ..., D]` and `[S, ..., D]` give `[E, ...]`. An edge with a negative end is padding,
    and holds `fill_value`. The other arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> nodes = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> jsegment.gather_dot(nodes, [0, 1, -1], nodes, [1, 1, 0]).tolist()
        [11.0, 25.0, 0.0]
    """
    options = Options(
        name="gather_dot", fill_value=fill_value, validate=validate, implementation=implementation
    )
    (rows, own), (others, other) = values(sources, "sources"), values(targets, "targets")
    _check_alike(rows, "sources", others, "targets")
    dtype = summed(jnp.result_type(own, other))
    fill = fill_as(SUM.fill(fill_value, dtype), dtype)
    tables = ("sources", rows.shape[0]), ("targets", others.shape[0])
    indices, ids = read_ends(senders, receivers, *tables, validate)
    layout = Layout(0, 1, ids.array.shape, like_edges=True, same_columns=False)
    return run(_Dot(others), Graph(ids, indices), rows, fill, dtype, layout, options)


def segment_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    senders: ArrayLike | Segments,
    receivers: ArrayLike | Segments,
    *,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
) -> Array:
    """Sums each receiver's senders' values by the softmax of `scale × key · query + bias`.

    An edge with a negative end is padding. A receiver with no edge, or only scores of `-inf`, gets
    0. Arguments not listed are those of `unsorted_segment_sum`.

    Args:
        query: `[S, ..., D]`, a row for each receiver. The middle axes are heads.
        key: `[V, ..., D]`, a row for each sender.
        value: `[V, ..., C]`.
        bias: `[E]` or `[E, ...]`, in which an axis of size 1 broadcasts.
        scale: A scalar, which may be traced. `None` means `1 / √D`.

    Returns:
        `[S, ..., C]`.

    Examples:
        >>> query, key, value = jnp.ones((2, 4)), jnp.ones((3, 4)), jnp.array([[1.0], [3.0], [9.0]])
        >>> jsegment.segment_attention(query, key, value, [0, 1], [0, 0]).tolist()
        [[2.0], [0.0]]
    """
    options = Options(
        name="segment_attention",
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
    )
    given = {"query": query, "key": key, "value": value}
    (queries, keys, rows), dtypes = zip(
        *(values(x, name, real_for=options.name) for name, x in given.items()), strict=True
    )
    _check_alike(queries, "query", keys, "key")
    if rows.shape[:-1] != keys.shape[:-1]:
        raise ValueError(
            f"value has shape {rows.shape}, but key has shape {keys.shape}. Make all but their "
            "last axes agree."
        )
    tables = ("key", keys.shape[0]), ("query", queries.shape[0])
    indices, ids = read_ends(senders, receivers, *tables, validate)
    edges, heads, shifts = ids.array.shape, keys.shape[1:-1], None
    if bias is not None:
        shifts, _ = values(bias, "bias", real_for=options.name)
        if not leads(shifts.shape, edges, heads):
            raise ValueError(f"bias has shape {shifts.shape}. Pass {edges} or {edges + heads}.")
    factor = as_array(1 / math.sqrt(max(keys.shape[-1], 1)) if scale is None else scale, "scale")
    if factor.ndim or not jnp.isdtype(factor.dtype, ("real floating", "integral")):
        raise ValueError(f"scale must be a real scalar, but is {scale!r}.")
    formula = _Attention(queries, keys, factor, shifts, len(edges))
    dtype, layout = floating(jnp.result_type(*dtypes)), Layout(0, 1, (ids.bound,))
    return run(formula, Graph(ids, indices), rows, None, dtype, layout, options)


def _check_alike(a: HostOrDevice, name: str, b: HostOrDevice, other: str) -> None:
    if a.ndim < 2 or a.shape[1:] != b.shape[1:]:
        raise ValueError(
            f"{name} has shape {a.shape}, and {other} has shape {b.shape}. Pass rows of one shape, "
            "with a last axis to sum over."
        )


@pytree
class _Dot:
    targets: HostOrDevice

    def __call__(self, edges: Edges, sources: Array, fill: Array | None, dtype: np.dtype) -> Array:
        tables = (promoted(jnp.asarray(x), dtype, edges) for x in (sources, self.targets))
        return edges.dot(dtype, next(tables), next(tables), fill)


@pytree
class _Attention:
    query: HostOrDevice
    key: HostOrDevice
    scale: HostOrDevice
    bias: HostOrDevice | None
    edge_axes: int = static()

    def __call__(self, edges: Edges, value: Array, fill: Array | None, dtype: np.dtype) -> Array:
        wide = accumulator(dtype)
        scores = _Dot(self.query)(edges, jnp.asarray(self.key), None, wide)
        scores *= jnp.asarray(self.scale).astype(wide)
        if self.bias is not None:
            bias = lax.collapse(jnp.asarray(self.bias), 0, self.edge_axes)
            scores += align(bias.astype(wide), scores)
        shares = softmax(edges.without_table(), scores, None, wide)
        return edges.reduce(dtype, Terms(promoted(value, dtype, edges), shares))
