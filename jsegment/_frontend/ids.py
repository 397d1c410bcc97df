"""Checks ids and their bound, and brings them to a form that JAX will not narrow."""

import math
import operator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32_MAX, x64_enabled
from jsegment._frontend.arrays import HostOrDevice, as_array, is_concrete
from jsegment._frontend.explicit import replicated
from jsegment._frontend.options import Validate
from jsegment._pytree import pytree, static


@pytree
class Ids:
    """Checked ids in the caller's shape."""

    array: HostOrDevice
    bound: int = static()
    order: Array | None = None  # Their stable sort, if it is known.
    known_sorted: bool = static(default=False)


def column_advice(shape: tuple[int, ...], name: str) -> str:
    """What to do with ids that come as a column, as they do from a data frame."""
    return f"Drop their last axis, with {name}[..., 0]." if shape[1:][-1:] == (1,) else ""


def integers(value: object, name: str) -> HostOrDevice:
    """An array of integers with fewer than 2³¹ entries."""
    array = as_array(value, name)
    if isinstance(value, list | tuple | range) and array.size == 0:
        return array.astype(np.int32)
    if array.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must hold integers, but its dtype is {array.dtype}. "
            "Convert it with .astype(int)."
        )
    check_size(math.prod(array.shape), f"The size of {name}")
    return array


def check_size(size: float, what: str) -> None:
    if isinstance(size, int | float | np.number) and size > INT32_MAX:
        raise ValueError(f"{what} is {size}, but must be below 2**31. Split the work into parts.")


def static_size(value: int, name: str) -> int:
    """A whole number, known while tracing, from 0 to 2³¹ − 1."""
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} decides a shape, so it must be static, but it is traced: {value}. "
            "Pass a Python int, or name it in jit's static_argnames."
        )
    if type(value) is not int and (np.ndim(value) or as_array(value, name).dtype.kind not in "iu"):
        raise TypeError(f"{name} must be an int, but is {value!r}.")
    size = operator.index(value)
    if size < 0:
        raise ValueError(f"{name} must not be negative, but is {size}.")
    check_size(size, name)
    return size


def infer_num_segments(ids: HostOrDevice) -> int:
    if not is_concrete(ids):
        raise TypeError(
            "num_segments is None, but it cannot be read from segment_ids that are traced or held "
            "by other processes. Pass num_segments as a Python int."
        )
    size = max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0
    if size > max(2**24, 100 * ids.size):
        raise ValueError(
            f"num_segments would be {size} for {ids.size} rows, so segment_ids look like keys and "
            "not positions. Renumber them with np.unique(ids, return_inverse=True), or pass "
            "num_segments if you mean it."
        )
    check_size(size, "The inferred num_segments")
    return size


def checked(
    ids: HostOrDevice,
    bound: int,
    validate: Validate,
    *,
    names: tuple[str, str] = ("segment_ids", "num_segments"),
    sorted_op: str | None = None,
) -> HostOrDevice:
    """Checks ids as far as `validate` and tracing allow. `sorted_op` is one that needs order."""
    name, bound_name = names
    beyond = (
        f"{name}[{{position}}] is {{id}}, but {bound_name} is {{bound}}. "
        f"Raise {bound_name}, or mark padding with -1."
    )
    disorder = (
        f"{sorted_op} needs non-decreasing {name}, but {name}[{{position}}] is {{id}}, after "
        f"{{before}}. Use unsorted_{sorted_op}."
    )
    if validate and is_concrete(ids) and not jax.export.is_symbolic_dim(bound):
        _check_on_host(np.asarray(ids), bound, beyond, sorted_op and disorder)
    elif validate == "checkify":
        _check_in_trace(replicated(safe(ids)), bound, beyond, sorted_op and disorder)
    return safe(ids)


def known_sorted(ids: HostOrDevice, validate: Validate) -> bool:
    """Whether ids that a check has brought to the host never decrease, with any padding last."""
    if not (validate and is_concrete(ids)):
        return False
    host = np.asarray(ids).ravel()
    host = host.view(host.dtype.str.replace("i", "u"))  # Padding becomes the highest of all.
    # Ids in no order show it at once.
    return not any((part[1:] < part[:-1]).any() for part in (host[:16], host))


def safe(ids: HostOrDevice) -> HostOrDevice:
    """Integers that JAX can take without wrapping any of them into range."""
    if isinstance(ids, np.ndarray) and ids.dtype.itemsize == 8:
        return np.clip(ids, -1 if ids.dtype.kind == "i" else 0, INT32_MAX).astype(np.int32)
    # Without x64, JAX would also narrow an array that was made while x64 was on.
    if ids.dtype.itemsize == 8 and not x64_enabled() and is_concrete(ids):
        return safe(np.asarray(ids))
    return ids


def _check_on_host(ids: np.ndarray, bound: int, beyond: str, disorder: str | None) -> None:
    if ids.size == 0:
        return
    ascending = disorder and not (ids[1:] < ids[:-1]).any()
    if int(ids[-1] if ascending else ids.max()) >= bound:
        at = np.unravel_index(np.argmax(ids >= bound), ids.shape)
        raise ValueError(beyond.format(position=", ".join(map(str, at)), id=ids[at], bound=bound))
    if disorder and not ascending:
        live = ids[ids >= 0]
        drops = live[1:] < live[:-1]
        if drops.any():
            first = drops.argmax()
            position = np.flatnonzero(ids >= 0)[first + 1]
            raise ValueError(
                disorder.format(position=position, id=ids[position], before=live[first])
            )


def _check_in_trace(ids: Array, bound: int, beyond: str, disorder: str | None) -> None:
    if ids.size == 0:
        return
    ids = ids.ravel()
    small = narrow(ids)
    at = jnp.argmax(small >= bound)
    checkify.debug_check(small[at] < bound, beyond, position=at, id=ids[at], bound=jnp.int32(bound))
    if disorder:
        highest = jax.lax.cummax(small)
        drops = (small >= 0) & (small < highest)
        at = jnp.argmax(drops)
        checkify.debug_check(~drops[at], disorder, position=at, id=ids[at], before=highest[at])
