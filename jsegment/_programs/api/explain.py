"""Says what will run each segment op of a function, and why."""

import math
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jsegment._backends import cpu, decide, decide_product, memory_of_device, platform_name
from jsegment._backends.choice import Platform, Route
from jsegment._backends.spec import Operands, Roles, Shapes, Spec
from jsegment._primitive import matrices, pairs
from jsegment._primitive.core import primitive
from jsegment._primitive.lowering import REWRITES
from jsegment._programs import call, jaxprs, spellings
from jsegment._programs.api.tracing import trace
from jsegment._programs.jaxprs import Atom
from jsegment._programs.policy import Policy
from jsegment._programs.regions import Region
from jsegment._programs.rewriting import rewritten
from jsegment._programs.rules import PassedOver
from jsegment._programs.tapes.fusing import Fused

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class Step(NamedTuple):
    function: str
    work: str
    runs_on: str
    reason: str
    source: str
    plan: str = ""


class Report(tuple[Step, ...]):
    def __repr__(self) -> str:
        lines = (
            f"{s.source}: {s.function}: {s.work} runs on {s.runs_on}: {s.reason}"
            + (s.plan and f". Its plan: {s.plan}")
            for s in self
        )
        return "\n".join(lines) or "There are no segment ops."


class _Where(NamedTuple):
    platform: Platform
    memory: int | None
    source: str
    scope: str = ""
    accelerated: bool = False
    hidden_by: str | None = None  # The outermost primitive around it that is not entered.

    def at(self, equation: JaxprEqn) -> "_Where":
        scope = "/".join(filter(None, (self.scope, str(equation.source_info.name_stack))))
        platform, mesh = (
            self.platform,
            next(
                (x.aval.sharding.mesh for x in equation.outvars if hasattr(x.aval, "sharding")),
                None,
            ),
        )
        if mesh is not None and mesh.manual_axes:
            sizes = (n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
            platform = Platform(platform.name, math.prod(sizes))
        return self._replace(
            platform=platform, scope=scope, source=_source(equation) or self.source
        )

    def step(self, work: str, runs_on: str, reason: str) -> Step:
        return Step(self.scope or "Segments", work, runs_on, reason, self.source)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Lists each segment op that `jax.jit(fn)` would run: where it is, what runs it, and why.

    Nothing is run. The arguments' devices decide the platform, and a `jax.ShapeDtypeStruct` may
    stand for an array. Arguments that are not arrays reach `fn` as they are. For `accelerate`,
    `edge_map` and `edge_reduce` it lists the regions, the moved products, and the scatters that
    were passed over too.

    Returns:
        A report that prints a line for each pass over the rows, so a softmax has three. It is a
        tuple of steps, with the strings `source`, `function`, `work`, `runs_on` and `reason`, and
        for a CPU kernel its `plan`.

    Examples:
        >>> x, ids = jnp.ones((500, 4), jnp.int8), jnp.zeros(500, int)
        >>> jsegment.explain(jsegment.segment_sum, x, ids, 9)  # doctest: +ELLIPSIS
        <...: segment_sum: sum(ids int32[500], table int8[500,4]) -> int8[9,4] runs on xla: ...
    """
    with trace(fn, args, kwargs) as traced:
        arrays = [x for x in (*traced.inputs, *traced.program.consts) if not isinstance(x, Tracer)]
    shardings = list(filter(None, (getattr(x, "sharding", None) for x in arrays)))
    held = {device for sharding in shardings for device in sharding.device_set}
    device = next(iter(held or jax.device_put(0).devices()))
    meshed = any(isinstance(sharding, jax.NamedSharding) for sharding in shardings)
    platform = Platform(platform_name(device), len(held) or 1, meshed=meshed)
    jaxpr = traced.program.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    caller = traceback.extract_stack(limit=2)[0]
    source = f"{os.path.basename(caller.filename)}:{caller.lineno}"
    return Report(_steps(live, _Where(platform, memory_of_device(device), source)))


def _source(equation: JaxprEqn) -> str | None:
    """The innermost line of the user's own, or else of another library."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    others = [x for x in frames if not x.file_name.startswith(jaxprs.LIBRARY_FOLDERS)]
    own = (x for x in others if not x.file_name.startswith(_INSTALLED))
    frame = next(own, next(iter(others), None))
    return frame and f"{os.path.basename(frame.file_name)}:{frame.line_num}"


def _steps(jaxpr: Jaxpr, outer: _Where) -> Iterator[Step]:
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if equation.primitive is call.primitive:
            yield from _rewrites(equation, outer.at(equation))
            continue
        if equation.primitive in (primitive, pairs.primitive, matrices.primitive):
            yield from _calls(equation, outer.at(equation))
        elif equation.primitive.name in (*jaxprs.SCATTER_PRIMITIVES, *spellings.PRIMITIVES):
            yield from _untaken(equation, outer.at(equation))
            continue
        if choices := equation.params.get("branches_platforms"):
            name = outer.platform.name
            inner = [inner[[not each or name in each for each in choices].index(True)]]
        if equation.primitive.name == "shard_map":
            yield from _on_each_device(equation, outer.at(equation))
            continue
        hides = None if equation.primitive.name in call.BODIES else equation.primitive.name
        for each in inner:
            yield from _steps(each, outer.at(equation)._replace(hidden_by=outer.hidden_by or hides))


def _untaken(equation: JaxprEqn, where: _Where) -> Iterator[Step]:
    """What no rule has seen. A rule accounts for the scatters that it passes over."""
    name = equation.primitive.name
    if where.hidden_by:
        reason = f"it is inside {where.hidden_by}, which accelerate does not enter. Put it in there"
    elif not where.accelerated:
        reason = "it is not inside jsegment.accelerate. Wrap the function in that"
    elif name in spellings.PRIMITIVES:
        reason = "a kernel takes it only on CPU, and for one large matrix of floats at a time"
    else:
        return
    frames = getattr(equation.source_info.traceback, "frames", ())
    callers = (x.file_name for x in frames if not x.file_name.startswith(jaxprs.LIBRARY_FOLDERS[0]))
    if not next(callers, "").startswith(jaxprs.LIBRARY_FOLDERS[1]):
        yield where._replace(scope=where.scope or "jax").step(
            _described(equation), Route.xla.value, reason
        )


def _on_each_device(equation: JaxprEqn, where: _Where) -> list[Step]:
    """A rewrite traces new equations, which needs the axes that they will have."""
    params, steps = equation.params, list[Step]()
    (body,) = jaxprs_in_params(params)
    inputs: list[Atom] = body.invars
    outer = jax.sharding.get_abstract_mesh().manual_axes
    inner = next((x.aval.sharding.mesh.manual_axes for x in inputs), ())
    split = jax.shard_map(
        lambda: steps.extend(_steps(body, where)),
        mesh=params["mesh"],
        axis_names=frozenset(inner) - frozenset(outer),
        in_specs=(),
        out_specs=None,
        check_vma=params["check_vma"],
    )
    jax.eval_shape(split)
    return steps


def _rewrites(equation: JaxprEqn, where: _Where) -> Iterator[Step]:
    program, limits = equation.params["program"], equation.params["limits"]
    if not limits.wants_blocks:
        where = where._replace(scope="/".join(filter(None, (where.scope, "accelerate"))))
    with jaxprs.bits_of(program), equation.ctx.manager:
        jaxpr, account = rewritten(program, limits, where.platform, where.memory)
    for moved, when in account.moved:
        reason = f"it is taken {when}, on fewer rows"
        yield where.at(moved).step(f"the product in {_described(moved)}", "the nodes", reason)
    for region in account.regions:
        yield _region(region, account.policy, where)
    yield from _steps(jaxpr, where._replace(accelerated=True, hidden_by=None))
    for scatter, why in account.passed_over:
        reason = (why is PassedOver.platform and account.policy.no_kernels) or why.value
        yield where.at(scatter).step(
            _described(scatter), Route.xla.value, f"it was passed over, since {reason}"
        )


def _described(equation: JaxprEqn) -> str:
    given, made = (
        ", ".join(x.aval.str_short() for x in each) for each in (equation.invars, equation.outvars)
    )
    return f"{equation.primitive.name}({given}) -> {made}"


def _region(region: Region, policy: Policy, where: _Where) -> Step:
    load, steps = region.load, region.steps
    sinks = [step.equation for step in steps if step.sinks]
    ends = dict.fromkeys(
        [
            *(x.primitive.name for x in sinks),
            *region.kept.values(),
        ]
    )
    names = re.sub(r"jsegment\w*", "a segment op", " and ".join(ends))
    work = f"a region of {len(steps)} equations on {region.family.edges:,} edges, ended by {names},"
    kept = sum(map(jaxprs.bytes_of, region.kept))
    before = _amount(load.held + kept)
    where = where.at((sinks or [steps[-1].equation])[0])
    if region.block:
        taped = {id(x) for each in region.work if isinstance(each, Fused) for x in each.steps}
        runs_on = f"{-(-load.length // region.block):,} blocks"
        runs_on = f"a native tape of {len(taped)} of them, in {runs_on}" if taped else runs_on
        after = _amount(load.held * region.block // load.length + kept)
        return where.step(
            work,
            runs_on,
            f"it holds {after} and not {before}",
        )
    why = (
        "too little to gain from blocks"
        if policy.limit is None
        else f"and blocks start where the program would hold {_amount(policy.limit)}"
    )
    return where.step(work, "all the edges at once", f"it holds {before}, {why}")


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 10**5 else f"{size:,} bytes"


def _calls(equation: JaxprEqn, where: _Where) -> Iterator[Step]:
    avals = [cast(ShapedArray, x.aval) for x in equation.invars]
    results = [cast(ShapedArray, x.aval) for x in equation.outvars]
    if equation.primitive is matrices.primitive:
        route, reason = decide_product(equation.params["product"], where.platform)
        given = ", ".join(x.str_short() for x in avals[2:])
        yield where.step(f"product({given}) -> {results[0].str_short()}", route.value, reason)
    elif equation.primitive is pairs.primitive:
        halves = pairs.split(avals, equation.params["calls"])
        both = [(x.spec, cast(Shapes, Operands.named(x.roles, own))) for own, x in halves]
        native = all(decide(*each, where.platform).route is Route.cpu for each in both)
        together = cpu.plan(*both) if native else ""
        for (own, params), result in zip(halves, results, strict=True):
            for step in _passes(own, result, where, *params):
                yield step._replace(plan=", else ".join(filter(None, (together, step.plan))))
    else:
        yield from _passes(avals, results[0], where, **equation.params)


def _passes(
    avals: Sequence[ShapedArray], result: ShapedArray, where: _Where, roles: Roles, spec: Spec
) -> Iterator[Step]:
    shapes = Operands.named(roles, avals)
    route, reason, _ = decide(spec, shapes, where.platform)
    if route in (Route.passes, Route.masking):
        plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        passes = jax.make_jaxpr(REWRITES[route], static_argnums=0)(spec, plain)
        for step in _steps(passes.jaxpr, where):
            yield step._replace(source=where.source)
    else:
        given = ", ".join(f"{role} {x.str_short()}" for role, x in shapes.present().items())
        step = where.step(f"{spec.op.name}({given}) -> {result.str_short()}", route.value, reason)
        yield step._replace(plan=cpu.plan((spec, shapes)) if route is Route.cpu else "")
