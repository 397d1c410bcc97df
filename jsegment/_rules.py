"""The six reductions on canonical arguments, with their derivatives.

Each derivative is a sum of tangents times one local factor for each row: 1, 1 / count, a tie mask,
or the product of the others. Reverse mode is the transpose of that sum.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jsegment import _collectives
from jsegment._backends import xla, xla_scans, xla_scatter
from jsegment._backends.spec import Factor, Op, Scale
from jsegment._dtypes import INT32, INT32_MAX, accumulator, is_inexact
from jsegment._edges import Edges


class Ties(NamedTuple):
    """Which rows share the derivative of a maximum or minimum."""

    rule: str
    tolerance: float


def total(
    edges: Edges, data: Array, fill: Array | None, dtype: Any, *, scale: Scale, weights: Any = None
) -> Array:
    """The sum, the mean or sqrt_n. The primitive is linear, and differentiates itself."""
    return edges.reduce(dtype, table=data, weights=weights, scale=scale, fill=fill)


def product(edges: Edges, data: Array, fill: Array | None, dtype: Any) -> Array:
    if edges.axis_name is not None:
        partial = product(edges.local(), data, None, accumulator(dtype))
        joined = _collectives.join(Op.prod, partial, edges.axis_name)
        return edges.fill_empty(joined.astype(dtype), fill)
    return (_product if is_inexact(dtype) else _product.fun)(dtype, edges, data, fill)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(dtype: Any, edges: Edges, data: Array, fill: Array | None) -> Array:
    return edges.reduce(dtype, op=Op.prod, table=data, fill=fill)


@_product.defjvp
def _product_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, data, _ = primals
    tangent = edges.reduce(dtype, table=tangents[1], weights=_others(edges, data))
    return _product(dtype, *primals), tangent


@jax.custom_jvp
def _others(edges: Edges, data: Array) -> Array:
    return edges.spread(accumulator(data.dtype), op=Op.others, table=data)


@_others.defjvp
def _others_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, data = primals

    def polynomial(x: Array) -> Array:
        x = edges.spread(accumulator(x.dtype), table=x, fill=1)
        return xla_scans.others_polynomial(x, xla.narrow(edges.ids))

    return _others(*primals), jax.jvp(polynomial, (data,), (tangents[1],))[1]


def extreme(
    edges: Edges, data: Array, fill: Array, dtype: Any, *, op: Op, ties: Ties, weights: Any = None
) -> Array:
    """The maximum or the minimum."""
    function = _extreme if is_inexact(dtype) else _extreme.fun
    return function(op, ties, dtype, edges, data, weights, fill)


def first_position(edges: Edges, **tie: Any) -> Array:
    """The first edge of each segment whose probe ties with the center, or -1."""
    own = edges.local().reduce(INT32, op=Op.min, factor=Factor.position, **tie)
    own = jnp.where(own == INT32_MAX, -1, own)
    return own if edges.axis_name is None else _collectives.keep_first(own, edges.axis_name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _extreme(
    op: Op, ties: Ties, dtype: Any, edges: Edges, data: Array, weights: Any, fill: Array
) -> Array:
    return edges.reduce(dtype, op=op, table=data, weights=weights, fill=fill)


@functools.partial(_extreme.defjvp, symbolic_zeros=True)
def _extreme_jvp(
    op: Op, ties: Ties, dtype: Any, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    edges, data, weights, _ = primals
    _, data_tangent, weights_tangent, _ = tangents
    # A weighted row must be compared with the extreme before that is rounded.
    result = _extreme(op, ties, dtype if weights is None else accumulator(dtype), *primals)
    mask = jax.lax.stop_gradient({"probe": data, "probe_weights": weights, "center": result})
    mask["tolerance"] = ties.tolerance
    if ties.rule == "first":
        mask = {"factor": Factor.first, "center": first_position(edges, **mask)}
    else:
        mask["factor"] = Factor.tie

    wide = dtype if weights is None and ties.rule != "split" else accumulator(dtype)
    terms = []
    if not isinstance(data_tangent, SymbolicZero):
        terms.append(edges.reduce(wide, table=data_tangent, weights=weights, **mask))
    if weights is not None and not isinstance(weights_tangent, SymbolicZero):
        terms.append(edges.reduce(wide, table=data, weights=weights_tangent, **mask))
    tangent = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)
    if ties.rule == "split":
        tangent = xla_scatter.scaled(tangent, edges.reduce(INT32, **mask), Scale.mean)
    return result.astype(dtype), tangent.astype(dtype)
