"""Learns the energy of synthetic molecules from their forces alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jsegment
from jsegment import Segments

STRENGTHS = np.array([0.6, 1.0, 1.4])  # One for each element.
CUTOFF, MAX_ATOMS, BASIS, WIDTH = 2.0, 8, 12, 16
Parameters = dict[str, Array]


class Batch(NamedTuple):
    """Molecules laid end to end, and padded to fixed numbers of atoms and edges with -1."""

    positions: Array  # [atoms, 3]
    elements: Array  # [atoms]
    molecules: Segments  # The molecule of each atom.
    senders: Segments  # The two atoms of each edge.
    receivers: Segments


def energies(parameters: Parameters, positions: Array, batch: Batch) -> Array:
    # The ends of a padded edge get different fills, so that its length is not 0.
    starts = jsegment.segment_gather(positions, batch.senders, fill_value=1.0)
    ends = jsegment.segment_gather(positions, batch.receivers)
    distances = jnp.linalg.norm(ends - starts, axis=1, keepdims=True)
    basis = jnp.exp(-((distances * BASIS / CUTOFF - jnp.arange(BASIS)) ** 2) / 2)
    filters = (basis * (CUTOFF - distances) ** 2) @ parameters["filters"]

    atoms = jsegment.segment_gather(parameters["elements"], batch.elements)
    heard = jsegment.gather_reduce(atoms, batch.senders, batch.receivers, weights=filters)
    return jsegment.segment_sum(jax.nn.silu(atoms * heard) @ parameters["readout"], batch.molecules)


Model = Callable[[Parameters, Array, Batch], Array]


def forces(parameters: Parameters, batch: Batch, model: Model) -> Array:
    return -jax.grad(lambda moved: model(parameters, moved, batch).sum())(batch.positions)


def loss(
    parameters: Parameters, batch: Batch, true_forces: Array, model: Model = energies
) -> Array:
    errors = forces(parameters, batch, model) - true_forces
    return (errors**2).sum() / batch.molecules.counts.sum()


def synthetic(rng: np.random.Generator, count: int) -> tuple[Batch, np.ndarray, np.ndarray]:
    """A batch with its energies and forces. Pairs hold `s₁ s₂ (1 − r) (CUTOFF − r)²` of energy."""
    sizes, atoms = rng.integers(3, MAX_ATOMS + 1, count), count * MAX_ATOMS
    molecule = np.repeat(np.arange(count), sizes)
    positions = rng.uniform(0, 2, (atoms, 3))
    elements = rng.integers(len(STRENGTHS), size=len(molecule))

    a, b = np.nonzero((molecule[:, None] == molecule) & ~np.eye(len(molecule), dtype=bool))
    r = np.linalg.norm(positions[a] - positions[b], axis=1)
    a, b, r = (each[r < CUTOFF] for each in (a, b, r))
    strength, gap = STRENGTHS[elements[a]] * STRENGTHS[elements[b]], CUTOFF - r
    energy = np.bincount(molecule[a], strength * (1 - r) * gap**2 / 2, count)
    push, force = strength * gap * (gap + 2 * (1 - r)), np.zeros_like(positions)
    np.add.at(force, a, (push / r)[:, None] * (positions[a] - positions[b]))

    def padded(ids: np.ndarray, size: int) -> np.ndarray:
        return np.pad(ids, (0, size - len(ids)), constant_values=-1)

    ends = (Segments.from_ids(padded(ids, atoms * (MAX_ATOMS - 1)), atoms) for ids in (a, b))
    arrays = map(jnp.asarray, (positions, padded(elements, atoms)))
    return Batch(*arrays, Segments.from_lengths(sizes, atoms), *ends), energy, force


def initial(rng: np.random.Generator) -> Parameters:
    return {
        "elements": jnp.asarray(rng.normal(1, 0.1, (len(STRENGTHS), WIDTH))),
        "filters": jnp.asarray(rng.normal(0, 0.03, (BASIS, WIDTH))),
        "readout": jnp.asarray(rng.normal(0, 0.3, WIDTH)),
    }


def main(
    molecules: int = 128,
    steps: int = 500,
    seed: int = 0,
    model: Model = energies,
    start: Callable[[np.random.Generator], Parameters] = initial,
) -> tuple[float, float]:
    rng = np.random.default_rng(seed)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    @jax.jit
    def step(parameters: Parameters, state: Any, batch: Batch, force: Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(parameters, batch, force, model), state)
        return optax.apply_updates(parameters, updates), state

    @jax.jit
    def predict(parameters: Parameters, batch: Batch) -> tuple[Array, Array]:
        return model(parameters, batch.positions, batch), forces(parameters, batch, model)

    parameters, (batch, _, force) = start(rng), synthetic(rng, molecules)
    state = optimizer.init(parameters)
    for _ in range(steps):
        parameters, state = step(parameters, state, batch, force)

    batch, *truth = synthetic(rng, molecules)
    energy_error, force_error = (
        float(np.linalg.norm(np.asarray(got) - true) / np.linalg.norm(true))
        for got, true in zip(predict(parameters, batch), truth, strict=True)
    )
    print(f"Error on new molecules: forces {force_error:.1%}, energies {energy_error:.1%}.")
    return energy_error, force_error


if __name__ == "__main__":
    main()
