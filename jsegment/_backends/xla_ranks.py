"""Order statistics in `lax`. The id of padding must be past every segment's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.spec import Op, Spec
from jsegment._backends.xla_scatter import Groups, align, to_keys
from jsegment._dtypes import INT32_MAX, accumulator, bound, is_inexact

# Up to this many, each is found by two scatters, which move less than a sort of the rows does.
_FEW = 4


def ranked(probe: Array, ids: Array, ranks: Array) -> Array:
    if ids.shape[0] == 0:
        return jnp.zeros_like(ranks)
    return _at_ranks(probe, ids, ranks[:, None], 0)


def top(probe: Array | None, ids: Array, spec: Spec) -> Array:
    size, features = spec.num_segments, () if probe is None else probe.shape[1:]
    if 0 in (ids.shape[0], size, spec.depth):
        return jnp.full((size * spec.depth, *features), -1, np.int32)
    ranks = lax.broadcasted_iota(np.int32, (size, spec.depth, *features), 1)
    if probe is None:
        return _at_ranks(None, ids, ranks, -1)
    keys = probe.astype(np.uint8 if probe.dtype == np.bool_ else accumulator(probe.dtype))
    if is_inexact(keys.dtype):
        keys = to_keys(Op.max, jnp.where(keys == 0, 0, keys))  # The two zeros tie.
    keys = ~keys if spec.reverse else keys
    if jax.export.is_symbolic_dim(spec.depth) or spec.depth > _FEW:
        return _at_ranks(keys, ids, ranks, -1)

    groups, found = Groups(ids, size), []
    position, left = lax.broadcasted_iota(np.int32, keys.shape, 0), jnp.ones(keys.shape, bool)
    for _ in range(spec.depth):
        best = groups.combine(Op.min, jnp.where(left, keys, bound(keys.dtype, upper=True)))
        tied = left & (keys == best.at[ids].get(mode="clip"))
        found.append(groups.combine(Op.min, jnp.where(tied, position, INT32_MAX)))
        left &= position != found[-1].at[ids].get(mode="clip")
    rows = lax.collapse(jnp.stack(found, 1), 0, 2)
    return jnp.where(rows == INT32_MAX, -1, rows)


def _at_ranks(probe: Array | None, ids: Array, ranks: Array, missing: int) -> Array:
    """The edges at `ranks`, which is `[segments, any number, ...]`, with those two axes joined."""
    keys = [ids] if probe is None else [jnp.broadcast_to(align(ids, probe), probe.shape), probe]
    position = lax.broadcasted_iota(np.int32, keys[0].shape, 0)
    order = lax.sort((*keys, position), 0, num_keys=len(keys))[-1]
    counts = jax.ops.segment_sum(jnp.ones_like(ids), ids, ranks.shape[0])
    places = align(jnp.cumsum(counts, dtype=np.int32) - counts, ranks) + ranks
    edges = jnp.take_along_axis(order, lax.collapse(places, 0, 2), 0, mode="clip")
    return jnp.where(lax.collapse(align(counts, ranks) > ranks, 0, 2), edges, missing)
