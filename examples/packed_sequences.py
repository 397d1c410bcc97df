"""Pools synthetic sequences that are packed into rows, and checks each against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jsegment

ROW_LENGTH, SLOTS, WIDTH = 128, 8, 32


@jax.jit
@jax.vmap
def pool(tokens: Array, scores: Array, lengths: Array) -> dict[str, Array]:
    """Pools one row: `tokens` is `[ROW_LENGTH, WIDTH]`, and `lengths` is `[SLOTS]`."""
    sequences = jsegment.Segments.from_lengths(lengths, len(tokens))
    attention = jsegment.segment_softmax(scores, sequences)
    last = jnp.where(sequences.counts > 0, sequences.offsets[1:] - 1, -1)
    return {
        "mean": jsegment.segment_mean(tokens, sequences),
        "max": jsegment.segment_max(tokens, sequences),
        "attention": jsegment.segment_sum(attention[:, None] * tokens, sequences),
        "last": jsegment.segment_gather(tokens, last),
    }


def pool_alone(tokens: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    """The same for one sequence, with no packing."""
    return {
        "mean": tokens.mean(0),
        "max": tokens.max(0),
        "attention": np.average(tokens, 0, np.exp(scores)),
        "last": tokens[-1],
    }


def pack(sequences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Fills rows in order. The padding is NaN, so that any leak from it shows in the result."""
    rows: list[list[np.ndarray]] = [[]]
    for sequence in sequences:
        if len(rows[-1]) == SLOTS or sum(map(len, rows[-1])) + len(sequence) > ROW_LENGTH:
            rows.append([])
        rows[-1].append(sequence)
    tokens = np.full((len(rows), ROW_LENGTH, WIDTH), np.nan, np.float32)
    lengths = np.zeros((len(rows), SLOTS), np.int32)
    for at, row in enumerate(rows):
        lengths[at, : len(row)] = [len(sequence) for sequence in row]
        tokens[at, : lengths[at].sum()] = np.concatenate(row)
    return tokens, lengths


def main(count: int = 2000, seed: int = 0) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    sequences = [rng.normal(size=(length, WIDTH)) for length in rng.integers(1, 48, count)]
    query = rng.normal(size=WIDTH) / WIDTH**0.5
    tokens, lengths = pack(sequences)
    print(f"{count} sequences in {len(tokens)} rows, {np.isnan(tokens).mean():.0%} padding.")

    alone = [pool_alone(sequence, sequence @ query) for sequence in sequences]
    errors = {}
    for name, pooled in pool(tokens, tokens @ query, lengths).items():
        expected = np.zeros(pooled.shape)
        expected[lengths > 0] = [each[name] for each in alone]
        errors[name] = float(np.abs(np.asarray(pooled) - expected).max())
        print(f"{name:>9}: differs from pooling each sequence alone by {errors[name]:.1e} at most")
    return errors


if __name__ == "__main__":
    main()
