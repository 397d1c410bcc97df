"""The maximum and the minimum, whose derivative sums the tangents of the rows that tie."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jsegment._backends.spec import Factor, Op, Scale
from jsegment._backends.xla_scatter import identity, scaled
from jsegment._dtypes import INT32, accumulator, is_inexact
from jsegment._frontend.options import TieRule
from jsegment._primitive.edges import Edges, Probe, Terms

_Inputs = tuple[Edges, Array, Array | None, Array | None]


class Ties(NamedTuple):
    """Which rows share the derivative."""

    rule: TieRule | Literal["jax"]  # That is "split", but for NaN and the identity.
    tolerance: float
    shrinks: bool = False  # Whether that is multiplied by min(1, |result|).


def extreme(
    op: Op,
    ties: Ties,
    dtype: np.dtype,
    edges: Edges,
    data: Array,
    weights: Array | None,
    fill: Array | None,
) -> Array:
    function = _extreme if is_inexact(dtype) else _extreme.fun
    return function(op, ties, dtype, (edges, data, weights, fill))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _extreme(op: Op, ties: Ties, dtype: np.dtype, inputs: _Inputs) -> Array:
    edges, data, weights, fill = inputs
    return edges.reduce(dtype, Terms(data, weights), op, fill=fill)


@functools.partial(_extreme.defjvp, symbolic_zeros=True)
def _extreme_jvp(
    op: Op, ties: Ties, dtype: np.dtype, primals: tuple[_Inputs], tangents: tuple[_Inputs]
) -> tuple[Array, Array]:
    (edges, data, weights, _), (_, data_tangent, weights_tangent, _) = primals[0], tangents[0]
    # A weighted row must be compared with the extreme before that is rounded.
    result = _extreme(op, ties, dtype if weights is None else accumulator(dtype), *primals)
    center, rows, factors = lax.stop_gradient((result, data, weights))
    tied = Probe(
        Factor.tie, rows, center, weights=factors, tolerance=ties.tolerance, shrinks=ties.shrinks
    )
    if ties.rule == "first":
        first = edges.first(Terms(probe=tied._replace(factor=Factor.position)))
        tied = Probe(Factor.first, center=first)

    wide = dtype if weights is None and ties.rule in ("all", "first") else accumulator(dtype)
    terms = []
    if not isinstance(data_tangent, SymbolicZero):
        terms.append(edges.reduce(wide, Terms(data_tangent, weights, probe=tied)))
    if weights is not None and not isinstance(weights_tangent, SymbolicZero):
        terms.append(edges.reduce(wide, Terms(data, weights_tangent, probe=tied)))
    tangent = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)
    if ties.rule == "split":
        tangent = scaled(tangent, edges.reduce(INT32, Terms(probe=tied)), Scale.mean)
    elif ties.rule == "jax":
        # The identity that a scatter starts from ties too, and a NaN ties with nothing.
        starts = center == identity(op, center.dtype)
        counts = edges.reduce(INT32, Terms(probe=tied)) + starts.astype(INT32)
        tangent = jnp.where(jnp.isnan(center), 0, scaled(tangent, counts, Scale.mean))
    return result.astype(dtype), tangent.astype(dtype)
