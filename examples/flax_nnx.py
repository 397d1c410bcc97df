"""A Flax NNX graph network finds the communities of a synthetic graph."""

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jsegment
from jsegment import Segments

COMMUNITIES, DEGREE, WIDTH = 4, 10, 16


class SageLayer(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.own = nnx.Linear(inputs, outputs, rngs=rngs)
        self.heard = nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

    def __call__(self, nodes: Array, senders: Segments, receivers: Segments) -> Array:
        heard = jsegment.gather_reduce(self.heard(nodes), senders, receivers, op="mean")
        return self.own(nodes) + heard


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = SageLayer(COMMUNITIES, WIDTH, rngs)
        self.second = SageLayer(WIDTH, COMMUNITIES, rngs)

    def __call__(self, nodes: Array, senders: Segments, receivers: Segments) -> Array:
        return self.second(jax.nn.relu(self.first(nodes, senders, receivers)), senders, receivers)


Graph = tuple[np.ndarray, Segments, Segments]


@nnx.jit
def step(model: Network, optimizer: nnx.Optimizer, graph: Graph, labels: Array) -> None:
    def loss(model: Network) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(*graph), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def synthetic(rng: np.random.Generator, members: int) -> tuple[Graph, np.ndarray]:
    """Features are a noisy hint at a node's community. Most edges stay inside a community."""
    size = COMMUNITIES * members
    labels, receivers = np.arange(size) // members, rng.integers(size, size=size * DEGREE)
    inside = labels[receivers] * members + rng.integers(members, size=len(receivers))
    senders = np.where(rng.random(len(inside)) < 0.8, inside, rng.integers(size, size=len(inside)))
    nodes = (np.eye(COMMUNITIES)[labels] + rng.normal(size=(size, COMMUNITIES))).astype(np.float32)
    return (nodes, Segments.from_ids(senders, size), Segments.from_ids(receivers, size)), labels


def main(members: int = 500, steps: int = 100, seed: int = 0) -> tuple[float, float]:
    rng, model = np.random.default_rng(seed), Network(nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
    training = synthetic(rng, members)
    for _ in range(steps):
        step(model, optimizer, *training)

    graph, labels = synthetic(rng, members)
    accuracy, by_hint = (
        float(np.mean(np.asarray(each).argmax(1) == labels))
        for each in (nnx.jit(Network.__call__)(model, *graph), graph[0])
    )
    print(f"Accuracy on a new graph: {accuracy:.1%}. From a node's own features: {by_hint:.1%}.")
    return accuracy, by_hint


if __name__ == "__main__":
    main()
