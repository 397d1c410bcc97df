"""Small changes to what XLA will run, and to what leads into a region."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._backends.spec import Op
from jsegment._dtypes import is_inexact
from jsegment._primitive import winners
from jsegment._programs.ir.atoms import Atom, dtype_of, shape_of
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes import rows
from jsegment._programs.passes.context import Context
from jsegment._programs.primitives import is_plain, rule_of, tilings_of
from jsegment._programs.primitives.rule import Kind


def decompose_winners(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """Tapes compute a message twice with the same bits, so a second pass can find its edge."""
    has_winners = any(x.primitive is winners.primitive for x in jaxpr.eqns)
    if not (has_winners and context.machine.has_tapes):
        return jaxpr
    others = (x for x in jaxpr.eqns if tilings_of(x) and rule_of(x).kind is not Kind.scatter)
    return _Decomposer().run(jaxpr) if all(rule_of(x).scalar for x in others) else jaxpr


class _Decomposer(Builder):
    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        if equation.primitive is not winners.primitive or not is_plain(equation):
            return None
        params, values = equation.params, equation.invars[-1]
        # An edge's number must be exact as a float32.
        if params["batch_rank"] or shape_of(values)[0] > 2**24 or not is_inexact(dtype_of(values)):
            return None
        return self.emit(
            equation, _in_two_passes, *equation.invars, op=params["op"], size=params["num_segments"]
        )


def _in_two_passes(ids: Array, numbers: Array, values: Array, *, op: Op, size: int) -> list[Array]:
    best = rows.reduce(values, ids, size, op)
    wins = winners.equal(values, rows.take(best, ids))
    places = jnp.where(
        wins, lax.expand_dims(numbers.astype(np.float32), range(1, values.ndim)), np.inf
    )
    first = rows.reduce(places, ids, size, Op.min)
    return [best, jnp.where(first < np.inf, first, -1).astype(np.int32)]


def squeeze_reductions(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """On CPU, JAX 0.10's XLA is slow on a reduction with an axis of size 1, as from `vmap`."""
    return (
        _Squeezer(cse=False).run(jaxpr)
        if context.machine.on_cpu and any(map(_has_unit_axes, jaxpr.eqns))
        else jaxpr
    )


def _has_unit_axes(equation: JaxprEqn) -> bool:
    reduces = rule_of(equation).kind is Kind.reduction and rule_of(equation).op is not None
    return reduces and is_plain(equation) and 1 in shape_of(equation.invars[0])


class _Squeezer(Builder):
    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        if not _has_unit_axes(equation):
            return None
        options: dict[str, Any] = {
            "primitive": equation.primitive,
            "params": tuple(equation.params.items()),
        }
        return self.emit(
            equation, _squeezed, *equation.invars, aval=equation.outvars[0].aval, **options
        )


def _squeezed(x: Array, *, primitive: Any, params: tuple[Any, ...], aval: Any) -> Array:
    options, long = dict(params), [axis for axis, size in enumerate(x.shape) if size > 1]
    options["axes"] = tuple(long.index(axis) for axis in options["axes"] if axis in long)
    options |= dict.fromkeys(options.keys() & {"out_sharding"})
    return rows.typed_like(primitive.bind(jnp.squeeze(x), **options), aval)
