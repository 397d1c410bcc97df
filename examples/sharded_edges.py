"""Trains graph attention on a synthetic graph whose edges are split over all devices.

Run it as it is for four CPU devices, or once on each host with `--coordinator`.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P

import jsegment

CLASSES, WIDTH = 4, 16
Parameters = dict[str, Array]


def synthetic_graph(nodes: int, edges: int) -> tuple[np.ndarray, ...]:
    """Nodes with a faint sign of their class, and edges that mostly join nodes of one class."""
    rng = np.random.default_rng(0)
    labels = np.arange(nodes) % CLASSES
    features = np.eye(CLASSES, WIDTH)[labels] + rng.standard_normal((nodes, WIDTH))
    receivers = np.sort(rng.integers(nodes, size=edges))
    alike = (receivers + CLASSES * rng.integers(nodes, size=edges)) % nodes
    senders = np.where(rng.random(edges) < 0.8, alike, rng.integers(nodes, size=edges))
    return np.float32(features), labels, np.int32(senders), np.int32(receivers)


@functools.partial(jax.shard_map, in_specs=(P(), P(), P("edges"), P("edges")), out_specs=P())
def attend(parameters: Parameters, x: Array, senders: Array, receivers: Array) -> Array:
    """Every device has all the nodes, and its own share of the edges."""
    messages = x @ parameters["message"]
    scores = jsegment.segment_gather(x @ parameters["score"], senders)
    shares = jsegment.segment_softmax(scores, receivers, len(x), axis_name="edges")
    return jsegment.gather_reduce(
        messages, senders, receivers, len(x), weights=shares, axis_name="edges"
    )


def main(nodes: int = 2000, edges: int = 64_000, steps: int = 100) -> tuple[float, float]:
    """Gives the last loss, and the accuracy on the half of the nodes that was held out."""
    features, labels, senders, receivers = synthetic_graph(nodes, edges)
    training = np.arange(nodes) < nodes // 2
    optimizer = optax.adam(0.05)

    def loss(parameters: Parameters, *graph: Array) -> tuple[Array, Array]:
        logits = attend(parameters, *graph)
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return errors.mean(where=training), (logits.argmax(1) == labels).mean(where=~training)

    @jax.jit
    def step(parameters: Parameters, state: optax.OptState, *graph: Array) -> tuple:
        scores, gradient = jax.value_and_grad(loss, has_aux=True)(parameters, *graph)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(parameters, updates), state, scores

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("edges",))):
        graph = jax.device_put(features, P()), *jax.device_put((senders, receivers), P("edges"))
        parameters = {"message": jnp.zeros((WIDTH, CLASSES)), "score": jnp.zeros(WIDTH)}
        state = optimizer.init(parameters)
        for _ in range(steps):
            parameters, state, scores = jax.block_until_ready(step(parameters, state, *graph))
    last_loss, accuracy = map(float, scores)
    print(f"{jax.device_count()} devices: loss {last_loss:.6f}, held-out accuracy {accuracy:.1%}")
    return last_loss, accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--cpu-devices", type=int, default=4, help="in this process")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", given.cpu_devices)
    if given.coordinator:
        jax.distributed.initialize(
            given.coordinator,
            given.processes,
            given.process_id,
            coordinator_bind_address=given.coordinator,
            cluster_detection_method="deactivate",
        )
    main(steps=given.steps)
