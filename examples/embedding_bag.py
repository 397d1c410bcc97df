"""An embedding bag sorts synthetic documents by topic, and learns which words to ignore."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jsegment

TOPICS, TOPIC_WORDS, FILLER_WORDS, LONGEST, WIDTH = 8, 50, 100, 48, 16
VOCABULARY = FILLER_WORDS + TOPICS * TOPIC_WORDS
Parameters = dict[str, Array]


def logits(parameters: Parameters, words: Array) -> Array:
    """`words` is `[documents, LONGEST]`, with -1 after the end of each document."""
    weights = jsegment.segment_gather(jax.nn.sigmoid(parameters["importance"]), words)
    bags = jsegment.gather_reduce(parameters["table"], words, op="mean", weights=weights)
    return bags @ parameters["readout"]


def synthetic(rng: np.random.Generator, documents: int) -> tuple[np.ndarray, np.ndarray]:
    """About a third of a document's words belong to its topic. The rest are filler."""
    shape, topics = (documents, LONGEST), rng.integers(TOPICS, size=documents)
    topical = FILLER_WORDS + topics[:, None] * TOPIC_WORDS + rng.integers(TOPIC_WORDS, size=shape)
    words = np.where(rng.random(shape) < 1 / 3, topical, rng.integers(FILLER_WORDS, size=shape))
    lengths = rng.integers(8, LONGEST + 1, size=(documents, 1))
    return np.where(np.arange(LONGEST) < lengths, words, -1), topics


def main(batch: int = 256, steps: int = 300, seed: int = 0) -> tuple[float, float, float]:
    rng, optimizer = np.random.default_rng(seed), optax.adam(0.02)

    def loss(parameters: Parameters, words: Array, topics: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            logits(parameters, words), topics
        ).mean()

    @jax.jit
    def step(parameters: Parameters, state: Any, words: Array, topics: Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(parameters, words, topics), state)
        return optax.apply_updates(parameters, updates), state

    shapes = {"table": (VOCABULARY, WIDTH), "importance": VOCABULARY, "readout": (WIDTH, TOPICS)}
    parameters = {name: jnp.asarray(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    state = optimizer.init(parameters)
    for _ in range(steps):
        parameters, state = step(parameters, state, *synthetic(rng, batch))

    words, topics = synthetic(rng, 1000)
    accuracy = float(np.mean(np.asarray(jax.jit(logits)(parameters, words)).argmax(1) == topics))
    weights = np.asarray(jax.nn.sigmoid(parameters["importance"]))
    filler, topical = (float(each.mean()) for each in np.split(weights, [FILLER_WORDS]))
    print(f"Accuracy on new documents: {accuracy:.1%}. Guessing: {1 / TOPICS:.1%}.")
    print(f"Mean weight of a topic word: {topical:.2f}. Of a filler word: {filler:.2f}.")
    return accuracy, topical, filler


if __name__ == "__main__":
    main()
