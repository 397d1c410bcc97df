"""The molecules of `molecular_forces.py`, learnt by an equivariant convolution from e3nn_jax."""

import functools
from collections.abc import Callable

import e3nn_jax as e3nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jsegment
from examples import costs, molecular_forces
from examples.molecular_forces import BASIS, CUTOFF, STRENGTHS, Batch, Parameters

CHANNELS = 8
HARMONICS = e3nn.Irreps.spherical_harmonics(2)
Convolution = Callable[[Parameters, Array, e3nn.IrrepsArray, Batch], e3nn.IrrepsArray]


def message(parameters: Parameters, source: tuple, target: Array, _: None) -> e3nn.IrrepsArray:
    start, features = source
    length = jnp.linalg.norm(target - start, axis=1, keepdims=True)
    harmonics = e3nn.spherical_harmonics(HARMONICS, (target - start) / length, normalize=False)
    basis = jnp.exp(-((length * BASIS / CUTOFF - jnp.arange(BASIS)) ** 2) / 2)
    filters = (basis * (CUTOFF - length) ** 2) @ parameters["filters"]
    return e3nn.tensor_product(features, harmonics) * filters


def convolve(
    parameters: Parameters, positions: Array, features: e3nn.IrrepsArray, batch: Batch
) -> e3nn.IrrepsArray:
    fn, ends = functools.partial(message, parameters), (batch.senders, batch.receivers)
    return jsegment.edge_reduce(fn, *ends, sources=(positions, features), targets=positions)


def convolve_plainly(
    parameters: Parameters, positions: Array, features: e3nn.IrrepsArray, batch: Batch
) -> e3nn.IrrepsArray:
    senders, receivers = batch.senders.ids, batch.receivers.ids
    # Padding must be kept away from length 0 by hand.
    ends = positions[receivers] + (receivers < 0)[:, None]
    sent = message(parameters, (positions[senders], features[senders]), ends, None)
    return e3nn.IrrepsArray(sent.irreps, jax.ops.segment_sum(sent.array, receivers, len(positions)))


def energies(layer: Convolution, parameters: Parameters, positions: Array, batch: Batch) -> Array:
    atoms = jsegment.segment_gather(parameters["elements"], batch.elements)
    heard = layer(parameters, positions, e3nn.IrrepsArray(f"{CHANNELS}x0e", atoms), batch)
    lengths = e3nn.norm(heard.filter(drop="0e"), squared=True).array
    invariants = jnp.concatenate([atoms * heard.filter(keep="0e").array, lengths], 1)
    return jsegment.segment_sum(jax.nn.silu(invariants) @ parameters["readout"], batch.molecules)


def initial(rng: np.random.Generator) -> Parameters:
    paths = CHANNELS * len(HARMONICS)
    return {
        "elements": jnp.asarray(rng.normal(1, 0.1, (len(STRENGTHS), CHANNELS))),
        "filters": jnp.asarray(rng.normal(0, 0.03, (BASIS, paths))),
        "readout": jnp.asarray(rng.normal(0, 0.3, paths)),
    }


def compare(copies: int = 40) -> None:
    """Times a gradient of the loss on forces, for many copies of one batch."""
    rng = np.random.default_rng(0)
    one, _, force = molecular_forces.synthetic(rng, 128)

    def repeated(part: jsegment.Segments) -> jsegment.Segments:
        ids = part.ids + part.num_segments * np.arange(copies)[:, None]
        ids = np.where(part.ids < 0, -1, ids).ravel()
        return jsegment.Segments.from_ids(ids, copies * part.num_segments)

    batch = Batch(*(jnp.concatenate([x] * copies) for x in one[:2]), *map(repeated, one[2:]))
    print(f"{batch.senders.ids.size} edges:")
    steps = {
        name: jax.grad(
            functools.partial(molecular_forces.loss, model=functools.partial(energies, layer))
        )
        for name, layer in (("jsegment", convolve), ("plain JAX", convolve_plainly))
    }
    costs.report(steps, initial(rng), batch, np.tile(force, (copies, 1)))


if __name__ == "__main__":
    compare()
    molecular_forces.main(model=functools.partial(energies, convolve), start=initial)
