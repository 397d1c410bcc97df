"""Functions of arrays that several passes put into a program."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.spec import Op
from jsegment._backends.xla import narrow
from jsegment._backends.xla_scatter import identity
from jsegment._primitive.core import varying_alike
from jsegment._programs.primitives.rule import Indexing

_SCATTERS = {Op.sum: "add", Op.max: "max", Op.min: "min"}


def typed_like(array: Array, aval: Any) -> Array:
    array = array.astype(aval.dtype).reshape(aval.shape)
    return varying_alike([array], aval.manual_axis_type.varying)[0]


def one_index(ids: Array, form: Indexing) -> Array:
    """One id for several, which are each clamped, or else make it -1 if any is out of range."""
    sizes = [form.of_table.shape[axis] for axis in form.of_table.rows]
    if len(sizes) == 1:
        return narrow(ids)
    parts = [narrow(lax.index_in_dim(ids, place, -1)) for place in range(len(sizes))]
    inside = [jnp.clip(x, 0, size - 1) for x, size in zip(parts, sizes, strict=True)]
    flat = functools.reduce(
        operator.add, (x * math.prod(sizes[i + 1 :]) for i, x in enumerate(inside))
    )
    if form.clamps:
        return flat
    return jnp.where(functools.reduce(operator.and_, map(operator.eq, parts, inside)), flat, -1)


def flat_ids(ids: Array, *, form: Indexing) -> Array:
    """`[examples, edges]`."""
    ids = one_index(ids, form)
    return form.of_ids._replace(shape=ids.shape).flatten(ids).reshape(form.of_ids.examples, -1)


def for_examples(function: Any, *arrays: Array | None) -> Array:
    """`vmap`, which leaves no batch in the program where there is one example."""
    if all(x is None or len(x) == 1 for x in arrays):
        result = function(*(None if x is None else x.reshape(x.shape[1:]) for x in arrays))
        return result.reshape(1, *result.shape)
    return jax.vmap(function)(*arrays)


def take(table: Array, ids: Array, fill: float | None = None, ordered: bool = False) -> Array:
    """Ids out of range read `fill`, or else are clamped."""
    mode: dict[str, Any] = {"mode": "clip"}
    if fill is not None:
        mode = {"mode": "fill", "fill_value": np.array(fill).astype(table.dtype).item()}
    return table.at[ids].get(wrap_negative_indices=False, indices_are_sorted=ordered, **mode)


def reduce(
    rows: Array, ids: Array, size: int, op: Op, ordered: bool = False, start: Array | None = None
) -> Array:
    """Ids out of range are dropped."""
    if start is None:
        start = jnp.full_like(rows, identity(op, rows.dtype), shape=(size, *rows.shape[ids.ndim :]))
    scatter = getattr(start.at[ids], _SCATTERS[op])
    return scatter(rows, mode="drop", wrap_negative_indices=False, indices_are_sorted=ordered)
