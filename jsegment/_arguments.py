"""Checks the arguments that the public functions share, and brings them to a canonical form."""

import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsegment import _ids
from jsegment._dtypes import is_inexact, is_number
from jsegment._edges import Edges
from jsegment._ids import HostOrDevice
from jsegment._options import Implementation, OutSharding, Validate, check_modes
from jsegment._run import Layout, Rule, run
from jsegment._segments import Segments

_CONVERSIONS = {
    "m": "Divide it by a unit, such as np.timedelta64(1, 's').",
    "M": "Subtract a date, and divide by a unit such as np.timedelta64(1, 's').",
}


def values(value: Any, name: str, *, real_for: str | None = None) -> tuple[HostOrDevice, np.dtype]:
    """Numbers with rows, and their dtype in JAX. `real_for` names an op that orders them."""
    array = _ids.as_array(value, name)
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
    return _ids.narrowable(array, name), jax.dtypes.canonicalize_dtype(array.dtype)


def fill_as(fill_value: Any, dtype: np.dtype) -> HostOrDevice | None:
    """`fill_value` as a scalar of the result's dtype."""
    if fill_value is None:
        return None
    fill = _ids.as_array(fill_value, "fill_value")
    if fill.ndim:
        raise ValueError(f"fill_value must be a scalar, but has shape {fill.shape}.")
    if not is_number(fill.dtype):
        raise TypeError(f"fill_value must be a number, but is {fill_value!r}.")
    loses = jnp.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating)
    if not is_inexact(dtype) and fill.dtype != dtype and not loses:
        if not _ids.is_concrete(fill):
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


def read_ids(
    given: Any,
    bound: int | None,
    validate: Validate,
    check_shape: Callable[[tuple[int, ...]], None] = lambda shape: None,
    *,
    names: tuple[str, str] = ("segment_ids", "num_segments"),
    sorted_op: str | None = None,
) -> tuple[HostOrDevice, Array | None, int]:
    """Checked ids in the caller's shape, their sort if it is known, and their bound."""
    name, bound_name = names
    if bound is not None:
        bound = _ids.static_size(bound, bound_name)
    if isinstance(given, Segments):
        if bound is not None and bound != given.num_segments:
            raise ValueError(
                f"{bound_name} is {bound}, but {name} is a Segments with num_segments "
                f"{given.num_segments}. Make them agree."
            )
        if given.order.ndim != 1:
            raise ValueError(
                f"{name} is a batch of Segments, of shape {given.order.shape[:-1]}. Map over it "
                "with vmap."
            )
        check_shape(given.ids.shape)
        return given.ids, given.order, given.num_segments
    ids = _ids.integers(given, name)
    if sorted_op and ids.ndim != 1:
        raise ValueError(
            f"{sorted_op} needs a vector of {name}, but they have shape {ids.shape}. "
            + (
                column_advice(ids.shape, name)
                or f"Use unsorted_{sorted_op}, or vmap for a result for each example."
            )
        )
    check_shape(ids.shape)
    if bound is None:
        bound = _ids.infer_num_segments(ids)
    return _ids.checked(ids, bound, validate, names=names, sorted_op=sorted_op), None, bound


def edges_for(
    segment_ids: Any,
    num_segments: int | None,
    check_shape: Callable[[tuple[int, ...]], None] = lambda shape: None,
    *,
    validate: Validate,
    implementation: Implementation,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
    **naming: Any,
) -> Edges:
    check_modes(validate, implementation, out_sharding)
    ids, order, size = read_ids(segment_ids, num_segments, validate, check_shape, **naming)
    return Edges(
        ids=ids,
        ids_order=order,
        ids_sorted=_ids.known_sorted(ids, validate and order is None),
        num_segments=size,
        implementation=implementation,
        axis_name=axis_name,
    )


def normal_axis(axis: Any, shape: tuple[int, ...], name: str) -> int:
    if not isinstance(axis, numbers.Integral) or not -len(shape) <= int(axis) < len(shape):
        raise ValueError(
            f"axis is {axis!r}, but {name} has shape {shape}. "
            f"Pass an int from {-len(shape)} to {len(shape) - 1}."
        )
    return int(axis) % len(shape)


def column_advice(shape: tuple[int, ...], name: str) -> str:
    """What to do with ids that come as a column, as they do from a data frame."""
    return f"Drop their last axis, with {name}[..., 0]." if shape[1:][-1:] == (1,) else ""


def check_rows(data_shape: tuple[int, ...], axis: int, ids_shape: tuple[int, ...]) -> None:
    if ids_shape != data_shape[axis : axis + len(ids_shape)] or not ids_shape:
        raise ValueError(
            f"segment_ids has shape {ids_shape}, but data has shape {data_shape}. Pass one id for "
            f"each row from axis {axis} on; nothing broadcasts. "
            f"{column_advice(ids_shape, 'segment_ids')}".strip()
        )


def over_segments(
    rule: Rule,
    data: HostOrDevice,
    segment_ids: Any,
    num_segments: int | None,
    *,
    dtype: np.dtype,
    axis: int,
    fill_value: Any,
    validate: Validate,
    implementation: Implementation,
    axis_name: Hashable = None,
    out_sharding: OutSharding = None,
    sorted_op: str | None = None,
    row_shaped: bool = False,
    arrays: dict[str, Any] | None = None,
    **options: Any,
) -> Array:
    """Runs a rule on checked `data`. Its result has a row for each segment, unless `row_shaped`."""
    axis = normal_axis(axis, data.shape, "data")
    fill = fill_as(fill_value, dtype)
    edges = edges_for(
        segment_ids,
        num_segments,
        functools.partial(check_rows, data.shape, axis),
        validate=validate,
        implementation=implementation,
        axis_name=axis_name,
        out_sharding=out_sharding,
        sorted_op=sorted_op,
    )
    rows = edges.ids.shape if row_shaped else (edges.num_segments,)
    layout = Layout(axis, edges.ids.ndim, rows, like_edges=row_shaped)
    return run(rule, edges, data, fill, dtype, layout, arrays, out_sharding, **options)
