"""Turns what the caller passed into arrays that JAX will read as they were meant."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsegment._dtypes import is_inexact, is_number

HostOrDevice = np.ndarray | Array
_CONVERSIONS = {
    "m": "Divide it by a unit, such as np.timedelta64(1, 's').",
    "M": "Subtract a date, and divide by a unit such as np.timedelta64(1, 's').",
}


def as_array(value: object, name: str) -> HostOrDevice:
    """An array, left on the host unless it holds tracers: JAX would narrow it and trace it.

    A host array comes out plain and in native byte order, since `jit` takes any other for one that
    it has seen before.
    """
    if isinstance(value, Array):
        return value
    if type(value) is not np.ndarray:
        _refuse_containers(value, name)
        try:
            value = np.asanyarray(value)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(jax.tree.map(lambda leaf: _in_list(leaf, name), value))
        except ValueError as error:
            raise ValueError(f"{name} is ragged: {error} Pass rows of one length.") from None
        _refuse_masks([value], name)
    return np.asarray(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder())


def _in_list(leaf: object, name: str) -> object:
    """What stands beside a tracer in a list. A Python number keeps its weak type."""
    return narrowable(as_array(leaf, name), name) if isinstance(leaf, np.ndarray) else leaf


def _refuse_containers(value: object, name: str) -> None:
    if isinstance(value, list | tuple):
        _refuse_masks(jax.tree.leaves(value), name)  # NumPy would drop them as it stacks.
    if type(value) in (list, tuple) or value is None or jax.tree_util.all_leaves([value]):
        return
    rows = isinstance(value, list | tuple) and len(set(map(np.shape, value))) < 2
    if not (rows or hasattr(value, "__array__") or hasattr(value, "__jax_array__")):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which is a pytree and not an array. Pass the "
            f"array that it holds, or call this on each leaf with jax.tree.map."
        )


def _refuse_masks(arrays: list[object], name: str) -> None:
    if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, arrays))):
        raise TypeError(
            f"{name} is a masked array, and JAX would ignore its mask. For data, pass its .data "
            "and where=~its.mask. Otherwise use .filled(value), with -1 for ids."
        )


def narrowable(array: HostOrDevice, name: str) -> HostOrDevice:
    """Refuses concrete integers that JAX's narrowing to 32 bits would change."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or dtype.kind not in "iu" or not is_concrete(array):
        return array
    host, limits = np.asarray(array), np.iinfo(dtype)
    for extreme in (int(host.min(initial=0)), int(host.max(initial=0))):
        if not limits.min <= extreme <= limits.max:
            raise ValueError(
                f"{name} holds {extreme}, but with x64 off JAX would wrap it to fit {dtype}. Turn "
                f"x64 on with jax.config.update('jax_enable_x64', True), or convert it to floats."
            )
    return host


def is_concrete(array: HostOrDevice) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or array.is_fully_addressable


def values(
    value: object, name: str, *, real_for: str | None = None
) -> tuple[HostOrDevice, np.dtype]:
    """Numbers with rows, and their dtype in JAX. `real_for` names an op that orders them."""
    array = as_array(value, name)
    if not is_number(array.dtype):
        raise TypeError(
            f"{name} must be an array of numbers, but its dtype is {array.dtype}. "
            + _CONVERSIONS.get(array.dtype.kind, "Convert it with .astype(float).")
        )
    if array.ndim == 0:
        raise ValueError(f"{name} is a scalar, but needs an axis of rows. Pass an array.")
    if real_for and jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(
            f"{real_for} needs real {name}, but its dtype is {array.dtype}. "
            "Take its real part or its absolute value."
        )
    return narrowable(array, name), jax.dtypes.canonicalize_dtype(array.dtype)


def fill_as(fill_value: object, dtype: np.dtype) -> HostOrDevice | None:
    """`fill_value` as a scalar of the result's dtype."""
    if fill_value is None:
        return None
    fill = as_array(fill_value, "fill_value")
    if fill.ndim:
        raise ValueError(f"fill_value must be a scalar, but has shape {fill.shape}.")
    if not is_number(fill.dtype):
        raise TypeError(f"fill_value must be a number, but is {fill_value!r}.")
    loses = jnp.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating)
    if not is_inexact(dtype) and fill.dtype != dtype and not loses:
        if not is_concrete(fill):
            loses = is_inexact(fill.dtype)
        else:
            fill = np.asarray(fill)
            with np.errstate(invalid="ignore"):
                loses = fill.astype(dtype).item() != fill.item()
    if loses:
        raise ValueError(
            f"fill_value is {fill_value}, which a result of dtype {dtype} cannot hold. "
            "Choose another, or convert the data; 64 bits need x64."
        )
    with np.errstate(over="ignore"):
        return fill.astype(dtype)
