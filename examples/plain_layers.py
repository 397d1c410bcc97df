"""The layers of `layers.py` as they are written with `jax.ops`, to compare with.

Receivers must be in order, and there must be no padding.
"""

import jax
import jax.numpy as jnp
from jax import Array

from examples.layers import Graph, Parameters, heads


def total(rows: Array, graph: Graph, nodes: int) -> Array:
    return jax.ops.segment_sum(rows, graph.receivers, nodes, indices_are_sorted=True)


def largest(rows: Array, graph: Graph, nodes: int) -> Array:
    return jax.ops.segment_max(rows, graph.receivers, nodes, indices_are_sorted=True)


def _attend(scores: Array, values: Array, graph: Graph) -> Array:
    nodes = len(values)
    terms = jnp.exp(scores - largest(jax.lax.stop_gradient(scores), graph, nodes)[graph.receivers])
    shares = terms / total(terms, graph, nodes)[graph.receivers]
    return total(shares[..., None] * values[graph.senders], graph, nodes)


def transformer(p: Parameters, x: Array, graph: Graph) -> Array:
    query, key, value = (heads(x, p[name]) for name in ("query", "key", "value"))
    scores = (key[graph.senders] * query[graph.receivers]).sum(-1) / key.shape[-1] ** 0.5
    return _attend(scores, value, graph)


def gatv2(p: Parameters, x: Array, graph: Graph) -> Array:
    values = heads(x, p["value"])
    pairs = values[graph.senders] + heads(x, p["query"])[graph.receivers]
    return _attend((jax.nn.leaky_relu(pairs, 0.2) * p["a"]).sum(-1), values, graph)


def pna(p: Parameters, x: Array, graph: Graph) -> Array:
    rows, nodes = x[graph.senders], len(x)
    counts = total(jnp.ones((len(rows), 1)), graph, nodes)
    mean = total(rows, graph, nodes) / jnp.maximum(counts, 1)
    var = total((rows - mean[graph.receivers]) ** 2, graph, nodes) / jnp.maximum(counts, 1)
    std = jnp.where(var > 1e-12, jnp.sqrt(jnp.maximum(var, 1e-12)), 0)
    heard = [mean, largest(rows, graph, nodes), -largest(-rows, graph, nodes), std]
    return jnp.where(counts > 0, jnp.concatenate(heard, 1), 0) @ p["mix"]


def edge_mlp(p: Parameters, x: Array, graph: Graph) -> Array:
    pairs = jnp.concatenate([x[graph.senders], x[graph.receivers]], 1)
    return total(jax.nn.relu(pairs @ p["pair"]) @ p["w"], graph, len(x))
