"""The CPU's loops that hold a run's own row: dot products, alone and with a table's gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from tests import oracle
from tests.support import KERNELS, integers, random_ids

pytestmark = [KERNELS, pytest.mark.once]


def gradients(table, weights, cotangent, indices, ids):
    def reduce(table, weights):
        return jsegment.gather_reduce(table, indices, ids, len(cotangent), weights=weights)

    return jax.vjp(reduce, table, weights)[1](cotangent)


compiled = jax.jit(gradients)


def problem(rows, edges, heads, span, segments=50):
    shapes = (rows, heads, span), (edges, heads), (segments, heads, span)
    return [integers(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def expected(table, weights, cotangent, indices, ids):
    live = (indices >= 0) & (indices < len(table)) & (ids >= 0) & (ids < len(cotangent))
    ends, for_table, for_weights = (indices[live], ids[live]), table * 0, weights * 0
    for head in range(table.shape[1]):
        matrix = np.zeros((len(table), len(cotangent)), np.float32)
        np.add.at(matrix, ends, weights[live, head])
        for_table[:, head] = matrix @ cotangent[:, head]
        for_weights[live, head] = (table[:, head] @ cotangent[:, head].T)[ends]
    return for_table, for_weights


def check(arrays, indices, ids, prepared=None):
    got = compiled(*arrays, indices if prepared is None else prepared, ids)
    jax.tree.map(np.testing.assert_array_equal, got, expected(*arrays, indices, ids))


def test_each_count_of_held_vectors():
    # Either side of kPairedVectors and of kLoneHeadVectors, whole and with an overlap.
    spans = (31, 32, 33, 48, 51, 64, 70, 80, 88, 96, 97, 112, 117, 128, 129, 160, 175, 192, 193)
    shapes = [(1, span) for span in (*spans, 208, 220, 240, 256, 512, 513)]
    shapes += [(heads, 8) for heads in range(4, 10)] + [(heads, 16) for heads in range(2, 10)]
    shapes += [(2, 24), (2, 32), (3, 32), (4, 32), (2, 48), (2, 64), (3, 40), (2, 208), (3, 20)]
    # Runs either side of kHeldRun, gaps, and padding in the first block alone.
    runs = np.sort(np.concatenate([random_ids(1100, 60) ** 2 // 60, 60 + random_ids(1100, 300)]))
    others = random_ids(len(runs), 360, seed=1)
    others[:900:50] = -1
    problems = [problem(360, len(runs), *shape, segments=360) for shape in shapes]
    each = jax.jit(lambda problems, *ends: [gradients(*arrays, *ends) for arrays in problems])
    for ends in (runs, others), (others, runs):
        for arrays, got in zip(problems, each(problems, *ends), strict=True):
            jax.tree.map(np.testing.assert_array_equal, got, expected(*arrays, *ends))


@pytest.mark.parametrize(("heads", "span"), [(1, 70), (8, 16)])
@pytest.mark.parametrize("kind", ["skewed", "short", "padded", "empty", "late", "shuffled"])
def test_edges_of_each_kind(kind, heads, span):
    rows, edges = 3000, 12_000
    indices, ids = random_ids(edges, rows, ordered=True), random_ids(edges, 50, seed=1)
    if kind == "skewed":
        indices[2000:9000] = indices[2000]
    elif kind == "padded":  # Whole chunks of it, at each end and between.
        indices[:2500], ids[5000:8000], indices[-2500:], ids[::7] = -1, 50, rows, -1
    elif kind == "empty":
        ids[:] = -1
    elif kind == "late":
        indices[-5] = 0
    elif kind == "shuffled":
        indices = random_ids(edges, rows, padding=0.05)
    arrays = problem(rows, edges, heads, span)
    check(arrays, indices, ids)
    check(arrays, indices, ids, Segments.from_ids(indices, rows, validate=False))


# Both sides of the fewest totals, of kRunToCopy, and of the widths in kPairShuffled and kPairNear.
@pytest.mark.parametrize(
    ("rows", "edges", "span", "near"),
    [
        (2048, 9000, 64, False),
        (2049, 2 * 2049 + 1023, 64, False),
        (2049, 2 * 2049 + 1024, 64, False),
        *[(3000, 9000, span, False) for span in (47, 48)],
        *[(rows, 140_000, 32, False) for rows in (2**16, 2**16 + 1)],
        *[(3000, 9000, span, True) for span in (127, 128)],
        *[(rows, 270_000, 64, True) for rows in (2**17, 2**17 + 1)],
    ],
)
def test_each_threshold_for_a_sort(rows, edges, span, near):
    ids = random_ids(edges, 50, seed=1, ordered=near)
    check(problem(rows, edges, 1, span), random_ids(edges, rows, padding=0.01), ids)


@pytest.mark.parametrize(("heads", "span"), [(1, 500), (16, 32), (2, 256)])
def test_a_cotangent_in_packed_panels(heads, span):
    segments, edges = 4300, 4300 * 64
    indices, ids = random_ids(edges, 200, ordered=True), random_ids(edges, segments, seed=1)
    ids[-9000:] = -1
    check(problem(200, edges, heads, span, segments), indices, ids)


def test_a_wrong_sort_stays_inside_the_arrays():
    indices, ids = random_ids(9000, 3000), random_ids(9000, 50, seed=1)
    prepared = Segments.from_ids(indices, 3000)
    arrays = problem(3000, 9000, 1, 48)
    check(arrays, indices, ids, dataclasses.replace(prepared, order=prepared.order[::-1]))
    wild = dataclasses.replace(prepared, order=jnp.full(9000, 2**31 - 1))
    assert np.abs(compiled(*arrays, wild, ids)[1]).max() <= 9 * 48


@pytest.mark.parametrize("heads", [1, 8])
def test_one_long_run_keeps_the_error_bound(heads):
    # No piece of terms can move a float32 total that holds the first.
    cotangent = np.float32([1.0, 0.99 * 2.0**-30])[:, None, None] * np.ones((heads, 48), np.float32)
    ids = np.minimum(np.arange(40_000), 1)
    got, _ = compiled(cotangent[:1], np.ones((len(ids), heads)), cotangent, ids * 0, ids)
    np.testing.assert_allclose(got[0], cotangent[ids].sum(0, dtype=float), rtol=1e-5)


def test_an_infinity_where_vectors_overlap_counts_once():
    table, weights, cotangent = (np.abs(x) + 1 for x in problem(20, 700, 1, 67))
    cotangent[3, 0, 60] = np.inf
    indices, ids = random_ids(700, 20, ordered=True), random_ids(700, 50, seed=1)
    _, *wanted = oracle.gather_reduce("sum", table, indices, ids, 50, weights, cotangent)
    got = compiled(table, weights, cotangent, indices, ids)
    jax.tree.map(np.testing.assert_array_equal, list(got), wanted)
    assert np.array_equal(jsegment.gather_dot(table, indices, cotangent, ids), wanted[1])
