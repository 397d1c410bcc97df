"""A graph transformer learns which crowd workers were banned, on the real graph `tolokers`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import trange

from examples import costs, layers, plain_layers
from examples.layers import Graph, Parameters

HEADS, DEPTH, PUBLISHED = 4, 2, 83.2
Layer = Callable[[Parameters, Array, Graph], Array]


def load() -> tuple[dict[str, np.ndarray], Graph]:
    data = dict(np.load(Path(__file__).parent / "data/tolokers.npz"))
    pairs = data["edges"].astype(np.int32)
    senders, receivers = np.concatenate([pairs, pairs[:, ::-1]]).T
    order = np.lexsort((senders, receivers))
    return data, Graph(senders[order], receivers[order])


def initial(rng: np.random.Generator, features: int, width: int) -> dict[str, Any]:
    def matrix(*shape: int) -> Array:
        return jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32)

    def block() -> Parameters:
        attention = {
            name: matrix(width, HEADS, width // HEADS) for name in ("query", "key", "value")
        }
        return attention | {"in": matrix(2 * width, width), "out": matrix(width, width) / 4}

    return {
        "embed": matrix(features, width),
        "blocks": [block() for _ in range(DEPTH)],
        "read": matrix(width),
    }


def logits(layer: Layer, parameters: dict[str, Any], features: Array, graph: Graph) -> Array:
    x = jax.nn.gelu(features @ parameters["embed"])
    for block in parameters["blocks"]:
        own = jax.nn.standardize(x)
        heard = layer(block, own, graph).reshape(x.shape)
        x += jax.nn.gelu(jnp.concatenate([own, heard], 1) @ block["in"]) @ block["out"]
    return jax.nn.standardize(x) @ parameters["read"]


def roc_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a positive scores above a negative, in percent."""
    return 100 * float(np.sign(scores[labels == 1, None] - scores[labels == 0]).mean() + 1) / 2


def train(
    data: dict[str, np.ndarray], graph: Graph, width: int, steps: int, compare: bool
) -> float:
    """The test score on the first split, at the step with the best validation score."""
    labels, features = data["labels"], np.float32(data["features"])
    features = (features - features.mean(0)) / features.std(0)
    features = np.column_stack([features, np.ones(len(labels), np.float32)])
    training, validation, test = (data[f"{part}_masks"][0] for part in ("train", "val", "test"))
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, steps), weight_decay=0.1)

    def step(layer: Layer, parameters: Any, state: Any, graph: Graph) -> tuple[Any, Any, Array]:
        def loss(parameters: Any) -> tuple[Array, Array]:
            scores = logits(layer, parameters, features, graph)
            return optax.sigmoid_binary_cross_entropy(scores, labels).mean(where=training), scores

        gradient, scores = jax.grad(loss, has_aux=True)(parameters)
        updates, state = optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, updates), state, scores

    parameters = initial(np.random.default_rng(0), features.shape[1], width)
    state, graph = optimizer.init(parameters), jax.device_put(graph)
    ours, plain = (functools.partial(step, each.transformer) for each in (layers, plain_layers))
    if compare:
        costs.report({"jsegment": ours, "plain JAX": plain}, parameters, state, graph)
    compiled, best = jax.jit(ours), (0.0, 0.0)
    for _ in (bar := trange(steps, desc="Training")):
        parameters, state, scores = compiled(parameters, state, graph)
        scores = np.asarray(scores)
        best = max(
            best,
            tuple(roc_auc(scores[part], labels[part]) for part in (validation, test)),
            key=lambda pair: pair[0],
        )
        bar.set_postfix_str(f"best validation ROC AUC {best[0]:.1f}", refresh=False)
    return best[1]


def main(width: int = 64, steps: int = 300) -> None:
    score = train(*load(), width, steps, compare=True)
    print(f"Test ROC AUC {score:.1f} at width {width}. Published, at width 512: {PUBLISHED}.")


if __name__ == "__main__":
    main()
