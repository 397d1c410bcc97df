"""`dot_general`, and the one reading of its axes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jsegment._backends.spec import Op
from jsegment._dtypes import is_float, is_inexact
from jsegment._programs.ir.atoms import Shape, atoms_of, dtype_of, shape_of
from jsegment._programs.ir.symbols import Scalars, Symbols
from jsegment._programs.primitives.rule import Kind, Layout, Rule, Site, Tiling, names


def layout_of(params: dict[str, Any], side: int, shape: Shape) -> Layout:
    """An operand's rows are its free axes, and its columns are summed."""
    summed, batch = (tuple(pair[side]) for pair in params["dimension_numbers"])
    return Layout(shape, batch, tuple(x for x in range(len(shape)) if x not in (*summed, *batch)))


def as_matrices(params: dict[str, Any], side: int, array: Any) -> Any:
    """To `[batch, free, summed]`, for an array of JAX's or of NumPy's."""
    layout, summed = layout_of(params, side, array.shape), params["dimension_numbers"][0][side]
    order = (*layout.batch, *layout.rows, *summed)
    return array.transpose(order).reshape(layout.examples, layout.length, -1)


def summed_in_order(params: dict[str, Any], side: int) -> dict[str, Any]:
    """The same product, with the summed axes in the order that they have in one operand."""
    summed, batch = params["dimension_numbers"]
    order = np.argsort(summed[side])
    return params | {"dimension_numbers": ([[axes[i] for i in order] for axes in summed], batch)}


def sizes_of(equation: JaxprEqn) -> tuple[int, int, int, int]:
    """Those of the batch, of each operand's free axes, and of the sums."""
    left, right = (
        layout_of(equation.params, i, shape_of(x)) for i, x in enumerate(equation.invars)
    )
    return left.examples, left.length, right.length, int(np.prod(left.columns))


def _tilings(equation: JaxprEqn) -> Iterator[Tiling]:
    summed, batch = equation.params["dimension_numbers"]
    left, right = (
        layout_of(equation.params, i, shape_of(x)) for i, x in enumerate(equation.invars)
    )
    kept = [
        *zip(*batch, strict=True),
        *((x, None) for x in left.rows),
        *((None, x) for x in right.rows),
    ]
    yield from (Tiling(axes, place) for place, axes in enumerate(kept))
    yield from (Tiling(axes, None) for axes in zip(*summed, strict=True))


def _names_no_algorithm(equation: JaxprEqn) -> bool:
    precision = equation.params["precision"]
    names_none = precision is None or isinstance(precision, tuple | lax.Precision)
    return names_none and not isinstance(precision, lax.DotAlgorithm)


def is_ordinary(equation: JaxprEqn) -> bool:
    """Whether it is on floats, and names no algorithm, which would have its own range."""
    return _names_no_algorithm(equation) and all(is_float(dtype_of(x)) for x in atoms_of(equation))


def _on_floats(equation: JaxprEqn) -> Callable[..., Array] | None:
    """Converts a factor of integers, such as shifts of a periodic cell, as JAX's lowering does."""
    *factors, dtype = map(dtype_of, [*equation.invars, *equation.outvars])
    is_mixed = any(map(is_float, factors)) and not all(map(is_inexact, factors))
    if not (is_mixed and is_float(dtype) and _names_no_algorithm(equation)):
        return None
    return lambda *x: lax.dot_general_p.bind(*(y.astype(dtype) for y in x), **equation.params)


def multiplied(scalars: Scalars, left: Symbols, right: Symbols) -> Symbols:
    """`[batch, m, k]` and `[batch, n, k]` give `[batch, m, n]`. One side's zeros cost nothing."""
    (batch, m, _), n = left.shape, right.shape[1]
    if np.count_nonzero(left["scale"]) * n < np.count_nonzero(right["scale"]) * m:
        return multiplied(scalars, right, left).transpose(0, 2, 1)
    example, column, term = np.nonzero((right["scale"] != 0) | (not scalars.folds_zeros))
    # The items of one column are neighbours, since they share their second factors.
    owners = ((example * n + column) * m + np.arange(m)[:, None]).ravel()
    order = np.argsort(owners, kind="stable")
    a, b = left[example, :, term].T.ravel(), np.tile(right[example, column, term], m)
    sums = scalars.total(owners[order], a[order], b[order], batch * n * m)
    return sums.reshape(batch, n, m).transpose(0, 2, 1)


def _scalar(site: Site, *operands: Symbols) -> Symbols:
    matrices = (as_matrices(site.params, side, x) for side, x in enumerate(operands))
    return multiplied(site.scalars, *matrices).reshape(site.shape)


RULES: dict[Any, Rule] = {
    lax.dot_general_p: Rule(
        kind=Kind.product,
        params=names("dimension_numbers precision preferred_element_type out_sharding"),
        tilings=_tilings,
        op=lambda _: Op.sum,
        scalar=_scalar,
        takes=is_ordinary,
        linear=lambda equation: (0, 1) if is_ordinary(equation) else (),
        keeps_zeros=True,
        decompose=_on_floats,
    )
}
