"""Common graph layers, each in a few lines. `p` holds a layer's matrices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jsegment

Parameters = dict[str, Array]


class Graph(NamedTuple):
    senders: Array  # Or a Segments. A padding edge has -1 at both ends.
    receivers: Array


def gcn(p: Parameters, x: Array, graph: Graph) -> Array:
    scale = (jsegment.segment_count(graph.receivers, len(x))[:, None] + 1) ** -0.5
    x = scale * (x @ p["w"])
    return scale * (x + jsegment.gather_reduce(x, *graph, len(x)))


def sage(p: Parameters, x: Array, graph: Graph) -> Array:
    return x @ p["u"] + jsegment.gather_reduce(x, *graph, len(x), op="mean") @ p["w"]


def gin(p: Parameters, x: Array, graph: Graph) -> Array:
    return jax.nn.relu((x + jsegment.gather_reduce(x, *graph, len(x))) @ p["u"]) @ p["w"]


def heads(x: Array, matrix: Array) -> Array:
    """`[nodes, D]` and `[D, heads, C]` give `[nodes, heads, C]`."""
    return jnp.tensordot(x, matrix, 1)


def gat(p: Parameters, x: Array, graph: Graph) -> Array:
    values = heads(x, p["value"])
    scores = jsegment.segment_gather((values * p["a"]).sum(-1), graph.senders)
    scores += jsegment.segment_gather((values * p["b"]).sum(-1), graph.receivers)
    shares = jsegment.segment_softmax(jax.nn.leaky_relu(scores, 0.2), graph.receivers, len(x))
    return jsegment.gather_reduce(values, *graph, len(x), weights=shares)


def gatv2(p: Parameters, x: Array, graph: Graph) -> Array:
    def score(source: Array, target: Array, _: None) -> Array:
        return (jax.nn.leaky_relu(source + target, 0.2) * p["a"]).sum(-1)

    values = heads(x, p["value"])
    scores = jsegment.edge_map(score, *graph, sources=values, targets=heads(x, p["query"]))
    shares = jsegment.segment_softmax(scores, graph.receivers, len(x))
    return jsegment.gather_reduce(values, *graph, len(x), weights=shares)


def transformer(p: Parameters, x: Array, graph: Graph) -> Array:
    query, key, value = (heads(x, p[name]) for name in ("query", "key", "value"))
    return jsegment.segment_attention(query, key, value, *graph)


def pna(p: Parameters, x: Array, graph: Graph) -> Array:
    ops = ("mean", "max", "min", "std")
    heard = [jsegment.gather_reduce(x, *graph, len(x), op=op) for op in ops]
    return jnp.concatenate(heard, 1) @ p["mix"]


def rgcn(p: Parameters, x: Array, graph: Graph, relations: Array) -> Array:
    messages = jsegment.segment_gather(x, graph.senders)
    messages = jsegment.segment_matmul(messages, p["relations"], relations)
    return x @ p["u"] + jsegment.unsorted_segment_mean(messages, graph.receivers, len(x))


def edge_mlp(p: Parameters, x: Array, graph: Graph) -> Array:
    def message(source: Array, target: Array, _: None) -> Array:
        return jax.nn.relu(jnp.concatenate([source, target], 1) @ p["pair"]) @ p["w"]

    return jsegment.edge_reduce(message, *graph, sources=x, targets=x)
