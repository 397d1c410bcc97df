"""A jraph GraphNetwork learns the largest inflow of any node, on padded synthetic graphs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
from jax import Array

import jsegment

MAX_NODES, WIDTH = 12, 16
Parameters = dict[str, Array]

AGGREGATIONS = {
    "aggregate_edges_for_nodes_fn": jsegment.unsorted_segment_sum,
    # jraph numbers nodes and edges graph by graph, so the sorted ops work for the globals.
    "aggregate_nodes_for_globals_fn": functools.partial(jsegment.segment_max, ties="split"),
    "aggregate_edges_for_globals_fn": jsegment.segment_mean,
}


def predict(
    parameters: Parameters, graphs: jraph.GraphsTuple, aggregations: dict[str, Any] = AGGREGATIONS
) -> Array:
    network = jraph.GraphNetwork(
        jraph.concatenated_args(lambda x: jax.nn.silu(x @ parameters["edges"])),
        jraph.concatenated_args(lambda x: jax.nn.silu(x @ parameters["nodes"])),
        jraph.concatenated_args(lambda x: x @ parameters["globals"]),
        **aggregations,
    )
    return network(graphs).globals


def loss(parameters: Parameters, graphs: jraph.GraphsTuple, targets: Array) -> Array:
    errors = (predict(parameters, graphs) - targets) ** 2
    return errors.mean(where=jraph.get_graph_padding_mask(graphs))


def initial(rng: np.random.Generator) -> Parameters:
    shapes = {"edges": (3, WIDTH), "nodes": (1 + 2 * WIDTH, WIDTH), "globals": (2 * WIDTH,)}
    return {
        name: jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape)) for name, shape in shapes.items()
    }


def synthetic(rng: np.random.Generator, count: int) -> tuple[jraph.GraphsTuple, np.ndarray]:
    """Graphs with a flow on each edge. The batch ends in a padding graph and an empty one."""
    graphs, targets = [], np.zeros(count + 2, np.float32)
    for at, size in enumerate(rng.integers(3, MAX_NODES + 1, count)):
        senders, receivers = rng.integers(size, size=(2, 2 * size))
        flows = rng.random((2 * size, 1), np.float32)
        nodes, sizes = np.ones((size, 1), np.float32), np.array([[size], [2 * size]])
        graphs.append(jraph.GraphsTuple(nodes, flows, receivers, senders, None, *sizes))
        targets[at] = np.bincount(receivers, flows[:, 0]).max()
    most = count * MAX_NODES
    return jraph.pad_with_graphs(jraph.batch_np(graphs), most + 1, 2 * most, count + 2), targets


def main(count: int = 128, steps: int = 400, seed: int = 0) -> float:
    rng = np.random.default_rng(seed)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    @jax.jit
    def step(parameters: Parameters, state: Any, *batch: Any) -> tuple[Parameters, Any]:
        updates, state = optimizer.update(jax.grad(loss)(parameters, *batch), state)
        return optax.apply_updates(parameters, updates), state

    parameters, training = initial(rng), synthetic(rng, count)
    state = optimizer.init(parameters)
    for _ in range(steps):
        parameters, state = step(parameters, state, *training)

    graphs, targets = synthetic(rng, count)
    explained = 1 - float(jax.jit(loss)(parameters, graphs, targets)) / float(targets[:count].var())
    print(f"Variance explained on new graphs: {explained:.1%}.")
    return explained


if __name__ == "__main__":
    main()
