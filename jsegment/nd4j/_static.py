"""Reads the arguments that decide a shape or a dtype, which must be known while tracing."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jsegment._frontend.arrays import is_concrete
from jsegment.nd4j._inputs import is_real, real, scalar

Ints = ArrayLike | Sequence[int]

_DTYPE_CODES = {
    1: "bool",
    3: "float16",
    5: "float32",
    6: "float64",
    7: "int8",
    8: "int16",
    9: "int32",
    10: "int64",
    11: "uint8",
    12: "uint16",
    13: "uint32",
    14: "uint64",
    17: "bfloat16",
}


def concrete(value: object, name: str, wanted: str) -> np.ndarray:
    given = real(value, name, wanted)
    if not is_concrete(given):
        raise TypeError(
            f"{name} decides a shape, so it must be concrete, but it is traced: {value}. "
            "Pass Python numbers or a NumPy array, or name it in jit's static_argnames."
        )
    return np.asarray(given)


def read_ints(value: object, name: str, *, least: int | None = None) -> tuple[int, ...]:
    """Whole numbers from an array of any shape and dtype, as libnd4j reads them."""
    numbers = concrete(value, name, "whole numbers").ravel().tolist()
    if any(isinstance(number, bool) or not float(number).is_integer() for number in numbers):
        raise ValueError(f"{name} is {value!r}. Pass whole numbers.")
    if least is not None and any(number < least for number in numbers):
        raise ValueError(f"{name} is {value!r}. Pass at least {least}.")
    return tuple(map(int, numbers))


def read_int(value: object, name: str, *, least: int | None = None) -> int:
    scalar(concrete(value, name, "an int"), name)
    return read_ints(value, name, least=least)[0]


def read_axes(value: object, name: str, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front, in the order given. `None` is no axes."""
    axes = () if value is None else read_ints(value, name)
    if not all(-rank <= axis < rank for axis in axes):
        advice = f"Pass axes from {-rank} to {rank - 1}." if rank else "A scalar has no axes."
        raise ValueError(f"{name} is {value!r}, but the rank is {rank}. {advice}")
    axes = tuple(axis % rank for axis in axes)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name} is {value!r}, which repeats an axis. Name each once.")
    return axes


def read_axis(value: object, rank: int) -> int:
    return read_axes(read_int(value, "axis"), "axis", rank)[0]


def read_flag(value: object, name: str) -> bool:
    flag = scalar(concrete(value, name, "True or False"), name)
    if flag not in (0, 1):
        raise ValueError(f"{name} is {value!r}. Pass True or False.")
    return bool(flag)


def read_dtype(value: DTypeLike | int) -> np.dtype:
    """A dtype, or libnd4j's number for one. Without x64, 64 bits narrow to 32, as inputs do."""
    spelled = _DTYPE_CODES.get(int(value)) if isinstance(value, int | np.integer) else value
    try:
        if spelled is not None and is_real(jnp.dtype(spelled)):
            return jax.dtypes.canonicalize_dtype(jnp.dtype(spelled))
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"dtype is {value!r}. Pass a float, integer or bool dtype, or libnd4j's number for one: "
        f"{_DTYPE_CODES}."
    )
