"""Builds a jaxpr from another, an equation at a time, with inlining, CSE and DCE."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom
from jsegment._programs.ir.keys import equation_key

LIBRARY_FOLDERS = tuple(
    os.path.dirname(x) + os.sep for x in (jax.__file__, os.path.dirname(os.path.dirname(__file__)))
)
_IMPURE = (lax.rng_uniform_p, lax.optimization_barrier_p)  # Two that look alike must stay two.


class Builder:
    """A pass overrides `rewrite`, which also sees the equations that the pass itself adds."""

    def __init__(self, *, cse: bool = True) -> None:
        self.equations: list[JaxprEqn] = []
        self.aliases: dict[Var, Atom] = {}
        self._makers: dict[Var, JaxprEqn] = {}
        self._seen: dict[Hashable, JaxprEqn] | None = {} if cse else None
        self._traced: dict[Hashable, ClosedJaxpr] = {}

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        """What stands for the equation's results, or `None` to keep it."""
        return None

    def run(self, jaxpr: Jaxpr) -> Jaxpr:
        for equation in jaxpr.eqns:
            self.add(equation)
        return self.finish(jaxpr)

    def finish(self, jaxpr: Jaxpr) -> Jaxpr:
        outputs = self.read(jaxpr.outvars)
        return jaxpr.replace(eqns=jaxprs.dce(self.equations, outputs), outvars=outputs)

    def read(self, atoms: Iterable[Atom]) -> list[Atom]:
        return [x if isinstance(x, Literal) else self.aliases.get(x, x) for x in atoms]

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._makers.get(atom)

    def add(self, equation: JaxprEqn) -> list[Atom]:
        operands = self.read(equation.invars)
        if any(new is not old for new, old in zip(operands, equation.invars, strict=True)):
            equation = equation.replace(invars=operands)
        results = self.rewrite(equation)
        if results is None:
            return self.append(equation)
        self.aliases.update(zip(equation.outvars, results, strict=True))
        return list(results)

    def append(self, equation: JaxprEqn) -> list[Atom]:
        """Adds it as it is, unless an equal one is there."""
        first = equation
        if self._seen is not None and equation.primitive not in _IMPURE and not equation.effects:
            first = self._seen.setdefault(equation_key(equation), equation)
        if first is equation:
            self.equations.append(equation)
            self._makers.update(dict.fromkeys(equation.outvars, equation))
        else:
            self.aliases.update(zip(equation.outvars, first.outvars, strict=True))
        return list(first.outvars)

    def inline(
        self, body: Any, operands: Sequence[Atom], place: JaxprEqn | None, *, rewrites: bool = True
    ) -> list[Atom]:
        """Adds a copy of a jaxpr, as if it were called at `place`, and gives its outputs. With no
        place, its equations keep their own."""
        inner = jaxprs.open_jaxpr(body)
        constants = zip(inner.constvars, getattr(body, "consts", ()), strict=True)
        names: dict[Var, Atom] = {x: Literal(value, x.aval) for x, value in constants}
        names.update(zip(inner.invars, operands, strict=True))
        # A function of JAX's or of ours is traced once, and remembers only its first caller.
        borrowed = (inner.debug_info.func_filename or "").startswith(LIBRARY_FOLDERS)

        def renamed(atoms: Iterable[Atom]) -> list[Atom]:
            return [x if isinstance(x, Literal) else names[x] for x in atoms]

        for equation in inner.eqns:
            source = equation.source_info
            if place is not None:
                source = source.replace(
                    traceback=(place.source_info if borrowed else source).traceback,
                    name_stack=place.source_info.name_stack + source.name_stack,
                )
            fresh = [Var(x.aval) for x in equation.outvars]
            copy = equation.replace(renamed(equation.invars), fresh, source_info=source)
            results = self.add(copy) if rewrites else self.append(copy)
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(inner.outvars)

    def emit(
        self,
        place: JaxprEqn,
        function: Callable[..., Any],
        *operands: Atom,
        rewrites: bool = False,
        **options: Hashable,
    ) -> list[Atom]:
        """Adds what a JAX function does. Equal layers trace it once."""
        avals = tuple(x.aval for x in operands)
        key = function, avals, tuple(options.items()), place.ctx
        if key not in self._traced:
            with place.ctx.manager:
                traced = jaxprs.traced(functools.partial(function, **options), avals)
            self._traced[key] = jaxprs.map_bodies(_JitInliner(cse=False).run, traced)
        return self.inline(self._traced[key], operands, place, rewrites=rewrites)


class _JitInliner(Builder):
    """Most functions of `jax.numpy` are jitted."""

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        if equation.primitive is not primitives.jit_p:
            return None
        return self.inline(equation.params["jaxpr"], equation.invars, equation)
