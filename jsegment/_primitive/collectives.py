"""Joins the partial results of the devices, or of the examples, along a named axis."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from jsegment._backends.spec import Op
from jsegment._backends.xla_scatter import from_keys, to_keys
from jsegment._dtypes import INT32_MAX, is_inexact


def join(op: Op, partial: Array, axis_name: Hashable) -> Array:
    """The sum, product, maximum or minimum over the axis. The first two are differentiable."""
    if partial.dtype == jnp.bool_:
        return join(op, partial.astype(jnp.uint8), axis_name).astype(bool)
    if op is Op.sum:
        return lax.psum(partial, axis_name)
    if op is Op.prod:
        # There is no collective product, and a gathered array would still count as varying.
        devices = lax.axis_size(axis_name)
        slots = lax.broadcasted_iota(jnp.int32, (devices, *partial.shape), 0)
        stacked = jnp.where(slots == lax.axis_index(axis_name), partial[None], 0)
        return lax.psum(stacked, axis_name).prod(0, dtype=partial.dtype)
    if is_inexact(partial.dtype):
        # pmax may drop a NaN.
        return from_keys(op, lax.pmax(to_keys(op, partial), axis_name), partial.dtype)
    return (lax.pmax if op is Op.max else lax.pmin)(partial, axis_name)


def keep_first(positions: Array, axis_name: Hashable) -> Array:
    """Leaves each position only on the first device that has one, and -1 elsewhere."""
    device = lax.axis_index(axis_name)
    first = lax.pmin(jnp.where(positions >= 0, device, INT32_MAX), axis_name)
    return jnp.where(first == device, positions, -1)
