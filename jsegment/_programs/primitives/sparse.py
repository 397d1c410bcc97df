"""Ragged and sparse products, which are segment ops under another name."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jsegment._backends.choice import SHORT, SMALL_CALL
from jsegment._backends.products import Part, Product
from jsegment._backends.spec import Op
from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32
from jsegment._primitive.edges import Edges
from jsegment._primitive.matrices import multiply
from jsegment._programs.ir.atoms import Atom, dtype_of, shape_of, size_of
from jsegment._programs.primitives.rule import Kind, Rule

Spelling = Callable[..., Array]
_FLOATS = (np.float32, np.float64, jnp.bfloat16, np.float16)
# From so many groups, a kernel is ahead of `lax.ragged_dot`, which multiplies every row by every
# group's matrix. From so many columns it is ahead of `BCOO`, and of jaxlib's own kernel for `BCSR`.
_FEWEST_GROUPS, _NARROWEST_DENSE, _NARROWEST_FOR_CSR = 2, 2, 40


def _is_worth_opening(entries: int, width: int, csr: bool = False) -> bool:
    narrowest = _NARROWEST_FOR_CSR if csr else _NARROWEST_DENSE
    return width >= narrowest and entries > SHORT and entries * width > SMALL_CALL


def _ragged(equation: JaxprEqn) -> Spelling | None:
    left, right, sizes = map(shape_of, equation.invars)
    params, result = equation.params, equation.outvars[0]
    numbers = params["ragged_dot_dimension_numbers"]
    (own, other), (batch, _) = numbers.dot_dimension_numbers
    if (
        len(left) != 2
        or len(sizes) != 1
        or len(own) != 1
        or batch
        or params["group_offset"] is not None
    ):
        return None
    (ragged,), groups = numbers.lhs_ragged_dimensions, tuple(numbers.rhs_group_dimensions)
    dtype, is_large = dtype_of(result), size_of(equation.invars[0]) > SMALL_CALL
    if (
        len(right) != 2 + len(groups)
        or sizes[0] < _FEWEST_GROUPS
        or not is_large
        or dtype not in _FLOATS
    ):
        return None

    def product(a: Array, b: Array, sizes: Array) -> Array:
        a, rows = jnp.moveaxis(a, ragged, 0), left[ragged]
        # Rows past the last group belong to none, and groups past the last row are cut short.
        ends = jnp.minimum(jnp.cumsum(jnp.clip(narrow(sizes), 0, rows)), rows)
        graph = lax.iota(np.int32, rows), jnp.diff(ends, prepend=np.int32(0)).astype(np.int32)
        common = dtype if a.dtype == b.dtype == dtype else np.result_type(np.float32, dtype)
        a, b = a.astype(common), b.astype(common)
        making = functools.partial(
            Product, dtype=common, precision=params["precision"], implementation=None
        )
        if not groups:
            return multiply(making(Part.matrices), *graph, a, jnp.moveaxis(b, other[0], 0))
        b = jnp.moveaxis(b, groups[0], 0)
        if other[0] == max({0, 1, 2} - {*groups}):
            return multiply(making(Part.rows), *graph, b, a)
        return multiply(making(Part.results), *graph, a, b)

    return product


def _rows(table: Array, axis: int, index: Array) -> Array:
    """As `jax.experimental.sparse` reads them: the entries that pad a matrix are out of range."""
    return jnp.moveaxis(table, axis, 0).at[index].get(mode="fill", fill_value=0)


def _sparse_times_dense(equation: JaxprEqn) -> Spelling | None:
    (own, other), (batch, _) = equation.params["dimension_numbers"]
    data, dense, result = equation.invars[0], equation.invars[-1], equation.outvars[0]
    shape = equation.params["lhs_spinfo"].shape
    if len(shape) != 2 or len(shape_of(data)) != 1 or len(own) != 1 or batch:
        return None
    if not _one_dtype(data, dense, result) or not _is_worth_opening(
        size_of(data), size_of(result) // shape[1 - own[0]], csr=len(equation.invars) == 4
    ):
        return None

    def product(data: Array, *others: Array) -> Array:
        *structure, dense = others
        ends: Any = structure[0].T if len(structure) == 1 else (_row_ids(*structure), structure[0])
        rows = _rows(dense, other[0], ends[own[0]])
        weighted = rows * lax.broadcast_in_dim(data, rows.shape, (0,))
        return jnp.zeros(shape_of(result), data.dtype).at[ends[1 - own[0]]].add(weighted)

    return product


def _row_ids(columns: Array, offsets: Array) -> Array:
    zeros = jnp.zeros_like(columns, np.int32)
    return Edges(zeros, 1).scan(INT32, zeros.at[offsets[1:]].add(1), Op.cumsum)


def _sampled(equation: JaxprEqn) -> Spelling | None:
    """The gradient of a sparse matrix's entries."""
    (own, other), (batch, _) = equation.params["dimension_numbers"]
    left, right, ends = equation.invars
    if {len(shape_of(x)) for x in equation.invars} != {2} or len(own) != 1 or batch:
        return None
    if not _one_dtype(left, right) or not _is_worth_opening(
        shape_of(ends)[0], shape_of(left)[own[0]]
    ):
        return None
    return lambda a, b, ends: (
        _rows(a, 1 - own[0], ends[:, 0]) * _rows(b, 1 - other[0], ends[:, 1])
    ).sum(1)


def _one_dtype(*atoms: Atom) -> bool:
    return len(set(map(dtype_of, atoms))) == 1 and dtype_of(atoms[0]) in _FLOATS


RULES: dict[Any, Rule] = {
    "bcoo_dot_general": Rule(kind=Kind.scatter, decompose=_sparse_times_dense),
    "bcoo_dot_general_sampled": Rule(kind=Kind.scatter, decompose=_sampled),
    "bcsr_dot_general": Rule(kind=Kind.scatter, decompose=_sparse_times_dense),
    "ragged_dot_general": Rule(kind=Kind.scatter, decompose=_ragged),
}
