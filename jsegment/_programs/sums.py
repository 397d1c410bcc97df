"""Moves a sum by one index back through what is linear, while that leaves less to do."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jsegment._backends.spec import Op
from jsegment._programs import forms, pieces
from jsegment._programs.forms import Contraction, Forms, Multiplicand, RowOp
from jsegment._programs.jaxprs import Atom, Shape, shape_of, size_of
from jsegment._programs.pieces import Index, Node, Rows, call
from jsegment._programs.policy import Policy, is_weight, repeats_rows, saved_by_moving

_DEEPEST = 12  # Equations that a sum is moved back through.


class Scope(NamedTuple):
    """What a rule knows and may do."""

    known: Forms
    policy: Policy
    last: bool  # Whether the loops are made, so that a kernel may have whatever rows are left.


class Sum(NamedTuple):
    value: Node  # In the dtype that sums are kept in.
    cost: int  # The elements that it reads from rows of edges, less the worth of moved products.
    kernel: bool = False
    scaled: bool = (
        False  # Whether what multiplied the rows, and may be infinite, now multiplies it.
    )
    moved: bool = False  # Whether a matrix does.


class Sums:
    def __init__(self, scope: Scope, to: Index, span: int = 1) -> None:
        self._scope, self._known, self._to, self._span = scope, scope.known, to, span
        self._found: dict[tuple[int, int], Sum] = {}

    def of(self, atom: Atom, axis: int, depth: int = 0) -> Sum:
        if (key := (id(atom), axis)) not in self._found:
            best = self._directly(atom, axis)
            earlier = self._earlier(atom, axis, depth + 1) if depth < _DEEPEST else None
            self._found[key] = earlier if earlier and earlier.cost < best.cost else best
        return self._found[key]

    def of_product(
        self, factors: list[Multiplicand], shape: Shape, dtype: np.dtype, axis: int
    ) -> Sum:
        """One kernel, which gathers and weighs the rows too."""
        rows, others = take_rows(factors, shape, axis)
        own = [each for each in others if each.shape[axis] > 1]
        values = [each.value for each in own]
        factor = call(pieces.multiplied, *values) if len(own) > 1 else next(iter(values), None)
        if rows is None and factor is None:
            total = call(pieces.counted, self._to, axis=axis, rank=len(shape), dtype=dtype)
        else:
            total = call(pieces.scattered, self._to, rows, factor, axis=axis, op=Op.sum)
        if shared := [each.value for each in others if each.shape[axis] == 1]:
            total = call(pieces.multiplied, total, *shared)
        result = (*shape[:axis], self._to.bound, *shape[axis + 1 :])
        return Sum(
            value=call(jnp.broadcast_to, total, shape=result),
            cost=pieces.joint([each.shape for each in own]) + shape[axis],
            kernel=True,
            scaled=not all(map(_is_tame, jax.tree.leaves(shared))),
        )

    def _directly(self, atom: Atom, axis: int) -> Sum:
        shape, dtype, known = (
            forms.merged(shape_of(atom), axis, self._span),
            atom.aval.dtype,
            self._known,
        )
        if self._scope.policy.no_kernels is None:
            factors = known.merging(known.factors(atom), shape_of(atom), axis, self._span)
            own = [x.value for x in take_rows(factors, shape, axis)[1] if x.shape[axis] > 1]
            # Wide rows that are computed may do better in blocks.
            given = len(own) == 1 and all(map(known.is_input, jax.tree.leaves(own[0])))
            if self._scope.last or given or are_weights(factors, shape, dtype, axis):
                return self.of_product(factors, shape, dtype, axis)
        rows = call(lax.reshape, atom, new_sizes=shape)
        return Sum(call(pieces.summed, self._to, rows, axis=axis), size_of(atom) + shape[axis])

    def _earlier(self, atom: Atom, axis: int, depth: int) -> Sum | None:
        equation = self._known.maker(atom)
        if equation is None or not equation.invars:
            return None
        # Only gradients are summed apart: the two sides of a user's `a - b` may nearly cancel.
        if equation.primitive.name == "add_any":
            a, b = (self.of(each, axis, depth) for each in equation.invars)
            return Sum(
                value=call(pieces.added, a.value, b.value),
                cost=a.cost + b.cost,
                kernel=a.kernel or b.kernel,
                scaled=a.scaled or b.scaled,
                moved=a.moved or b.moved,
            )
        if self._span > 1:
            return None
        if views := forms.contractions(equation):
            return next(filter(None, (self._before(x, atom, axis, depth) for x in views)), None)
        if self._scope.policy.no_kernels and not self._known.has_one_reader(atom):
            return None
        for before, op in self._row_ops(equation, atom):
            if op and op.axis == axis:
                inner = self.of(equation.invars[0], before, depth)
                return inner._replace(value=op.apply(inner.value))
        return None

    def _before(self, view: Contraction, atom: Atom, axis: int, depth: int) -> Sum | None:
        before = next((x for x, after in view.free().items() if after == axis), None)
        if (
            before is None
            or self._to.batch
            or not repeats_rows(shape_of(atom)[axis], self._to.bound)
        ):
            return None
        spared, policy = self._known.has_one_reader(atom), self._scope.policy
        if not spared and not policy.on_cpu:
            return None
        inner = self.of(view.own, before, depth)
        return Sum(
            value=call(pieces.contracted, inner.value, view.other, **view.options()),
            cost=inner.cost - (saved_by_moving(view.flops(), policy) if spared else 0),
            kernel=inner.kernel,
            scaled=True,
            moved=True,
        )

    def _row_ops(self, equation: JaxprEqn, atom: Atom) -> list[tuple[int, RowOp | None]]:
        """Each axis of its operand that could hold the edges, with what is done to the rows."""
        axes = range(len(shape_of(equation.invars[0])))
        if equation.primitive.name == "pad" and self._known.is_all(equation.invars[1], 0):
            widths = tuple(map(tuple, equation.params["padding_config"]))
            kept = [axis for axis in axes if not np.any(widths[: axis + 1])]
            return [(x, RowOp(lambda y: call(pieces.padded, y, widths=widths), x)) for x in kept]
        return [(axis, forms.row_op(equation, atom, axis, not self._to.batch)) for axis in axes]


def _is_tame(atom: Atom) -> bool:
    """Whether it and its reciprocal are finite."""
    return isinstance(atom, Literal) and bool(np.all(np.isfinite(atom.val) & (atom.val != 0)))


def are_weights(factors: list[Multiplicand], shape: Shape, dtype: np.dtype, axis: int) -> bool:
    """Whether those that differ between edges are narrow, but for one gather."""
    own = [x.shape for x in take_rows(factors, shape, axis)[1] if x.shape[axis] > 1]
    return is_weight(pieces.joint(own) // shape[axis], math.prod(shape) // shape[axis], dtype)


def take_rows(
    factors: list[Multiplicand], shape: Shape, axis: int
) -> tuple[Rows | None, list[Multiplicand]]:
    """The first factor that is a gather of the product's whole shape, and the other factors."""
    for place, each in enumerate(factors):
        if each.rows and each.shape == shape and each.rows.axis == axis:
            return each.rows, factors[:place] + factors[place + 1 :]
    return None, list(factors)
