"""The twelve reductions."""

from collections.abc import Hashable
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jsegment._arguments import over_segments, values
from jsegment._kinds import reduction
from jsegment._options import Implementation, OutSharding, TieRule, Validate
from jsegment._segments import Segments


def _reduce(
    name: str, data: Any, fill_value: Any, ties: Any = "all", tie_atol: Any = None, **call: Any
) -> Array:
    data, dtype = values(data, "data", real_for=name if name.endswith(("max", "min")) else None)
    call |= reduction(name, dtype, fill_value, ties, tie_atol)
    return over_segments(data=data, sorted_op=None if name.startswith("unsorted") else name, **call)


def segment_sum(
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
    """Sums the rows of each segment: `out[s] = Σ data[i]` where `segment_ids[i] == s`.

    Args:
        data: The rows, along `axis`.
        segment_ids: The segment of each row, as a non-decreasing vector. A negative id marks a
            row as padding, anywhere in the vector. A `Segments` serves too, in any order.
        num_segments: The number of rows of the result, which is static. `None` means the largest
            id + 1, and needs concrete ids.
        axis: The axis of `data` that holds the rows.
        fill_value: The result for an empty segment, in place of 0. It may be traced.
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
    return _reduce("segment_sum", **locals())


def segment_mean(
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
    """Averages the rows of each segment: `out[s] = Σ data[i] / count[s]`.

    An empty segment gives 0. Integers and bools give floats. Arguments are those of `segment_sum`.

    Examples:
        >>> jsegment.segment_mean([1.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [1.5, 0.0, 4.0]
    """
    return _reduce("segment_mean", **locals())


def segment_sqrt_n(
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
    """Sums each segment and divides by the root of its size: `out[s] = Σ data[i] / √count[s]`.

    An empty segment gives 0. Integers and bools give floats. Arguments are those of `segment_sum`.

    Examples:
        >>> jsegment.segment_sqrt_n([1.0, 2.0, 3.0, 4.0, 7.0], [0, 0, 0, 0, 1]).tolist()
        [5.0, 7.0]
    """
    return _reduce("segment_sqrt_n", **locals())


def segment_prod(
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
    """Multiplies the rows of each segment: `out[s] = Π data[i]`.

    An empty segment gives 1. The gradient is the product of the other rows, also at zeros.
    Arguments are those of `segment_sum`.

    Examples:
        >>> jsegment.segment_prod([3.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [6.0, 1.0, 4.0]
    """
    return _reduce("segment_prod", **locals())


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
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
            `ties="all"` it is libnd4j's, which is at most 1e-5. Pass 0 if your data is that small.

    Examples:
        >>> jsegment.segment_max([1.0, 2.0, 4.0], [0, 0, 2]).tolist()
        [2.0, 0.0, 4.0]
    """
    return _reduce("segment_max", **locals())


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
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
    return _reduce("segment_min", **locals())


def unsorted_segment_sum(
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
    """Like `segment_sum`, for ids in any order and of any rank.

    `segment_ids.shape` must equal `data.shape[axis : axis + segment_ids.ndim]`, and those axes
    become one. They share one range of segments: for a result for each example, use `vmap`.

    Examples:
        >>> jsegment.unsorted_segment_sum([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 5.0]
    """
    return _reduce("unsorted_segment_sum", **locals())


def unsorted_segment_mean(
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
    """Like `segment_mean`, for ids in any order and of any rank.

    Examples:
        >>> jsegment.unsorted_segment_mean([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 2.5]
    """
    return _reduce("unsorted_segment_mean", **locals())


def unsorted_segment_sqrt_n(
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
    """Like `segment_sqrt_n`, for ids in any order and of any rank.

    Examples:
        >>> jsegment.unsorted_segment_sqrt_n([1.0, 2.0, 7.0, 3.0, 4.0], [0, 0, 1, 0, 0]).tolist()
        [5.0, 7.0]
    """
    return _reduce("unsorted_segment_sqrt_n", **locals())


def unsorted_segment_prod(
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
    """Like `segment_prod`, for ids in any order and of any rank.

    Examples:
        >>> jsegment.unsorted_segment_prod([1.0, 2.0, 4.0], [1, 0, 1]).tolist()
        [2.0, 4.0]
    """
    return _reduce("unsorted_segment_prod", **locals())


def unsorted_segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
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
    return _reduce("unsorted_segment_max", **locals())


def unsorted_segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    ties: TieRule = "all",
    tie_atol: float | None = None,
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
    return _reduce("unsorted_segment_min", **locals())
