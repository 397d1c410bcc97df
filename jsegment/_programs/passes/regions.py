"""Groups the work on rows into regions, and says what runs each and what each keeps for later."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jsegment._primitive import core
from jsegment._programs import cost
from jsegment._programs.analysis import remat
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import Classes, Family, find_families, runs_along_ids
from jsegment._programs.analysis.waves import Tiled, Waves
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import (
    Atom,
    bytes_of,
    dtype_of,
    is_static,
    shape_of,
    size_of,
    variables,
)
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes.context import Context, PassedOver, Planned
from jsegment._programs.passes.inline import around_barrier
from jsegment._programs.primitives import indexing_of, rule_of
from jsegment._programs.primitives.regions import Region, Runner, region_p
from jsegment._programs.primitives.rule import Kind
from jsegment._programs.tapes import support

# What a tape cannot run is left to XLA for all the rows, if those of its family get so many times
# wider. Otherwise its region runs in XLA's loop.
_NARROWER = 8
LATER, RESULT = "a later region", "the function's result"


class Draft(NamedTuple):
    """What one wave computes for one family."""

    wave: int
    members: list[Tiled]
    kept: dict[Var, JaxprEqn | str]


def form_regions(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    planner = Planner(jaxpr, context.machine)
    plans = planner.plan()
    context.notes.extend([*planner.left_out(), *(plan for _, plan in plans)])
    if all(plan.region.runner is Runner.xla for _, plan in plans):
        return jaxpr
    return assemble(planner.jaxpr, planner.waves, [(wave, plan.region) for wave, plan in plans])


def assemble(jaxpr: Jaxpr, waves: Waves, regions: Sequence[tuple[int, Region]]) -> Jaxpr:
    work: dict[int, list[JaxprEqn]] = defaultdict(list)
    for equation, wave in waves.others.items():
        work[wave].append(equation)
    for wave, region in regions:
        place, inputs, results = region.body.eqns[-1], region.body.invars, region.body.outvars
        work[wave].append(
            place.replace([*inputs], [*variables(results)], region_p, region._asdict())
        )
    return jaxpr.replace(eqns=[*itertools.chain.from_iterable(work[x] for x in sorted(work))])


def draft(
    waves: Waves, constants: Constants, machine: cost.Machine, repeats_ties: bool
) -> list[Draft]:
    """The last wave is taken first, since it asks earlier ones to keep values for it."""
    kept: dict[Var, JaxprEqn | str] = {x: reader or RESULT for x, reader in waves.whole.items()}
    homes = {x: waves.lazy[x].wave for x in kept}  # The wave that writes each.
    sinks = [tiled for tiled in waves.tiled.values() if tiled.sinks]
    first = _first_waves(waves, sinks)
    order = {equation: place for place, equation in enumerate(waves.tiled)}
    drafts: list[Draft] = []
    for wave in sorted({tiled.wave for tiled in waves.tiled.values()}, reverse=True):

        def repeating(tiled: Tiled, wave: int = wave) -> float:
            if not repeats_ties and remat.finds_ties(waves, tiled):
                return math.inf
            return remat.flops_of(tiled, constants) if first.get(tiled.equation, wave) < wave else 0

        known = {x for x in kept if homes[x] < wave and not waves.lazy[x].is_exact}
        ends = [tiled for tiled in sinks if tiled.wave == wave]
        own = [x for x in kept if homes[x] == wave]
        wanted = [
            *(x for x in own if not waves.lazy[x].is_exact),
            *(x for tiled in ends for x in tiled.lazy),
        ]
        more = remat.worth_keeping(waves, wanted, known, repeating, machine, before=wave)
        for x in sorted(
            more,
            key=lambda x: (order[waves.lazy[x].equation], waves.lazy[x].equation.outvars.index(x)),
        ):
            kept.setdefault(x, LATER)
            for later in drafts:
                later.kept.pop(x, None)
            needed = (
                first.get(y.equation, wave) for y in waves.ancestors([x], known) if not y.is_exact
            )
            homes[x] = max([waves.lazy[x].wave, *(y for y in needed if y < wave)])
        own = [x for x in own if x not in more]

        copies = [x for x in own if waves.lazy[x].is_exact]  # XLA makes these as fast.
        for values, finals, given in (
            (copies, [], ()),
            ([x for x in own if x not in copies], ends, known | more),
        ):
            members = _members(waves, values, finals, given)
            # A copy that is also read whole comes from memory.
            whole = {x for y in members for x in variables(y.equation.invars) if x not in y.lazy}
            members = _members(waves, values, finals, whole.union(given))
            members.sort(key=lambda tiled: order[tiled.equation])
            for family in dict.fromkeys(tiled.family for tiled in members):
                results = {x: kept[x] for x in values if waves.lazy[x].family == family}
                drafts.append(Draft(wave, [x for x in members if x.family == family], results))
    return [x for x in reversed(drafts) if x.kept or any(tiled.sinks for tiled in x.members)]


def _members(
    waves: Waves, values: list[Var], sinks: list[Tiled], known: Collection[Var]
) -> list[Tiled]:
    return [*waves.ancestors([*values, *(x for tiled in sinks for x in tiled.lazy)], known), *sinks]


def _first_waves(waves: Waves, sinks: list[Tiled]) -> dict[JaxprEqn, int]:
    """The first wave that cannot do without each lazy equation."""
    needs = [(waves.lazy[x].wave, x) for x in waves.whole]
    needs += [(tiled.wave, x) for tiled in sinks for x in tiled.lazy]
    first: dict[JaxprEqn, int] = {}
    seen: set[Var] = set()
    for wave, value in sorted(needs, key=lambda need: need[0]):
        for tiled in waves.ancestors([value], seen):
            first[tiled.equation] = wave
            seen.update(tiled.equation.outvars)
    return first


def as_region(like: Jaxpr, own: Draft, constants: Constants, runner: Runner) -> Region:
    """The constants that rows share become literals, where a tape may come to fold them."""

    def folded(atom: Atom, axis: int | None) -> Atom:
        # JAX cannot evaluate a literal that varies over devices, but a tape can.
        can_fold = runner is Runner.tape or not atom.aval.manual_axis_type.varying
        return (
            constants.literal(atom)
            if axis is None and can_fold and runner is not Runner.xla
            else atom
        )

    equations = []
    for equation, tiling, *_ in own.members:
        is_indexed = runs_along_ids(equation, tiling)
        operands = (
            equation.invars if is_indexed else list(map(folded, equation.invars, tiling.operands))
        )
        equations.append(equation.replace(operands))
    results = [
        *own.kept,
        *(x for tiled in own.members if tiled.sinks for x in tiled.equation.outvars),
    ]
    body = jaxprs.program(like, jaxprs.free(equations), equations, results)
    return Region(
        body=body,
        tilings=tuple(tiled.tiling for tiled in own.members),
        length=own.members[0].family.length,
        runner=runner,
        block=None,
        flops=0,
        pinned=frozenset(),
        watched=frozenset(),
        masks=(None,) * len(body.invars),
    )


class Planner:
    def __init__(self, jaxpr: Jaxpr, machine: cost.Machine) -> None:
        self._machine = machine
        self._analyse(jaxpr)
        # A checkpoint's barrier must not make its lazy operands be held.
        if passing := set(self._wide_barrier_results()):
            self._analyse(_Bypasser(passing).run(jaxpr))
        edges = {x for x, tiled in self.waves.lazy.items() if tiled.family.has_blocks}
        self._peak = max([cost.peak_bytes(self.jaxpr.eqns, edges), *map(bytes_of, edges)])
        self._watched = _watched(self.jaxpr, self.constants)

    def _analyse(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.constants, self._classes = Constants(jaxpr.eqns), Classes(jaxpr.eqns)
        self._families = find_families(jaxpr.eqns, self._classes, self.constants, self._machine)
        self._obstacles: dict[JaxprEqn, str | None] = {}
        self._widest, self._doubles = Counter[Family](), Counter[Family]()
        for x in (x for equation in jaxpr.eqns for x in equation.outvars if is_static([x])):
            for family in self._families_of(x):
                self._widest[family] = max(self._widest[family], bytes_of(x))
                if dtype_of(x) in (np.float32, np.float64):
                    self._doubles[family] += size_of(x) * (1 if dtype_of(x) == np.float64 else -1)
        self.waves = Waves(jaxpr, self._classes, self._families, self._joins)

    def _families_of(self, atom: Atom) -> Iterator[Family]:
        names = (self._classes.of(atom, axis) for axis in range(len(shape_of(atom))))
        return filter(None, map(self._families.get, names))

    def _is_wide(self, atom: Atom, family: Family) -> bool:
        return bytes_of(atom) > self._machine.narrow_row * family.edges

    def _wide_barrier_results(self) -> Iterator[Var]:
        for barrier in (x for x in self.jaxpr.eqns if x.primitive is lax.optimization_barrier_p):
            for x in barrier.outvars if is_static(barrier.outvars) else ():
                if any(y.has_blocks and self._is_wide(x, y) for y in self._families_of(x)):
                    yield x

    def _joins(self, tiled: Tiled) -> bool:
        equation, family, machine = tiled.equation, tiled.family, self._machine
        is_wide = any(self._is_wide(x, family) for x in tiled.rows())
        if machine.has_tapes:
            is_double = self._doubles[family] > 0
            obstacle = support.why_not(
                equation, tiled.tiling, family.length, is_double, self.constants, machine
            )
            self._obstacles[equation] = obstacle
            if obstacle is None:
                return True
            if not is_wide or max(map(bytes_of, tiled.rows())) * _NARROWER <= self._widest[family]:
                return False
        # A sum of narrow rows is left whole, for a kernel.
        return family.has_blocks and bool(
            tiled.lazy and is_wide if tiled.sinks else tiled.lazy or is_wide
        )

    def left_out(self) -> Iterator[PassedOver]:
        for equation in self.waves.others:
            if reason := self._obstacles.get(equation):
                yield PassedOver(equation, reason, is_scatter=False)

    def plan(self) -> list[tuple[int, Planned]]:
        """Tapes can compute a value twice with the same bits, and XLA cannot be trusted to."""
        waves = self.waves
        ties = [
            x
            for x in waves.tiled.values()
            if remat.finds_ties(waves, x) or _meets_extreme(waves, x)
        ]
        makers = waves.ancestors(x for tiled in ties for x in tiled.lazy)
        pinned = {x.equation for x in makers if not x.is_exact}
        for repeats_ties in (True, False) if self._machine.has_tapes and pinned else (False,):
            drafts = draft(waves, self.constants, self._machine, repeats_ties)
            plans = [(x.wave, self._decide(x, pinned, repeats_ties)) for x in drafts]
            if all(x.region.runner is Runner.tape for _, x in plans if x.region.pinned):
                break
        return plans

    def _decide(self, own: Draft, pinned: set[JaxprEqn], repeats_ties: bool) -> Planned:
        machine, family = self._machine, own.members[0].family
        equations, load = [tiled.equation for tiled in own.members], self._load(own)
        block = cost.block_length(load, machine) if family.has_blocks else None
        is_exact = repeats_ties and not pinned.isdisjoint(equations)
        if reason := self._why_whole(own, load):
            block = None
        else:
            reason = self._why_no_tape(own, load, is_needed=bool(block) or is_exact)
        runner = Runner.tape if reason is None else Runner.loop if block else Runner.xla
        region = as_region(self.jaxpr, own, self.constants, runner)._replace(
            block=block if runner is Runner.loop else None,
            flops=load.flops,
            pinned=frozenset(i for i, x in enumerate(equations) if x in pinned),
            watched=frozenset(i for i, x in enumerate(equations) if x in self._watched),
        )
        if runner is Runner.tape:
            shared = {x for tiled in own.members for x in tiled.shared()}
            masks = (self.constants.mask(x) if x in shared else None for x in region.body.invars)
            region = region._replace(masks=tuple(masks))
        return Planned(
            region=region,
            edges=family.edges,
            is_of_edges=family.has_blocks,
            load=load,
            kept=own.kept,
            reason=reason,
        )

    def _why_whole(self, own: Draft, load: cost.Load) -> str | None:
        """Why it is better off with neither a tape nor blocks, however many rows it has."""
        if (
            not self._machine.has_tapes
            or self._machine.block_size
            or self._machine.limit is not None
        ):
            return None
        indexed = [x.equation for x in own.members if runs_along_ids(x.equation, x.tiling)]
        if len(indexed) == 1 and indexed[0].primitive is core.primitive and not load.held:
            return "a kernel reads its rows where they lie"
        scatters = (x for x in map(indexing_of, indexed) if x and x.op is not None)
        if cost.is_light(load, max((x.of_table.length for x in scatters), default=0)):
            return "XLA is faster on so little work for each narrow row"
        return None

    def _why_no_tape(self, own: Draft, load: cost.Load, is_needed: bool) -> str | None:
        machine = self._machine
        if not machine.has_tapes:
            return machine.no_kernels or (
                "tapes run on one device. Use shard_map"
                if machine.on_cpu
                else "tapes run only on CPU"
            )
        if obstacle := next(filter(None, (self._obstacles[x.equation] for x in own.members)), None):
            return obstacle
        if all(tiled.is_exact and not tiled.sinks for tiled in own.members):
            return "it only copies, which XLA does as fast"
        if (operations := self._operations(own)) > machine.longest_tape:
            return (
                f"a row takes about {operations:,.0f} operations, "
                f"and a tape has at most {machine.longest_tape:,}"
            )
        if not is_needed and not cost.tape_pays(load, operations, machine):
            return "a tape would gain too little here"
        return None

    def _operations(self, own: Draft) -> float:
        """Those that the compiler handles one by one, for a row."""
        total = 0.0
        for tiled in own.members:
            flops, elements = remat.flops_of(tiled, self.constants), max(map(size_of, tiled.rows()))
            is_product = rule_of(tiled.equation).kind is Kind.product
            by_term = is_product and None not in tiled.tiling.operands and not tiled.sinks
            total += max(elements / 4, flops / (2 if by_term else 64) if is_product else 0)
        return total / own.members[0].family.length

    def _load(self, own: Draft) -> cost.Load:
        family, equations = own.members[0].family, [tiled.equation for tiled in own.members]
        made = {x for tiled in own.members if not tiled.sinks for x in tiled.equation.outvars}
        solid = (cost.written_out(equations) & made) - own.kept.keys()
        indexed = [x for x in own.members if runs_along_ids(x.equation, x.tiling)]
        loaded = {x for tiled in own.members for x in variables(tiled.rows()) if x not in made}
        sinks = (x.equation for x in own.members if x.sinks and not rule_of(x.equation).indices)
        is_counted = (
            (lambda x: True) if self._machine.has_tapes else lambda x: self._is_wide(x, family)
        )
        return cost.Load(
            length=family.length,
            widest=max(size_of(x) for tiled in own.members for x in tiled.rows()),
            totals=sum(size_of(x) for equation in sinks for x in equation.outvars),
            held=sum(bytes_of(x) for x in solid if is_counted(x) and not self._is_view(x)),
            moved=sum(map(bytes_of, [*loaded, *own.kept, *(x.rows()[-1] for x in indexed)])),
            indexed=sum(cost.indexed_rows(x.equation) for x in indexed),
            flops=sum(remat.flops_of(x, self.constants) for x in own.members),
            peak=self._peak,
        )

    def _is_view(self, value: Var) -> bool:
        """Whether it is only another shape of an array that is held in any case."""
        tiled = self.waves.lazy[value]
        reshapes = tiled.equation.primitive in (
            lax.broadcast_in_dim_p,
            lax.reshape_p,
            lax.squeeze_p,
        )
        return (
            reshapes
            and size_of(tiled.equation.invars[0]) == size_of(value)
            and all(map(self._is_view, tiled.lazy))
        )


class _Bypasser(Builder):
    def __init__(self, results: set[Var]) -> None:
        super().__init__(cse=False)
        self._results = results

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        if equation.primitive is not lax.optimization_barrier_p:
            return None
        return around_barrier(self, equation, lambda _, result: result in self._results)


def _meets_extreme(waves: Waves, tiled: Tiled) -> bool:
    """Whether it orders a value against a gathered one, as `edge_reduce` does to find ties."""
    gathers = (waves.lazy[x].is_exact for x in tiled.lazy)
    return (
        tiled.equation.primitive in (lax.ge_p, lax.le_p) and len(tiled.lazy) == 2 and any(gathers)
    )


def _watched(jaxpr: Jaxpr, constants: Constants) -> set[JaxprEqn]:
    """The products in which a NaN from a constant 0 is asked for, or would be noticed."""
    tested, watched = set[Var](), set[JaxprEqn]()
    for equation in reversed(jaxpr.eqns):
        operands, kind = equation.invars, rule_of(equation).kind
        compares = equation.primitive in (lax.eq_p, lax.ne_p) and operands[0] is operands[1]
        is_tested = not tested.isdisjoint(equation.outvars)
        if (
            compares
            or equation.primitive is lax.is_finite_p
            or (is_tested and kind is not Kind.scatter)
        ):
            tested.update(variables(operands))
        factors = operands if equation.primitive is lax.mul_p else ()
        by_zero = any(constants.has(x) and not constants.of(x).any() for x in factors)
        if by_zero or (is_tested and (factors or kind is Kind.product)):
            watched.add(equation)
    return watched
