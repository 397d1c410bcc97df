"""Variance, standard deviation and normalisation within segments."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._backends.spec import Factor, Scale
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import accumulator, floating, real_part
from jsegment._frontend.arrays import values
from jsegment._frontend.canonical import over_segments
from jsegment._frontend.masks import by_element
from jsegment._frontend.options import Implementation, Options, OutSharding, Validate, non_negative
from jsegment._frontend.segments import Segments
from jsegment._primitive.edges import Edges, Probe, Terms
from jsegment._primitive.moments import moments
from jsegment._pytree import pytree, static

_ROWS_BY_ELEMENT = functools.partial(by_element, row_shaped=True)


def segment_var(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    ddof: float = 0,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
    options = Options(
        name="segment_var",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    rows, dtype = values(data, "data")
    formula = Variance(non_negative(ddof, "ddof"), root=False)
    return over_segments(formula, rows, segment_ids, num_segments, real_part(dtype), options)


def segment_std(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    ddof: float = 0,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
    options = Options(
        name="segment_std",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    rows, dtype = values(data, "data")
    formula = Variance(non_negative(ddof, "ddof"), root=True)
    return over_segments(formula, rows, segment_ids, num_segments, real_part(dtype), options)


def segment_normalize(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    eps: float = 1e-5,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
    options = Options(
        name="segment_normalize",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    rows, dtype = values(data, "data")
    formula = _Normalize(non_negative(eps, "eps"))
    return over_segments(
        formula,
        rows,
        segment_ids,
        num_segments,
        floating(dtype),
        options,
        row_shaped=True,
        masking=_ROWS_BY_ELEMENT,
    )


@pytree
class Variance:
    ddof: float = static()
    root: bool = static()

    def __call__(
        self,
        edges: Edges,
        data: Array,
        fill: Array | None,
        dtype: np.dtype,
        weights: Array | None = None,
    ) -> Array:
        x = data.astype(floating(data.dtype))
        if weights is not None:  # Second derivatives multiply by them outside the primitive.
            ids = edges.without_table().ids
            weights = jnp.where(align((ids >= 0) & (ids < edges.num_segments), weights), weights, 0)
        sample = _Sample(
            edges, x, *moments(edges, x, Scale.rms if self.root else Scale.mean, weights), weights
        )
        result = _std(sample) if self.root else _var(sample)
        if self.ddof:
            counts = align(edges.counts(), result).astype(result.dtype)
            ratio = counts / jnp.where(counts > self.ddof, counts - self.ddof, 1)
            result = jnp.where(counts > self.ddof, result, 0) * (ratio**0.5 if self.root else ratio)
        return edges.fill_empty(result.astype(dtype), fill)


@pytree
class _Normalize:
    eps: float = static()

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        x = data.astype(dtype)
        # Every row of the result shows the mean's error, which is large if the first is an outlier.
        sample = _Sample(edges, x, *moments(edges, x, Scale.rms, refined=True))
        return _standardized(self.eps, dtype, sample, fill)


class _Sample(NamedTuple):
    """Rows, and their `Moments`. Those get their derivatives here."""

    edges: Edges
    x: Array
    center: Array
    offset: Array
    spread: Array
    weights: Array | None = None  # Only for gathered rows.

    def probe(self) -> Probe:
        return Probe(Factor.deviation, self.x, self.center, self.offset)

    def covariance(self, deviations: Array, rows: Array) -> Array:
        terms = Terms(rows, deviations.conj())
        return self.edges.reduce(deviations.dtype, terms, scale=Scale.mean).real

    def moving(self, moved: "_Sample", probe: Probe) -> Array:
        """The mean tangent of the gathered rows, times a factor."""
        terms = [Terms(moved.x, self.weights, probe=probe)]
        terms += [] if self.weights is None else [Terms(self.x, moved.weights, probe=probe)]
        means = (self.edges.reduce(self.center.dtype, each, scale=Scale.mean) for each in terms)
        return functools.reduce(jnp.add, means)

    def half_slope(self, moved: "_Sample") -> Array:
        """Half the tangent of the variance. Gathered rows are never written out for it."""
        if self.edges.indices is None:
            return self.covariance(_deviations(self), moved.x)
        parts = jax.tree.map(jnp.conj, (self.x, self.center, _offset(self), self.weights))
        return self.moving(moved, Probe(Factor.deviation, *parts)).real

    def centered(self, rows: Array) -> Array:
        edges, wide = self.edges, rows.dtype
        mean = edges.reduce(wide, Terms(rows), scale=Scale.mean)
        return edges.map(wide, Terms(rows)) + edges.map(wide, Terms(segments=-mean))


@jax.custom_jvp
def _offset(sample: _Sample) -> Array:
    return sample.offset


@_offset.defjvp
def _offset_jvp(primals: tuple[_Sample], tangents: tuple[_Sample]) -> tuple[Array, Array]:
    return _offset(*primals), primals[0].moving(tangents[0], Probe())


@jax.custom_jvp
def _deviations(sample: _Sample) -> Array:
    return sample.edges.map(sample.center.dtype, Terms(probe=sample.probe()))


@_deviations.defjvp
def _deviations_jvp(primals: tuple[_Sample], tangents: tuple[_Sample]) -> tuple[Array, Array]:
    (sample,), (moved,) = primals, tangents
    return _deviations(sample), sample.centered(moved.x.astype(sample.center.dtype))


@jax.custom_jvp
def _var(sample: _Sample) -> Array:
    return sample.spread


@_var.defjvp
def _var_jvp(primals: tuple[_Sample], tangents: tuple[_Sample]) -> tuple[Array, Array]:
    (sample,), (moved,) = primals, tangents
    return _var(sample), 2 * sample.half_slope(moved)


@jax.custom_jvp
def _std(sample: _Sample) -> Array:
    return sample.spread


@_std.defjvp
def _std_jvp(primals: tuple[_Sample], tangents: tuple[_Sample]) -> tuple[Array, Array]:
    (sample,), (moved,) = primals, tangents
    std, covariance = _std(sample), sample.half_slope(moved)
    return std, jnp.where(std == 0, 0, covariance / jnp.where(std == 0, 1, std))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scale(eps: float, sample: _Sample) -> Array:
    """1 / √(var + eps)."""
    std = _std(sample)
    variance = std * std + eps
    return jnp.where(jnp.isinf(variance), 1 / std, lax.rsqrt(variance))


@_scale.defjvp
def _scale_jvp(
    eps: float, primals: tuple[_Sample], tangents: tuple[_Sample]
) -> tuple[Array, Array]:
    (sample,), (moved,) = primals, tangents
    scale, normal = _scale(eps, sample), _standardized(eps, sample.center.dtype, sample, None)
    return scale, -scale * (scale * sample.covariance(normal, moved.x.astype(normal.dtype)))


_Inputs = tuple[_Sample, Array | None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _standardized(eps: float, dtype: np.dtype, sample: _Sample, fill: Array | None) -> Array:
    scale = _scale(eps, sample).astype(accumulator(dtype))
    return sample.edges.map(dtype, Terms(segments=scale, probe=sample.probe()), fill)


@_standardized.defjvp
def _standardized_jvp(
    eps: float, dtype: np.dtype, primals: _Inputs, tangents: _Inputs
) -> tuple[Array, Array]:
    (sample, fill), wide = primals, accumulator(dtype)
    edges = sample.edges
    normal, tangent = _standardized(eps, wide, sample, None), tangents[0].x.astype(wide)
    scale = _scale(eps, sample).astype(wide)
    mean = edges.reduce(wide, Terms(tangent), scale=Scale.mean)
    along = sample.covariance(normal, tangent).astype(wide)
    # Each segment's factors are multiplied first, so the gradient writes only these three arrays.
    parts = [
        Terms(tangent, segments=scale),
        Terms(segments=-scale * mean),
        Terms(weights=normal, segments=-scale * along),
    ]
    moved = functools.reduce(jnp.add, (edges.map(wide, part) for part in parts))
    result = normal.astype(dtype) if fill is None else edges.map(dtype, Terms(normal), fill)
    return result, moved.astype(dtype)
