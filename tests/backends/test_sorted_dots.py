"""Dot products of shuffled edges that the CPU kernels take in order, on integers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from tests.support import KERNELS, integers, pull_back, random_ids

pytestmark = [KERNELS, pytest.mark.once]
ROWS, SEGMENTS, EDGES = 1200, 1100, 6000


def gradient(table, cotangent, indices, ids, count):
    def reduce(weights):
        return jsegment.gather_reduce(table, indices, ids, len(cotangent), weights=weights)

    return pull_back(reduce, jnp.ones((count, table.shape[1]), table.dtype), cotangent)


def check(heads, span, prepared, *, rows=ROWS, segments=SEGMENTS, count=EDGES, dtype=np.float32):
    table = integers(rows, heads, span, dtype=dtype)
    cotangent = integers(segments, heads, span, dtype=dtype, seed=1)
    indices = random_ids(count, rows, padding=0.05)
    ids = random_ids(count, segments, seed=1, padding=0.05)
    ends = {"indices": (indices, rows), "ids": (ids, segments)}
    graph = [Segments.from_ids(*end) if name in prepared else end[0] for name, end in ends.items()]
    result = jax.jit(gradient, static_argnums=4)(table, cotangent, *graph, count)
    live = (indices >= 0) & (indices < rows) & (ids >= 0) & (ids < segments)
    wanted = np.zeros((count, heads))
    wanted[live] = (table[indices[live]].astype(float) * cotangent[ids[live]].astype(float)).sum(-1)
    assert np.array_equal(result, wanted.astype(dtype))


@pytest.mark.parametrize("prepared", [(), ("ids",), ("indices",), ("ids", "indices")], ids=str)
def test_the_sort_of_either_end(prepared):
    check(1, 128, prepared)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("heads", "span", "dtype"),
    [
        (1, 127, np.float32),  # Short of kDotRowBytes.
        (1, 600, np.float32),
        (4, 32, np.float32),
        (5, 32, np.float32),
        (16, 8, np.float32),  # Too many results to move.
        (3, 200, np.float32),  # Two panels.
        (1, 256, jnp.bfloat16),
        (3, 96, jnp.bfloat16),
        (1, 64, np.float64),
    ],
)
def test_results_of_each_size(heads, span, dtype):
    check(heads, span, ("ids",), dtype=dtype)


# Both sides of kCachedBytes, of kRunToCopy and of kFarDotBytes.
@pytest.mark.parametrize(
    ("span", "rows", "count"),
    [
        (128, 2048 - SEGMENTS, EDGES),
        (128, ROWS, 4 * SEGMENTS + 1023),
        (128, ROWS, 4 * SEGMENTS + 1024),
        (64, 2**16 - SEGMENTS, EDGES),
        (64, 2**16 - SEGMENTS + 1, EDGES),
    ],
)
def test_each_threshold(span, rows, count):
    check(1, span, ("ids",), rows=rows, count=count)


def test_a_sort_that_is_wrong_stays_inside_the_arrays():
    ids = Segments.from_ids(random_ids(EDGES, SEGMENTS, seed=1), SEGMENTS)
    order = jnp.where(jnp.arange(EDGES) % 2, ids.order, jnp.arange(EDGES) * 1_000_003)
    table, cotangent = integers(ROWS, 1, 128), integers(SEGMENTS, 1, 128)
    forged = dataclasses.replace(ids, order=order)
    result = gradient(table, cotangent, random_ids(EDGES, ROWS), forged, EDGES)
    assert np.abs(result).max() <= 9 * 128
