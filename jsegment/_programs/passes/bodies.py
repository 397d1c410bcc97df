"""Reaches into the bodies of loops."""

from collections.abc import Callable

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jsegment._programs.analysis.constants import Constants
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import shape_of
from jsegment._programs.ir.builder import Builder
from jsegment._programs.primitives import rule_of
from jsegment._programs.primitives.calls import passed_on
from jsegment._programs.primitives.rule import Kind


def has_indexing(equations: list[JaxprEqn]) -> bool:
    """Whether there is a gather or a scatter, or a composite primitive that may hide one."""
    return any(
        rule_of(x).kind in (Kind.gather, Kind.scatter)
        or x.primitive.is_high(*(y.aval for y in x.invars), **x.params)
        for x in jaxprs.walk(equations)
    )


def with_bodies(
    equation: JaxprEqn, constants: Constants, change: Callable[[Jaxpr], Jaxpr]
) -> JaxprEqn:
    """JAX passes a body's constants in from outside. They are put back, for a tape to fold."""
    bodies = {}
    for parameter in rule_of(equation).bodies:

        def changed(body: Jaxpr, parameter: str = parameter) -> Jaxpr:
            pairs = zip(body.invars, equation.invars[passed_on(equation, parameter)], strict=False)
            builder = Builder(cse=False)
            builder.aliases = {
                x: Literal(constants.of(y), x.aval)
                for x, y in pairs
                if constants.has(y)
                and x.aval == y.aval
                and shape_of(x)
                and not x.aval.manual_axis_type.varying  # type: ignore[attr-defined]
            }
            return change(
                builder.run(body) if builder.aliases and has_indexing(body.eqns) else body
            )

        bodies[parameter] = jaxprs.map_bodies(changed, equation.params[parameter])
    return equation.replace(params=equation.params | bodies)
