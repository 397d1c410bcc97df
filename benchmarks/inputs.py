"""Seeded inputs."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

K, M = 1000, 1000_000


def values(*shape: int, dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def without_ties(rows: np.ndarray) -> np.ndarray:
    """Rounds a matrix so that no two values of a column are equal within 256 rows."""
    return np.round(64 * rows) + np.arange(len(rows), dtype=rows.dtype)[:, None] % 256 / 256


def ids(
    rows: int, segments: int, *, ordered: bool, sizes: str = "uniform", seed: int = 1
) -> np.ndarray:
    """Ids whose segments have `uniform`, `power-law` or `equal` sizes."""
    rng = np.random.default_rng(seed)
    if sizes == "power-law":
        # The k-th largest segment has a share of the rows proportional to 1 / k.
        shares = rng.permutation(1 / np.arange(1, segments + 1))
        drawn = rng.choice(segments, rows, p=shares / shares.sum())
    elif sizes == "equal":
        drawn = rng.permutation(rows) % segments
    else:
        drawn = rng.integers(segments, size=rows)
    return (np.sort(drawn) if ordered else drawn).astype(np.int32)


class Graph(NamedTuple):
    nodes: int
    senders: np.ndarray
    receivers: np.ndarray  # In order.

    def shuffled(self) -> "Graph":
        order = np.random.default_rng(4).permutation(len(self.senders))
        return Graph(self.nodes, self.senders[order], self.receivers[order])


def random_graph(edges: int, nodes: int, sizes: str = "uniform") -> Graph:
    senders = ids(edges, nodes, ordered=False, sizes=sizes, seed=3)
    return Graph(nodes, senders, ids(edges, nodes, ordered=True, sizes=sizes))


def tolokers() -> Graph:
    """A real graph of 1,038,000 edges on 11,758 nodes. examples/data has its credit."""
    with np.load(Path(__file__).parents[1] / "examples/data/tolokers.npz") as data:
        pairs, nodes = data["edges"].astype(np.int32), len(data["labels"])
    senders, receivers = np.concatenate([pairs, pairs[:, ::-1]]).T
    order = np.lexsort((senders, receivers))
    return Graph(nodes, senders[order], receivers[order])


def neighbour_list(atoms: int, neighbours: int = 50) -> Graph:
    """Each atom's neighbours have numbers near its own, as they do once sorted by cell."""
    receivers = np.repeat(np.arange(atoms, dtype=np.int32), neighbours)
    steps = np.random.default_rng(5).normal(0, atoms ** (2 / 3), len(receivers))
    return Graph(atoms, (receivers + steps.astype(np.int32)) % atoms, receivers)


def short(number: int) -> str:
    for unit, letter in ((M, "M"), (K, "k")):
        if number >= unit:
            return f"{number / unit:.3g}{letter}"
    return str(number)


def size(rows: int, segments: int, width: int) -> str:
    return f"{short(rows)} → {short(segments)} × {width}"
