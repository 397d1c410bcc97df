"""Groups the per-edge work of a program into regions, and puts a loop in the place of each."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jsegment._programs import axes, blocks, jaxprs
from jsegment._programs.constants import Constants
from jsegment._programs.edgewise import Edgewise, Family, Step
from jsegment._programs.jaxprs import bytes_of, shape_of, size_of, variables
from jsegment._programs.keeping import ancestors, worth_keeping
from jsegment._programs.policy import TAPE_PRICE, Load, Policy, Widths, block_length
from jsegment._programs.tapes.fusing import Fused, fuse, has_tape


class Region(NamedTuple):
    """What one wave computes for one family of edges."""

    family: Family
    wave: int
    steps: list[Step]
    work: list[Step | Fused]  # The same, with some on tapes.
    kept: dict[Var, str]  # The values that it makes for all the edges, and what for.
    load: Load
    block: int | None  # How much of the family's length a block takes, if there are any.


def in_blocks(jaxpr: Jaxpr, policy: Policy) -> tuple[Jaxpr, list[Region]]:
    """The program with its loops, and all its regions that a loop could help."""
    opened, found = _analysed(jaxpr, policy.widths)
    constants = Constants(opened.eqns)
    regions = list(_regions(opened, found, constants, policy))[::-1]
    notable = [region for region in regions if region.load.held]
    if not any(region.block for region in regions):
        return jaxpr, notable

    work: dict[int, list[JaxprEqn | Region]] = defaultdict(list)
    for equation, wave in found.waves.items():
        work[wave].append(equation)
    for region in regions:
        work[region.wave].append(region)
    splicer, made = jaxprs.Splicer({}), set[Var]()
    loops = blocks.Loops(splicer, opened, constants, policy)
    for item in itertools.chain.from_iterable(work[wave] for wave in sorted(work)):
        if not isinstance(item, Region):
            splicer.add(item)
        elif item.block:
            kept = [x for x in item.kept if x not in made]
            loops.add(item.steps, item.work, kept, item.block)
            made.update(kept)
        else:
            for equation in (step.equation for step in item.steps):
                results = [Var(x.aval) if x in made else x for x in equation.outvars]
                splicer.add(equation.replace(outvars=results))
                made.update(results)
    return splicer.finish(opened), notable


def _analysed(jaxpr: Jaxpr, widths: Widths) -> tuple[Jaxpr, Edgewise]:
    """A checkpoint's barrier must not make its lazy operands be held."""
    found = Edgewise(jaxpr, widths)
    through: set[Var] = set()
    for barrier in (x for x in jaxpr.eqns if x.primitive is lax.optimization_barrier_p):
        for x in barrier.outvars if jaxprs.is_static(barrier.outvars) else ():
            families = (found.families.of(x, axis) for axis in range(len(shape_of(x))))
            if any(family and found.is_wide(x, family) for family in families):
                through.add(x)
    if not through:
        return jaxpr, found
    jaxpr = jaxprs.bypassing(jaxpr, through)
    return jaxpr, Edgewise(jaxpr, widths)


def _regions(
    jaxpr: Jaxpr, found: Edgewise, constants: Constants, policy: Policy
) -> Iterator[Region]:
    """The last comes first, since it asks earlier ones to keep values for it."""
    kept = {
        x: "the function's result" if reader is None else reader.primitive.name
        for x, reader in found.whole.items()
    }
    sinks = [step for step in found.steps.values() if step.sinks]
    first = _first_waves(found, [*kept], sinks)
    order = {equation: place for place, equation in enumerate(found.steps)}
    peak = _peak(jaxpr, found)
    for wave in sorted({step.wave for step in found.steps.values()}, reverse=True):
        known = {x for x in kept if found.lazy[x].wave < wave}
        ends = [step for step in sinks if step.wave == wave]
        own = [x for x in kept if found.lazy[x].wave == wave]
        wanted = [*own, *(x for step in ends for x in step.lazy)]
        repeated = {equation for equation, when in first.items() if when < wave}
        most = [*ancestors(found, wanted, known), *ends]
        taped = policy.kernels_in_loops and bool(repeated) and has_tape(most, constants)
        price = max(policy.price, TAPE_PRICE) if taped else policy.price
        more = worth_keeping(found, wanted, known, repeated, price, before=wave)
        kept |= dict.fromkeys(sorted(more, key=lambda x: _place(found, order, x)), "a later region")
        steps = sorted(
            [*ancestors(found, wanted, known | more), *ends], key=lambda x: order[x.equation]
        )
        for family in dict.fromkeys(step.family for step in steps):
            members = [step for step in steps if step.family == family]
            results = {x: kept[x] for x in own if found.lazy[x].family == family}
            load = _load(found, members, results, peak)
            work: list[Step | Fused] = [*members]
            if policy.kernels_in_loops and load.held:
                work = fuse(members, results, constants)
            block = block_length(load, policy)
            if any(isinstance(each, Fused) for each in work):
                block = block_length(load._replace(widest=_widest(work)), policy) or family.length
            yield Region(
                family=family,
                wave=wave,
                steps=members,
                work=work,
                kept=results,
                load=load,
                block=block,
            )


def _widest(work: list[Step | Fused]) -> int:
    """What stays inside a tape takes no memory, and of a sum it writes only a row for each run."""
    sizes = [size_of(x) for each in work if isinstance(each, Step) for x in each.rows()]
    for tape in (each for each in work if isinstance(each, Fused)):
        sizes += map(size_of, tape.results)
        sizes += (size_of(x) // 4 for step in tape.steps if step.sinks for x in step.rows())
    return max(sizes)


def _place(found: Edgewise, order: dict[JaxprEqn, int], value: Var) -> tuple[int, int]:
    equation = found.lazy[value].equation
    return order[equation], equation.outvars.index(value)


def _first_waves(found: Edgewise, whole: list[Var], sinks: list[Step]) -> dict[JaxprEqn, int]:
    """The first wave that cannot do without each lazy equation."""
    needs = [(found.lazy[x].wave, x) for x in whole]
    needs += [(step.wave, x) for step in sinks for x in step.lazy]
    first: dict[JaxprEqn, int] = {}
    seen: set[Var] = set()
    for wave, value in sorted(needs, key=lambda need: need[0]):
        for step in ancestors(found, [value], seen):
            first[step.equation] = wave
            seen.update(step.equation.outvars)
    return first


def _load(found: Edgewise, steps: list[Step], kept: dict[Var, str], peak: int) -> Load:
    family = steps[0].family
    made = {x for step in steps if not step.sinks for x in step.equation.outvars}
    # XLA fuses the rest into what reads it, so a loop would save nothing.
    held = {
        x
        for step in steps
        if step.sinks or step.equation.primitive.name in (*axes.REDUCTIONS, "dot_general")
        for x in variables(step.rows())
        if x in made and x not in kept and found.is_wide(x, family) and not _is_view(found, x)
    }
    sinks = [step.equation for step in steps if step.sinks]
    totals = (x for each in sinks if each.primitive.name != "scatter-add" for x in each.outvars)
    return Load(
        length=family.length,
        widest=max(size_of(x) for step in steps for x in step.rows()),
        totals=sum(map(size_of, totals)),
        held=sum(map(bytes_of, held)),
        peak=peak,
    )


def _is_view(found: Edgewise, value: Var) -> bool:
    """Whether it is only another shape of an array that is held in any case."""
    step = found.lazy[value]
    reshapes = step.equation.primitive.name in ("broadcast_in_dim", "reshape", "squeeze")
    same = reshapes and size_of(step.equation.invars[0]) == size_of(value)
    return same and all(_is_view(found, x) for x in step.lazy)


def _peak(jaxpr: Jaxpr, found: Edgewise) -> int:
    """About the most bytes of lazy values that XLA would hold at once, fusing all but products."""
    products = (x for x in jaxpr.eqns if x.primitive.name == "dot_general")
    solid = {x for each in products for x in variables([*each.invars, *each.outvars])}
    last: dict[Var, int] = {}
    changes = [0] * (len(jaxpr.eqns) + 1)
    for place, equation in reversed(list(enumerate(jaxpr.eqns))):
        lazy = [x for x in equation.outvars if x in found.lazy]
        for x in solid.intersection(lazy):
            changes[place] += bytes_of(x)
            changes[last.get(x, place) + 1] -= bytes_of(x)
        # What is fused is computed where it is read.
        until = max([place, *(last.get(x, place) for x in lazy if x not in solid)])
        last |= {x: max(until, last.get(x, 0)) for x in variables(equation.invars)}
    widest = max(map(bytes_of, found.lazy), default=0)
    return max(widest, *itertools.accumulate(changes))
