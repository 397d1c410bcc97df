"""Says what will run each segment op of a function, and why."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jsegment._backends import decide, decide_product, platform_name
from jsegment._backends.choice import Platform, Route
from jsegment._backends.spec import Operands, Roles, Spec
from jsegment._primitive import matrices, pairs
from jsegment._primitive.core import primitive
from jsegment._primitive.lowering import REWRITES
from jsegment._programs.accelerate import PASSED_OVER
from jsegment._programs.rules import PassedOver
from jsegment._programs.tracing import trace

_MARK = re.compile(PASSED_OVER + r"([a-z]+)")


class Step(NamedTuple):
    function: str
    work: str
    runs_on: str
    reason: str


class Report(tuple[Step, ...]):
    def __repr__(self) -> str:
        lines = (f"{s.function}: {s.work} runs on {s.runs_on}: {s.reason}" for s in self)
        return "\n".join(lines) or "There are no segment ops."


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Lists each segment op that `jax.jit(fn)` would run: its shapes, what runs it, and why.

    Nothing is run. The arguments' devices decide the platform, and a `jax.ShapeDtypeStruct` may
    stand for an array. Arguments that are not arrays reach `fn` as they are. Inside a
    function from `accelerate`, the scatters that it passed over are listed too.

    Returns:
        A report that prints a line for each pass over the rows, so a softmax has three. It is a
        tuple of steps, with the strings `function`, `work`, `runs_on` and `reason`.

    Examples:
        >>> x, ids = jnp.ones((500, 4), jnp.int8), jnp.zeros(500, int)
        >>> jsegment.explain(jsegment.segment_sum, x, ids, 9)  # doctest: +ELLIPSIS
        segment_sum: sum(ids int32[500], table int8[500,4]) -> int8[9,4] runs on xla: ...
    """
    traced = trace(fn, args, kwargs)
    arrays = [x for x in (*traced.inputs, *traced.program.consts) if not isinstance(x, Tracer)]
    shardings = list(filter(None, (getattr(x, "sharding", None) for x in arrays)))
    held = {device for sharding in shardings for device in sharding.device_set}
    device = next(iter(held or jax.device_put(0).devices()))
    name = platform_name(device)
    meshed = any(isinstance(sharding, jax.NamedSharding) for sharding in shardings)
    return Report(_steps(traced.program.jaxpr, "", Platform(name, len(held) or 1, meshed=meshed)))


def _steps(jaxpr: Jaxpr, scope: str, platform: Platform) -> Iterator[Step]:
    for equation in jaxpr.eqns:
        name = "/".join(filter(None, (scope, str(equation.source_info.name_stack))))
        if equation.primitive in (primitive, pairs.primitive, matrices.primitive):
            yield from _calls(equation, name or "Segments", platform)
        elif equation.primitive.name.startswith("scatter") and (marks := _MARK.findall(name)):
            yield _passed_over(equation, PassedOver[marks[-1]])
        inner = list(jaxprs_in_params(equation.params))
        if choices := equation.params.get("branches_platforms"):
            inner = [inner[[not each or platform.name in each for each in choices].index(True)]]
        for each in inner:
            yield from _steps(each, name, platform)


def _passed_over(equation: JaxprEqn, why: PassedOver) -> Step:
    result, ids, rows = (x.aval.str_short() for x in equation.invars)
    work = f"{equation.primitive.name}(ids {ids}, rows {rows}) -> {result}"
    return Step("accelerate", work, Route.xla.value, f"it was passed over, since {why.value}")


def _calls(equation: JaxprEqn, name: str, platform: Platform) -> Iterator[Step]:
    avals = [cast(ShapedArray, x.aval) for x in equation.invars]
    results = [cast(ShapedArray, x.aval) for x in equation.outvars]
    mesh = results[0].sharding.mesh
    if mesh.manual_axes:
        devices = math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
        platform = Platform(platform.name, devices)
    if equation.primitive is matrices.primitive:
        route, reason = decide_product(equation.params["product"], platform)
        given = ", ".join(x.str_short() for x in avals[2:])
        yield Step(name, f"product({given}) -> {results[0].str_short()}", route.value, reason)
    elif equation.primitive is pairs.primitive:
        halves = pairs.split(avals, equation.params["calls"])
        for (own, call), result in zip(halves, results, strict=True):
            yield from _passes(own, result, name, platform, *call)
    else:
        yield from _passes(avals, results[0], name, platform, **equation.params)


def _passes(
    avals: Sequence[ShapedArray],
    result: ShapedArray,
    name: str,
    platform: Platform,
    roles: Roles,
    spec: Spec,
) -> Iterator[Step]:
    shapes = Operands.named(roles, avals)
    route, reason, spec = decide(spec, shapes, platform)
    if route in (Route.passes, Route.masking):
        plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        passes = jax.make_jaxpr(REWRITES[route], static_argnums=0)(spec, plain)
        yield from _steps(passes.jaxpr, name, platform)
    else:
        given = ", ".join(f"{role} {x.str_short()}" for role, x in shapes.present().items())
        yield Step(name, f"{spec.op.name}({given}) -> {result.str_short()}", route.value, reason)
