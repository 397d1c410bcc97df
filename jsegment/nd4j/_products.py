"""The tensor product, and the places of extremes."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jsegment._dtypes import INT32_MAX
from jsegment.nd4j._inputs import array, promoted
from jsegment.nd4j._static import Ints, read_axes, read_flag, read_ints


def tensormmul(a: ArrayLike, b: ArrayLike, *, axes_a: Ints, axes_b: Ints) -> Array:
    """Sums products over the paired axes. The other axes of `a` come first, then those of `b`.

    libnd4j's integer arguments `{2, 0, 1, 2, 0, 2}` are `axes_a=(0, 1), axes_b=(0, 2)`.

    >>> from jsegment import nd4j
    >>> nd4j.tensormmul(jnp.ones((2, 3)), jnp.ones((4, 3)), axes_a=1, axes_b=1).shape
    (2, 4)
    """
    a, b = promoted({"a": a, "b": b})
    of_a, of_b = read_axes(axes_a, "axes_a", a.ndim), read_axes(axes_b, "axes_b", b.ndim)
    sizes_a, sizes_b = [a.shape[axis] for axis in of_a], [b.shape[axis] for axis in of_b]
    if sizes_a != sizes_b:
        raise ValueError(
            f"axes_a is {of_a}, with sizes {sizes_a} in a, but axes_b is {of_b}, with sizes "
            f"{sizes_b} in b. Pair each axis with one of the same size."
        )
    return jnp.tensordot(a, b, (of_a, of_b))


def _searched_axes(x: Array, axis: object) -> tuple[int, ...]:
    # libnd4j's graphs spell "every axis" as no axes, or as the largest int.
    if axis is None or read_ints(axis, "axis") in [(), (INT32_MAX,)]:
        return tuple(range(x.ndim))
    return tuple(sorted(read_axes(axis, "axis", x.ndim)))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _place(find: Callable[..., Array], x: Array, axes: tuple[int, ...]) -> Array:
    """Where `find` points within `axes` taken as one, which stay in the result with size 1."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    rows = x.transpose(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), length)
    return jnp.expand_dims(find(rows, axis=-1), axes)


def _extreme(find: Callable[..., Array], x: object, axis: object, keepdims: bool) -> Array:
    x = array(x, "x")
    axes = _searched_axes(x, axis)
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(
            f"x has shape {x.shape}, so axes {axes} hold nothing to find. Pass an axis that is "
            "not empty."
        )
    place = _place(find, x, axes)
    return place if read_flag(keepdims, "keepdims") else place.squeeze(axes)


def argmax(x: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first maximum, or of the first NaN, along one axis, several or all.

    Several axes count as one, in row-major order.

    >>> from jsegment import nd4j
    >>> nd4j.argmax([[1, 2], [9, 9]], (0, 1)).tolist()
    2
    """
    return _extreme(jnp.argmax, x, axis, keepdims)


def argmin(x: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first minimum, by the rules of `argmax`."""
    return _extreme(jnp.argmin, x, axis, keepdims)


def ismax(x: ArrayLike, *, axis: Ints | None = None) -> Array:
    """1 at the element that `argmax` picks and 0 elsewhere, in the shape and dtype of `x`.

    >>> from jsegment import nd4j
    >>> nd4j.ismax([0, 2, 2]).tolist()
    [0, 1, 0]
    """
    given = array(x, "x")
    # libnd4j lets a scalar have an axis 0.
    x = jnp.atleast_1d(given)
    axes = _searched_axes(x, axis)
    if x.size == 0:
        return given
    place = _place(jnp.argmax, x, axes)
    block = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    places = jnp.arange(math.prod(block), dtype=place.dtype).reshape(block)
    return (places == place).astype(x.dtype).reshape(given.shape)
