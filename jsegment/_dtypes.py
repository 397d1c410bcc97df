"""Facts about dtypes that every layer shares."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

INT32 = np.dtype(np.int32)
INT32_MAX = 2**31 - 1


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


@functools.cache
def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_float(dtype: np.dtype) -> bool:
    return is_inexact(dtype) and dtype.kind != "c"


@functools.cache
def is_number(dtype: np.dtype) -> bool:
    """Whether JAX can compute in this dtype. NumPy counts durations and long doubles as numbers."""
    numeric = jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_
    return numeric and dtype.kind != "m" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in: float32 for any narrower float."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def floating(dtype: DTypeLike) -> np.dtype:
    """The dtype of a mean, as in `jax.numpy`."""
    dtype = np.dtype(dtype)
    if is_inexact(dtype):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def real_part(dtype: DTypeLike) -> np.dtype:
    """The dtype of a variance."""
    return np.dtype(jnp.finfo(floating(dtype)).dtype)


def summed(dtype: DTypeLike) -> np.dtype:
    """The dtype of a sum. That of bools is a count."""
    return jax.dtypes.canonicalize_dtype(int if dtype == np.bool_ else dtype)


@functools.cache
def bound(dtype: DTypeLike, *, upper: bool, finite: bool = False) -> np.number:
    """The highest or the lowest value of a dtype."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return dtype.type(upper)
    if finite or not is_inexact(dtype):
        info = jnp.finfo(dtype) if is_inexact(dtype) else jnp.iinfo(dtype)
        return dtype.type(info.max if upper else info.min)
    return dtype.type(np.inf if upper else -np.inf)
