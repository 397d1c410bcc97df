"""Inlines calls, decomposes composite primitives, and gives a few spellings one form."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, primitives

from jsegment._programs.ir.atoms import Atom, is_static, shape_of, variables
from jsegment._programs.ir.builder import Builder
from jsegment._programs.ir.keys import atom_key
from jsegment._programs.passes.context import Context
from jsegment._programs.passes.rows import typed_like
from jsegment._programs.primitives import is_plain, is_short_scan, rule_of
from jsegment._programs.primitives.calls import has_options, scan_counts
from jsegment._programs.primitives.regions import if_held_p
from jsegment._programs.primitives.rule import Kind


def inline_calls(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    return _Decomposer(context).run(jaxpr)


class Inliner(Builder):
    """With `Kind.custom`, the result is right for values but not for their derivatives."""

    def __init__(self, kinds: Collection[Kind], *, cse: bool = True) -> None:
        super().__init__(cse=cse)
        self._kinds = kinds

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        primitive, rule = equation.primitive, rule_of(equation)
        if primitive is lax.eq_p:
            return self._as_ordering(equation)
        if primitive is lax.optimization_barrier_p:
            return around_barrier(self, equation, lambda x, _: isinstance(x, Literal))
        if equation.effects:
            return None
        if is_short_scan(equation):
            return self.emit(
                equation, functools.partial(_unrolled, equation), *equation.invars, rewrites=True
            )
        if Kind.custom in self._kinds and (results := self._without_empties(equation)) is not None:
            return results
        if rule.kind in self._kinds and not has_options(equation):
            body = equation.params[rule.bodies[0]]
            return self.inline(body, self._apart(equation), equation)
        avals = [x.aval for x in equation.invars]
        if Kind.custom in self._kinds and primitive.is_high(*avals, **equation.params):
            expanded = functools.partial(primitive.to_lojax, **equation.params)
            return self.emit(equation, expanded, *equation.invars, rewrites=True)
        return None

    def _without_empties(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        """An empty array would end a region. Libraries make them of irreps that are absent."""
        if rule_of(equation).kind is not Kind.move or is_plain(equation):
            return None
        operands, results = (
            [x for x in atoms if 0 not in shape_of(x)]
            for atoms in (equation.invars, equation.outvars)
        )
        if not equation.invars or not is_static([*operands, *results]):
            return None
        if equation.primitive is lax.concatenate_p and operands:
            return self.append(equation.replace(operands))
        if equation.primitive is lax.pad_p and results and len(operands) == 1:
            return self.emit(equation, _filled, *operands, aval=results[0].aval)
        if equation.primitive is lax.split_p and results:
            sizes = tuple(filter(None, equation.params["sizes"]))
            self.append(
                equation.replace(
                    outvars=[*variables(results)], params=equation.params | {"sizes": sizes}
                )
            )
        elif results:
            return None
        return [
            self.read([x])[0] if x in results else self.emit(equation, _filled, aval=x.aval)[0]
            for x in equation.outvars
        ]

    def _apart(self, equation: JaxprEqn) -> list[Atom]:
        """Keeps a checkpoint's second pass apart from its first, as its own lowering does."""
        operands = equation.invars
        if equation.primitive is not primitives.remat_p or not equation.params["differentiated"]:
            return operands
        held = np.broadcast_to(equation.params["prevent_cse"], len(operands))
        after = {x: Var(x.aval) for x in variables(itertools.compress(operands, held))}
        if after:
            self.append(
                equation.replace([*after], [*after.values()], lax.optimization_barrier_p, {})
            )
        return [x if isinstance(x, Literal) else after.get(x, x) for x in operands]

    def _as_ordering(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        """The gradient of `z = max(x, y)` tests `x == z`, which fails if `x` rounds two ways."""
        own, extreme = equation.invars
        maker = self.maker(extreme)
        ordering = maker and {lax.max_p: lax.ge_p, lax.min_p: lax.le_p}.get(maker.primitive)
        if maker is None or not ordering or not is_plain(maker) or own.aval.dtype.kind == "c":  # type: ignore[attr-defined]
            return None
        for first, second in (maker.invars, maker.invars[::-1]):
            if atom_key(first) == atom_key(own):
                return self.append(equation.replace([first, second], primitive=ordering))
        return None


def around_barrier(
    builder: Builder, barrier: JaxprEqn, is_exempt: Callable[[Atom, Var], bool]
) -> list[Atom] | None:
    """Takes some of its operands around it."""
    pairs = list(zip(barrier.invars, barrier.outvars, strict=True))
    held = {result: x for x, result in pairs if not is_exempt(x, result)}
    if len(held) == len(pairs):
        return None
    if held:
        builder.append(barrier.replace([*held.values()], [*held]))
    return [result if result in held else x for x, result in pairs]


class _Decomposer(Inliner):
    def __init__(self, context: Context) -> None:
        super().__init__((Kind.call, Kind.custom))
        self._machine = context.machine

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        machine, decompose = self._machine, rule_of(equation).decompose
        if equation.primitive is if_held_p:
            holds = not machine.on_cpu and equation.params["size"] <= (machine.limit or 0)
            return [equation.invars[0 if holds else 1]]
        has_kernels = machine.on_cpu and not machine.no_kernels
        if decompose and has_kernels and is_plain(equation) and (function := decompose(equation)):
            typed = functools.partial(_typed, function, equation.outvars[0].aval)
            return self.emit(equation, typed, *equation.invars, rewrites=True)
        return super().rewrite(equation)


def _filled(fill: Any = 0, *, aval: Any) -> Array:
    return typed_like(jnp.full(aval.shape, fill, aval.dtype), aval)


def _unrolled(scan: JaxprEqn, *operands: Array) -> list[Array]:
    constants, carried = scan_counts(scan)
    carry, outputs = operands[constants : constants + carried], []
    order = slice(None, None, -1 if scan.params["reverse"] else 1)
    for step in range(scan.params["length"])[order]:
        own = (lax.index_in_dim(x, step, keepdims=False) for x in operands[constants + carried :])
        results = jaxpr_as_fun(scan.params["jaxpr"])(*operands[:constants], *carry, *own)
        carry = results[:carried]
        outputs.append(results[carried:])
    return [*carry, *map(jnp.stack, zip(*outputs[order], strict=True))]


def _typed(function: Callable[..., Array], aval: Any, *operands: Array) -> Array:
    return typed_like(function(*operands), aval)
