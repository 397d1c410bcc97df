"""The eleven segment ops and their `_bp` ops."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jsegment
from jsegment._dtypes import floating, is_inexact
from jsegment._frontend.arrays import HostOrDevice, values
from jsegment._frontend.canonical import check_rows
from jsegment._frontend.segments import read_ids
from jsegment._ops import descriptions
from jsegment._ops.extremes import Ties
from jsegment.nd4j._inputs import array, whole_ids
from jsegment.nd4j._integer_division import integer_mean, integer_sqrt_n

Reduction = Callable[..., Array]
_SORTED = (
    jsegment.segment_max,
    jsegment.segment_mean,
    jsegment.segment_min,
    jsegment.segment_prod,
    jsegment.segment_sum,
)
_OF_INTEGERS: dict[Reduction, Reduction] = {
    jsegment.segment_mean: integer_mean,
    jsegment.unsorted_segment_mean: integer_mean,
    jsegment.unsorted_segment_sqrt_n: integer_sqrt_n,
}
_TIES: dict[Reduction, Ties | None] = {
    jsegment.segment_max: descriptions.SORTED_MAX.ties,
    jsegment.segment_min: descriptions.SORTED_MIN.ties,
    jsegment.unsorted_segment_max: descriptions.MAX.ties,
    jsegment.unsorted_segment_min: descriptions.MIN.ties,
}


def _prepare(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None, sorted_op: str | None = None
) -> tuple[Array, HostOrDevice, int]:
    """Checks ids while they are concrete, which inside a `custom_vjp` they may not be."""
    rows, _ = values(data, "data")
    check_shape = functools.partial(check_rows, rows.shape, 0)
    whole = whole_ids(segment_ids, "segment_ids")
    ids = read_ids(whole, num_segments, True, check_shape, sorted_op=sorted_op)
    return jnp.asarray(rows), ids.array, ids.bound


def _in_own_dtype(op: Reduction, num_segments: int, data: Array, ids: ArrayLike) -> Array:
    if op in _OF_INTEGERS and not is_inexact(data.dtype):
        return _OF_INTEGERS[op](data, ids, num_segments)
    return op(data, ids, num_segments, validate=False).astype(data.dtype)


def _gradient(
    op: Reduction, num_segments: int, data: Array, ids: ArrayLike, grad_out: Array
) -> Array:
    if ties := _TIES.get(op):  # As in libnd4j, the tolerance does not shrink with the result.
        op = functools.partial(op, tie_atol=ties.tolerance)
    _, pull_back = jax.vjp(lambda x: op(x, ids, num_segments, validate=False), data)
    return pull_back(grad_out)[0]


_differentiable = jax.custom_vjp(_in_own_dtype, nondiff_argnums=(0, 1))
_differentiable.defvjp(
    lambda op, size, data, ids: (_differentiable(op, size, data, ids), (data, ids)),
    lambda op, size, saved, grad_out: (_gradient(op, size, saved[0], saved[1], grad_out), None),
)


def _forward(
    op: Reduction, data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None
) -> Array:
    data, ids, size = _prepare(
        data, segment_ids, num_segments, op.__name__ if op in _SORTED else None
    )
    return (_differentiable if is_inexact(data.dtype) else _in_own_dtype)(op, size, data, ids)


def _backward(
    op: Reduction,
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad_out: ArrayLike,
    num_segments: int | None = None,
) -> tuple[Array, Array]:
    grad_out, grad_dtype = values(grad_out, "grad_out")
    if num_segments is None:
        num_segments = grad_out.shape[0]
    data, ids, size = _prepare(data, segment_ids, num_segments)
    if grad_out.shape != (expected := (size, *data.shape[ids.ndim :])):
        raise ValueError(
            f"grad_out has shape {grad_out.shape}, but the result of {op.__name__} has shape "
            f"{expected}. Pass a gradient for each of its elements."
        )
    # As in libnd4j, a gradient is floating even where the data is not.
    dtype = data.dtype if is_inexact(data.dtype) else floating(grad_dtype)
    gradient = _gradient(op, size, data.astype(dtype), ids, jnp.asarray(grad_out).astype(dtype))
    return gradient, array(segment_ids, "segment_ids")


def segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """The maximum of each segment, for sorted ids."""
    return _forward(jsegment.segment_max, data, segment_ids, num_segments)


def segment_max_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike
) -> tuple[Array, Array]:
    """The gradient of `segment_max` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.segment_max, data, segment_ids, grad_out)


def segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """The mean of each segment, for sorted ids. Integers truncate toward zero."""
    return _forward(jsegment.segment_mean, data, segment_ids, num_segments)


def segment_mean_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike
) -> tuple[Array, Array]:
    """The gradient of `segment_mean` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.segment_mean, data, segment_ids, grad_out)


def segment_min(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """The minimum of each segment, for sorted ids."""
    return _forward(jsegment.segment_min, data, segment_ids, num_segments)


def segment_min_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike
) -> tuple[Array, Array]:
    """The gradient of `segment_min` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.segment_min, data, segment_ids, grad_out)


def segment_prod(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """The product of each segment, for sorted ids."""
    return _forward(jsegment.segment_prod, data, segment_ids, num_segments)


def segment_prod_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike
) -> tuple[Array, Array]:
    """The gradient of `segment_prod` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.segment_prod, data, segment_ids, grad_out)


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    """The sum of each segment, for sorted ids."""
    return _forward(jsegment.segment_sum, data, segment_ids, num_segments)


def segment_sum_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike
) -> tuple[Array, Array]:
    """The gradient of `segment_sum` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.segment_sum, data, segment_ids, grad_out)


def unsorted_segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The maximum of each segment, for ids in any order."""
    return _forward(jsegment.unsorted_segment_max, data, segment_ids, num_segments)


def unsorted_segment_max_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike, num_segments: int
) -> tuple[Array, Array]:
    """The gradient of `unsorted_segment_max` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.unsorted_segment_max, data, segment_ids, grad_out, num_segments)


def unsorted_segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The mean of each segment, for ids in any order. Integers truncate toward zero."""
    return _forward(jsegment.unsorted_segment_mean, data, segment_ids, num_segments)


def unsorted_segment_mean_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike, num_segments: int
) -> tuple[Array, Array]:
    """The gradient of `unsorted_segment_mean` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.unsorted_segment_mean, data, segment_ids, grad_out, num_segments)


def unsorted_segment_min(data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The minimum of each segment, for ids in any order."""
    return _forward(jsegment.unsorted_segment_min, data, segment_ids, num_segments)


def unsorted_segment_min_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike, num_segments: int
) -> tuple[Array, Array]:
    """The gradient of `unsorted_segment_min` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.unsorted_segment_min, data, segment_ids, grad_out, num_segments)


def unsorted_segment_prod(data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The product of each segment, for ids in any order."""
    return _forward(jsegment.unsorted_segment_prod, data, segment_ids, num_segments)


def unsorted_segment_prod_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike, num_segments: int
) -> tuple[Array, Array]:
    """The gradient of `unsorted_segment_prod` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.unsorted_segment_prod, data, segment_ids, grad_out, num_segments)


def unsorted_segment_sqrt_n(data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The sum over √count of each segment, for ids in any order. Integers truncate toward zero."""
    return _forward(jsegment.unsorted_segment_sqrt_n, data, segment_ids, num_segments)


def unsorted_segment_sqrt_n_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike, num_segments: int
) -> tuple[Array, Array]:
    """The gradient of `unsorted_segment_sqrt_n` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.unsorted_segment_sqrt_n, data, segment_ids, grad_out, num_segments)


def unsorted_segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """The sum of each segment, for ids in any order."""
    return _forward(jsegment.unsorted_segment_sum, data, segment_ids, num_segments)


def unsorted_segment_sum_bp(
    data: ArrayLike, segment_ids: ArrayLike, grad_out: ArrayLike, num_segments: int
) -> tuple[Array, Array]:
    """The gradient of `unsorted_segment_sum` in `data`, and `segment_ids` unchanged."""
    return _backward(jsegment.unsorted_segment_sum, data, segment_ids, grad_out, num_segments)
