"""A message function on a graph, as a program over all the edges that a call then cuts up."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jsegment._backends.choice import Platform
from jsegment._backends.spec import Op, Scale
from jsegment._backends.xla import narrow
from jsegment._backends.xla_scatter import align, scaled
from jsegment._dtypes import accumulator, is_inexact
from jsegment._frontend.arrays import fill_as, values
from jsegment._ops.descriptions import Reduction
from jsegment._primitive import collectives, winners
from jsegment._primitive.edges import Edges, Terms
from jsegment._programs import cost
from jsegment._programs.api import frameworks
from jsegment._programs.api.tracing import trace
from jsegment._programs.cost import Limits
from jsegment._programs.ir import atoms, jaxprs
from jsegment._programs.staging import stages

PyTree = Any  # JAX has no type for one.
Message = Callable[[PyTree, PyTree, PyTree], PyTree]
# Gives a result from the graph, from one leaf of the messages, and from whether blocks may be used.
Ending = Callable[[Edges, Array, bool], Array]


class Inputs(NamedTuple):
    sources: PyTree
    targets: PyTree
    edges: PyTree


def run(ending: Ending, fn: Message, graph: Edges, inputs: Inputs, limits: Limits) -> PyTree:
    graph, picks = _picked(graph, inputs)

    def messages(rows: Inputs) -> PyTree:
        results = jax.tree.map(jnp.asarray, fn(*rows))
        for result in jax.tree.leaves(results):
            if result.shape[:1] != graph.ids.shape:
                raise ValueError(
                    f"fn returned shape {result.shape} for {graph.ids.shape[0]} edges. Return a "
                    "row for each edge."
                )
        return results

    if not frameworks.only_initialises():
        try:
            with trace(messages, (jax.eval_shape(_gathered, inputs, picks),), {}) as traced:
                whole = functools.partial(_outputs, traced.program, graph, inputs, picks)
                finish = functools.partial(_ended, ending, graph, traced.results)
                return traced.finish(_by_platform(whole, finish, traced.program, limits))
        except Exception as error:
            if not frameworks.changed_a_closure(error):
                raise
    # A trace would lose what `fn` does to its framework's state.
    return jax.tree.map(lambda x: ending(graph, x, False), messages(_gathered(inputs, picks)))


def _picked(graph: Edges, inputs: Inputs) -> tuple[Edges, Inputs]:
    """The graph, with id -1 where an edge does not count, and each edge's row of each input."""
    ends, graph = (graph.indices, graph.ids), graph.without_table()
    bound = next((x.shape[0] for x in jax.tree.leaves(inputs.targets)), graph.num_segments)
    live = (graph.ids >= 0) & (graph.ids < graph.num_segments) & (graph.ids < bound)
    picks = [*(narrow(jnp.asarray(end)) for end in ends), lax.iota(np.int32, live.shape[0])]
    if live.shape[0] != 0:
        # Padding has the rows of a real edge. Zeros could make the gradient of `fn` NaN.
        picks = [jnp.where(live, rows, rows[jnp.argmax(live)]) for rows in picks]
    return dataclasses.replace(graph, ids=jnp.where(live, graph.ids, -1)), Inputs(*picks)


def _gathered(inputs: Inputs, picks: Inputs) -> Inputs:
    def gather(picks: Array, table: Array) -> Array:
        if table.shape[0] == 0:
            return jnp.zeros_like(table, shape=(*picks.shape, *table.shape[1:]))
        wide = table.astype(accumulator(table.dtype))  # Its gradient is rounded once.
        return wide.at[picks].get(mode="clip", wrap_negative_indices=False).astype(table.dtype)

    return Inputs(
        *(
            jax.tree.map(functools.partial(gather, own), x)
            for own, x in zip(picks, inputs, strict=True)
        )
    )


def _outputs(program: ClosedJaxpr, graph: Edges, inputs: Inputs, picks: Inputs) -> list[Array]:
    """With no real edge to copy, `fn` runs on whatever is there, and must get no gradient."""
    used, split = (graph.ids >= 0).any(), _varying(graph.ids)

    def guarded(x: Array) -> Array:
        traced = isinstance(x, jax.core.Tracer) and is_inexact(x.dtype) and split <= _varying(x)
        return jnp.where(used, x, lax.stop_gradient(x)) if traced else x

    rows = jax.tree.leaves(_gathered(jax.tree.map(guarded, inputs), picks))
    if split:  # The devices add a shared parameter's gradients before a guard could see them.
        rows = [_tame_unless(used, x, seed) for seed, x in enumerate(rows)]
    return jax.core.eval_jaxpr(program.jaxpr, list(map(guarded, program.consts)), *rows)


def _varying(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def _tame_unless(used: Array, rows: Array, seed: int) -> Array:
    """Numbers between 0.5 and 1 that all differ, where hardly any function is singular."""
    if not is_inexact(rows.dtype):
        return rows
    tame = np.random.default_rng(seed).uniform(0.5, 1, (1, *rows.shape[1:]))
    return jnp.where(used, rows, tame.astype(rows.dtype))


def _ended(
    ending: Ending, graph: Edges, results: int, outputs: list[Array], blocks: bool
) -> list[Array]:
    return [*(ending(graph, jnp.asarray(x), blocks) for x in outputs[:results]), *outputs[results:]]


def _by_platform(
    outputs: Callable[[], list[Array]],
    finish: Callable[[list[Array], bool], list[Array]],
    program: ClosedJaxpr,
    limits: Limits,
) -> Sequence[Array]:
    made = (x for equation in jaxprs.walk(program.eqns) for x in equation.outvars)
    arrays = (x for x in (*program.jaxpr.invars, *made) if atoms.is_static([x]))
    widest = max(map(atoms.size_of, arrays), default=0)
    on_cpu, elsewhere = (
        cost.is_large(widest, cost.machine_for(limits, Platform(x))) for x in ("cpu", "cuda")
    )

    def way(blocks: bool) -> list[Array]:
        return stages.run(jaxprs.traced(lambda: finish(outputs(), blocks), []), limits)

    if on_cpu == elsewhere:
        return way(on_cpu)
    return lax.platform_dependent(cpu=lambda: way(on_cpu), default=lambda: way(elsewhere))


def mapped(fill_value: ArrayLike | None, graph: Edges, rows: Array, blocks: bool) -> Array:
    fill = jnp.asarray(fill_as(0 if fill_value is None else fill_value, rows.dtype))
    return jnp.where(align(graph.ids >= 0, rows), rows, lax.stop_gradient(fill))


def reduced(
    reduction: Reduction, fill_value: ArrayLike | None, graph: Edges, rows: Array, blocks: bool
) -> Array:
    if reduction.ties:
        values(np.zeros(1, rows.dtype), "messages", real_for=f"op={reduction.op.name!r}")
    dtype = reduction.dtype(rows.dtype)
    given = fill_as(reduction.fill(fill_value, dtype), dtype)
    fill = None if given is None else lax.stop_gradient(jnp.asarray(given))
    if not blocks or 0 in (*rows.shape, graph.num_segments):
        return reduction(graph, rows, fill, dtype)
    rows = rows.astype(accumulator(dtype))
    if reduction.ties:
        total = _extremes(reduction.op, graph, rows)
    else:
        total = graph.reduce(rows.dtype, Terms(rows))
    if reduction.scale is not Scale.none:
        total = scaled(total, graph.counts(), reduction.scale)
    return graph.fill_empty(total.astype(dtype), fill)


def _extremes(op: Op, graph: Edges, rows: Array) -> Array:
    """One pass finds them. Another, which only a derivative needs, averages the rows that tie."""
    own, edge = winners.find(op, graph, rows)
    best = own if graph.axis_name is None else collectives.join(op, own, graph.axis_name)
    if not is_inexact(rows.dtype):
        return best
    winner, extreme = (
        x.at[graph.ids].get(mode="clip", wrap_negative_indices=False)
        for x in (jnp.where(winners.equal(own, best), edge, -1), best)
    )
    # The winner counts by its place, in case XLA rounds it differently in this pass.
    wins = align(lax.iota(np.int32, rows.shape[0]), rows) == winner
    ties = wins | (rows >= extreme if op is Op.max else rows <= extreme) | jnp.isnan(rows)
    total, count = (
        graph.reduce(x.dtype, Terms(x)) for x in (jnp.where(ties, rows, 0), ties.astype(rows.dtype))
    )
    return _moving_like(best, scaled(total, count, Scale.mean))


@jax.custom_jvp
def _moving_like(value: Array, other: Array) -> Array:
    return value


_moving_like.defjvp(lambda primals, tangents: (_moving_like(*primals), tangents[1]))
