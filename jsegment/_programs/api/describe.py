"""Puts equations and regions into words, for `explain`."""

import re

from jax.extend.core import JaxprEqn

from jsegment._programs.api.report import amount
from jsegment._programs.cost import Machine
from jsegment._programs.ir.atoms import bytes_of, variables
from jsegment._programs.passes.context import Planned
from jsegment._programs.primitives import LEFT_OUT, is_plain, rule_of
from jsegment._programs.primitives.regions import Region, Runner
from jsegment._programs.primitives.rule import Kind


def in_full(equation: JaxprEqn) -> str:
    given = ", ".join(x.aval.str_short() for x in equation.invars)
    made = ", ".join(x.aval.str_short() for x in equation.outvars)
    return f"{equation.primitive.name}({given}) -> {made}"


def in_brief(equation: JaxprEqn) -> str:
    arrays = [*variables(equation.invars), *equation.outvars]
    if not arrays or not is_plain(equation):
        return equation.primitive.name
    return short(f"{equation.primitive.name} on {max(arrays, key=bytes_of).aval.str_short()}")


def short(text: str) -> str:
    """With `f32` for `float32`."""
    return re.sub(r"\b(?:(f)loat|(i)nt)(?=\d)", lambda match: match[1] or match[2], text)


def region_in_brief(plan: Planned) -> str:
    rows = "edges" if plan.is_of_edges else "nodes"
    return f"{len(plan.region.body.eqns)} equations on {plan.edges:,} {rows}"


def region(plan: Planned, machine: Machine) -> tuple[str, str, str]:
    """Its work, what runs it, and why."""
    ends = (*_sinks(plan.region), *plan.kept.values())
    names = " and ".join(dict.fromkeys(x if isinstance(x, str) else x.primitive.name for x in ends))
    names = re.sub(r"jsegment\w*", "a segment op", names)
    work = f"a region of {region_in_brief(plan)}, ended by {names},"
    load, kept = plan.load, sum(map(bytes_of, plan.kept))
    before = amount(load.held + kept)
    if plan.region.runner is Runner.tape:
        return work, "a native tape", f"it holds {amount(kept)} and not {before}"
    if plan.region.block:
        after = amount(load.held * plan.region.block // load.length + kept)
        return work, blocks(plan), f"it holds {after} and not {before}"
    why = start_of_blocks(machine) or "too little to gain from blocks"
    return work, "all the edges at once", f"it holds {before}, {why}"


def blocks(plan: Planned) -> str:
    return f"{-(-plan.load.length // (plan.region.block or 1)):,} blocks"


def start_of_blocks(machine: Machine) -> str | None:
    if machine.limit is None or machine.has_tapes:
        return None
    return f"and blocks start where the program would hold {amount(machine.limit)}"


def end_of_region(equation: JaxprEqn) -> str:
    name = equation.primitive.name
    why = "it mixes the rows" if rule_of(equation).tilings else "jsegment has no rule for it"
    return (
        f"the region ends at {name}, since {LEFT_OUT.get(name, why)}. "
        "Its operand is held for all the edges, so keep it narrow"
    )


def main_equation(region: Region) -> JaxprEqn:
    """Its widest scatter, or else its last equation."""
    scatters = (x for x in _sinks(region) if rule_of(x).kind is Kind.scatter)
    return max(scatters, key=lambda x: bytes_of(x.invars[-1]), default=region.body.eqns[-1])


def _sinks(region: Region) -> list[JaxprEqn]:
    pairs = zip(region.body.eqns, region.tilings, strict=True)
    return [equation for equation, tiling in pairs if tiling.result is None]
