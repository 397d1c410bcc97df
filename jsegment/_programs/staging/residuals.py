"""Splits a linearized program into its values and its tangents, with little between the two."""

import math
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

from jsegment._backends import memory_of_device
from jsegment._programs import cost
from jsegment._programs.analysis import remat
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import Classes, find_families
from jsegment._programs.analysis.waves import Tiled, Waves
from jsegment._programs.cost import Limits
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom, bytes_of, like, size_of, variables
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes.inline import Inliner
from jsegment._programs.primitives import is_short_scan, rule_of
from jsegment._programs.primitives.calls import has_options
from jsegment._programs.primitives.regions import if_held_p
from jsegment._programs.primitives.rule import Kind


class Halves(NamedTuple):
    forward: Jaxpr  # From the primals, to the results and then the residuals.
    tangent: Jaxpr  # From the residuals and the tangents.
    varied: list[int]  # The results that it has a tangent for.


def stays_outside(equation: JaxprEqn) -> bool:
    """Whether it has effects, options or a loop, and so no place in a call. A search may be in."""
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    if equation.effects or not all(isinstance(x.aval, jax.core.ShapedArray) for x in atoms):
        return True
    inside = list(jaxprs.walk([equation]))
    loops = [x for x in inside if rule_of(x).kind is Kind.loop and not is_short_scan(x)]
    results: list[Atom] = [x for loop in loops for x in loop.outvars]
    return (
        any(map(has_options, inside))
        or any(jax.dtypes.issubdtype(x.aval.dtype, jnp.inexact) for x in results)
        or any(rule_of(x).kind is Kind.scatter for x in jaxprs.walk(loops))
    )


def split(both: ClosedJaxpr, primals: int, limits: Limits) -> Halves:
    """`both` takes so many primals and then tangents, and gives results and then their tangents."""
    inliner, given = Inliner([Kind.call], cse=False), both.jaxpr
    inliner.aliases |= {
        x: Literal(c, x.aval) for x, c in zip(given.constvars, both.consts, strict=True)
    }
    flat = inliner.run(given)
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
        offered, again = _with_products_offered(repeats.making(wanted), limits)
        known, unknown = [*known, *offered], [*again, *unknown]
    saved = [x for x in jaxprs.free(unknown) if x not in linear]
    outputs = [*results, *saved]
    forward = jaxprs.program(flat, flat.invars[:primals], jaxprs.dce(known, outputs), outputs)
    tangent = jaxprs.program(flat, [*saved, *flat.invars[primals:]], unknown, slopes)
    return Halves(forward, tangent, varied)


def _with_products_offered(
    again: list[JaxprEqn], limits: Limits
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """More equations for the forward call, and those that the tangent call repeats.

    The platform is not known yet. A GPU should repeat no product while it has the memory, and XLA's
    CSE sees to that, but not across the loops of a scan. So there the products are residuals too. A
    platform that repeats them gets zeros in their place, which XLA drops unread.
    """
    products = [x for x in again if rule_of(x).kind is Kind.product]
    size = limits.trips * sum(bytes_of(x.outvars[0]) for x in products)
    memory = max(
        cost.default_limit(memory_of_device(jax.local_devices()[0])), cost.UNKNOWN_MEMORY_LIMIT
    )
    if (
        limits.trips == 1
        or limits.wants_blocks
        or size > (memory if limits.max_edge_bytes is None else min(memory, limits.max_edge_bytes))
    ):
        return [], again
    builder, repeated = Builder(cse=False), []
    for equation in again:
        if equation not in products:
            repeated.append(equation)
            continue
        (result,), params = equation.outvars, {"size": size}
        (zeros,), offered, own = (
            builder.emit(equation, jnp.zeros_like, result),
            like(result),
            like(result),
        )
        builder.append(equation.replace([result, zeros], [offered], if_held_p, params))
        repeated += [
            equation.replace(outvars=[own]),
            equation.replace([offered, own], [result], if_held_p, params),
        ]
    return builder.equations, repeated


class Repeats:
    """Which values of a program a later call should compute again, if it wants these."""

    def __init__(self, earlier: Jaxpr, wanted: list[Var], limits: Limits) -> None:
        self._equations, self._inliner = earlier.eqns, Inliner([Kind.call, Kind.custom], cse=False)
        for equation in earlier.eqns:
            self._inliner.add(equation)
        results, wanted = self._inliner.read(earlier.outvars), variables(self._inliner.read(wanted))
        flat = earlier.replace(
            eqns=jaxprs.dce(self._inliner.equations, [*results, *wanted]), outvars=results
        )
        machine, constants, classes = (
            cost.machine_for(limits),
            Constants(flat.eqns),
            Classes(flat.eqns),
        )
        families = find_families(flat.eqns, classes, constants, machine)
        waves = Waves(flat, classes, families, lambda _: True)
        by_wave: dict[int, list[Var]] = defaultdict(list)
        for x in filter(waves.lazy.__contains__, wanted):
            by_wave[waves.lazy[x].wave].append(x)

        peak = sum(bytes_of(x) for values in by_wave.values() for x in values)
        large = {
            y.family for x, y in waves.lazy.items() if cost.is_large(size_of(x), machine, peak)
        }
        computed = set(jaxprs.dce(flat.eqns, results))

        def repeating(tiled: Tiled) -> float:
            is_product = rule_of(tiled.equation).kind is Kind.product
            if remat.finds_ties(waves, tiled) or (is_product and tiled.family not in large):
                return math.inf
            return remat.flops_of(tiled, constants) if tiled.equation in computed else 0

        kept = {x for x in waves.whole if not waves.lazy[x].is_exact}
        # A checkpoint's policy finds a name in the forward call.
        kept |= {
            x for x, tiled in waves.lazy.items() if tiled.equation.primitive is primitives.name_p
        }
        # Each wave will have a region of its own, which pays for all that it computes.
        for wave in sorted(by_wave, reverse=True):
            kept |= remat.worth_keeping(waves, by_wave[wave], kept, repeating, machine)
        makers = waves.ancestors([x for values in by_wave.values() for x in values], kept)
        self._again = {x for tiled in makers for x in tiled.equation.outvars} - kept
        self._again |= constants.variables  # For a tape to fold, with the zeros that they give.
        for x in (x for tiled in waves.tiled.values() for x in tiled.shared()):
            constants.mask(x)
        self._again |= constants.with_zeros()

    def making(self, wanted: list[Var]) -> list[JaxprEqn]:
        live, equations = set(wanted), []
        for equation in reversed(self._equations):
            read = self._inliner.read(x for x in equation.outvars if x in live)
            if not self._again.isdisjoint(variables(read)) and not stays_outside(equation):
                equations.append(equation)
                live.update(variables(equation.invars))
        return equations[::-1]
