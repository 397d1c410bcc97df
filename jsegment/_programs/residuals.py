"""Splits a linearized program into its values and its tangents, with little between the two."""

from collections import defaultdict
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jsegment._programs import jaxprs
from jsegment._programs.constants import Constants
from jsegment._programs.edgewise import Edgewise
from jsegment._programs.jaxprs import bytes_of, size_of, stays_outside, variables
from jsegment._programs.keeping import ancestors, worth_keeping
from jsegment._programs.policy import Limits, is_large, price, widths_to_repeat


class Halves(NamedTuple):
    forward: Jaxpr  # From the primals, to the results and then the residuals.
    tangent: Jaxpr  # From the residuals and the tangents.
    varied: list[int]  # The results that it has a tangent for.


def split(both: ClosedJaxpr, primals: int, limits: Limits) -> Halves:
    """`both` takes so many primals and then tangents, and gives results and then their tangents."""
    splicer, given = jaxprs.Splicer(jaxprs.GROUPS), both.jaxpr
    splicer.aliases |= {
        x: Literal(c, x.aval) for x, c in zip(given.constvars, both.consts, strict=True)
    }
    flat = jaxprs.spliced(given, splicer)
    linear, known, unknown = set(flat.invars[primals:]), [], []
    for equation in flat.eqns:
        if linear.isdisjoint(variables(equation.invars)):
            known.append(equation)
        else:
            unknown.append(equation)
            linear.update(equation.outvars)
    count = len(flat.outvars) // 2
    results, slopes = flat.outvars[:count], flat.outvars[count:]
    varied = [place for place, x in enumerate(slopes) if isinstance(x, Var) and x in linear]
    slopes = [slopes[place] for place in varied]

    # A call that gave values beside tangents could not be transposed.
    if not any(map(stays_outside, unknown)):
        wanted = [x for x in jaxprs.free(unknown) if x not in linear]
        repeats = Repeats(flat.replace(eqns=known, outvars=results), wanted, limits)
        unknown = [*repeats.making(wanted), *unknown]
    saved = [x for x in jaxprs.free(unknown) if x not in linear]
    outputs = [*results, *saved]
    forward = jaxprs.program(flat, flat.invars[:primals], jaxprs.needed(known, outputs), outputs)
    tangent = jaxprs.program(flat, [*saved, *flat.invars[primals:]], unknown, slopes)
    return Halves(forward, tangent, varied)


class Repeats:
    """Which per-edge values of a program a later call should compute again, if it wants these."""

    def __init__(self, earlier: Jaxpr, wanted: list[Var], limits: Limits) -> None:
        self._equations, self._splicer = earlier.eqns, jaxprs.Splicer(jaxprs.DIFFERENTIATED_GROUPS)
        for equation in earlier.eqns:
            self._splicer.add(equation)
        results, wanted = self._splicer.read(earlier.outvars), variables(self._splicer.read(wanted))
        flat = earlier.replace(
            eqns=jaxprs.needed(self._splicer.equations, [*results, *wanted]), outvars=results
        )
        found = Edgewise(flat, widths_to_repeat(limits))
        waves: dict[int, list[Var]] = defaultdict(list)
        for x in filter(found.lazy.__contains__, wanted):
            waves[found.lazy[x].wave].append(x)

        peak = sum(bytes_of(x) for each in waves.values() for x in each)
        large = {
            step.family for x, step in found.lazy.items() if is_large(size_of(x), limits, peak=peak)
        }
        held = (x for x, step in found.lazy.items() if x in found.whole or step.family not in large)
        # A kernel may yet read a copy's rows where they lie.
        kept = {x for x in held if not found.lazy[x].copies}
        computed = set(jaxprs.needed(flat.eqns, results))
        # Each wave will have a loop of its own, which pays for all that it computes.
        for wave in sorted(waves, reverse=True):
            kept |= worth_keeping(found, waves[wave], kept, computed, price(limits.max_edge_bytes))
        steps = ancestors(found, [x for each in waves.values() for x in each], kept)
        self._again = {x for step in steps for x in step.equation.outvars} - kept
        self._again |= Constants(flat.eqns).makers.keys() if steps else set()  # For a tape to fold.

    def making(self, wanted: list[Var]) -> list[JaxprEqn]:
        live, equations = set(wanted), []
        for equation in reversed(self._equations if self._again else []):
            read = self._splicer.read(x for x in equation.outvars if x in live)
            if not self._again.isdisjoint(variables(read)) and not stays_outside(equation):
                equations.append(equation)
                live.update(variables(equation.invars))
        return equations[::-1]
