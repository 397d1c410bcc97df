"""Takes a batch of large graphs one at a time, where each has matrices or gradients of its own.

A tape shares its matrices among all its rows, so such a batch cannot become one graph.
"""

from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import Axis, Classes, Family
from jsegment._programs.analysis.waves import Waves
from jsegment._programs.passes import regions
from jsegment._programs.passes.context import Context
from jsegment._programs.passes.emit import emit_regions
from jsegment._programs.primitives import indexing_of, products, rule_of, tilings_of
from jsegment._programs.primitives.regions import Runner
from jsegment._programs.primitives.rule import Kind

_FEWEST_EDGES = 512  # In an example, so that its tapes repay their calls.


def loop_over_examples(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    batches = [
        (indexing.ids, indexing.of_ids)
        for indexing in filter(
            None, map(indexing_of, jaxpr.eqns if context.machine.has_tapes else ())
        )
        if indexing.of_ids.examples > 1 and indexing.of_ids.length >= _FEWEST_EDGES
    ]
    if not batches:
        return jaxpr
    classes = Classes(jaxpr.eqns)
    names = {classes.of(ids, axis) for ids, layout in batches for axis in layout.batch}
    edges = {classes.of(ids, axis) for ids, layout in batches for axis in layout.rows}
    name = next(
        (x for equation in jaxpr.eqns if (x := _own_matrices(equation, classes, names, edges))),
        None,
    )
    if name is None or classes.length(name) == 1:
        return jaxpr
    family = Family(name, classes.length(name), classes.length(name), (True, 1), has_blocks=True)
    constants, waves = Constants(jaxpr.eqns), Waves(jaxpr, classes, {name: family}, lambda _: True)
    loops = [
        (
            draft.wave,
            regions.as_region(jaxpr, draft, constants, Runner.loop)._replace(block=1),
        )
        for draft in regions.draft(waves, constants, context.machine, repeats_ties=False)
    ]
    return emit_regions(regions.assemble(jaxpr, waves, loops), context._replace(compiles=True))


def _own_matrices(
    equation: JaxprEqn, classes: Classes, batches: set[Axis], edges: set[Axis]
) -> Axis | None:
    """The class of the batch, if each example's edges meet a matrix of its own."""
    if (
        rule_of(equation).kind is not Kind.product
        or min(products.sizes_of(equation)[1:]) < cost.NARROWEST_MATRIX
    ):
        return None
    along = {classes.along(equation, x): x for x in tilings_of(equation)}
    has_matrix = any(None in (*x.operands, x.result) for name, x in along.items() if name in edges)
    own = (
        name for name, x in along.items() if name in batches and None not in (*x.operands, x.result)
    )
    return next(own, None) if has_matrix else None
