"""Variance, standard deviation and normalisation within segments."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._arguments import over_segments, values
from jsegment._backends.spec import Factor, Scale
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import accumulator, floating
from jsegment._edges import Edges
from jsegment._options import Implementation, OutSharding, Validate, non_negative
from jsegment._segments import Segments


def segment_var(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    ddof: float = 0,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """The variance of each segment: `out[s] = Σ |data[i] − mean[s]|² / (count[s] − ddof)`.

    A large mean costs no accuracy. The result is 0 where `count ≤ ddof`, or `fill_value` if the
    segment is empty. The other arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_var([10000.0, 10001.0, 10002.0], [0, 0, 0], ddof=1).tolist()
        [1.0]
    """
    return _spread_of(root=False, **locals())


def segment_std(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    ddof: float = 0,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """The square root of `segment_var`. Its gradient is 0 on a segment whose rows are equal.

    Examples:
        >>> jsegment.segment_std([1.0, 5.0, 7.0], [0, 0, 1]).tolist()
        [2.0, 0.0]
    """
    return _spread_of(root=True, **locals())


def segment_normalize(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    eps: float = 1e-5,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Standardises each segment: `out[i] = (data[i] − mean[s]) / √(var[s] + eps)`.

    The result has the shape of `data`. Padding rows hold `fill_value`, by default 0. The other
    arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_normalize([1.0, 5.0, 9.0], [0, 0, -1], eps=0).tolist()
        [-1.0, 1.0, 0.0]
    """
    return _normalize(**locals())


def _spread_of(data: Any, ddof: float, **call: Any) -> Array:
    data, dtype = values(data, "data")
    real = np.dtype(jnp.finfo(floating(dtype)).dtype)
    return over_segments(_spread_rule, data, dtype=real, ddof=non_negative(ddof, "ddof"), **call)


def _normalize(data: Any, eps: float, **call: Any) -> Array:
    data, dtype = values(data, "data")
    call |= {"dtype": floating(dtype), "eps": non_negative(eps, "eps")}
    return over_segments(_normalize_rule, data, row_shaped=True, **call)


def _spread_rule(
    edges: Edges, data: Array, fill: Any, dtype: np.dtype, ddof: float, root: bool
) -> Array:
    x = data.astype(floating(data.dtype))
    result = _variance(edges, x, _mean(edges, x))
    if ddof:
        counts = align(edges.counts(), result).astype(result.dtype)
        result = jnp.where(counts > ddof, result, 0) * (
            counts / jnp.where(counts > ddof, counts - ddof, 1)
        )
    if root:
        result = jnp.where(result == 0, 0, jnp.sqrt(jnp.where(result == 0, 1, result)))
    return edges.fill_empty(result.astype(dtype), fill)


def _normalize_rule(edges: Edges, data: Array, fill: Any, dtype: np.dtype, eps: float) -> Array:
    x = data.astype(dtype)
    return _standardized(eps, edges, x, _mean(edges, x), fill)


def _mean(edges: Edges, x: Array) -> dict[str, Array]:
    """Each segment's mean as `center + offset`: the nearest float, and what that leaves over."""
    x, wide = lax.stop_gradient(x), accumulator(x.dtype)
    rough = edges.reduce(wide, table=x, scale=Scale.mean)
    error = edges.reduce(wide, factor=Factor.deviation, probe=x, center=rough, scale=Scale.mean)
    # Without the barrier, XLA would simplify the offset to 0.
    center = lax.optimization_barrier(rough + error)
    return {"center": center, "offset": error - (center - rough)}


@jax.custom_jvp
def _deviations(edges: Edges, x: Array, mean: dict[str, Array]) -> Array:
    return edges.spread(accumulator(x.dtype), factor=Factor.deviation, probe=x, **mean)


@_deviations.defjvp
def _deviations_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, wide = primals[0], accumulator(primals[1].dtype)
    tangent = tangents[1].astype(wide)
    mean = edges.reduce(wide, table=tangent, scale=Scale.mean)
    return _deviations(*primals), edges.spread(wide, table=tangent) - edges.spread(
        wide, segments=mean
    )


@jax.custom_jvp
def _variance(edges: Edges, x: Array, mean: dict[str, Array]) -> Array:
    excess = jnp.abs(mean["offset"]) ** 2
    about_center = edges.reduce(
        excess.dtype, factor=Factor.square, probe=x, center=mean["center"], scale=Scale.mean
    )
    return jnp.maximum(about_center - excess, 0)


@_variance.defjvp
def _variance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    weights = _deviations(*primals).conj()
    half = primals[0].reduce(weights.dtype, table=tangents[1], weights=weights, scale=Scale.mean)
    return _variance(*primals), 2 * half.real


def _scale(eps: float, edges: Edges, x: Array, mean: dict[str, Array]) -> Array:
    return lax.rsqrt(_variance(edges, x, mean) + eps).astype(accumulator(x.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standardized(eps: float, edges: Edges, x: Array, mean: dict[str, Array], fill: Any) -> Array:
    scale = _scale(eps, edges, x, mean)
    return edges.spread(
        x.dtype, factor=Factor.deviation, probe=x, segments=scale, fill=fill, **mean
    )


@_standardized.defjvp
def _standardized_jvp(eps: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, x, mean, fill = primals

    def in_two_steps(x: Array) -> Array:
        rows = x.astype(accumulator(x.dtype))
        scale = _scale(eps, edges, rows, mean)
        table = _deviations(edges, rows, mean)
        return edges.spread(rows.dtype, table=table, segments=scale, fill=fill).astype(x.dtype)

    return jax.jvp(in_two_steps, (x,), (tangents[1],))
