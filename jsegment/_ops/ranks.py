"""Order statistics within segments: where the extremes are, medians and quantiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jsegment._backends.spec import Factor, Op
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import INT32, accumulator, floating, is_number
from jsegment._frontend import masks
from jsegment._frontend.arrays import HostOrDevice, as_array, is_concrete, narrowable, values
from jsegment._frontend.canonical import over_segments
from jsegment._frontend.options import Implementation, Options, Validate
from jsegment._frontend.segments import Segments
from jsegment._primitive.edges import Edges, Probe, Terms
from jsegment._pytree import pytree, static


def segment_argmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """The row number of each segment's first largest value, or of its first NaN.

    Rows are counted along `axis`, and ids of a higher rank count as flattened. An empty segment
    gives `fill_value`, by default -1. Arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_argmax([5, 7, 7, 2], [0, 0, 0, 2]).tolist()
        [1, -1, 3]
    """
    options = Options(
        name="segment_argmax",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        where=where,
    )
    rows, _ = values(data, "data", real_for=options.name)
    dtype = jax.dtypes.canonicalize_dtype(int)
    return over_segments(
        _Position(Op.max), rows, segment_ids, num_segments, dtype, options, masking=masks.in_place
    )


def segment_argmin(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """Like `segment_argmax`, for the smallest value.

    Examples:
        >>> jsegment.segment_argmin([5, 7, 5, 2], [0, 0, 0, 2]).tolist()
        [0, -1, 3]
    """
    options = Options(
        name="segment_argmin",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        where=where,
    )
    rows, _ = values(data, "data", real_for=options.name)
    dtype = jax.dtypes.canonicalize_dtype(int)
    return over_segments(
        _Position(Op.min), rows, segment_ids, num_segments, dtype, options, masking=masks.in_place
    )


def segment_median(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """The median of each segment, which is `segment_quantile` with `q=0.5`.

    Examples:
        >>> jsegment.segment_median([9, 1, 2, 4, 5], [0, 0, 0, 1, 1]).tolist()
        [2.0, 4.5]
    """
    options = Options(
        name="segment_median",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        where=where,
    )
    return _quantiles(0.5, data, segment_ids, num_segments, options)


def segment_quantile(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    q: ArrayLike,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """A quantile of each segment, by NumPy's linear method.

    A segment with a NaN gives NaN, and an empty one gives `fill_value`, by default 0. The other
    arguments are those of `unsorted_segment_sum`.

    Args:
        q: A number from 0 to 1, or a vector of them, which adds a first axis to the result. It may
            be traced, and then a value outside that range gives NaN.

    Examples:
        >>> jsegment.segment_quantile([0, 10, 20], [0, 0, 0], q=[0.25, 1]).tolist()
        [[5.0], [20.0]]
    """
    options = Options(
        name="segment_quantile",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        where=where,
    )
    return _quantiles(q, data, segment_ids, num_segments, options)


@pytree
class _Position:
    op: Op = static()

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        data = lax.stop_gradient(data)
        best = edges.reduce(data.dtype, Terms(data), self.op)
        position = edges.first(Terms(probe=Probe(Factor.position, data, best))).astype(dtype)
        return position if fill is None else jnp.where(position < 0, fill, position)


def _quantiles(
    q: ArrayLike, data: ArrayLike, ids: ArrayLike | Segments, size: int | None, options: Options
) -> Array:
    rows, dtype = values(data, "data", real_for=options.name)
    q = narrowable(as_array(q, "q"), "q")
    if q.ndim > 1 or not is_number(q.dtype) or q.dtype.kind in "bc":
        raise ValueError(f"q must be a real number or a vector of them, but is {q!r}.")
    if options.validate and is_concrete(q) and not all(0 <= each <= 1 for each in np.ravel(q)):
        raise ValueError(f"q must be from 0 to 1, but is {q}.")

    def one(q: HostOrDevice) -> Array:
        return over_segments(_Quantile(q), rows, ids, size, floating(dtype), options)

    return jax.vmap(one)(q) if q.ndim else one(q)


@pytree
class _Quantile:
    q: HostOrDevice

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        wide = accumulator(dtype)
        shape = (edges.num_segments, *data.shape[1:])
        fill = jnp.zeros((), dtype) if fill is None else fill
        if data.shape[0] == 0:
            return jnp.full(shape, fill)
        data, q = data.astype(dtype), jnp.asarray(self.q).astype(wide)
        probe, counts = lax.stop_gradient(data), align(edges.counts(), data)
        last = jnp.maximum(counts - 1, 0)
        in_range = (q >= 0) & (q <= 1)
        place = jnp.where(in_range, q, 0) * last.astype(wide)
        whole = jnp.floor(place)
        # The top is the end of the last interval, so that it has a slope. As a float, `last` may
        # round either way.
        at_top = (q == 1) | (whole.astype(np.uint32) >= last.astype(np.uint32))
        below = jnp.where(at_top, jnp.maximum(last - 1, 0), whole.astype(np.int32))
        share = place - whole + at_top.astype(wide)

        def ranked(rank: Array) -> Array:
            ranks = jnp.broadcast_to(jnp.minimum(rank, last), shape)
            rows = edges.reduce(INT32, Terms(probe=Probe(rows=probe, center=ranks)), Op.rank)
            return jnp.where(counts > 0, jnp.take_along_axis(data.astype(wide), rows, 0), 0)

        result = _between(ranked(below), ranked(below + 1), share)
        spoiled = jnp.isnan(edges.reduce(dtype, Terms(probe), Op.max)) | ~in_range
        return jnp.where(counts > 0, jnp.where(spoiled, np.nan, result).astype(dtype), fill)


@jax.custom_jvp
def _between(lower: Array, upper: Array, share: Array) -> Array:
    """The point `share` of the way up. It stays between the two, and never falls as that grows."""
    gap = upper - lower
    # The usual form is not monotonic, but it survives infinities, and a gap that overflows.
    usual = (1 - share) * lower + share * upper
    result = jnp.clip(jnp.where(jnp.isfinite(gap), lower + share * gap, usual), lower, upper)
    return jnp.where(share <= 0, lower, jnp.where(share >= 1, upper, result))


@functools.partial(_between.defjvp, symbolic_zeros=True)
def _between_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    lower, upper, share = primals
    result, slopes = _between(*primals), (1 - share, share, upper - lower)
    terms = [s * t for s, t in zip(slopes, tangents, strict=True) if type(t) is not SymbolicZero]
    return result, sum(terms, jnp.zeros_like(result))
