"""Says which back end will run a call of one of the segment primitives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jsegment._backends import cpu, decide, decide_product
from jsegment._backends.choice import Platform, Route
from jsegment._backends.spec import Operands, Roles, Shapes, Spec
from jsegment._primitive import core, matrices, pairs
from jsegment._primitive.lowering import REWRITES
from jsegment._programs.ir import jaxprs

PRIMITIVES = (core.primitive, pairs.primitive, matrices.primitive)


class Routed(NamedTuple):
    """One pass over the rows."""

    work: str
    route: Route
    reason: str
    plan: str = ""


def routes_of(equation: JaxprEqn, platform: Platform) -> Iterator[Routed]:
    avals, results = (
        [cast(ShapedArray, x.aval) for x in atoms] for atoms in (equation.invars, equation.outvars)
    )
    if equation.primitive is matrices.primitive:
        given = ", ".join(x.str_short() for x in avals[2:])
        yield Routed(
            f"product({given}) -> {results[0].str_short()}",
            *decide_product(equation.params["product"], platform),
        )
    elif equation.primitive is pairs.primitive:
        halves = pairs.split(avals, equation.params["calls"])
        both = [(x.spec, cast(Shapes, Operands.named(x.roles, own))) for own, x in halves]
        is_native = all(decide(*call, platform).route is Route.cpu for call in both)
        together = cpu.plan(*both) if is_native else ""
        for (own, params), result in zip(halves, results, strict=True):
            for routed in _passes(own, result, platform, *params):
                yield routed._replace(plan=", else ".join(filter(None, (together, routed.plan))))
    elif equation.primitive is core.primitive:
        yield from _passes(avals, results[0], platform, **equation.params)


def _passes(
    avals: Sequence[ShapedArray], result: ShapedArray, platform: Platform, roles: Roles, spec: Spec
) -> Iterator[Routed]:
    shapes = Operands.named(roles, avals)
    route, reason, _ = decide(spec, shapes, platform)
    if route in (Route.passes, Route.masking):
        plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        passes = jax.make_jaxpr(REWRITES[route], static_argnums=0)(spec, plain)
        for equation in jaxprs.walk(passes.eqns):
            yield from routes_of(equation, platform)
    else:
        given = ", ".join(f"{role} {x.str_short()}" for role, x in shapes.present().items())
        plan = cpu.plan((spec, shapes)) if route is Route.cpu else ""
        yield Routed(f"{spec.op.name}({given}) -> {result.str_short()}", route, reason, plan)
