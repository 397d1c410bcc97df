"""An Equinox module learns the gains of synthetic sensors from each station's peak reading."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jsegment

OPTIMIZER = optax.adam(0.02)


class Peaks(eqx.Module):
    gains: Array
    stations: jsegment.Segments

    def __init__(self, station_of_sensor: np.ndarray) -> None:
        self.gains = jnp.ones(len(station_of_sensor))
        self.stations = jsegment.Segments.from_ids(station_of_sensor)

    def __call__(self, readings: Array) -> Array:
        return jsegment.segment_max(self.gains * readings, self.stations, ties="split")


@eqx.filter_jit
def step(model: Peaks, state: Any, readings: Array, peaks: Array) -> tuple[Peaks, Any]:
    def loss(model: Peaks) -> Array:
        return ((jax.vmap(model)(readings) - peaks) ** 2).mean()

    updates, state = OPTIMIZER.update(eqx.filter_grad(loss)(model), state)
    return eqx.apply_updates(model, updates), state


def train(model: Peaks, readings: np.ndarray, peaks: np.ndarray, steps: int) -> Peaks:
    state = OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(steps):
        model, state = step(model, state, readings, peaks)
    return model


def main(stations: int = 100, steps: int = 300, seed: int = 0) -> float:
    rng = np.random.default_rng(seed)
    station = rng.permutation(np.repeat(np.arange(stations), rng.integers(1, 7, stations)))
    gains, readings = rng.uniform(0.5, 1.5, len(station)), rng.exponential(size=(256, len(station)))
    peaks = np.column_stack([(gains * readings)[:, station == s].max(1) for s in range(stations)])

    model = train(Peaks(station), readings, peaks, steps)
    error = float(np.abs(np.asarray(model.gains) - gains).max())
    print(f"The largest error in {len(gains)} gains from 0.5 to 1.5: {error:.1e}.")
    return error


if __name__ == "__main__":
    main()
