"""The fused gather, beside a gather and then a scatter."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import sparse

import jsegment
from benchmarks import inputs, pytorch
from benchmarks.inputs import Graph, K, M
from benchmarks.reductions import both, with_gradient
from benchmarks.timing import BASELINE, OURS, Case, Job, Run, jitted

GRAPHS: dict[str, Callable[[], Graph]] = {
    "tolokers": inputs.tolokers,
    "1M → 50k": functools.partial(inputs.random_graph, M, 50 * K),
    "1M → 50k power-law": functools.partial(inputs.random_graph, M, 50 * K, "power-law"),
    "66k → 22k": functools.partial(inputs.random_graph, 66 * K, 22 * K),
    "2M → 170k": functools.partial(inputs.random_graph, 2 * M, 170 * K),
}
SWEPT = list(GRAPHS)[:2]
WIDTHS = [1, 2, 3, 5, 8, 12, 16, 17, 20, 24, 28, 32, 33, 40, 48, 64, 65, 72, 100, 128, 129, 200]
WIDTHS += [256, 384, 512]
WIDEST_PLAIN = 72  # Past this, jax.ops holds gigabytes, and is far from being the best peer.


def _sparse_product(graph: Graph, table: np.ndarray, weights: np.ndarray | None) -> Run:
    pointers = np.searchsorted(graph.receivers, np.arange(graph.nodes + 1)).astype(np.int32)
    entries = np.ones(len(graph.senders), table.dtype) if weights is None else weights.ravel()
    matrix = sparse.BCSR((entries, graph.senders, pointers), shape=(graph.nodes, graph.nodes))
    return jitted(lambda a, x: a @ x, matrix, table.reshape(graph.nodes, -1))


def case(
    name: str,
    width: int,
    *,
    op: str = "sum",
    ordered: bool = True,
    by_sender: bool = False,
    heads: int = 0,
    gradient: bool = False,
    prepared: bool = False,
    dtype: Any = np.float32,
) -> Case:
    """With `heads`, each edge has so many weights. `prepared` gives us a `Segments` twice.

    Edges whose ids are not `ordered` are shuffled, or else sorted `by_sender`.
    """

    def build() -> Job:
        graph = GRAPHS[name]() if ordered or by_sender else GRAPHS[name]().shuffled()
        if by_sender:
            graph = graph._replace(senders=graph.receivers, receivers=graph.senders)
        nodes, *ends = graph
        scatter = both(op, nodes, ordered)[BASELINE]

        def ours(operands: Any, indices: Any, ids: Any) -> Array:
            table, weights = operands
            return jsegment.gather_reduce(table, indices, ids, nodes, op=op, weights=weights)

        def baseline(operands: Any, indices: Array, ids: Array) -> Array:
            table, weights = operands
            return scatter(table[indices] * weights[..., None] if heads else table[indices], ids)

        per_edge = (heads,) * (heads > 1)
        table = inputs.values(nodes, *per_edge, width // max(heads, 1), dtype=dtype)
        weights = inputs.values(len(ends[0]), *per_edge, dtype=dtype, seed=2) if heads else None
        given = [jsegment.Segments.from_ids(x, nodes) if prepared else x for x in ends]
        transform = with_gradient if gradient else lambda function: function
        runs = {OURS: jitted(transform(ours), (table, weights), *given)}
        if width <= WIDEST_PLAIN or gradient:
            runs[BASELINE] = jitted(transform(baseline), (table, weights), *ends)
        if ordered and op == "sum" and heads <= 1 and not gradient:
            runs |= pytorch.bags(table, *ends, nodes, weights)
            if dtype == np.float32:
                runs["BCSR @ x"] = _sparse_product(graph, table, weights)
        return Job(runs, tolerance=0.1 if dtype == jnp.bfloat16 else 1e-3)

    kind = "" if dtype == np.float32 else f"{np.dtype(dtype).name} "
    details = [
        f"{'sorted' if ordered else 'unsorted'} {kind}gather and {op}",
        f"{name} × {width}",
        heads and ("weighted" if heads == 1 else f"{heads} weighted heads"),
        gradient and "value and gradient",
        by_sender and "sorted by sender",
        prepared and "Segments",
    ]
    return Case(", ".join(filter(None, details)), build)


def main_cases() -> Iterator[Case]:
    yield case("tolokers", 72, heads=1, gradient=True)
    yield case("1M → 50k", 64)
    yield case("1M → 50k", 64, ordered=False)
    yield case("1M → 50k", 64, gradient=True)


def sweep(name: str) -> Iterator[Case]:
    return (case(name, width, heads=1) for width in WIDTHS)


def other_cases() -> Iterator[Case]:
    for width in (2, 3, 5):
        yield case("tolokers", width)
    for name in ("66k → 22k", "2M → 170k"):  # Few edges for each node.
        for width in (1, 8, 32, 128):
            yield case(name, width, heads=1)
    for name, width, heads in (
        ("tolokers", 16, 1),
        ("tolokers", 24, 0),
        ("tolokers", 72, 1),
        ("tolokers", 72, 0),
        ("tolokers", 128, 1),
        ("tolokers", 128, 0),
        ("1M → 50k", 64, 1),
        ("1M → 50k", 64, 0),
    ):
        trained = functools.partial(case, name, width, heads=heads, gradient=True)
        if (width, heads) not in ((72, 1), (64, 0)):  # These are main cases.
            yield trained()
        yield trained(ordered=False)
        yield trained(ordered=False, prepared=True)
    for name, width, heads in (("tolokers", 72, 1), ("1M → 50k", 64, 4)):
        yield case(name, width, heads=heads, gradient=True, ordered=False, by_sender=True)
    for width in (16, 32):  # Totals beyond the cache.
        yield case("2M → 170k", width, heads=1, ordered=False)
    graph = functools.partial(case, "1M → 50k", 64)
    yield case("1M → 50k power-law", 64, gradient=True)
    yield case("1M → 50k power-law", 256, heads=1)
    yield case("tolokers", 8, heads=2, gradient=True)
    yield graph(heads=4, gradient=True)
    yield graph(heads=8, gradient=True)
    yield graph(op="mean")
    yield graph(op="max")
    yield graph(op="max", gradient=True)
    yield graph(dtype=jnp.bfloat16)
    yield graph(dtype=jnp.bfloat16, heads=8, gradient=True)
    yield case("1M → 50k", 5, heads=1, dtype=jnp.bfloat16)
    for width in (1, 3, 7):
        yield case("1M → 50k", width, ordered=False, heads=1, gradient=True)
