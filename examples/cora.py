"""The two-layer GCN of Kipf and Welling (2017), with their settings for the Cora citation graph."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jsegment
from jsegment import Segments

HIDDEN, DROPOUT, L2, EPOCHS, WINDOW = 16, 0.5, 5e-4, 200, 10
OPTIMIZER = optax.adam(0.01)
Weights = tuple[Array, Array]


class Sparse(NamedTuple):
    """A matrix, as the row, the column and the value of each entry that is not 0."""

    rows: Segments
    columns: Segments
    values: Array

    def times(self, dense: Array) -> Array:
        return jsegment.gather_reduce(dense, self.columns, self.rows, weights=self.values)


class Graph(NamedTuple):
    features: Sparse
    adjacency: Sparse
    labels: Array


def prepare(data: dict[str, np.ndarray]) -> Graph:
    """Scales each node's features to a sum of 1, and gives the adjacency as D^-½ (A + I) D^-½."""
    features = data["features"].astype(np.float32)
    nodes, words = features.shape
    node, word = np.nonzero(features)
    shares = jnp.asarray(features[node, word] / features.sum(1)[node])

    senders, receivers = (
        Segments.from_ids(np.concatenate([data[end], np.arange(nodes)]), nodes)
        for end in ("senders", "receivers")
    )
    scale = receivers.counts**-0.5
    return Graph(
        Sparse(Segments.from_ids(node, nodes), Segments.from_ids(word, words), shares),
        Sparse(receivers, senders, scale[senders.ids] * scale[receivers.ids]),
        jnp.asarray(data["labels"]),
    )


def dropout(x: Array, key: Array | None) -> Array:
    return x if key is None else x * jax.random.bernoulli(key, 1 - DROPOUT, x.shape) / (1 - DROPOUT)


def logits(weights: Weights, graph: Graph, key: Array | None = None) -> Array:
    first, second = (None, None) if key is None else jax.random.split(key)
    features = graph.features._replace(values=dropout(graph.features.values, first))
    hidden = jax.nn.relu(graph.adjacency.times(features.times(weights[0])))
    return graph.adjacency.times(dropout(hidden, second) @ weights[1])


def loss(weights: Weights, graph: Graph, nodes: Array, key: Array | None = None) -> Array:
    scores, labels = logits(weights, graph, key)[nodes], graph.labels[nodes]
    entropy = optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()
    return entropy + L2 * (weights[0] ** 2).sum() / 2


@jax.jit
def epoch(
    weights: Weights, state: Any, key: Array, graph: Graph, training: Array, validation: Array
) -> tuple[Weights, Any, Array, Array]:
    key, noise = jax.random.split(key)
    updates, state = OPTIMIZER.update(jax.grad(loss)(weights, graph, training, noise), state)
    weights = optax.apply_updates(weights, updates)
    return weights, state, key, loss(weights, graph, validation)


def train(graph: Graph, training: np.ndarray, validation: np.ndarray, seed: int) -> Weights:
    first, second, key = jax.random.split(jax.random.key(seed), 3)
    glorot = jax.nn.initializers.glorot_uniform()
    words, classes = graph.features.columns.num_segments, int(graph.labels.max()) + 1
    weights = glorot(first, (words, HIDDEN)), glorot(second, (HIDDEN, classes))
    state, history = OPTIMIZER.init(weights), []
    for _ in range(EPOCHS):
        weights, state, key, value = epoch(weights, state, key, graph, training, validation)
        if len(history) > WINDOW and float(value) > np.mean(history[-WINDOW:]):
            break
        history.append(float(value))
    return weights


def main(path: Path, seeds: int = 5) -> float:
    data = dict(np.load(path))
    graph, accuracies = prepare(data), []
    for seed in range(seeds):
        weights = train(graph, data["train_idx"], data["val_idx"], seed)
        right = np.asarray(jax.jit(logits)(weights, graph)).argmax(1) == data["labels"]
        accuracies.append(right[data["test_idx"]].mean())
        print(f"Seed {seed}: {accuracies[-1]:.1%}")
    print(f"Test accuracy: {np.mean(accuracies):.2%} ± {np.std(accuracies):.2%}")
    return float(np.mean(accuracies))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="an .npz file, laid out as in docs/how-to/cora.md")
    parser.add_argument("--seeds", type=int, default=5, help="how many runs to average")
    main(**vars(parser.parse_args()))
