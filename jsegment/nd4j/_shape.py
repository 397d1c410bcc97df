"""Ops that make arrays, or move their elements about."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jsegment._backends.xla import narrow
from jsegment._dtypes import accumulator, is_inexact
from jsegment._frontend.ids import check_size, integers, safe
from jsegment.nd4j._inputs import (
    array,
    broadcast_shape,
    check_shape,
    common_dtype,
    convert,
    floats,
    numbered,
    promoted,
    real,
    scalar,
    whole_ids,
)
from jsegment.nd4j._static import Ints, concrete, read_axes, read_axis, read_dtype, read_int


def assign(x: ArrayLike, y: ArrayLike) -> Array:
    """`y`, broadcast against `x` and cast to its dtype."""
    x, y = array(x, "x"), array(y, "y")
    return jnp.broadcast_to(y.astype(x.dtype), broadcast_shape(x, y))


def assign_bp(x: ArrayLike, y: ArrayLike, grad_out: ArrayLike) -> tuple[Array, Array]:
    """The gradients of `assign`: zeros for `x`, and `grad_out` summed to the shape of `y`."""
    x, y, (grad_out,) = array(x, "x"), array(y, "y"), floats(grad_out=grad_out)
    check_shape(grad_out, "grad_out", broadcast_shape(x, y), "that of the result of assign")
    x_dtype, y_dtype = (v.dtype if is_inexact(v.dtype) else grad_out.dtype for v in (x, y))
    wide = accumulator(grad_out.dtype)
    _, pull_back = jax.vjp(lambda v: jnp.broadcast_to(v, grad_out.shape), y.astype(wide))
    return jnp.zeros(x.shape, x_dtype), pull_back(grad_out.astype(wide))[0].astype(y_dtype)


def cast(x: ArrayLike, *, dtype: DTypeLike | int) -> Array:
    """`x` in another dtype, which may be given by libnd4j's number for it.

    >>> from jsegment import nd4j
    >>> nd4j.cast([1.0, 2.0], dtype=3)
    Array([1., 2.], dtype=float16)
    """
    return array(x, "x").astype(read_dtype(dtype))


def concat(*arrays: ArrayLike, axis: int) -> Array:
    """Joins arrays along `axis`. A scalar counts as a vector of one element."""
    named = numbered(arrays, "concat")
    parts = [jnp.atleast_1d(part) for part in promoted(named)]
    axis, first = read_axis(axis, parts[0].ndim), parts[0].shape
    for name, part in zip(named, parts, strict=True):
        length = part.shape[axis] if part.ndim == len(first) else first[axis]
        shape = (*first[:axis], length, *first[axis + 1 :])
        check_shape(part, name, shape, f"that of arrays[0] on every axis but {axis}")
    return jnp.concatenate(parts, axis)


def permute(x: ArrayLike, axes: Ints | None = None) -> Array:
    """Axis `i` of the result is axis `axes[i]` of `x`. With no axes, their order is reversed."""
    x = array(x, "x")
    order = read_axes(axes, "axes", x.ndim)
    if order and len(order) != x.ndim:
        raise ValueError(f"axes is {axes!r}, but x has shape {x.shape}. Name each of its axes.")
    return jnp.transpose(x, order or None)


def transpose(x: ArrayLike, axes: Ints | None = None) -> Array:
    """Reverses the order of the axes. Given `axes`, it is `permute`."""
    return permute(x, axes)


def reverse(x: ArrayLike, axis: Ints | None = None) -> Array:
    """Reverses `x` along one axis or several. With none it returns `x`, unlike `jnp.flip`."""
    x = array(x, "x")
    return jnp.flip(x, read_axes(axis, "axis", x.ndim))


def fill_as(x: ArrayLike, value: ArrayLike) -> Array:
    """An array of the shape and dtype of `x`, in which every element is the scalar `value`."""
    x = array(x, "x")
    return jnp.broadcast_to(convert(scalar(value, "value"), "value", x.dtype), x.shape)


def _finite(value: object, name: str) -> float:
    number = scalar(concrete(value, name, "a number"), name).item()
    if not math.isfinite(number):
        raise ValueError(f"{name} is {number}. Pass a finite number.")
    return number


def _count_steps(start: float, limit: float, delta: float) -> int:
    leads_there = delta > 0 if start < limit else not delta > 0
    if delta == 0 or (start != limit and not leads_there):
        raise ValueError(
            f"delta is {delta}, which does not lead from start {start} to limit {limit}. "
            "Pass a delta with the sign of limit - start."
        )
    check_size((limit - start) / delta, "The length, (limit - start) / delta,")
    steps = (limit - start) // delta
    # Rounding the quotient up would take in the limit itself, as np.arange(1, 1.3, 0.1) does.
    reached = start + steps * delta
    return int(steps) + (reached < limit if delta > 0 else reached > limit)


def range(
    start: ArrayLike | None = None,
    limit: ArrayLike | None = None,
    delta: ArrayLike = 1,
    *,
    dtype: DTypeLike | int | None = None,
) -> Array:
    """Numbers from `start` in steps of `delta`, short of `limit`. All three must be concrete.

    A single bound is the limit, and the start is then 0.

    >>> from jsegment import nd4j
    >>> nd4j.range(3).tolist(), nd4j.range(5, 0, -2).tolist()
    ([0, 1, 2], [5, 3, 1])
    """
    if limit is None:
        start, limit = 0, start
    bounds = {"start": 0 if start is None else start, "limit": limit, "delta": delta}
    first, last, step = (_finite(value, name) for name, value in bounds.items())
    values = first + step * np.arange(_count_steps(first, last, step))
    result = common_dtype(bounds) if dtype is None else read_dtype(dtype)
    # The last step may fall short of the limit only until the two are rounded.
    if is_inexact(result):
        with np.errstate(over="ignore"):
            rounded, end = values.astype(result), np.asarray(last).astype(result)
        values = values[(rounded != end) | np.isinf(end)]
    return convert(values, "The range", result)


def onehot(
    indices: ArrayLike,
    depth: ArrayLike,
    on: ArrayLike = 1.0,
    off: ArrayLike = 0.0,
    *,
    axis: int = -1,
    dtype: DTypeLike | int = "float32",
) -> Array:
    """Adds an axis of length `depth`, which holds `on` at each index and `off` elsewhere.

    Indices may be floats that hold whole numbers. One outside `[0, depth)` gives only `off`.

    >>> from jsegment import nd4j
    >>> nd4j.onehot([2, -1], 3).tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    ids = integers(whole_ids(real(indices, "indices"), "indices"), "indices")
    depth = read_int(depth, "depth", least=1)
    check_size(depth, "depth")
    axis, result = read_axis(axis, ids.ndim + 1), read_dtype(dtype)
    on, off = convert(scalar(on, "on"), "on", result), convert(scalar(off, "off"), "off", result)
    hot = jax.nn.one_hot(narrow(jnp.asarray(safe(ids))), depth, dtype=bool, axis=axis)
    return jnp.where(hot, on, off)


def expose(*values: object) -> tuple[object, ...]:
    """Its arguments, unchanged, as a tuple. They may be arrays or lists of arrays."""
    return values


def switch(x: ArrayLike, condition: ArrayLike) -> tuple[Array, Array]:
    """`(x, zeros)` if the scalar `condition` is 0 or false, and `(zeros, x)` otherwise.

    libnd4j skips whatever follows the output that is not taken. `jax.lax.cond` does that in JAX.
    """
    x, taken = array(x, "x"), scalar(condition, "condition").astype(bool)
    zeros = jnp.zeros_like(x)
    return jnp.where(taken, zeros, x), jnp.where(taken, x, zeros)
