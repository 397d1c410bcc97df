"""Rewrites a program that will not be differentiated again, for one machine."""

from collections.abc import Callable, Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._programs import primitives
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.cost import Machine
from jsegment._programs.ir import jaxprs
from jsegment._programs.passes.bodies import has_indexing, with_bodies
from jsegment._programs.passes.context import Context, Note, Planned
from jsegment._programs.passes.emit import emit_regions
from jsegment._programs.passes.examples import loop_over_examples
from jsegment._programs.passes.flatten import flatten_indexing
from jsegment._programs.passes.hoist import hoist
from jsegment._programs.passes.inline import inline_calls
from jsegment._programs.passes.kernels import match_fused_kernels, match_kernels
from jsegment._programs.passes.leftovers import decompose_winners, squeeze_reductions
from jsegment._programs.passes.merge import merge_axes
from jsegment._programs.passes.regions import form_regions
from jsegment._programs.primitives.rule import Kind


def rewrite_loop_bodies(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """Few loops are inside a call: those of a pass, and those that a composite primitive hid."""
    loops = {x for x in jaxpr.eqns if primitives.rule_of(x).kind is Kind.loop and has_indexing([x])}
    loops = {x for x in loops if x.primitive.name != "shard_map"}
    if not loops:
        return jaxpr
    constants = Constants(jaxpr.eqns)

    def entered(loop: JaxprEqn) -> JaxprEqn:
        inner, length = context._replace(notes=[]), loop.params.get("length", 1)
        loop = with_bodies(loop, constants, lambda body: _run(body, inner))
        for note in inner.notes:
            repeats = isinstance(note, Planned) and isinstance(length, int)
            context.notes.append(note._replace(trips=note.trips * length) if repeats else note)  # type: ignore[call-arg, union-attr]
        return loop

    return jaxpr.replace(eqns=[entered(x) if x in loops else x for x in jaxpr.eqns])


PASSES: tuple[Callable[[Jaxpr, Context], Jaxpr], ...] = (
    inline_calls,
    loop_over_examples,
    rewrite_loop_bodies,
    decompose_winners,
    flatten_indexing,
    merge_axes,
    hoist,
    match_fused_kernels,
    form_regions,
    emit_regions,
    match_kernels,
    squeeze_reductions,
)


def rewrite(jaxpr: Jaxpr, machine: Machine, compiles: bool = True) -> tuple[Jaxpr, list[Note]]:
    context = Context(machine, [], compiles)
    try:
        with jaxprs.bits_of(jaxpr):
            return _run(jaxpr, context), context.notes
    finally:
        primitives.clear_caches()


def stages(jaxpr: Jaxpr, context: Context) -> Iterator[tuple[str, Jaxpr]]:
    """The program after each pass, to be printed or checked."""
    for rewrite_once in PASSES:
        jaxpr = rewrite_once(jaxpr, context)
        yield rewrite_once.__name__, jaxpr


def _run(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    *_, (_, last) = stages(jaxpr, context)
    return last
