"""Runs a message function over blocks of edges, so that nothing holds all the messages."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.typing import ArrayLike

from jsegment._backends.choice import block_edges
from jsegment._backends.spec import Factor, Op, Scale
from jsegment._backends.xla import narrow
from jsegment._backends.xla_scatter import align, identity, scaled
from jsegment._dtypes import INT32, INT32_MAX, accumulator, is_inexact
from jsegment._frontend.arrays import HostOrDevice, fill_as, values
from jsegment._ops.descriptions import Reduction
from jsegment._primitive import collectives
from jsegment._primitive.core import varying_alike
from jsegment._primitive.edges import Edges, Probe, Terms
from jsegment._primitive.loops import PyTree, over_blocks

Message = Callable[[PyTree, PyTree, PyTree], PyTree]
_SAMPLE = 1009  # Rows that `fn` is first traced on. It is prime, and unlikely to be a width.


class Inputs(NamedTuple):
    sources: PyTree
    targets: PyTree
    edges: PyTree


class Messages(NamedTuple):
    """A message function on a graph. `graph.ids` is -1 for every edge that does not count."""

    fn: Message
    graph: Edges
    inputs: Inputs
    picks: Inputs  # Each edge's row of each input. Padding has those of a real edge.
    results: PyTree  # Their types, for `_SAMPLE` rows.
    width: int  # Of the widest rows inside `fn`.

    @staticmethod
    def of(fn: Message, graph: Edges, inputs: Inputs) -> "Messages":
        ends, graph = (graph.indices, graph.ids), graph.without_table()
        bound = next((x.shape[0] for x in jax.tree.leaves(inputs.targets)), graph.num_segments)
        live = (graph.ids >= 0) & (graph.ids < graph.num_segments) & (graph.ids < bound)
        picks = [*(narrow(jnp.asarray(end)) for end in ends), lax.iota(np.int32, live.shape[0])]
        if live.shape[0] != 0:
            # Zeros could make the gradient of `fn` NaN, and a mask would not remove that.
            picks = [jnp.where(live, rows, rows[jnp.argmax(live)]) for rows in picks]

        sample = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(_SAMPLE, *x.shape[1:])), inputs)
        program, results = jax.make_jaxpr(lambda x: fn(*x), return_shape=True)(sample)
        for result in jax.tree.leaves(results):
            if result.shape[:1] != (_SAMPLE,):
                raise ValueError(
                    f"fn returned shape {result.shape} for {_SAMPLE} edges. Return a row for each "
                    "edge, and pass what differs between edges as `edges`."
                )
        graph = dataclasses.replace(graph, ids=jnp.where(live, graph.ids, -1))
        return Messages(fn, graph, inputs, Inputs(*picks), results, max(_widths(program.jaxpr)))

    def run(self, ids: Array, picks: Inputs, tables: Inputs, looped: bool) -> PyTree:
        """The messages of some edges. `tables` are the inputs, perhaps in wider dtypes."""

        def gather(picks: Array, table: Array, given: Array) -> Array:
            moves = Edges(picks, table.shape[0], implementation=self.graph.implementation)
            function = _gathered if is_inexact(table.dtype) else _gathered.fun
            return function(looped, table, moves, jnp.where(ids >= 0, picks, -1)).astype(
                given.dtype
            )

        parts = zip(picks, tables, self.inputs, strict=True)
        rows = [jax.tree.map(functools.partial(gather, own), *trees) for own, *trees in parts]
        program, results = jax.make_jaxpr(lambda x: self.fn(*x), return_shape=True)(rows)
        # With no real edge to copy, `fn` runs on whatever is there, and must get no gradient.
        used, split = (ids >= 0).any(), _varying(jax.typeof(ids))
        constants = [
            _only_where(used, x) if split <= _varying(jax.typeof(x)) else x for x in program.consts
        ]
        leaves = jax.tree.leaves(rows)
        if split:  # The devices add a shared parameter's gradients before a guard could see them.
            leaves = [_tame_unless(used, x, seed) for seed, x in enumerate(leaves)]
        outputs = jax.core.eval_jaxpr(program.jaxpr, constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(results), map(jnp.asarray, outputs))

    def all(self) -> PyTree:
        return self.run(self.graph.ids, self.picks, self.inputs, looped=False)

    def blocks(self, size: int) -> tuple[Inputs, "Block"]:
        """The tables, and a stack of blocks of at most `size` edges. Padding fills the last."""
        (edges,) = self.graph.ids.shape
        count = -(-edges // size)
        size = -(-edges // count)
        extra = (0, count * size - edges)
        ids = jnp.pad(self.graph.ids, extra, constant_values=-1).reshape(count, size)
        picks = jax.tree.map(lambda x: jnp.pad(x, extra, "edge").reshape(ids.shape), self.picks)
        # The blocks' gradients must be added before they are rounded.
        wide = jax.tree.map(lambda x: x.astype(accumulator(x.dtype)), self.inputs[:2])
        own = Edges(ids, self.graph.num_segments, implementation=self.graph.implementation)
        first = lax.iota(np.int32, count) * size
        return Inputs(wide[0], wide[1], self.inputs.edges), Block(first, own, picks)

    def loop(
        self, size: int, step: Callable[["Block", PyTree], PyTree], stacks: bool = False
    ) -> PyTree:
        """Sums or stacks `step(block, its messages)`."""

        def body(tables: Inputs, block: Block) -> PyTree:
            return step(block, self.run(block.edges.ids, block.picks, tables, looped=True))

        return over_blocks(body, *self.blocks(size), stacks=stacks)


class Block(NamedTuple):
    first: Array  # The number of its first edge.
    edges: Edges
    picks: Inputs


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gathered(looped: bool, table: Array, moves: Edges, live: Array) -> Array:
    """Rows of a table, with a derivative only where `live` has their index and not -1."""
    return moves.map(table.dtype, Terms(segments=table))


@_gathered.defjvp
def _gathered_jvp(looped: bool, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    (table, moves, live), tangent = primals, tangents[0]
    if looped:  # XLA adds the transpose of its own gather straight into the loop's total.
        rows = tangent.at[live].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    else:
        rows = dataclasses.replace(moves, ids=live).map(table.dtype, Terms(segments=tangent))
    return _gathered(looped, *primals), rows


def _varying(result: jax.ShapeDtypeStruct | jax.core.ShapedArray) -> frozenset[str]:
    return getattr(result.manual_axis_type, "varying", frozenset())


def _only_where(live: Array, x: Array) -> Array:
    """`x`, with a gradient only where it is `live`."""
    traced = isinstance(x, jax.core.Tracer) and is_inexact(x.dtype)
    return jnp.where(live, x, lax.stop_gradient(x)) if traced else x


def _tame_unless(used: Array, rows: Array, seed: int) -> Array:
    """Numbers between 0.5 and 1 that all differ, where hardly any function is singular."""
    if not is_inexact(rows.dtype):
        return rows
    tame = np.random.default_rng(seed).uniform(0.5, 1, (1, *rows.shape[1:]))
    return jnp.where(used, rows, tame.astype(rows.dtype))


def _widths(jaxpr: Jaxpr) -> Iterator[int]:
    yield 1
    for variable in (*jaxpr.invars, *(x for equation in jaxpr.eqns for x in equation.outvars)):
        shape = getattr(variable.aval, "shape", ())
        if all(isinstance(size, int) for size in shape) and _SAMPLE in shape:
            yield int(np.prod(shape)) // _SAMPLE
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _widths(inner)


def by_platform(
    function: Callable[[Messages, int | None], PyTree], messages: Messages, size: int | None
) -> PyTree:
    """Calls `function` with the platform's size of block, or with `None` for all the edges."""
    edges, segments = messages.graph.ids.shape[0], messages.graph.num_segments
    lengths = [edges, segments, *(x.shape[0] for x in jax.tree.leaves(messages.inputs))]
    if any(jax.export.is_symbolic_dim(length) or length == 0 for length in lengths):
        return function(messages, None)
    segments = 0 if segments == INT32_MAX else segments  # `edge_map` may have no bound on them.
    sizes = [size or block_edges(name, edges, messages.width, segments) for name in ("cpu", "")]
    on_cpu, elsewhere = (
        functools.partial(function, messages, n if n < edges else None) for n in sizes
    )
    if sizes[0] == sizes[1]:
        return on_cpu()
    return lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def mapped(
    fill: Callable[[np.dtype], HostOrDevice | None], messages: Messages, size: int | None
) -> PyTree:
    ids = messages.graph.ids

    def filled(ids: Array, rows: Array) -> Array:
        return jnp.where(
            align(ids >= 0, rows), rows, lax.stop_gradient(jnp.asarray(fill(rows.dtype)))
        )

    def step(block: Block, rows: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(filled, block.edges.ids), rows)

    if size is None:
        return jax.tree.map(functools.partial(filled, ids), messages.all())
    blocks = messages.loop(size, step, stacks=True)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: ids.shape[0]], blocks)


def reduced(
    reduction: Reduction, fill_value: ArrayLike | None, messages: Messages, size: int | None
) -> PyTree:
    graph = messages.graph
    types, tree = jax.tree.flatten(messages.results)
    for result in types if reduction.ties else ():
        values(np.zeros(1, result.dtype), "messages", real_for=f"op={reduction.op.name!r}")
    dtypes = [reduction.dtype(result.dtype) for result in types]
    given = (fill_as(reduction.fill(fill_value, dtype), dtype) for dtype in dtypes)
    fills = [None if fill is None else lax.stop_gradient(jnp.asarray(fill)) for fill in given]
    if size is None:
        rows = jax.tree.leaves(messages.all())
        return jax.tree.unflatten(
            tree, map(functools.partial(reduction, graph), rows, fills, dtypes)
        )

    if reduction.ties:
        totals = _extremes(reduction.op, messages, size)
    else:
        totals = _sums(messages, size, list(map(accumulator, dtypes)))
        if reduction.scale is not Scale.none:
            totals = [scaled(total, graph.counts(), reduction.scale) for total in totals]
    results = (total.astype(dtype) for total, dtype in zip(totals, dtypes, strict=True))
    return jax.tree.unflatten(tree, map(graph.fill_empty, results, fills))


def _joined(op: Op, graph: Edges, total: Array) -> Array:
    return total if graph.axis_name is None else collectives.join(op, total, graph.axis_name)


def _sums(messages: Messages, size: int, dtypes: list[np.dtype]) -> list[Array]:
    def step(block: Block, rows: PyTree) -> list[Array]:
        pairs = zip(dtypes, jax.tree.leaves(rows), strict=True)
        return [block.edges.reduce(dtype, Terms(x.astype(dtype))) for dtype, x in pairs]

    return [_joined(Op.sum, messages.graph, x) for x in messages.loop(size, step)]


class _Winner(NamedTuple):
    value: Array
    edge: Array  # The first that has it, or -1.


def _winners(op: Op, messages: Messages, size: int) -> list[_Winner]:
    """Each device's own extremes, with no derivative."""
    tables, blocks = messages.blocks(size)

    def start(result: jax.ShapeDtypeStruct) -> _Winner:
        shape, dtype = (messages.graph.num_segments, *result.shape[1:]), accumulator(result.dtype)
        arrays = [jnp.full(shape, identity(op, dtype)), jnp.full(shape, -1, INT32)]
        return _Winner(
            *varying_alike(arrays, _varying(result) | _varying(jax.typeof(blocks.edges.ids)))
        )

    def compete(block: Block, best: _Winner, rows: Array) -> _Winner:
        rows = lax.stop_gradient(rows).astype(best.value.dtype)
        value = block.edges.reduce(rows.dtype, Terms(rows), op)
        edge = block.edges.first(Terms(probe=Probe(Factor.position, rows, value)))
        joined = (jnp.maximum if op is Op.max else jnp.minimum)(best.value, value)
        wins = (edge >= 0) & ((best.edge < 0) | ~_equal(joined, best.value))
        return _Winner(joined, jnp.where(wins, block.first + edge, best.edge))

    def step(bests: list[_Winner], block: Block) -> tuple[list[_Winner], None]:
        rows = messages.run(block.edges.ids, block.picks, lax.stop_gradient(tables), looped=True)
        return list(map(functools.partial(compete, block), bests, jax.tree.leaves(rows))), None

    return lax.scan(step, list(map(start, jax.tree.leaves(messages.results))), blocks)[0]


def _extremes(op: Op, messages: Messages, size: int) -> list[Array]:
    """One pass finds them. Another, which only a derivative needs, averages the rows that tie."""
    own = _winners(op, messages, size)
    extremes = [_joined(op, messages.graph, best.value) for best in own]
    winners = [
        jnp.where(_equal(best.value, x), best.edge, -1)
        for best, x in zip(own, extremes, strict=True)
    ]

    def tied(block: Block, rows: Array, place: int) -> list[Array]:
        edges, rows = block.edges, rows.astype(extremes[place].dtype)
        winner, extreme = (x[place].at[edges.ids].get(mode="clip") for x in (winners, extremes))
        # The winner counts by its place, in case XLA rounds it differently in this pass.
        wins = block.first + lax.broadcasted_iota(np.int32, rows.shape, 0) == winner
        ties = wins | _equal(rows, extreme)
        return [
            edges.reduce(x.dtype, Terms(x)) for x in (jnp.where(ties, rows, 0), ties.astype(INT32))
        ]

    def step(block: Block, rows: PyTree) -> dict[int, list[Array]]:
        leaves = enumerate(jax.tree.leaves(rows))
        return {place: tied(block, x, place) for place, x in leaves if is_inexact(x.dtype)}

    for place, parts in messages.loop(size, step).items():
        total, count = (_joined(Op.sum, messages.graph, x) for x in parts)
        extremes[place] = _moving_like(extremes[place], scaled(total, count, Scale.mean))
    return extremes


def _equal(a: Array, b: Array) -> Array:
    return (a == b) | (jnp.isnan(a) & jnp.isnan(b))


@jax.custom_jvp
def _moving_like(value: Array, other: Array) -> Array:
    return value


_moving_like.defjvp(lambda primals, tangents: (_moving_like(*primals), tangents[1]))
