"""Picking rows out of segments: the best few, or all of them as a padded batch."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.typing import ArrayLike

from jsegment._backends.spec import Op, Slot, Spec
from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32, bound
from jsegment._frontend import explicit
from jsegment._frontend.arrays import fill_as, is_concrete, values
from jsegment._frontend.canonical import Graph, Layout, check_rows, run
from jsegment._frontend.ids import Ids, check_size, static_size
from jsegment._frontend.options import Implementation, Options, Validate, one_of
from jsegment._frontend.segments import Segments, read_ids
from jsegment._primitive.edges import Edges, Probe, Terms
from jsegment._pytree import pytree, static


def segment_top_k(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    k: int,
    largest: bool = True,
    fill_value: ArrayLike | None = None,
    validate: Validate = True,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """The `k` largest or smallest values of each segment, column by column, and their rows.

    Ties go to the earlier row, and NaN is the largest. The values are differentiable. The other
    arguments are those of `unsorted_segment_sum`.

    Returns:
        `(values, rows)`, each `[num_segments, k, ...]`, best first. Past a segment's end they hold
        `fill_value`, by default the worst value of the dtype, and -1.

    Examples:
        >>> values, rows = jsegment.segment_top_k([3.0, 9.0, 5.0, 7.0], [0, 0, 0, 1], k=2)
        >>> values.tolist(), rows.tolist()
        ([[9.0, 5.0], [7.0, -inf]], [[1, 2], [3, -1]])
    """
    options = Options(
        name="segment_top_k",
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
    )
    rows, dtype = values(data, "data", real_for=options.name)
    one_of(largest, "largest", (False, True))
    k = static_size(k, "k")
    fill = fill_as(bound(dtype, upper=not largest) if fill_value is None else fill_value, dtype)
    ids = read_ids(segment_ids, num_segments, validate, lambda s: check_rows(rows.shape, 0, s))
    check_size(ids.bound * k, "num_segments × k")
    layout = Layout(0, ids.array.ndim, (ids.bound, k))
    picks = run(_Top(k, bool(largest)), Graph(ids), rows, None, INT32, layout, options)
    best = run(_Picked(picks), Graph(ids), rows, fill, dtype, layout, options)
    return best, picks.astype(int)


def segment_to_dense(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    max_length: int | None = None,
    fill_value: ArrayLike | None = 0,
    validate: Validate = True,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Lays each segment's rows out in their order, padded with `fill_value` to one length.

    `max_length` is static. `None` means that of the longest segment, and needs concrete ids. A
    longer segment is an error, or if that is not checked, its later rows are padding. The other
    arguments are those of `unsorted_segment_sum`.

    Returns:
        `(dense, mask)`: `[num_segments, max_length, ...]`, and which of its places hold a row.

    Examples:
        >>> dense, mask = jsegment.segment_to_dense([4, 5, 6], [1, 0, 1])
        >>> dense.tolist(), mask.tolist()
        ([[5, 0], [4, 6]], [[True, False], [True, True]])
    """
    options = Options(
        name="segment_to_dense",
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
    )
    rows, dtype = values(data, "data")
    fill = fill_as(fill_value, dtype)
    ids = read_ids(segment_ids, num_segments, validate, lambda s: check_rows(rows.shape, 0, s))
    length = _checked_length(ids, max_length, "max_length", validate)
    layout = Layout(0, ids.array.ndim, (ids.bound, length))
    picks = run(_Top(length, None), Graph(ids), ids.array, None, INT32, layout, options)
    return run(_take_rows, Graph(Ids(picks, 0)), rows, fill, dtype, layout, options), picks >= 0


def segment_from_dense(
    dense: ArrayLike,
    segment_ids: ArrayLike | Segments,
    *,
    fill_value: ArrayLike | None = 0,
    validate: Validate = True,
    implementation: Implementation = None,
) -> Array:
    """Gives each row its place in `dense`: the inverse and the transpose of `segment_to_dense`.

    Padding rows hold `fill_value`.

    Examples:
        >>> jsegment.segment_from_dense([[5, 0], [4, 6]], [1, 0, 1, -1]).tolist()
        [4, 5, 6, 0]
    """
    options = Options(
        name="segment_from_dense",
        fill_value=fill_value,
        validate=validate,
        implementation=implementation,
    )
    rows, dtype = values(dense, "dense")
    if rows.ndim < 2:
        raise ValueError(f"dense has shape {rows.shape}. Pass [num_segments, max_length, ...].")
    fill = fill_as(fill_value, dtype)
    ids = read_ids(segment_ids, rows.shape[0], validate, names=("segment_ids", "dense.shape[0]"))
    length = _checked_length(ids, rows.shape[1], "dense.shape[1]", validate)
    layout = Layout(0, 2, ids.array.shape, like_edges=True)
    return run(_FromDense(length), Graph(ids), rows, fill, dtype, layout, options)


def _checked_length(ids: Ids, length: int | None, name: str, validate: Validate) -> int:
    if length is not None:
        length = static_size(length, name)
    elif not is_concrete(ids.array):
        raise TypeError(f"{name} is None, but segment_ids is traced. Pass it as a Python int.")
    fault = f"Segment {{id}} has {{count}} rows, but {name} is {{length}}. Raise {name}."
    known = isinstance(length, int) and isinstance(ids.bound, int)
    if is_concrete(ids.array) and (length is None or (validate and known)):
        host = np.asarray(ids.array)
        counts = np.bincount(host[(host >= 0) & (host < ids.bound)].astype(int), minlength=1)
        length = int(counts.max()) if length is None else length
        if counts.max() > length:
            raise ValueError(fault.format(id=counts.argmax(), count=counts.max(), length=length))
    elif validate == "checkify" and ids.bound != 0:
        sizes = Edges(explicit.replicated(ids.array).ravel(), ids.bound).counts()
        longest, room = sizes.max(), jnp.int32(length)
        checkify.debug_check(longest <= room, fault, id=sizes.argmax(), count=longest, length=room)
    assert length is not None
    check_size(ids.bound * length, f"num_segments × {name}")
    return length


@pytree
class _Top:
    k: int = static()
    largest: bool | None = static()  # `None` takes the first rows, whatever they hold.

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        spec = Spec(
            slot=Slot.segments, dtype=dtype, op=Op.top, reverse=bool(self.largest), depth=self.k
        )
        probe = None if self.largest is None else lax.stop_gradient(data)
        return edges.call(spec, Terms(probe=Probe(rows=probe)), None)


@pytree
class _FromDense:
    length: int = static()

    def __call__(self, edges: Edges, dense: Array, fill: Array | None, dtype: np.dtype) -> Array:
        ids, length = narrow(edges.ids), self.length
        ranks = edges.scan(INT32, jnp.ones_like(ids), Op.cumsum, fill=length, exclusive=True)
        places = jnp.where(ranks < length, ids * length + ranks, -1)
        return _take_rows(dataclasses.replace(edges, ids=places), dense, fill, dtype)


def _take_rows(picks: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
    moves = Edges(picks.ids, data.shape[0], implementation=picks.implementation)
    return moves.map(dtype, Terms(segments=data), fill)


@pytree
class _Picked:
    rows: Array  # For each column its own.

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        assert fill is not None
        rows = lax.collapse(self.rows, 0, 2)
        if 0 in data.shape:
            return jnp.full(rows.shape, fill)
        picked = jnp.take_along_axis(data, jnp.maximum(rows, 0), 0, mode="clip")
        return jnp.where(rows < 0, fill, picked)
