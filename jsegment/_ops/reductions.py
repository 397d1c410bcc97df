"""The twelve reductions."""

import dataclasses
from collections.abc import Hashable

from jax import Array
from jax.typing import ArrayLike

from jsegment._frontend.arrays import values
from jsegment._frontend.canonical import over_segments
from jsegment._frontend.options import Implementation, Options, OutSharding, TieRule, Validate
from jsegment._frontend.segments import Segments
from jsegment._ops import descriptions


def reduce(
    reduction: descriptions.Reduction,
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None,
    options: Options,
    needs_order: bool = False,
) -> Array:
    rows, dtype = values(data, "data", real_for=options.name if reduction.ties else None)
    dtype = reduction.dtype(dtype)
    options = dataclasses.replace(options, fill_value=reduction.fill(options.fill_value, dtype))
    return over_segments(
        reduction,
        rows,
        segment_ids,
        num_segments,
        dtype,
        options,
        needs_order=needs_order,
        masking=descriptions.Reduction.masked,
    )


def segment_sum(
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
    """Sums the rows of each segment: `out[s] = Σ data[i]` where `segment_ids[i] == s`.

    Args:
        data: The rows, along `axis`.
        segment_ids: The segment of each row, as a non-decreasing vector. A negative id marks a
            row as padding, anywhere in the vector. A `Segments` works too, in any order.
        num_segments: The number of rows of the result, which is static. `None` means the largest
            id + 1, and needs concrete ids.
        axis: The axis of `data` that holds the rows.
        fill_value: The result for an empty segment, in place of 0. It may be traced.
        where: Bools that broadcast to `data`. An element that they leave out is padding for its own
            column, so `where=~jnp.isnan(data)` skips NaN.
        validate: Whether concrete ids are checked for order and range. `"checkify"` also checks
            traced ids, under `checkify.checkify`. Unchecked ids that are out of order still give
            the right result, and those past `num_segments` are padding.
        implementation: `"native"` for the kernel, `"xla"` for `jax.ops` and `lax`, or `None` for
            the faster. On CPU, `None` keeps the kernels' accuracy and repeatable bits. On a GPU or
            a TPU it is XLA, whose float sums may differ from run to run.
        axis_name: An axis of `shard_map`, `pmap` or a named `vmap` that the segments span. Each
            device passes its own rows with global ids, and gets the whole result.
        out_sharding: The result's sharding, on a mesh with explicit axes. By default the segments
            are replicated, and the other axes keep the sharding of `data`.

    Returns:
        An array like `data`, with `num_segments` rows. The sum of bools is a count.

    Examples:
        >>> jsegment.segment_sum([1.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [3.0, 0.0, 4.0]
    """
    options = Options(
        name="segment_sum",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.SUM, data, segment_ids, num_segments, options, needs_order=True)


def segment_mean(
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
    """Averages the rows of each segment: `out[s] = Σ data[i] / count[s]`.

    An empty segment gives 0. Integers and bools give floats. Arguments are those of `segment_sum`.

    Examples:
        >>> jsegment.segment_mean([1.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [1.5, 0.0, 4.0]
    """
    options = Options(
        name="segment_mean",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.MEAN, data, segment_ids, num_segments, options, needs_order=True)


def segment_sqrt_n(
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
    """Sums each segment and divides by the root of its size: `out[s] = Σ data[i] / √count[s]`.

    An empty segment gives 0. Integers and bools give floats. Arguments are those of `segment_sum`.

    Examples:
        >>> jsegment.segment_sqrt_n([1.0, 2.0, 3.0, 4.0, 7.0], [0, 0, 0, 0, 1]).tolist()
        [5.0, 7.0]
    """
    options = Options(
        name="segment_sqrt_n",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.SQRT_N, data, segment_ids, num_segments, options, needs_order=True)


def segment_prod(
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
    """Multiplies the rows of each segment: `out[s] = Π data[i]`.

    An empty segment gives 1. The gradient is the product of the other rows, also at zeros.
    Arguments are those of `segment_sum`.

    Examples:
        >>> jsegment.segment_prod([3.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [6.0, 1.0, 4.0]
    """
    options = Options(
        name="segment_prod",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.PROD, data, segment_ids, num_segments, options, needs_order=True)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Takes the largest value of each segment, column by column.

    NaN propagates. An empty segment gives 0. The other arguments are those of `segment_sum`.

    Args:
        ties: How rows that tie with the result share its cotangent `g`. `"all"` gives each of them
            `g`, as libnd4j does, which is not a true derivative. `"split"` gives each `g / ties`,
            as JAX does. `"first"` gives `g` to the first.
        tie_atol: How far from the result a row may be and still tie. `None` means 0, but for
            `ties="all"` it is libnd4j's, which is at most 1e-5, times `min(1, |result|)`. A number
            that you pass is absolute.

    Examples:
        >>> jsegment.segment_max([1.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [2.0, 0.0, 4.0]
    """
    options = Options(
        name="segment_max",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    reduction = descriptions.SORTED_MAX.with_ties(ties, tie_atol)
    return reduce(reduction, data, segment_ids, num_segments, options, needs_order=True)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Takes the smallest value of each segment, column by column.

    Arguments are those of `segment_max`.

    Examples:
        >>> jsegment.segment_min([1.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [1.0, 0.0, 4.0]
    """
    options = Options(
        name="segment_min",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    reduction = descriptions.SORTED_MIN.with_ties(ties, tie_atol)
    return reduce(reduction, data, segment_ids, num_segments, options, needs_order=True)


def unsorted_segment_sum(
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
    """Like `segment_sum`, for ids in any order and of any rank.

    `segment_ids.shape` must equal `data.shape[axis : axis + segment_ids.ndim]`, and those axes
    become one. They share one range of segments: for a result for each example, use `vmap`.

    Examples:
        >>> jsegment.unsorted_segment_sum([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 5.0]
    """
    options = Options(
        name="unsorted_segment_sum",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.SUM, data, segment_ids, num_segments, options)


def unsorted_segment_mean(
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
    """Like `segment_mean`, for ids in any order and of any rank.

    Examples:
        >>> jsegment.unsorted_segment_mean([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 2.5]
    """
    options = Options(
        name="unsorted_segment_mean",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.MEAN, data, segment_ids, num_segments, options)


def unsorted_segment_sqrt_n(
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
    """Like `segment_sqrt_n`, for ids in any order and of any rank.

    Examples:
        >>> jsegment.unsorted_segment_sqrt_n([1.0, 2.0, 7.0, 3.0, 4.0], [0, 0, 1, 0, 0]).tolist()
        [5.0, 7.0]
    """
    options = Options(
        name="unsorted_segment_sqrt_n",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.SQRT_N, data, segment_ids, num_segments, options)


def unsorted_segment_prod(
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
    """Like `segment_prod`, for ids in any order and of any rank.

    Examples:
        >>> jsegment.unsorted_segment_prod([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 4.0]
    """
    options = Options(
        name="unsorted_segment_prod",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    return reduce(descriptions.PROD, data, segment_ids, num_segments, options)


def unsorted_segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Like `segment_max`, for ids in any order and of any rank.

    An empty segment gives minus the dtype's largest finite value (0 if it is unsigned), so pass
    `fill_value=0` before a learned layer.

    Examples:
        >>> jsegment.unsorted_segment_max([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 4.0]
    """
    options = Options(
        name="unsorted_segment_max",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    reduction = descriptions.MAX.with_ties(ties, tie_atol)
    return reduce(reduction, data, segment_ids, num_segments, options)


def unsorted_segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
    where: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Like `segment_min`, for ids in any order and of any rank.

    An empty segment gives the dtype's largest finite value, so pass `fill_value=0` before a
    learned layer.

    Examples:
        >>> jsegment.unsorted_segment_min([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 1.0]
    """
    options = Options(
        name="unsorted_segment_min",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        where=where,
    )
    reduction = descriptions.MIN.with_ties(ties, tie_atol)
    return reduce(reduction, data, segment_ids, num_segments, options)
