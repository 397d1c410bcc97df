"""Softmax, log-softmax and log-sum-exp within segments."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._backends.spec import Factor, Op
from jsegment._dtypes import accumulator, floating
from jsegment._frontend import masks
from jsegment._frontend.arrays import values
from jsegment._frontend.canonical import over_segments
from jsegment._frontend.options import Implementation, Options, OutSharding, Validate
from jsegment._frontend.segments import Segments
from jsegment._primitive.edges import Edges, Probe, Terms


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
    options = Options(
        name="segment_softmax",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    rows, dtype = values(data, "data", real_for=options.name)
    return over_segments(
        softmax,
        rows,
        segment_ids,
        num_segments,
        floating(dtype),
        options,
        row_shaped=True,
        masking=masks.in_place,
    )


def segment_log_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
    options = Options(
        name="segment_log_softmax",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    rows, dtype = values(data, "data", real_for=options.name)
    return over_segments(
        log_softmax,
        rows,
        segment_ids,
        num_segments,
        floating(dtype),
        options,
        row_shaped=True,
        masking=masks.in_place,
    )


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
    options = Options(
        name="segment_logsumexp",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    rows, dtype = values(data, "data", real_for=options.name)
    return over_segments(
        logsumexp,
        rows,
        segment_ids,
        num_segments,
        floating(dtype),
        options,
        masking=masks.in_place,
    )


def softmax(edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
    return _softmax(dtype, _Scores.of(edges, data.astype(dtype)), fill)


def log_softmax(edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
    return _log_softmax(dtype, _Scores.of(edges, data.astype(dtype)), fill)


def logsumexp(edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
    return _logsumexp(dtype, _Scores.of(edges, data.astype(dtype)), fill)


class _Scores(NamedTuple):
    """Each segment's `Σ exp(x)` is `total × exp(center)`. Neither of those has a derivative."""

    edges: Edges
    x: Array
    center: Array
    total: Array

    @staticmethod
    def of(edges: Edges, x: Array) -> "_Scores":
        rows, wide = lax.stop_gradient(x), accumulator(x.dtype)
        # A finite center makes the terms of a segment of only `-inf` 0, and not NaN.
        center = jnp.maximum(edges.reduce(wide, Terms(rows), Op.max), jnp.finfo(wide).min)
        total = edges.reduce(wide, Terms(probe=Probe(Factor.exp, rows, center)))
        return _Scores(edges, x, center, total)

    def positive(self) -> Array:
        """`total`, but 1 for a segment with nothing above `-inf`, whose terms are all 0."""
        return jnp.maximum(self.total, 1)

    def weighted_mean(self, tangent: Array) -> tuple[Array, Array]:
        """The softmax, and the mean of the tangent under it."""
        shares = _softmax(self.total.dtype, self, None)
        return shares, self.edges.reduce(shares.dtype, Terms(tangent, shares))

    def centered(self, tangent: Array) -> tuple[Array, Array]:
        """The softmax, and the tangent of its logarithm."""
        tangent = tangent.astype(self.total.dtype)
        shares, mean = self.weighted_mean(tangent)
        # The gradient of a subtraction would take a pass to negate every row.
        return shares, tangent + self.edges.map(mean.dtype, Terms(segments=-mean))


_Inputs = tuple[_Scores, Array | None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(dtype: np.dtype, scores: _Scores, fill: Array | None) -> Array:
    probe = Probe(Factor.exp, scores.x, scores.center)
    return scores.edges.map(dtype, Terms(segments=1 / scores.positive(), probe=probe), fill)


@_softmax.defjvp
def _softmax_jvp(dtype: np.dtype, primals: _Inputs, tangents: _Inputs) -> tuple[Array, Array]:
    scores, fill = primals
    shares, tangent = scores.centered(tangents[0].x)
    result = shares.astype(dtype) if fill is None else scores.edges.map(dtype, Terms(shares), fill)
    return result, scores.edges.map(dtype, Terms(tangent, shares))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_softmax(dtype: np.dtype, scores: _Scores, fill: Array | None) -> Array:
    probe = Probe(Factor.deviation, scores.x, scores.center, jnp.log(scores.positive()))
    return scores.edges.map(dtype, Terms(probe=probe), -np.inf if fill is None else fill)


@_log_softmax.defjvp
def _log_softmax_jvp(dtype: np.dtype, primals: _Inputs, tangents: _Inputs) -> tuple[Array, Array]:
    _, tangent = primals[0].centered(tangents[0].x)
    return _log_softmax(dtype, *primals), primals[0].edges.map(dtype, Terms(tangent))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logsumexp(dtype: np.dtype, scores: _Scores, fill: Array | None) -> Array:
    result = jnp.where(jnp.isposinf(scores.center), np.inf, scores.center + jnp.log(scores.total))
    return scores.edges.fill_empty(result.astype(dtype), fill)


@_logsumexp.defjvp
def _logsumexp_jvp(dtype: np.dtype, primals: _Inputs, tangents: _Inputs) -> tuple[Array, Array]:
    _, tangent = primals[0].weighted_mean(tangents[0].x)
    return _logsumexp(dtype, *primals), tangent.astype(dtype)
