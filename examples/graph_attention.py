"""Graph attention learns to find each node's highest-ranked neighbour, on synthetic graphs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jsegment
from jsegment import Segments

COLOURS, HEADS, WIDTH, MAX_DEGREE = 4, 4, 8, 8
Parameters = dict[str, Array]


class Graph(NamedTuple):
    nodes: Array
    senders: Segments
    receivers: Segments


def prepare(nodes: np.ndarray, senders: np.ndarray, receivers: np.ndarray, edges: int) -> Graph:
    """Pads a graph to `edges` edges, and sorts them once for each direction."""

    def segments(ids: np.ndarray) -> Segments:
        return Segments.from_ids(np.pad(ids, (0, edges - len(ids)), constant_values=-1), len(nodes))

    return Graph(jnp.asarray(nodes), segments(senders), segments(receivers))


def attend(parameters: Parameters, graph: Graph) -> Array:
    values = jnp.einsum("nf,fhd->nhd", graph.nodes, parameters["values"])
    # Scores are taken on the nodes, so only one number for each head is copied to the edges.
    scores = jsegment.segment_gather(graph.nodes @ parameters["sender"], graph.senders)
    scores += jsegment.segment_gather(graph.nodes @ parameters["receiver"], graph.receivers)
    attention = jsegment.segment_softmax(jax.nn.leaky_relu(scores, 0.2), graph.receivers)
    return jsegment.gather_reduce(values, graph.senders, graph.receivers, weights=attention)


def logits(parameters: Parameters, graph: Graph) -> Array:
    return jnp.einsum("nhd,hdc->nc", jax.nn.elu(attend(parameters, graph)), parameters["readout"])


def initial(rng: np.random.Generator) -> Parameters:
    shapes = {
        "values": (COLOURS + 1, HEADS, WIDTH),
        "sender": (COLOURS + 1, HEADS),
        "receiver": (COLOURS + 1, HEADS),
        "readout": (HEADS, WIDTH, COLOURS),
    }
    return {name: jnp.asarray(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}


def synthetic(rng: np.random.Generator, size: int) -> tuple[Graph, np.ndarray]:
    """Nodes have a colour and a rank. A node's label is the colour of its top neighbour."""
    colours, ranks = rng.integers(COLOURS, size=size), rng.normal(0, 3, size)
    heard = [rng.integers(size, size=rng.integers(1, MAX_DEGREE + 1)) for _ in range(size)]
    labels = np.array([colours[each[ranks[each].argmax()]] for each in heard])
    receivers = np.repeat(np.arange(size), [len(each) for each in heard])
    nodes = np.column_stack([np.eye(COLOURS)[colours], ranks])
    return prepare(nodes, np.concatenate(heard), receivers, size * MAX_DEGREE), labels


def main(nodes: int = 2000, steps: int = 200, seed: int = 0) -> tuple[float, float]:
    rng, optimizer = np.random.default_rng(seed), optax.adam(0.05)

    def loss(parameters: Parameters, graph: Graph, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            logits(parameters, graph), labels
        ).mean()

    @jax.jit
    def step(parameters: Parameters, state: Any, graph: Graph, labels: Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(parameters, graph, labels), state)
        return optax.apply_updates(parameters, updates), state

    parameters, training = initial(rng), synthetic(rng, nodes)
    state = optimizer.init(parameters)
    for _ in range(steps):
        parameters, state = step(parameters, state, *training)

    graph, labels = synthetic(rng, nodes)
    votes = jsegment.gather_reduce(graph.nodes[:, :COLOURS], graph.senders, graph.receivers)
    accuracy, by_vote = (
        float(np.mean(np.asarray(each).argmax(1) == labels))
        for each in (jax.jit(logits)(parameters, graph), votes)
    )
    print(f"Accuracy on a new graph: {accuracy:.1%}. The neighbours' majority vote: {by_vote:.1%}.")
    return accuracy, by_vote


if __name__ == "__main__":
    main()
