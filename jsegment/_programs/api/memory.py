"""Estimates the temporaries of a whole step, as it is written and as it is rewritten."""

from collections.abc import Mapping, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jsegment._programs import cost
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom, variables
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes.inline import Inliner
from jsegment._programs.primitives import rule_of
from jsegment._programs.primitives.regions import if_held_p
from jsegment._programs.primitives.rule import Kind
from jsegment._programs.staging import call


def temporaries(jaxpr: Jaxpr, rewritten: Mapping[Jaxpr, Jaxpr]) -> int:
    """With each call's program, or what `rewritten` has in its place."""
    flat = _Expander(rewritten).run(jaxpr)
    return _peak(partial_eval.dce_jaxpr(flat, [True] * len(flat.outvars), instantiate=True)[0])


class _Expander(Inliner):
    def __init__(self, rewritten: Mapping[Jaxpr, Jaxpr]) -> None:
        super().__init__((Kind.call, Kind.custom))
        self._rewritten = rewritten

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        rule, params = rule_of(equation), equation.params
        if equation.primitive is call.primitive:
            return self.inline(
                self._rewritten.get(params["program"], params["program"]), equation.invars, equation
            )
        if equation.primitive is if_held_p:
            return equation.invars[:1]
        if rule.kind is Kind.loop:
            expand = lambda body: _Expander(self._rewritten).run(body)  # noqa: E731
            bodies = {x: jaxprs.map_bodies(expand, params[x]) for x in rule.bodies}
            return Builder.append(self, equation.replace(params=params | bodies))
        return super().rewrite(equation)


def _peak(jaxpr: Jaxpr) -> int:
    made = {x for equation in jaxpr.eqns for x in equation.outvars} - {*variables(jaxpr.outvars)}
    loops = (x for x in jaxpr.eqns if rule_of(x).kind is Kind.loop)
    inner = (_peak(body) for loop in loops for body in jaxprs_in_params(loop.params))
    return cost.peak_bytes(jaxpr.eqns, made) + max(inner, default=0)
