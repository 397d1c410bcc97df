"""Variance, standard deviation and normalisation within segments."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment import _collectives
from jsegment._arguments import over_segments, values
from jsegment._backends.spec import Factor, Op, Scale
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import INT32, INT32_MAX, accumulator, floating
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


class _Mean(NamedTuple):
    """Each segment's mean, as `center + offset`. Neither has a derivative."""

    center: Array
    offset: Array


def _spread_rule(
    edges: Edges, data: Array, fill: Any, dtype: np.dtype, ddof: float, root: bool
) -> Array:
    x = data.astype(floating(data.dtype))
    result = (_deviation if root else _variance)(edges, x, _mean(edges, x, _first_rows(edges, x)))
    if ddof:
        counts = align(edges.counts(), result).astype(result.dtype)
        correction = counts / jnp.where(counts > ddof, counts - ddof, 1)
        result = jnp.where(counts > ddof, result, 0) * (correction**0.5 if root else correction)
    return edges.fill_empty(result.astype(dtype), fill)


def _normalize_rule(edges: Edges, data: Array, fill: Any, dtype: np.dtype, eps: float) -> Array:
    x = data.astype(dtype)
    # Every row of the result shows the mean's error, which is large if a first row is an outlier.
    rough = _mean(edges, x, _first_rows(edges, x))
    mean = _mean(edges, x, rough.center + _rounded(rough.offset))
    return _standardized(eps, dtype, edges, x, mean, fill)


def _first_rows(edges: Edges, x: Array) -> Array:
    """A center that is exact, so that equal rows differ from it by 0 however they are summed."""
    wide = accumulator(x.dtype)
    if x.shape[0] == 0:
        return jnp.zeros((edges.num_segments, *x.shape[1:]), wide)
    positions = lax.iota(np.int32, edges.ids.shape[0])
    first = edges.local().reduce(INT32, op=Op.min, table=positions)
    first = jnp.where(first == INT32_MAX, -1, first)
    if edges.axis_name is not None:
        first = _collectives.keep_first(first, edges.axis_name)
    rows = lax.stop_gradient(x).at[first].get(mode="clip", wrap_negative_indices=False)
    rows = jnp.where(align(first >= 0, rows), rows.astype(wide), 0)
    return rows if edges.axis_name is None else lax.psum(rows, edges.axis_name)


def _mean(edges: Edges, x: Array, center: Array) -> _Mean:
    call = {"factor": Factor.deviation, "probe": lax.stop_gradient(x), "center": center}
    return _Mean(center, edges.reduce(center.dtype, scale=Scale.mean, **call))


def _rounded(x: Array) -> Array:
    """Clears the last bit. XLA computes a value anew for each use, and could otherwise fuse the
    product behind it into a sum in one of them, and round it in another."""
    if jnp.iscomplexobj(x):
        return lax.complex(_rounded(x.real), _rounded(x.imag))
    return (x.view(f"int{8 * x.dtype.itemsize}") & -2).view(x.dtype)


def _centered(edges: Edges, rows: Array) -> Array:
    mean = edges.reduce(rows.dtype, table=rows, scale=Scale.mean)
    return edges.spread(rows.dtype, table=rows) - edges.spread(rows.dtype, segments=mean)


@jax.custom_jvp
def _deviations(edges: Edges, x: Array, mean: _Mean) -> Array:
    return edges.spread(accumulator(x.dtype), factor=Factor.deviation, probe=x, **mean._asdict())


@_deviations.defjvp
def _deviations_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, x, _ = primals
    return _deviations(*primals), _centered(edges, tangents[1].astype(accumulator(x.dtype)))


def _squares(edges: Edges, x: Array, mean: _Mean, scale: Scale) -> Array:
    real = jnp.finfo(mean.center.dtype).dtype
    return edges.reduce(real, factor=Factor.square, probe=x, scale=scale, **mean._asdict())


def _covariance(edges: Edges, deviations: Array, rows: Array) -> Array:
    weights = deviations.conj()
    return edges.reduce(weights.dtype, table=rows, weights=weights, scale=Scale.mean).real


@jax.custom_jvp
def _variance(edges: Edges, x: Array, mean: _Mean) -> Array:
    return _squares(edges, x, mean, Scale.mean)


@_variance.defjvp
def _variance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _variance(*primals), 2 * _covariance(primals[0], _deviations(*primals), tangents[1])


@jax.custom_jvp
def _deviation(edges: Edges, x: Array, mean: _Mean) -> Array:
    """The standard deviation, which may be in range where the variance is not."""
    return _squares(edges, x, mean, Scale.rms)


@_deviation.defjvp
def _deviation_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    result = _deviation(*primals)
    covariance = _covariance(primals[0], _deviations(*primals), tangents[1])
    return result, jnp.where(result == 0, 0, covariance / jnp.where(result == 0, 1, result))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scale(eps: float, edges: Edges, x: Array, mean: _Mean) -> Array:
    """1 / √(var + eps)."""
    deviation = _deviation(edges, x, mean)
    variance = deviation * deviation + eps
    return jnp.where(jnp.isinf(variance), 1 / deviation, lax.rsqrt(variance))


@_scale.defjvp
def _scale_jvp(eps: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    edges, _, mean = primals
    scale, normal = _scale(eps, *primals), _standardized(eps, mean.center.dtype, *primals, None)
    return scale, -scale * (scale * _covariance(edges, normal, tangents[1].astype(normal.dtype)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _standardized(
    eps: float, dtype: np.dtype, edges: Edges, x: Array, mean: _Mean, fill: Any
) -> Array:
    scale = _scale(eps, edges, x, mean).astype(accumulator(dtype))
    call = {"factor": Factor.deviation, "probe": x, **mean._asdict()}
    return edges.spread(dtype, segments=scale, fill=fill, **call)


@_standardized.defjvp
def _standardized_jvp(
    eps: float, dtype: np.dtype, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    edges, x, mean, fill = primals
    wide = accumulator(dtype)
    normal, tangent = _standardized(eps, wide, edges, x, mean, None), tangents[1].astype(wide)
    along = edges.spread(
        wide, table=normal, segments=_covariance(edges, normal, tangent).astype(wide)
    )
    scale = _scale(eps, edges, x, mean).astype(wide)
    result = normal.astype(dtype) if fill is None else edges.spread(dtype, table=normal, fill=fill)
    return result, edges.spread(dtype, table=_centered(edges, tangent) - along, segments=scale)
