"""Shuffled edges that the CPU kernels copy in sorted order, on integers, whose sums are exact."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from tests import oracle
from tests.support import KERNELS, assert_close, integers, random_ids

pytestmark = [KERNELS, pytest.mark.once]
# Groups whose totals are enough to be sorted at 64 columns, and enough edges for them.
SIZE, COUNT = 2100, 9500


def edges(count, size):
    ends = [random_ids(count, size, seed=seed, padding=0.05) for seed in (0, 1)]
    for end in ends:
        end[0] = size - 1  # So that neither starts like a sorted one.
    ends[0][1023] = ends[1][1023] = 0
    return ends


def check(indices, ids, size, row, heads=(), *, prepared, op="sum", ties="split", dtype=np.float32):
    table, cotangent = integers(size, *row), integers(size, *row, seed=1)
    weights = integers(len(ids), *heads, dtype=dtype, seed=2)

    @jax.jit
    def run(table, weights, cotangent, *graph):
        def reduce(table, weights):
            return jsegment.gather_reduce(table, *graph, size, op=op, weights=weights, ties=ties)

        value, backward = jax.vjp(reduce, table, weights)
        return value, *backward(cotangent)

    graph = [Segments.from_ids(each, size) if prepared else each for each in (indices, ids)]
    expected = oracle.gather_reduce(op, table, indices, ids, size, weights, cotangent, ties)
    jax.tree.map(assert_close, run(table, weights, cotangent, *graph), expected)


def check_columns(indices, ids, rows, size, width, *, weighted=False, prepared=False):
    """A large case, in which every column is the same."""
    indices[[0, 1023]] = rows - 1, 0  # So that they do not start like sorted ones.
    column, weights = integers(rows, 1), integers(len(ids), seed=2) if weighted else None
    given = Segments.from_ids(ids, size) if prepared else ids
    table = jnp.broadcast_to(jnp.asarray(column), (rows, width))
    got = jsegment.gather_reduce(table, indices, given, size, weights=weights)
    terms = column[indices, 0] * (weights if weighted else 1)
    assert (np.bincount(ids, terms, size) == np.asarray(got).T).all()


# Both sides of kSortGathered's widths, and two panels.
@pytest.mark.parametrize(
    ("prepared", "size", "width"),
    [
        *[(True, 300, width) for width in (24, 25)],
        *[(False, 4100, width) for width in (32, 33)],
        *[(False, SIZE, width) for width in (63, 64)],
        (False, 300, 620),
    ],
)
def test_each_width(prepared, size, width):
    check(*edges(4 * size + 1024, size), size, (width,), prepared=prepared)


# Both sides of kSortNear's widths, with AVX2 and with AVX-512.
@pytest.mark.parametrize(
    ("prepared", "size", "width"),
    [
        (True, 50, 47),
        (True, 50, 48),
        (False, 3400, 79),
        (False, 3400, 80),
        (False, 2**18 // 48, 48),
        (False, 5600, 47),
        (False, 5600, 48),
    ],
)
def test_the_gradient_of_sorted_edges(prepared, size, width):
    indices, ids = edges(4 * size + 1024, size)
    check(indices, np.sort(ids), size, (width,), prepared=prepared)


# Both sides of the widths for edges with no weights, and of kSortNear's cached totals with AVX2.
@pytest.mark.parametrize(
    ("near", "prepared", "size", "width"),
    [
        *[(False, True, 300, width) for width in (16, 17)],
        *[(True, True, 300, width) for width in (32, 33, 39, 40)],
        *[(True, False, size, 40) for size in (2**20 // 40, 2**20 // 40 + 1)],
    ],
)
def test_each_width_with_no_weights(near, prepared, size, width):
    indices, ids = (
        random_ids(5 * size + 1024, size, ordered=near),
        random_ids(5 * size + 1024, size, seed=1),
    )
    table, given = integers(size, width), Segments.from_ids(ids, size) if prepared else ids
    got = jsegment.gather_reduce(table, indices, given, size)
    assert np.array_equal(got, oracle.reduce("sum", table[indices], ids, size))


# Both sides of kRunToCopy, and of the fewest totals to sort for.
@pytest.mark.parametrize(
    ("count", "size", "prepared"),
    [
        (1223, 50, True),
        (1224, 50, True),
        (40_000, 3, True),
        (9300, 2048, False),
        (9300, 2049, False),
    ],
)
def test_short_runs_and_long_ones(prepared, count, size):
    check(*edges(count, size), size, (64,), prepared=prepared)


def test_several_groups_between_two_falls_of_the_sort():
    indices, ids = (np.roll(np.sort(each), 700) for each in edges(3000, 200))
    check(indices, ids, 200, (96,), prepared=True)


@pytest.mark.parametrize("live", [0, 2])
def test_nearly_all_padding(live):
    indices, ids = np.full(COUNT, -1), random_ids(COUNT, 3)
    indices[:live], ids[:2] = [2, 1][:live], [2, 1]
    check(indices, ids, SIZE, (128,), prepared=False)


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("heads", "span", "dtype"),
    [
        (1, 96, np.float16),
        (2, 32, np.float16),  # Carried as one.
        (3, 40, np.float16),
        (4, 24, np.float32),  # Too many to copy with AVX-512.
        (4, 25, np.float32),
        (4, 47, np.float32),  # The same with AVX2.
        (4, 48, np.float32),
    ],
)
def test_weights_of_each_size(heads, span, dtype):
    check(*edges(COUNT, SIZE), SIZE, (heads, span), (heads,), prepared=False, dtype=dtype)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(("op", "ties"), [("mean", "split"), ("max", "split"), ("max", "first")])
def test_counts_and_ties(op, ties, prepared):
    size = 50 if prepared else 1100
    check(*edges(4 * size + 1024, size), size, (128,), prepared=prepared, op=op, ties=ties)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.int64])
def test_ids_of_each_size(dtype):
    check(*(each.astype(dtype) for each in edges(COUNT, SIZE)), SIZE, (64,), prepared=False)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("width", [512, 511])
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_rows_with_no_indices(kind, width, prepared):
    size = 1026  # Both sides of kSortStreamed's fewest totals.
    ids, data = random_ids(5200, size, padding=0.05), integers(5200, width)
    given = Segments.from_ids(ids, size) if prepared else ids
    got = getattr(jsegment, f"unsorted_segment_{kind}")(data, given, size, fill_value=7)
    np.testing.assert_array_equal(got, oracle.reduce(kind, data, ids, size, 7))


@pytest.mark.parametrize("more", [0, 1])
@pytest.mark.parametrize(("count", "weighted"), [(2**21, False), (2**20, True)])
def test_both_sides_of_the_longest_sort_to_follow(count, weighted, more):
    indices, ids = random_ids(count + more, 50), random_ids(count + more, SIZE, seed=1)
    check_columns(indices, ids, 50, SIZE, 64, weighted=weighted, prepared=True)


# Both sides of kSortGathered's totals.
@pytest.mark.parametrize(
    ("size", "width"), [(2**14, 32), (2**14 + 1, 32), (2**17, 16), (2**17 + 1, 16)]
)
def test_far_totals_and_rows_in_no_order(size, width):
    count = 4 * size + 1024
    check_columns(random_ids(count, size), random_ids(count, size, seed=1), size, size, width)


@pytest.mark.parametrize("more", [1023, 1024])
def test_both_sides_of_the_fewest_edges_for_far_totals(more):
    size = 2**16 + 1
    indices, ids = (random_ids(2 * size + more, size, seed=seed) for seed in (0, 1))
    check_columns(indices, ids, size, size, 32)


# Both sides of kSortStreamed's totals, and of kCachedEdges.
@pytest.mark.parametrize(
    ("count", "size"), [(2**20, 2**17), (2**21, 2**17 + 1), (2**21 + 1, 2**17 + 1)]
)
def test_far_totals_of_rows_with_no_indices(count, size):
    ids, column = random_ids(count, size), integers(count, 1, dtype=jnp.bfloat16)
    got = jsegment.unsorted_segment_sum(jnp.broadcast_to(column, (count, 32)), ids, size)
    assert (np.bincount(ids, column[:, 0].astype(float), size) == np.asarray(got, float).T).all()


# Both sides of kSortNear's totals.
@pytest.mark.parametrize("size", [2**17, 2**17 + 1])
def test_far_totals_and_rows_in_order(size):
    count = 4 * size + 1024
    indices, ids = random_ids(count, 900, ordered=True), random_ids(count, size, seed=1)
    table = integers(900, 1)
    got = jsegment.gather_reduce(table.repeat(32, 1), indices, ids, size)
    assert (np.bincount(ids, table[indices, 0], size) == np.asarray(got).T).all()


# A bucket has 2**10 groups, which leaves 22 bits of a word for the other end.
@pytest.mark.parametrize("rows", [2**22, 2**22 + 1])
def test_ends_that_share_a_word_and_ends_that_cannot(rows):
    size = 2**19 + 1
    indices, ids = random_ids(4 * size + 1024, rows), random_ids(4 * size + 1024, size, seed=1)
    check_columns(indices, ids, rows, size, 16, weighted=True)


def test_skewed_buckets_keep_their_edges_across_batches():
    ids = np.random.default_rng(0).zipf(1.3, 40_000).astype(np.int32) % 3000 - 2
    got = jsegment.segment_top_k(np.zeros(len(ids), np.float32), ids, 3000, k=17)[1]
    for segment in (0, 1, 40, 2997):
        first = np.flatnonzero(ids == segment)[:17]
        assert got[segment, : len(first)].tolist() == first.tolist()


def test_a_sort_that_is_wrong_stays_inside_the_arrays():
    indices, ids = edges(3000, 50)
    forged = dataclasses.replace(Segments.from_ids(ids, 50), order=jnp.arange(3000) * 1_000_003)
    got = jsegment.gather_reduce(integers(50, 64), indices, forged, weights=integers(3000))
    assert np.abs(got).max() <= 9 * 3000
