"""Checks the arrays that the ops take, and brings them to one dtype."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsegment._dtypes import INT32_MAX, floating, is_inexact, is_number
from jsegment._frontend.arrays import HostOrDevice, as_array, is_concrete


def is_real(dtype: np.dtype) -> bool:
    return is_number(dtype) and dtype.kind != "c"


def real(value: object, name: str, wanted: str = "real numbers of at most 64 bits") -> HostOrDevice:
    """An array of real numbers. Host values stay there, where they can be checked under `jit`."""
    given = as_array(value, name)
    if not is_real(given.dtype):
        held = repr(value) if given.ndim == 0 else f"an array of dtype {given.dtype}"
        raise TypeError(f"{name} is {held}. Pass {wanted}.")
    return given


def scalar(value: object, name: str) -> HostOrDevice:
    """An array of rank 0. To libnd4j, any array of one element is a scalar."""
    given = real(value, name)
    if given.size != 1:
        raise ValueError(f"{name} has shape {given.shape}. Pass a single number.")
    return given.reshape(())


def convert(given: HostOrDevice, name: str, dtype: np.dtype) -> Array:
    """`given` in `dtype`. Concrete values that an integer dtype would alter are refused."""
    with np.errstate(all="ignore"):
        if not (is_inexact(dtype) or np.can_cast(given.dtype, dtype)) and is_concrete(given):
            host = np.asarray(given)
            if (altered := host.astype(dtype) != host).any():
                raise ValueError(
                    f"{name} holds {host[altered][0]}, which a result of dtype {dtype} cannot "
                    "hold. Choose another value or a wider dtype; 64 bits need jax_enable_x64."
                )
        return jnp.asarray(given.astype(dtype))


def common_dtype(named: Mapping[str, object]) -> np.dtype:
    """By JAX's standard rules, whatever rules are set: libnd4j's ops take mixed dtypes."""
    # A Python number takes on the dtype of the others, which it would not do as a NumPy array.
    values = [v if type(v) in (int, float) else real(v, name) for name, v in named.items()]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*values)


def promoted(
    named: dict[str, object], adjust: Callable[[np.dtype], np.dtype] = np.dtype
) -> list[Array]:
    """The values as arrays of their common dtype, or of what `adjust` makes of it."""
    dtype = adjust(common_dtype(named))
    return [convert(real(value, name), name, dtype) for name, value in named.items()]


def array(value: object, name: str) -> Array:
    return promoted({name: value})[0]


def floats(**named: object) -> list[Array]:
    return promoted(named, floating)


def numbered(arrays: tuple[object, ...], op: str) -> dict[str, object]:
    """Names for the inputs of an op that takes any number of them."""
    if not arrays:
        raise ValueError(f"{op} was given no arrays. Pass at least one.")
    if len(arrays) == 1 and isinstance(arrays[0], list | tuple):
        # Read as one array, a list of arrays would come back stacked, and not merged.
        raise TypeError(
            f"{op} takes each array as an argument, but was given one "
            f"{type(arrays[0]).__name__}. Call {op}(*arrays)."
        )
    return {f"arrays[{index}]": value for index, value in enumerate(arrays)}


def check_shape(given: HostOrDevice, name: str, shape: tuple[int, ...], meaning: str) -> None:
    if given.shape != shape:
        raise ValueError(f"{name} has shape {given.shape}. Pass shape {shape}, which is {meaning}.")


def check_rank(x: Array, *axes: str) -> None:
    if x.ndim != len(axes):
        raise ValueError(f"x has shape {x.shape}. Pass an array of shape [{', '.join(axes)}].")


def broadcast_shape(x: HostOrDevice, y: HostOrDevice) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(x.shape, y.shape)
    except ValueError:
        raise ValueError(
            f"x has shape {x.shape} and y has shape {y.shape}, which do not broadcast. "
            "Counting from the last axis, make each pair of sizes equal, or one of the two 1."
        ) from None


def whole_ids(value: object, name: str) -> HostOrDevice:
    """Ids as integers. libnd4j also takes floats."""
    ids = as_array(value, name)
    if not jnp.issubdtype(ids.dtype, jnp.floating):
        return ids
    if not is_concrete(ids):
        # A traced id that is not whole cannot be refused. It is padding, like one past the bound.
        ids = jax.lax.stop_gradient(ids)
        return jnp.where(ids == jnp.round(ids), ids, -1).astype(np.int32)
    ids = np.asarray(ids, np.float64)
    broken = ~np.isfinite(ids) | (ids != np.round(ids))
    if broken.any():
        raise ValueError(
            f"{name} must hold whole numbers, but holds {ids[broken][0]} at position "
            f"{broken.argmax()}. Round them first."
        )
    return np.asarray(np.clip(ids, -1, 2 * INT32_MAX), np.int64)
