"""`jax.ops`, on jsegment's kernels: `from jsegment import ops`.

The signatures and the results are JAX's, up to rounding. Ids may come in any order, and rows whose
ids are out of range are dropped. Sums lose less accuracy than JAX's, a product has a gradient, and
so has a max or a min of rows that `mode="clip"` moves. `bucket_size` and `unique_indices` change
nothing.

Examples:
    >>> jsegment.ops.segment_sum(jnp.arange(4), jnp.array([1, 0, 1, 9]), 2).tolist()
    [1, 2]
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode
from jax.typing import ArrayLike

from jsegment._backends.spec import Op
from jsegment._frontend import ids as checks
from jsegment._frontend.arrays import HostOrDevice, as_array, is_concrete, narrowable
from jsegment._frontend.canonical import Graph, Layout, run
from jsegment._frontend.options import Options, OutSharding
from jsegment._ops.verbatim import Scatter, bounded

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]
_Mode = GatherScatterMode | str | None


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: OutSharding = None,
) -> Array:
    """`jax.ops.segment_sum`."""
    hints = indices_are_sorted, unique_indices, bucket_size
    return _reduce(Op.sum, data, segment_ids, num_segments, hints, mode, out_sharding)


def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: OutSharding = None,
) -> Array:
    """`jax.ops.segment_prod`."""
    hints = indices_are_sorted, unique_indices, bucket_size
    return _reduce(Op.prod, data, segment_ids, num_segments, hints, mode, out_sharding)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: OutSharding = None,
) -> Array:
    """`jax.ops.segment_max`. An empty segment gives `-inf`, and ties split the gradient."""
    hints = indices_are_sorted, unique_indices, bucket_size
    return _reduce(Op.max, data, segment_ids, num_segments, hints, mode, out_sharding)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: OutSharding = None,
) -> Array:
    """`jax.ops.segment_min`. An empty segment gives `inf`, and ties split the gradient."""
    hints = indices_are_sorted, unique_indices, bucket_size
    return _reduce(Op.min, data, segment_ids, num_segments, hints, mode, out_sharding)


def _reduce(
    op: Op,
    data: ArrayLike,
    segment_ids: ArrayLike,
    size: int | None,
    hints: tuple[bool, bool, int | None],
    mode: _Mode,
    out_sharding: OutSharding,
) -> Array:
    name = f"segment_{op.name}"
    rows, ids = narrowable(as_array(data, "data"), "data"), as_array(segment_ids, "segment_ids")
    rule = GatherScatterMode.from_any(mode)
    regular = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.shape == rows.shape[:1]
    kinds: tuple[str, ...] = ("integral", "real floating", "complex floating")
    if op in (Op.max, Op.min):
        kinds = kinds[:2]
    if not regular or not jnp.isdtype(rows.dtype, kinds):
        if op in (Op.max, Op.min) and mode is not None and ids.dtype.kind in "iu":
            # Outside its default mode, JAX's derivative of an extreme is not that of its value.
            size, mode = _size(size, ids), None
            ids, _ = bounded(jnp.asarray(checks.safe(ids)), size, rule)
        # JAX broadcasts rows to ids of other shapes, and has its own rules for other dtypes.
        given: Callable[..., Array] = getattr(jax.ops, name)
        return given(rows, ids, size, *hints, mode, out_sharding)
    size = _size(size, ids)
    graph = Graph(checks.Ids(checks.safe(ids), size, known_sorted=bool(hints[0])))
    options = Options(name=f"ops.{name}", out_sharding=out_sharding)
    dtype = jax.dtypes.canonicalize_dtype(rows.dtype)
    return run(Scatter(op, rule), graph, rows, None, dtype, Layout(0, 1, (size,)), options)


def _size(given: int | None, ids: HostOrDevice) -> int:
    if given is None and is_concrete(ids) and ids.size:
        given = max(int(np.max(ids)) + 1, 0)
    return checks.static_size(
        checks.infer_num_segments(ids) if given is None else given, "num_segments"
    )
