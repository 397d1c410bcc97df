"""Elementwise arithmetic."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsegment._dtypes import accumulator, floating, is_inexact, summed
from jsegment._frontend.arrays import is_concrete
from jsegment.nd4j._inputs import (
    broadcast_shape,
    check_shape,
    convert,
    numbered,
    promoted,
    real,
    scalar,
)


def _broadcast(x: object, y: object) -> tuple[Array, Array]:
    x, y = promoted({"x": x, "y": y}, summed)
    shape = broadcast_shape(x, y)
    return jnp.broadcast_to(x, shape), jnp.broadcast_to(y, shape)


def _alike(named: dict[str, object], adjust: Callable[[np.dtype], np.dtype]) -> list[Array]:
    """Arrays of one dtype, for the ops that do not broadcast."""
    arrays = promoted(named, adjust)
    for name, given in zip(named, arrays, strict=True):
        check_shape(given, name, arrays[0].shape, f"that of {next(iter(named))}")
    return arrays


def _refuse_integer_zero(divisor: object, name: str, dtype: np.dtype) -> None:
    given = real(divisor, name)
    if not is_inexact(dtype) and is_concrete(given) and not np.asarray(given).all():
        raise ValueError(
            f"{name} holds 0, and integers cannot be divided by 0. Convert it to floats, or use "
            "divide_no_nan."
        )


@functools.partial(jax.jit, static_argnums=0)
def _unless_zero(divide: Callable[[Array, Array], Array], dividend: Array, divisor: Array) -> Array:
    # Both operands are replaced, since the gradient of the branch not taken is computed too.
    zero = divisor == 0
    return divide(jnp.where(zero, 0, dividend), jnp.where(zero, 1, divisor))


def _quotient(dividend: Array, divisor: Array) -> Array:
    if is_inexact(divisor.dtype):
        return dividend / divisor
    return _unless_zero(lax.div, dividend, divisor)


def _add_scaled(base: Array, step: Array, factor: object, name: str) -> Array:
    wide = accumulator(base.dtype)
    scale = convert(scalar(factor, name), name, wide)
    return (base.astype(wide) + scale * step.astype(wide)).astype(base.dtype)


def _total(arrays: list[Array]) -> Array:
    return functools.reduce(lax.add, (x.astype(accumulator(x.dtype)) for x in arrays))


def add(x: ArrayLike, y: ArrayLike) -> Array:
    """`x + y`, with broadcasting."""
    return lax.add(*_broadcast(x, y))


def subtract(x: ArrayLike, y: ArrayLike) -> Array:
    """`x - y`, with broadcasting."""
    return lax.sub(*_broadcast(x, y))


def reversesubtract(x: ArrayLike, y: ArrayLike) -> Array:
    """`y - x`, with broadcasting."""
    x, y = _broadcast(x, y)
    return y - x


def multiply(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * y`, with broadcasting."""
    return lax.mul(*_broadcast(x, y))


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, with broadcasting.

    Integers truncate toward zero. An integer divisor of 0 is refused, or gives 0 if it is traced.

    >>> from jsegment import nd4j
    >>> nd4j.divide([7, -7], 2).tolist()
    [3, -3]
    """
    dividend, divisor = _broadcast(x, y)
    _refuse_integer_zero(y, "y", divisor.dtype)
    return _quotient(dividend, divisor)


def reversedivide(x: ArrayLike, y: ArrayLike) -> Array:
    """`y / x`, by the rules of `divide`."""
    divisor, dividend = _broadcast(x, y)
    _refuse_integer_zero(x, "x", divisor.dtype)
    return _quotient(dividend, divisor)


def divide_no_nan(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, with broadcasting. Where `y` is 0, the result and both gradients are 0."""
    return _unless_zero(lax.div, *_broadcast(x, y))


def reversemod(x: ArrayLike, y: ArrayLike) -> Array:
    """The remainder of `y / x`, with the sign of `y`, and with broadcasting.

    As in libnd4j, floats are first truncated to whole numbers, so the gradient is 0, and a
    divisor between -1 and 1 gives NaN. `jnp.fmod(y, x)` keeps the fractions.

    >>> from jsegment import nd4j
    >>> nd4j.reversemod(2.0, [9.0, -9.0, 9.5]).tolist()
    [1.0, -1.0, 1.0]
    """
    divisor, dividend = _broadcast(x, y)
    if is_inexact(divisor.dtype):
        return lax.rem(*lax.stop_gradient((jnp.trunc(dividend), jnp.trunc(divisor))))
    _refuse_integer_zero(x, "x", divisor.dtype)
    return _unless_zero(lax.rem, dividend, divisor)


def square(x: ArrayLike) -> Array:
    """`x * x`."""
    return jnp.square(*promoted({"x": x}, summed))


def axpy(x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`alpha * x + y`, for arrays of one shape and a scalar `alpha`."""
    x, y = _alike({"x": x, "y": y}, floating)
    return _add_scaled(y, x, alpha, "alpha")


def apply_sgd(parameters: ArrayLike, gradients: ArrayLike, lr: ArrayLike) -> Array:
    """`parameters - lr * gradients`, for arrays of one shape and a scalar learning rate."""
    parameters, gradients = _alike({"parameters": parameters, "gradients": gradients}, floating)
    return _add_scaled(parameters, -gradients, lr, "lr")


def clipbyvalue(x: ArrayLike, *, left: ArrayLike, right: ArrayLike) -> Array:
    """`x` limited to the interval between two scalars. On a bound, its gradient is 1."""
    low, high = scalar(left, "left"), scalar(right, "right")
    if is_concrete(low) and is_concrete(high) and not low.item() < high.item():
        raise ValueError(f"left is {low} and right is {high}. Pass a left that is below right.")
    x, low, high = promoted({"x": x, "left": left, "right": right})
    low, high = low.reshape(()), high.reshape(())
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def mergeadd(*arrays: ArrayLike) -> Array:
    """The elementwise sum of arrays of one shape."""
    terms = _alike(numbered(arrays, "mergeadd"), summed)
    return _total(terms).astype(terms[0].dtype)


def mergeavg(*arrays: ArrayLike) -> Array:
    """The elementwise mean of arrays of one shape. It is floating for integers too."""
    terms = _alike(numbered(arrays, "mergeavg"), floating)
    return (_total(terms) / len(terms)).astype(terms[0].dtype)
