"""Large tables that the CPU kernels gather a few columns at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from tests import oracle
from tests.support import KERNELS, assert_close, integers, pull_back, random_ids

pytestmark = [KERNELS, pytest.mark.once]

ROWS, READS = 4097, 64  # The smallest table of 512 columns that is packed.
KINDS = 3  # Each column of a head repeats one of so many, which keeps the oracle small.


def graph(rows=ROWS, edges=ROWS * READS, segments=300):
    return random_ids(edges, rows, seed=1), random_ids(edges, segments, ordered=True)


def widened(array, span):
    return array[..., random_ids(span, KINDS)]


def check(indices, ids, *, rows=ROWS, heads=(), span=512, op="sum", dtype=np.float32):
    size = int(ids.max()) + 2
    table, weights = integers(rows, *heads, KINDS), integers(len(ids), *heads, seed=2)
    terms = table[indices % rows] * weights[..., None]
    expected = oracle.reduce(op, terms, np.where(indices == indices % rows, ids, -1), size)
    gather = jax.jit(functools.partial(jsegment.gather_reduce, num_segments=size, op=op))
    got = gather(widened(table.astype(dtype), span), indices, ids, weights=weights.astype(dtype))
    assert_close(got, widened(expected, span))


# Both sides of each of kPackThresholds, and of the rows of packed_row_bytes.
@pytest.mark.parametrize(
    ("rows", "span", "reads"),
    [
        (ROWS - 1, 512, READS),
        (ROWS, 512, READS - 1),
        (ROWS, 512, READS),
        (2**15, 176, 16),
        (2**15, 177, 16),
        (2**15, 177, 32),
        (2**15 + 1, 177, 16),
        (20_480, 512, 8),
        (2**16, 161, 8),
        (2**16 + 1, 161, 8),
        (2**17, 81, 8),
        (2**17 + 1, 81, 8),
    ],
)
def test_each_threshold(rows, span, reads):
    check(*graph(rows, rows * reads), rows=rows, span=span)


@pytest.mark.parametrize("used", [800, 1000])  # Both sides of kPackedSpread.
def test_edges_that_keep_to_a_few_rows(used):
    indices, ids = graph()
    check(indices % used, ids)


@pytest.mark.parametrize(("heads", "span"), [(16, 32), (5, 100), (2, 256), (2, 250), (1, 700)])
def test_heads_of_each_size(heads, span):
    check(*graph(4300, 4300 * READS), rows=4300, heads=(heads,), span=span)


@pytest.mark.parametrize("op", ["mean", "max"])
def test_counts_fills_and_padding(op):
    indices, ids = graph(edges=300_000)
    indices[1000:1100], indices[::997], ids[ids == 7], ids[-2000:] = ROWS, -1, -1, -1
    check(indices, ids, op=op)


def test_half_precision():
    check(*graph(2 * ROWS, 2 * ROWS * READS), rows=2 * ROWS, dtype=jnp.bfloat16)


def test_one_late_id_out_of_order():
    indices, ids = graph()
    ids[-5] = 0
    check(indices, ids)


@pytest.mark.parametrize(
    ("heads", "span", "ordered"),
    [(1, 530, True), (1, 700, False), (16, 32, True), (5, 100, False), (2, 256, True)],
)
def test_the_weights_gradient_over_panels(heads, span, ordered):
    rows, segments = 4300, 300
    indices = random_ids(rows * READS, rows, seed=1, padding=0.001)
    ids = random_ids(len(indices), segments, ordered=ordered)
    indices[-3000:] = -1  # Whole blocks of padding.
    table, cotangent = integers(rows, heads, KINDS), integers(segments, heads, KINDS, seed=1)

    @jax.jit
    def gradient(table, indices, ids, cotangent):
        def reduce(weights):
            return jsegment.gather_reduce(table, indices, ids, segments, weights=weights)

        return pull_back(reduce, jnp.ones((len(ids), heads)), cotangent)

    repeats = np.bincount(widened(np.arange(KINDS), span))
    expected = (table[indices % rows] * cotangent[ids]) @ repeats
    expected[indices != indices % rows] = 0
    got = gradient(widened(table, span), indices, ids, widened(cotangent, span))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("prepared", [False, True])
def test_both_gradients(prepared):
    (indices, ids), span = graph(segments=ROWS), 512
    table, weights = integers(ROWS, KINDS), integers(len(ids), seed=2)
    cotangent = integers(ROWS, KINDS, seed=1)
    repeats = np.bincount(widened(np.arange(KINDS), span))
    _, for_table, _ = oracle.gather_reduce("sum", table, indices, ids, ROWS, weights, cotangent)
    for_weights = (table[indices] * cotangent[ids]) @ repeats
    ends = [Segments.from_ids(each, ROWS) if prepared else each for each in (indices, ids)]
    _, backward = jax.vjp(
        lambda table, weights: jsegment.gather_reduce(table, *ends, ROWS, weights=weights),
        widened(table, span),
        weights,
    )
    got = backward(widened(cotangent, span))
    jax.tree.map(np.testing.assert_array_equal, got, (widened(for_table, span), for_weights))
