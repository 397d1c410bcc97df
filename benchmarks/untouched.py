"""Models that know nothing of jsegment: a gradient step as it is, and through `accelerate`."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax import Array

from benchmarks import inputs, published
from benchmarks.timing import BASELINE, OURS, Case, Job
from jsegment import accelerate

HEADS = 4
Parameters = dict[str, Array]
Layer = Callable[[Parameters, jraph.GraphsTuple], Array]


def convolution(p: Parameters, graph: jraph.GraphsTuple) -> Array:
    return jraph.GraphConvolution(lambda x: x @ p["value"])(graph).nodes


def weighted(p: Parameters, graph: jraph.GraphsTuple) -> Array:
    x = graph.nodes @ p["value"]
    return jnp.zeros_like(x).at[graph.receivers].add(x[graph.senders] * graph.edges[:, None])


def _heads(x: Array) -> Array:
    return x.reshape(len(x), HEADS, -1)


def gat(p: Parameters, graph: jraph.GraphsTuple) -> Array:
    def logits(sent: Array, received: Array, edges: Array) -> Array:
        return jax.nn.leaky_relu(jnp.concatenate([sent, received], -1) @ p["score"])

    return jraph.GAT(lambda x: _heads(x @ p["value"]), logits)(graph).nodes


def attention(p: Parameters, graph: jraph.GraphsTuple) -> Array:
    x, senders, receivers = graph.nodes, graph.senders, graph.receivers
    query, key, value = (_heads(x @ p[name]) for name in ("query", "key", "value"))
    scores = (query[receivers] * key[senders]).sum(-1) / key.shape[-1] ** 0.5
    shares = jraph.segment_softmax(scores, receivers, len(x))
    total = jax.ops.segment_sum(shares[..., None] * value[senders], receivers, len(x))
    return total.reshape(x.shape)


def network(p: Parameters, graph: jraph.GraphsTuple) -> Array:
    def edges(_: Array, sent: Array, received: Array, __: None) -> Array:
        return jnp.tanh(jnp.concatenate([sent, received], 1) @ p["pair"])

    def nodes(x: Array, sent: Array, received: Array, _: None) -> Array:
        return jnp.concatenate([x, (sent + received) / 100], 1) @ p["pair"]

    return jraph.GraphNetwork(edges, nodes)(graph).nodes


def equivariant(p: Parameters, graph: jraph.GraphsTuple) -> Array:
    e3nn, (nodes, width) = import_module("e3nn_jax"), graph.nodes.shape
    x = e3nn.IrrepsArray(f"{width // 4}x0e + {width // 4}x1o", graph.nodes @ p["value"])
    messages = e3nn.gate(x[graph.senders]) * graph.edges[:, None]
    total = e3nn.scatter_sum(messages, dst=graph.receivers, output_size=nodes).array
    return jnp.pad(total, ((0, 0), (0, width - total.shape[1])))


LAYERS: dict[str, Layer] = {
    "jraph.GraphConvolution": convolution,
    "weighted GCN": weighted,
    "jraph.GAT": gat,
    "dot-product attention": attention,
    "jraph.GraphNetwork": network,
    "e3nn_jax.scatter_sum": equivariant,
}
PUBLISHED: dict[str, Callable[[], published.Model]] = {
    "GATv2, 500k edges × 64": functools.partial(published.gatv2, 12_000, 500_000),
    "edge MLP, 500k edges × 64": functools.partial(published.edge_mlp, 12_000, 500_000),
    "particle simulator, 44k edges × 128": functools.partial(published.simulator, 2_500, 44_000),
    "potential, 216 atoms, forces": functools.partial(published.potential, 6),
    "potential, 216 atoms, training": functools.partial(published.potential, 6, training=True),
    "GATv2, 1k edges × 64": functools.partial(published.gatv2, 100, 1000),
    "edge MLP, 1k edges × 64": functools.partial(published.edge_mlp, 100, 1000),
    "particle simulator, 1k edges × 128": functools.partial(published.simulator, 100, 1000),
}


def loss_of(layer: Layer) -> Callable[..., Array]:
    def loss(parameters: list[Parameters], graph: jraph.GraphsTuple) -> Array:
        for p in parameters:
            graph = graph._replace(nodes=jnp.tanh(layer(p, graph) / 8))
        return (graph.nodes**2).mean()

    return loss


def arguments(graph: inputs.Graph, width: int, depth: int) -> tuple[Any, jraph.GraphsTuple]:
    nodes, senders, receivers = graph
    shapes = dict.fromkeys(("query", "key", "value"), (width, width))
    shapes |= {"pair": (2 * width, width), "score": (2 * width // HEADS, 1)}
    seeds = iter(range(10, 100))
    parameters = [
        {name: inputs.values(*shape, seed=next(seeds)) / 8 for name, shape in shapes.items()}
        for _ in range(depth)
    ]
    x, edges = inputs.values(nodes, width), inputs.values(len(senders), seed=1)
    sizes = np.int32([[nodes], [len(senders)]])
    return parameters, jraph.GraphsTuple(x, edges, receivers, senders, None, *sizes)


def steps(
    loss: Callable[..., Array], outside: bool, limit: int | None = None
) -> dict[str, Callable[..., Any]]:
    wrap = functools.partial(accelerate, max_edge_bytes=limit)
    ours = wrap(jax.grad(loss)) if outside else jax.grad(wrap(loss))
    return {OURS: ours, BASELINE: jax.grad(loss)}


def order(outside: bool) -> str:
    return "accelerate(grad)" if outside else "grad(accelerate)"


def job(model: published.Model, outside: bool, tolerance: float = 1e-2) -> Job:
    return compiled(steps(model.loss, outside), model.arguments, tolerance)


def compiled(forms: dict[str, Callable[..., Any]], arguments: Any, tolerance: float) -> Job:
    given = jax.device_put(arguments)
    programs, seconds = {}, {}
    for key, form in forms.items():
        jax.clear_caches()  # So that no form is spared the tracing of the model.
        start = time.perf_counter()
        programs[key] = jax.jit(form).lower(*given).compile()
        seconds[key] = time.perf_counter() - start
    return Job(
        {key: functools.partial(program, *given) for key, program in programs.items()},
        tolerance=tolerance,
        held={key: x.memory_analysis().temp_size_in_bytes for key, x in programs.items()},
        compiling=seconds,
    )


def published_case(name: str, outside: bool) -> Case:
    return Case(f"{name}, {order(outside)}", lambda: job(PUBLISHED[name](), outside))


def case(name: str, outside: bool, depth: int = 1) -> Case:
    def build() -> Job:
        given = arguments(inputs.tolokers(), 64, depth)
        return job(published.Model(loss_of(LAYERS[name]), given), outside)

    return Case(f"{name}{' × 2' * (depth == 2)}, tolokers × 64, {order(outside)}", build)


def main_cases() -> Iterator[Case]:
    yield case("jraph.GraphConvolution", False, 2)
    yield case("jraph.GAT", False)


def other_cases() -> Iterator[Case]:
    yield case("jraph.GraphConvolution", True, 2)
    yield case("jraph.GAT", True)
    for name in list(LAYERS)[1:]:
        if name != "jraph.GAT":
            yield from (
                case(name, outside, 1 + (name == "weighted GCN")) for outside in (False, True)
            )
    yield from (published_case(*x) for x in itertools.product(PUBLISHED, (True, False)))
