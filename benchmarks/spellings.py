"""Ordinary JAX programs whose segment ops go by other names, with and without `accelerate`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import sparse

from benchmarks import inputs, untouched
from benchmarks.timing import BASELINE, OURS, Case
from jsegment import accelerate

Program = tuple[Callable[..., Any], tuple[Any, ...]]


def _ids(bound: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(bound).integers(bound, size=shape, dtype=np.int32)


def experts(gradient: bool, groups: int = 16) -> Program:
    def loss(x: Array, matrices: Array, sizes: Array) -> Array:
        return (lax.ragged_dot(x, matrices, sizes) ** 2).mean()

    arrays = inputs.values(4096, 512), inputs.values(groups, 512, 1024, seed=1)
    step = jax.grad(loss, (0, 1)) if gradient else lax.ragged_dot
    return step, (*arrays, np.bincount(_ids(groups, 4096)).astype(np.int32))


def bags(words: int = 50_000) -> Program:
    embed = import_module("flax.linen").Embed(words, 64)

    def loss(table: Array, tokens: Array) -> Array:
        return (embed.apply({"params": {"embedding": table}}, tokens).mean(1) ** 2).sum()

    return jax.grad(loss), (inputs.values(words, 64), _ids(words, 4096, 50))


def lookup() -> Program:
    def loss(table: Array, tokens: Array, targets: Array) -> Array:
        return (table[tokens] * targets).sum()

    return jax.grad(loss), (
        inputs.values(10_000, 64),
        _ids(10_000, 500_000),
        inputs.values(500_000, 64),
    )


def sparse_product(
    layout: Any, width: int = 64, nodes: int = 100_000, entries: int = 2 * 10**6
) -> Program:
    places = np.stack([np.sort(_ids(nodes, entries)), _ids(nodes, 2, entries)[1]], 1)
    matrix = sparse.BCOO(
        (inputs.values(entries), places), shape=(nodes, nodes), indices_sorted=True
    )
    matrix = matrix if layout is sparse.BCOO else layout.from_bcoo(matrix)
    return lambda matrix, x: matrix @ x, (matrix, inputs.values(nodes, width))


def counts() -> Program:
    return functools.partial(jnp.bincount, length=10_000), (_ids(10_000, 5 * 10**6),)


def finite_elements(side: int = 80) -> Program:
    """Assembles the forces of hexahedra, each of which has eight nodes."""
    nodes = np.arange(side**3, dtype=np.int32).reshape(side, side, side)
    corners = itertools.product((slice(-1), slice(1, None)), repeat=3)
    cells = np.stack([nodes[corner].ravel() for corner in corners], 1)
    return lambda cells, forces: jnp.zeros((side**3, 3)).at[cells].add(forces), (
        cells,
        inputs.values(*cells.shape, 3),
    )


def cloud_in_cell(side: int = 128, particles: int = 2 * 10**6) -> Program:
    def deposit(positions: Array) -> Array:
        corners = jnp.floor(positions)[:, None] + np.float32([*itertools.product((0, 1), repeat=3)])
        weights = (1 - abs(positions[:, None] - corners)).prod(-1)
        i, j, k = jnp.moveaxis(corners.astype(int) % side, -1, 0)
        return jnp.zeros((side,) * 3).at[i, j, k].add(weights)

    return deposit, (np.random.default_rng(0).uniform(0, side, (particles, 3)).astype(np.float32),)


def conjugate_gradients(by_hand: bool, side: int = 60) -> Program:
    """Solves a 7-point stencil."""
    nodes = np.arange(side**3, dtype=np.int32).reshape(side, side, side)
    others = [nodes, *(np.roll(nodes, step, axis) for axis in range(3) for step in (1, -1))]
    rows, columns = np.repeat(nodes.ravel(), 7), np.stack(others, -1).ravel()
    entries = np.tile(np.float32([7, *[-1] * 6]), side**3)

    def solve(entries: Array, rows: Array, columns: Array, b: Array) -> Array:
        def times(x: Array) -> Array:
            if by_hand:
                return jax.ops.segment_sum(entries * x[columns], rows, len(b))
            return matrix @ x

        matrix = sparse.BCOO((entries, jnp.stack([rows, columns], 1)), shape=(len(b), len(b)))
        return jax.scipy.sparse.linalg.cg(times, b, tol=0, maxiter=20)[0]

    return solve, (entries, rows, columns, inputs.values(side**3))


PROGRAMS: dict[str, Callable[[], Program]] = {
    "ragged_dot, 4k rows, 16 of 512 × 1024": functools.partial(experts, False),
    "ragged_dot, 4k rows, 16 of 512 × 1024, gradient": functools.partial(experts, True),
    "mean of nn.Embed over bags [4096, 50], gradient": bags,
    "a lookup of 500k rows × 64, gradient": lookup,
    "BCOO of 2M entries times 64 columns": functools.partial(sparse_product, sparse.BCOO),
    "BCSR of 2M entries times 64 columns": functools.partial(sparse_product, sparse.BCSR),
    "jnp.bincount of 5M ids": counts,
    "finite elements, 493k hexahedra": finite_elements,
    "cloud in cell, 2M particles": cloud_in_cell,
    "conjugate gradients on a BCOO": functools.partial(conjugate_gradients, False),
    "conjugate gradients on segment_sum": functools.partial(conjugate_gradients, True),
}


def cases() -> Iterator[Case]:
    def case(name: str) -> Case:
        def build() -> Any:
            function, arguments = PROGRAMS[name]()
            return untouched.compiled(
                {OURS: accelerate(function), BASELINE: function}, arguments, 1e-3
            )

        return Case(name, build)

    return map(case, PROGRAMS)
