"""Counting a segment's rows, giving them its value, and summing along them."""

from collections.abc import Hashable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jsegment._backends.spec import Op
from jsegment._dtypes import INT32, summed
from jsegment._frontend import arrays
from jsegment._frontend.canonical import Graph, Layout, normal_axis, over_segments, run
from jsegment._frontend.options import Implementation, Options, OutSharding, Validate, one_of
from jsegment._frontend.segments import Segments, read_ids
from jsegment._primitive.edges import Edges, Terms
from jsegment._pytree import pytree, static


def segment_count(
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    validate: Validate = True,
    implementation: Implementation = None,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
) -> Array:
    """The number of rows in each segment, as int32. Arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_count([2, 0, -1, 2]).tolist()
        [1, 0, 2]
    """
    options = Options(
        name="segment_count",
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
    )
    ids = read_ids(segment_ids, num_segments, validate)
    layout = Layout(0, ids.array.ndim, (ids.bound,))
    return run(_count, Graph(ids), ids.array, None, INT32, layout, options)


def segment_gather(
    values: ArrayLike,
    segment_ids: ArrayLike | Segments,
    *,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """Gives each row its segment's value: `out[i] = values[segment_ids[i]]`.

    This is the transpose of the sum. The ids take the place of `axis` in the result's shape, and
    their bound is `values.shape[axis]`. Padding rows hold `fill_value`, by default 0. The other
    arguments are those of `unsorted_segment_sum`.

    Examples:
        >>> jsegment.segment_gather([10, 20], [1, 0, -1, 1]).tolist()
        [20, 10, 0, 20]
    """
    options = Options(
        name="segment_gather",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
    )
    rows, dtype = arrays.values(values, "values")
    axis, fill = normal_axis(axis, rows.shape, "values"), arrays.fill_as(fill_value, dtype)
    names = ("segment_ids", f"values.shape[{axis}]")
    ids = read_ids(segment_ids, rows.shape[axis], validate, names=names)
    layout = Layout(axis, 1, ids.array.shape, like_edges=True)
    return run(_gather, Graph(ids), rows, fill, dtype, layout, options)


def segment_cumsum(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    axis: int = 0,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """The running sum within each segment, in row order. No segment's size affects another's sum.

    The result has the shape of `data`. Padding rows hold `fill_value`, by default 0. The other
    arguments are those of `unsorted_segment_sum`.

    Args:
        reverse: Whether to sum from the last row back.
        exclusive: Whether to leave out each row's own value.

    Examples:
        >>> jsegment.segment_cumsum([1, 2, 4, 8], [0, 1, 0, 1]).tolist()
        [1, 2, 5, 10]
    """
    options = Options(
        name="segment_cumsum",
        axis=axis,
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
    )
    rows, dtype = arrays.values(data, "data")
    one_of(reverse, "reverse", (False, True))
    one_of(exclusive, "exclusive", (False, True))
    formula, dtype = _Cumsum(reverse, exclusive), summed(dtype)
    return over_segments(formula, rows, segment_ids, num_segments, dtype, options, row_shaped=True)


def _count(edges: Edges, ids: Array, fill: Array | None, dtype: np.dtype) -> Array:
    return edges.counts()


def _gather(edges: Edges, values: Array, fill: Array | None, dtype: np.dtype) -> Array:
    return edges.map(dtype, Terms(segments=values), fill)


@pytree
class _Cumsum:
    reverse: bool = static()
    exclusive: bool = static()

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        return edges.scan(dtype, data.astype(dtype), Op.cumsum, fill, self.reverse, self.exclusive)
