"""Softmax, log-softmax and log-sum-exp within segments."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._arguments import over_segments, values
from jsegment._backends.spec import Factor, Op
from jsegment._dtypes import accumulator, floating
from jsegment._edges import Edges
from jsegment._options import Implementation, OutSharding, Validate
from jsegment._segments import Segments


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Normalises each segment's exponentials: `out[i] = exp(data[i]) / Σ exp(data[j])`.

    The result has the shape of `data`. Padding rows hold `fill_value`, by default 0. A segment of
    only `-inf` gives 0, with finite gradients. Arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_softmax([1000.0, 3.0, 1000.0, jnp.nan], [0, 1, 0, -1]).tolist()
        [0.5, 1.0, 0.5, 0.0]
    """
    return _apply("segment_softmax", _softmax, row_shaped=True, **locals())


def segment_log_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """The logarithm of `segment_softmax`: `out[i] = data[i] − log Σ exp(data[j])`.

    Padding rows hold `fill_value`, by default `-inf`. A segment of only `-inf` gives `-inf`.

    Examples:
        >>> jsegment.segment_log_softmax([5.0, -jnp.inf, 1.0], [0, 0, -1]).tolist()
        [0.0, -inf, -inf]
    """
    return _apply("segment_log_softmax", _log_softmax, row_shaped=True, **locals())


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Takes `out[s] = log Σ exp(data[i])` over each segment, without overflow.

    An empty segment gives `fill_value`, by default `-inf`. Arguments are those of
    `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_logsumexp([1000.0, 0.0], [0, 0], 2).tolist()
        [1000.0, -inf]
    """
    return _apply("segment_logsumexp", _logsumexp, **locals())


def _apply(name: str, finish: Any, data: Any, **call: Any) -> Array:
    data, dtype = values(data, "data", real_for=name)
    return over_segments(_rule, data, dtype=floating(dtype), finish=finish, **call)


class _Sums(NamedTuple):
    """Each segment's `Σ exp(x)` is `total × exp(center)`. Neither has a derivative."""

    center: Array
    total: Array

    def positive(self) -> Array:
        """`total`, but 1 for a segment with nothing above `-inf`, whose terms are all 0."""
        return jnp.maximum(self.total, 1)


def _rule(edges: Edges, data: Array, fill: Any, dtype: np.dtype, finish: Any) -> Array:
    data, wide = data.astype(dtype), accumulator(dtype)
    probe = lax.stop_gradient(data)
    # A finite center makes the terms of a segment of only `-inf` 0, and not NaN.
    center = jnp.maximum(edges.reduce(wide, op=Op.max, table=probe), jnp.finfo(wide).min)
    total = edges.reduce(wide, factor=Factor.exp, probe=probe, center=center)
    return finish(dtype, edges, data, _Sums(center, total), fill)


def _weighted_mean(edges: Edges, x: Array, sums: _Sums, tangent: Array) -> tuple[Array, Array]:
    """The softmax, and the mean of the tangent under it."""
    softmax = _softmax(accumulator(x.dtype), edges, x, sums, None)
    return softmax, edges.reduce(softmax.dtype, table=tangent, weights=softmax)


def _centered(edges: Edges, x: Array, sums: _Sums, tangent: Array) -> tuple[Array, Array]:
    """The softmax, and the tangent of its logarithm."""
    tangent = tangent.astype(accumulator(x.dtype))
    softmax, mean = _weighted_mean(edges, x, sums, tangent)
    return softmax, tangent - edges.spread(mean.dtype, segments=mean)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(dtype: np.dtype, edges: Edges, x: Array, sums: _Sums, fill: Any) -> Array:
    scale = 1 / sums.positive()
    return edges.spread(
        dtype, factor=Factor.exp, probe=x, center=sums.center, segments=scale, fill=fill
    )


@_softmax.defjvp
def _softmax_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, x, sums, fill = primals
    softmax, tangent = _centered(edges, x, sums, tangents[1])
    result = (
        softmax.astype(dtype) if fill is None else edges.spread(dtype, table=softmax, fill=fill)
    )
    return result, edges.spread(dtype, table=tangent, weights=softmax)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_softmax(dtype: np.dtype, edges: Edges, x: Array, sums: _Sums, fill: Any) -> Array:
    shifts = {"center": sums.center, "offset": jnp.log(sums.positive())}
    fill = -np.inf if fill is None else fill
    return edges.spread(dtype, factor=Factor.deviation, probe=x, fill=fill, **shifts)


@_log_softmax.defjvp
def _log_softmax_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, x, sums, _ = primals
    _, tangent = _centered(edges, x, sums, tangents[1])
    return _log_softmax(dtype, *primals), edges.spread(dtype, table=tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logsumexp(dtype: np.dtype, edges: Edges, x: Array, sums: _Sums, fill: Any) -> Array:
    result = jnp.where(jnp.isposinf(sums.center), np.inf, sums.center + jnp.log(sums.total))
    return edges.fill_empty(result.astype(dtype), fill)


@_logsumexp.defjvp
def _logsumexp_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, x, sums, _ = primals
    _, tangent = _weighted_mean(edges, x, sums, tangents[1])
    return _logsumexp(dtype, *primals), tangent.astype(dtype)
