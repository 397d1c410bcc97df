"""Whole training steps of two graph networks, which differ between libraries only in the graph ops.

Each has two layers, a squared error, and a step of plain gradient descent.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jsegment
from benchmarks import inputs, pytorch
from benchmarks.family import Obvious
from benchmarks.inputs import K, M
from benchmarks.timing import BASELINE, OURS, Case, Job, jitted

NODES, EDGES, WIDTH, HEADS, RATE = 50 * K, M, 64, 4, 1e-3
Layer = Callable[..., Array]


def gcn_ours(layer: Any, x: Array, senders: Any, receivers: Any, norm: Array) -> Array:
    return jsegment.gather_reduce(x @ layer["dense"], senders, receivers, NODES, weights=norm)


def gcn_baseline(layer: Any, x: Array, senders: Array, receivers: Array, norm: Array) -> Array:
    return Obvious(receivers, NODES, True).sum((x @ layer["dense"])[senders] * norm[:, None])


def _heads(layer: Any, x: Array) -> tuple[Array, Array, Array]:
    """Each node's message, and its scores as a sender and as a receiver."""
    messages = (x @ layer["dense"]).reshape(NODES, HEADS, -1)
    return messages, *(jnp.einsum("nhd,hd->nh", messages, layer[end]) for end in ("out", "in"))


def gat_ours(layer: Any, x: Array, senders: Any, receivers: Any, norm: Array) -> Array:
    messages, leaving, arriving = _heads(layer, x)
    scores = jsegment.segment_gather(leaving, senders)
    scores += jsegment.segment_gather(arriving, receivers)
    shares = jsegment.segment_softmax(jax.nn.leaky_relu(scores, 0.2), receivers, NODES)
    inbox = jsegment.gather_reduce(messages, senders, receivers, NODES, weights=shares)
    return inbox.reshape(x.shape)


def gat_baseline(layer: Any, x: Array, senders: Array, receivers: Array, norm: Array) -> Array:
    messages, leaving, arriving = _heads(layer, x)
    inbox = Obvious(receivers, NODES, True)
    shares = inbox.softmax(jax.nn.leaky_relu(leaving[senders] + arriving[receivers], 0.2))
    return inbox.sum(messages[senders] * shares[..., None]).reshape(x.shape)


def training_step(layer: Layer) -> Callable[..., Any]:
    """The step gives the change in each parameter."""

    def loss(parameters: Any, x: Array, *graph: Any) -> Array:
        hidden = jax.nn.relu(layer(parameters[0], x, *graph))
        return jnp.square(layer(parameters[1], hidden, *graph) - x).mean()

    def step(parameters: Any, *data: Any) -> Any:
        return jax.tree.map(lambda g: -RATE * g, jax.grad(loss)(parameters, *data))

    return step


def case(title: str, ours: Layer, baseline: Layer, attention: bool) -> Case:
    def build() -> Job:
        receivers = inputs.ids(EDGES, NODES, ordered=True, sizes="power-law")
        senders = inputs.ids(EDGES, NODES, ordered=False, sizes="power-law", seed=3)
        degrees = [np.bincount(end)[end] for end in (senders, receivers)]
        norm = np.float32(1 / np.sqrt(degrees[0] * degrees[1]))
        shapes = {"dense": (WIDTH, WIDTH)}
        if attention:
            shapes |= dict.fromkeys(("in", "out"), (HEADS, WIDTH // HEADS))
        seeds = iter(range(10, 20))
        parameters = [
            {name: inputs.values(*shape, seed=next(seeds)) / 8 for name, shape in shapes.items()}
            for _ in range(2)
        ]
        x = inputs.values(NODES, WIDTH)
        graph = [jsegment.Segments.from_ids(end, NODES) for end in (senders, receivers)]
        runs = {
            OURS: jitted(training_step(ours), parameters, x, *graph, norm),
            BASELINE: jitted(training_step(baseline), parameters, x, senders, receivers, norm),
        }
        runs |= pytorch.geometric(parameters, RATE, x, senders, receivers, norm)
        return Job(runs, tolerance=1e-2)

    return Case(f"{title}, training step, {inputs.size(EDGES, NODES, WIDTH)}", build)


def cases() -> Iterator[Case]:
    yield case("two-layer GCN", gcn_ours, gcn_baseline, False)
    yield case(f"two-layer GAT with {HEADS} heads", gat_ours, gat_baseline, True)
