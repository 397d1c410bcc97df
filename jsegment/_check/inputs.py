"""Seeded inputs for a case, with ordinary and hostile ids."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jsegment import Segments
from jsegment._check.cases import Case, Graph, Values

# Values are multiples of 1 / _GRID, so their sums are exact in any order, and some of them tie.
_GRID = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    ids: np.ndarray
    indices: np.ndarray
    ordered: bool
    hostile: bool = False  # Whether the values hold NaN and infinities.


def ordinary(case: Case, *, ordered: bool) -> Layout:
    ids, indices = np.random.default_rng(0).integers(case.segments, size=(2, case.edges), dtype="i")
    if ordered:
        return Layout("sorted", np.sort(ids), indices, ordered=True)
    return Layout("shuffled", ids, indices, ordered=False)


def layouts(case: Case) -> Iterator[Layout]:
    """They have one shape, so one compilation serves them all."""
    rng, base = np.random.default_rng(1), ordinary(case, ordered=True)
    yield base
    yield ordinary(case, ordered=False)
    yield Layout("last id out of order", np.roll(base.ids, -1), base.indices, ordered=False)

    limits = np.iinfo(np.int32)
    outside = rng.choice(np.array([-1, case.segments, limits.min, limits.max], "i"), case.edges)
    # One segment takes a third of the rows, and leaves a third of the segments empty.
    third = case.edges // 3
    skewed = base.ids.copy()
    skewed[third : 2 * third] = skewed[third]
    ids, indices = np.where(rng.random((2, case.edges)) < 0.1, outside, [skewed, base.indices])
    yield Layout("hostile sorted", ids, indices, ordered=True, hostile=True)
    yield Layout("hostile shuffled", rng.permutation(ids), indices, ordered=False, hostile=True)
    yield Layout("all padding", outside, indices, ordered=True, hostile=True)


def graph(case: Case, layout: Layout) -> Graph:
    arrays = jnp.asarray(layout.ids), jnp.asarray(layout.indices)
    if case.prepared:
        return Graph(*(Segments.from_ids(ids, case.segments, validate=False) for ids in arrays))
    return Graph(*arrays)


def values(case: Case, layout: Layout, *, on_grid: bool = True) -> Values:
    """Off the grid, the bits of a sum depend on its order."""
    rng, floating = np.random.default_rng(2), jnp.issubdtype(case.dtype, jnp.floating)

    def draw(*shape: int) -> np.ndarray:
        if not floating:
            return rng.integers(-1000, 1000, shape)
        if not on_grid:
            return rng.standard_normal(shape)
        return np.round(_GRID * rng.standard_normal(shape, np.float32)) / _GRID

    gathers = case.operation.gathers
    length = case.segments if gathers else case.edges
    rows = draw(length, case.width) if case.width > 1 else draw(length)
    weights = draw(case.edges) if gathers else None
    if case.operation.multiplies:
        # A few doublings keep a long product exact and in range.
        sizes = np.where(np.abs(rows) > 3.3, 2.0, 1.0) if on_grid else 1 + rows / 1000
        rows = np.copysign(sizes, rows)
    if layout.hostile and floating:
        per_edge = rows if weights is None else weights
        per_edge[(layout.ids < 0) | (layout.ids >= case.segments)] = np.nan
        per_edge[[1, case.edges // 5, -2]] = np.reshape(
            [np.inf, np.nan, -np.inf], (3,) + (1,) * (per_edge.ndim - 1)
        )
    return Values(
        jnp.asarray(rows, case.dtype), None if weights is None else jnp.asarray(weights, case.dtype)
    )
