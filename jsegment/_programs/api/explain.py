"""Says what will run each segment op of a function, and why."""

import math
import os
import traceback
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jsegment._backends import memory_of_device, platform_name
from jsegment._backends.choice import Platform, Route
from jsegment._programs import cost, pipeline, primitives
from jsegment._programs.api import describe, memory, routes, sources
from jsegment._programs.api.report import KERNEL, TAPE, XLA, Entry, Report, Step, report_of
from jsegment._programs.api.tracing import trace
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom, bytes_of, is_static, size_of
from jsegment._programs.passes.context import Moved, Note, PassedOver, Planned
from jsegment._programs.primitives import rule_of
from jsegment._programs.primitives.regions import Runner, region_p
from jsegment._programs.primitives.rule import Kind
from jsegment._programs.staging import call

_NARROWER = 8  # Rows that are so many times narrower than the widest of a region are no burden.
_OUTSIDE = "it is not inside jsegment.accelerate. Wrap the function in that"
_STACKED = (
    "JAX differentiated this {} before accelerate saw it, so it keeps every row for the gradient. "
    "Write grad(accelerate(f)), and not accelerate(grad(f))"
)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Says what `jax.jit(fn)` would run: where each segment op is, what runs it, and why.

    Nothing is run. The arguments' devices decide the platform, and a `jax.ShapeDtypeStruct` may
    stand for an array. Arguments that are not arrays reach `fn` as they are.

    Returns:
        A report. Printed, it is a summary: the step's memory, its dearest work by a cost model, and
        why the largest parts that XLA runs are left to it. It is also a tuple with a step for each
        pass over the rows, so a softmax has three, and for each region, moved product and scatter
        that was passed over. A step has the strings `source`, `function`, `work`, `runs_on` and
        `reason`, and for a CPU kernel its `plan`.

    Examples:
        >>> x, ids = jnp.ones((500, 4), jnp.int8), jnp.zeros(500, int)
        >>> (step,) = jsegment.explain(jsegment.segment_sum, x, ids, 9)
        >>> step.work, step.runs_on
        ('sum(ids int32[500], table int8[500,4]) -> int8[9,4]', 'xla')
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
    reader = _Reader(memory_of_device(device))
    try:
        reader.read(live, _Where(platform, f"{os.path.basename(caller.filename)}:{caller.lineno}"))
        before, after = (memory.temporaries(live, x) for x in ({}, reader.rewritten))
    finally:
        primitives.clear_caches()
    return report_of(reader.steps, reader.entries, (before, after))


class _Where(NamedTuple):
    platform: Platform
    source: str
    scope: str = ""
    trips: int = 1
    accelerated: bool = False
    hidden_by: str | None = None  # The outermost primitive around it that is not entered.

    def at(self, equation: JaxprEqn) -> "_Where":
        scope = "/".join(filter(None, (self.scope, str(equation.source_info.name_stack))))
        shardings = (x.aval.sharding for x in equation.outvars if hasattr(x.aval, "sharding"))
        platform, mesh = self.platform, next((x.mesh for x in shardings), None)
        if mesh is not None and mesh.manual_axes:
            sizes = (n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
            platform = Platform(platform.name, math.prod(sizes))
        return self._replace(
            platform=platform, scope=scope, source=sources.source_of(equation) or self.source
        )


class _Reader:
    def __init__(self, device_memory: int | None) -> None:
        self.steps: list[Step] = []
        self.entries: list[Entry] = []
        self.rewritten: dict[Jaxpr, Jaxpr] = {}
        self._memory = device_memory
        self._causes: dict[tuple[object, object], str] = {}  # By traceback and primitive.

    def read(self, jaxpr: Jaxpr, outer: _Where) -> None:
        solid, readers = cost.written_out(jaxpr.eqns), jaxprs.readers_of(jaxpr)
        machine = cost.Machine() if outer.platform.name == "cpu" else cost.DEVICE
        for equation in jaxpr.eqns:
            rule, inner = rule_of(equation), list(jaxprs_in_params(equation.params))
            if equation.primitive is region_p:
                continue
            if equation.primitive is call.primitive:
                self._call(equation, outer.at(equation))
            elif equation.primitive in routes.PRIMITIVES:
                self._segment_op(equation, outer.at(equation), machine)
            elif inner and rule.kind is not Kind.scatter:
                self._stacked(equation, readers, outer.at(equation))
                self._bodies(equation, inner, outer.at(equation))
            else:
                self._on_xla(equation, outer, cost.time_of(equation, solid, machine))

    def _add(self, where: _Where, work: str, runs_on: str, reason: str, plan: str = "") -> None:
        self.steps.append(
            Step(where.scope or "Segments", work, runs_on, reason, where.source, plan)
        )

    def _count(
        self, where: _Where, engine: str, work: str, time: float, cause: str = "", held: int = 0
    ) -> None:
        self.entries.append(
            Entry(engine, where.source, work, cause, time * where.trips, where.trips, held)
        )

    def _segment_op(self, equation: JaxprEqn, where: _Where, machine: cost.Machine) -> None:
        passes = list(routes.routes_of(equation, where.platform))
        for work, route, reason, plan in passes:
            self._add(where, work, route.value, reason, plan)
            time = cost.time_of_kernel(equation, machine) / len(passes)
            is_native = route is not Route.xla
            self._count(
                where,
                KERNEL if is_native else XLA,
                describe.short(work),
                time,
                "" if is_native else reason,
            )

    def _on_xla(self, equation: JaxprEqn, outer: _Where, time: float) -> None:
        rule, cause = rule_of(equation), self._causes.get(_key(equation), "")
        if rule.kind is Kind.scatter and (reason := _why_unseen(equation, outer)):
            where, cause = outer.at(equation), reason
            self._add(
                where._replace(scope=where.scope or "jax"),
                describe.in_full(equation),
                Route.xla.value,
                reason,
            )
        if time:
            self._count(outer.at(equation), XLA, describe.in_brief(equation), time, cause)

    def _bodies(self, equation: JaxprEqn, inner: list[Jaxpr], where: _Where) -> None:
        if choices := equation.params.get("branches_platforms"):
            inner = [inner[[not x or where.platform.name in x for x in choices].index(True)]]
        if equation.primitive.name == "shard_map":
            _on_each_device(equation, lambda: self.read(inner[0], where))
            return
        length = equation.params["length"] if equation.primitive is lax.scan_p else 1
        is_entered = rule_of(equation).bodies or equation.primitive.is_high(
            *(x.aval for x in equation.invars), **equation.params
        )
        where = where._replace(
            trips=where.trips * (length if isinstance(length, int) else 1),
            hidden_by=where.hidden_by or (None if is_entered else equation.primitive.name),
        )
        for body in inner:
            self.read(body, where)

    def _stacked(
        self, equation: JaxprEqn, readers: dict[Atom, list[JaxprEqn | None]], where: _Where
    ) -> None:
        """The residuals that one loop of a gradient hands to the other."""
        name = equation.primitive.name
        calls = [x for x in jaxprs.walk([equation]) if x.primitive is call.primitive]
        if (
            name not in ("scan", "shard_map")
            or not calls
            or any(x.params["limits"].is_derived for x in calls)
        ):
            return

        def is_backward(reader: JaxprEqn | None) -> bool:
            return (
                reader is not None
                and reader.primitive is equation.primitive
                and "transpose" in str(reader.source_info.name_stack)
            )

        residuals = (
            x for x in equation.outvars if is_static([x]) and any(map(is_backward, readers[x]))
        )
        if held := sum(map(bytes_of, residuals)):
            self._count(where, XLA, f"the residuals of a {name}", 0, _STACKED.format(name), held)

    def _call(self, equation: JaxprEqn, where: _Where) -> None:
        program, limits = equation.params["program"], equation.params["limits"]
        if not limits.wants_blocks:
            where = where._replace(scope="/".join(filter(None, (where.scope, "accelerate"))))
        machine = call.machine_for(limits, where.platform, self._memory)
        with equation.ctx.manager:
            self.rewritten[program], notes = pipeline.rewrite(program, machine, compiles=False)
        for note in notes:
            self._note(note, machine, where)
        self.read(self.rewritten[program], where._replace(accelerated=True, hidden_by=None))
        for note in (x for x in notes if isinstance(x, PassedOver) and x.is_scatter):
            reason = f"it was passed over, since {note.reason}"
            self._add(
                where.at(note.equation), describe.in_full(note.equation), Route.xla.value, reason
            )

    def _note(self, note: Note, machine: cost.Machine, where: _Where) -> None:
        if isinstance(note, Moved):
            reason = f"it is taken {note.when}, on fewer rows"
            self._add(
                where.at(note.equation),
                f"the product in {describe.in_full(note.equation)}",
                "the nodes",
                reason,
            )
        elif isinstance(note, PassedOver):
            self._causes.setdefault(_key(note.equation), note.reason)
        else:
            self._region(note, machine, where._replace(trips=where.trips * note.trips))

    def _region(self, plan: Planned, machine: cost.Machine, outer: _Where) -> None:
        region, load = plan.region, plan.load
        where, brief = outer.at(describe.main_equation(region)), describe.region_in_brief(plan)
        if region.runner is not Runner.xla or (load.held and plan.is_of_edges):
            self._add(where, *describe.region(plan, machine))
        if region.runner is Runner.tape:
            self._count(where, TAPE, brief, cost.time_on_tape(load, machine))
        elif region.block:
            work = f"{brief}, in {describe.blocks(plan)}"
            self._count(where, XLA, work, cost.time_on_xla(load, machine), plan.reason or "")
        else:
            cause = ", ".join(filter(None, (plan.reason, describe.start_of_blocks(machine))))
            self._causes |= dict.fromkeys(map(_key, region.body.eqns), cause)
        for value, reader in plan.kept.items() if plan.is_of_edges else ():
            is_wide = size_of(value) * _NARROWER > load.widest
            if isinstance(reader, JaxprEqn) and is_wide and not _is_segment_op(reader):
                cause = self._causes.setdefault(_key(reader), describe.end_of_region(reader))
                source, work = outer.at(reader).source, describe.in_brief(reader)
                self.entries.append(Entry(XLA, source, work, cause, calls=0, held=bytes_of(value)))


def _key(equation: JaxprEqn) -> tuple[object, object]:
    return equation.source_info.traceback, equation.primitive


def _is_segment_op(equation: JaxprEqn) -> bool:
    """Those that are not linear are inside their custom rule."""
    inside = jaxprs.walk([equation]) if equation.primitive.name == "custom_jvp_call" else [equation]
    return any(x.primitive in routes.PRIMITIVES for x in inside)


def _why_unseen(scatter: JaxprEqn, where: _Where) -> str | None:
    """For one that no pass has seen. They account for those that they pass over."""
    if sources.is_ours(scatter) or rule_of(scatter).indices is rule_of(scatter).decompose is None:
        return None
    if where.hidden_by:
        return f"it is inside {where.hidden_by}, which accelerate does not enter. Put it in there"
    if not where.accelerated:
        return _OUTSIDE
    return (
        rule_of(scatter).decompose
        and "a kernel takes it only on CPU, and for one large matrix of floats at a time"
    )


def _on_each_device(equation: JaxprEqn, read: Callable[[], None]) -> None:
    """A rewrite traces new equations, which needs the axes that they will have."""
    params = equation.params
    inputs: list[Atom] = next(iter(jaxprs_in_params(params))).invars
    outer = jax.sharding.get_abstract_mesh().manual_axes
    inner = next((x.aval.sharding.mesh.manual_axes for x in inputs), ())
    names = frozenset(inner) - frozenset(outer)
    jax.eval_shape(
        jax.shard_map(
            read,
            mesh=params["mesh"],
            axis_names=names,
            in_specs=(),
            out_specs=None,
            check_vma=params["check_vma"],
        )
    )
