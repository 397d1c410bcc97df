"""Small tables that each thread of the CPU kernels copies, so that rows start on cache lines."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests.backends.test_packed_panels import check, graph
from tests.support import KERNELS, integers

pytestmark = [KERNELS, pytest.mark.once]

THREADS = max(os.cpu_count(), jax.device_count("cpu"))  # XLA's pool has no more.


def edges_to_repay(rows, row_bytes):
    aligned = -(-row_bytes // 64) * 64
    saved = row_bytes + 64 - math.gcd(row_bytes, 64) - aligned
    return math.ceil(8 * rows * aligned / saved) * THREADS


# Both sides of the fewest bytes, of the narrowest rows, and of kReadPerSaved.
@pytest.mark.parametrize(
    ("rows", "span"), [(8192, 15), (8193, 15), (8193, 7), (8193, 9), (4097, 21), (4097, 23)]
)
def test_each_threshold(rows, span):
    check(*graph(rows, edges_to_repay(rows, 4 * span)), rows=rows, span=span)


def test_too_few_edges_to_repay():
    check(*graph(8193, edges_to_repay(8193, 60) - 1), rows=8193, span=15)


@pytest.mark.parametrize("rows", [2**16, 2**16 + 1])
def test_both_sides_of_the_largest_copy(rows):
    indices, ids = graph(rows, edges_to_repay(rows, 60))
    column = integers(rows, 1)
    got = jsegment.gather_reduce(column.repeat(15, 1), indices, ids)
    assert (np.bincount(ids, column[indices, 0]) == np.asarray(got).T).all()


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("op", "heads", "span", "dtype"),
    [("max", (), 15, np.float32), ("mean", (3,), 5, np.float32), ("min", (), 31, jnp.bfloat16)],
)
def test_other_reductions_and_padding(op, heads, span, dtype):
    indices, ids = graph(8193, edges_to_repay(8193, 60))
    indices[::1000], indices[-1] = -1, 8192
    check(indices, ids, rows=8193, heads=heads, span=span, op=op, dtype=dtype)


def test_the_gradients_of_edges_sorted_by_sender():
    rows, width = 2731, 47
    ids, indices = graph(rows, edges_to_repay(rows, 4 * width))
    table, column, weights = integers(300, 1), integers(rows, 1, seed=1), integers(len(ids), seed=2)

    @jax.jit
    def gradients(table, weights, cotangent, *ends):
        def reduce(table, weights):
            return jsegment.gather_reduce(table, *ends, rows, weights=weights)

        return jax.vjp(reduce, table, weights)[1](cotangent)

    sums, dots = gradients(table.repeat(width, 1), weights, column.repeat(width, 1), indices, ids)
    assert (np.bincount(indices, weights * column[ids, 0]) == np.asarray(sums).T).all()
    np.testing.assert_array_equal(dots, width * table[indices, 0] * column[ids, 0])
