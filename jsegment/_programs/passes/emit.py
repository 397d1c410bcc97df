"""Puts a tape, a loop or its own equations in the place of each region."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._programs.ir.atoms import Atom
from jsegment._programs.ir.builder import Builder
from jsegment._programs.ir.keys import key_of
from jsegment._programs.passes.context import Context
from jsegment._programs.passes.loops import run_in_blocks
from jsegment._programs.primitives.regions import Region, Runner, region_p
from jsegment._programs.tapes.compile import run_region

_RUNNERS = {Runner.tape: run_region, Runner.loop: run_in_blocks}


def emit_regions(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    return (
        _Emitter(context.compiles).run(jaxpr)
        if any(x.primitive is region_p for x in jaxpr.eqns)
        else jaxpr
    )


class _Emitter(Builder):
    def __init__(self, compiles: bool) -> None:
        super().__init__()
        self._compiles = compiles
        self._functions: dict[Hashable, Callable[..., Any]] = {}  # Equal layers are compiled once.

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        if equation.primitive is not region_p:
            return None
        region = Region.of(equation)
        if region.runner is Runner.xla:
            return self.inline(region.body, equation.invars, None)
        if not self._compiles:
            return None
        masks = tuple(x if x is None else x.tobytes() for x in region.masks)
        key = tuple((region._asdict() | {"body": key_of(region.body), "masks": masks}).values())
        function = self._functions.setdefault(
            key, functools.partial(_RUNNERS[region.runner], region)
        )
        return self.emit(equation, function, *equation.invars)
