"""`where=`: an element that a mask leaves out is padding, for its own column."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32_MAX
from jsegment._frontend.arrays import HostOrDevice, as_array
from jsegment._primitive.edges import Edges

# `formula(edges, data, fill, dtype)` gets flat ids, and its rows on axis 0. One with options of its
# own is a pytree, so that `jit` knows it again.
Formula = Callable[[Edges, Array, Array | None, np.dtype], Array]
# Runs a formula under a mask, which comes last and has the shape of the data.
Masking = Callable[..., Array]


def read_mask(where: ArrayLike | None, shape: tuple[int, ...]) -> HostOrDevice | None:
    """The mask, with as many axes as the data."""
    if where is None:
        return None
    mask = as_array(where, "where")
    if mask.dtype != np.bool_ and (mask.size or not isinstance(where, list | tuple)):
        raise TypeError(f"where must hold bools, but its dtype is {mask.dtype}. Use where != 0.")
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise ValueError(
            f"where has shape {mask.shape}, which does not broadcast to that of data, {shape}. "
            "Shapes line up at their ends, so give a mask of rows more axes: where[:, None]."
        )
    return mask.reshape(padded).astype(bool)


def keeping(edges: Edges, mask: Array) -> Edges:
    """The edges, with those that a vector leaves out as padding."""
    ids = jnp.where(mask, narrow(edges.ids), -1)
    return replace(edges, ids=ids, ids_order=None, ids_sorted=False)


def by_element(
    formula: Formula,
    edges: Edges,
    data: Array,
    fill: Array | None,
    dtype: np.dtype,
    mask: Array,
    *,
    row_shaped: bool = False,
) -> Array:
    """Serves any formula: each column of each segment becomes a segment of scalars."""
    if data.ndim == 1:
        return formula(keeping(edges, mask), data, fill, dtype)
    (rows, *features), size = data.shape, edges.num_segments
    width = math.prod(features)
    data, mask = data.reshape(rows, width), mask.reshape(rows, width)
    if any(isinstance(count, int) and count > INT32_MAX for count in (rows * width, size * width)):
        result = jax.vmap(lambda x, m: formula(keeping(edges, m), x, fill, dtype), 1, 1)(data, mask)
    else:
        ids = narrow(edges.ids)[:, None]
        cells = ids * width + lax.broadcasted_iota(np.int32, mask.shape, 1)
        scalars = replace(edges, ids=cells.ravel(), num_segments=size * width)
        live = mask & (ids >= 0) & (ids < size)
        result = formula(keeping(scalars, live.ravel()), data.ravel(), fill, dtype)
    return result.reshape(rows if row_shaped else size, *features)


def in_place(
    formula: Formula, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype, mask: Array
) -> Array:
    """Serves a formula of sums, extremes and maps, each of which then reads the mask."""
    return formula(replace(edges, mask=mask), data, fill, dtype)
