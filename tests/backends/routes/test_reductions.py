"""Each route of a reduction, mostly on small integers, whose sums are exact in any order."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from jsegment._backends.cpu import Routes
from tests import oracle
from tests.backends.routes.forcing import (
    MARKS,
    NATIVE,
    REDUCTIONS,
    each_reduction,
    in_order_for,
    observed,
    on,
)
from tests.support import assert_close, integers, random_ids, unsorted

pytestmark = MARKS
ROWS, EDGES = 50, 2200
# Around the ends of the pieces of 16 edges, of the blocks of 1024, and of the whole list.
PLACES = [*range(35), *range(1020, 1029), *range(2044, 2053), *range(EDGES - 36, EDGES)]


def with_faults(indices, ids, segments):
    """Gives a batch of edges, in which each example has one fault."""
    faults = [(0, -1), (0, ROWS), (1, -(2**31)), (1, segments), (1, 0), (1, segments - 1)]
    batch = np.tile([indices, ids], (len(faults), len(PLACES), 1, 1)).astype(np.int32)
    for examples, (end, value) in zip(batch, faults, strict=True):
        examples[np.arange(len(PLACES)), end, PLACES] = value
    return batch.reshape(-1, 2, EDGES).swapaxes(0, 1)


def expected(op, terms, ids, segments):
    counts = np.bincount(ids, minlength=segments)[:, None]
    order = np.argsort(ids, kind="stable")
    starts = np.searchsorted(ids[order], np.flatnonzero(counts))
    totals = np.full((segments, terms.shape[1]), 7.0, np.float32)
    totals[counts[:, 0] > 0] = (np.maximum if op == "max" else np.add).reduceat(
        terms[order], starts
    )
    return totals / np.maximum(counts, 1, dtype=np.float32) if op == "mean" else totals


# Each count of vectors of each size, whole and with an overlap, and more than one panel.
WIDTHS = (
    *range(1, 10),
    12,
    15,
    16,
    17,
    24,
    31,
    32,
    33,
    41,
    49,
    64,
    65,
    90,
    97,
    128,
    129,
    177,
    256,
    257,
    517,
)
FEWER_WIDTHS = (1, 2, 3, 4, 7, 8, 9, 16, 17, 31, 33, 65, 97, 131)


def graph(route, edges=1300, segments=300):
    """It has a hub that ends a lap, empty segments, and padding in its first block alone."""
    indices, ids = random_ids(edges, ROWS, seed=1), random_ids(edges, segments - 1)
    ids[::6], ids[5:900:50], indices[7:900:90] = 3, -1, -1
    return indices, in_order_for(route, ids), segments


@pytest.mark.usefixtures("x64")
@each_reduction
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.float16, np.int32])
@pytest.mark.parametrize("gathers", [True, False], ids=["gathered", "consecutive"])
def test_each_width_and_dtype(route, dtype, gathers):
    indices, ids, segments = graph(route)
    rows = indices if gathers else np.arange(len(ids))
    widths = WIDTHS if dtype == np.float32 else FEWER_WIDTHS
    tables = [integers(ROWS if gathers else len(ids), n, dtype=dtype) for n in widths]
    weights = integers(len(ids), dtype=dtype, seed=2)
    for table in tables if dtype != np.int32 else ():
        table[rows[1]] = np.nan  # It must stay in its own rows.

    def reduce(table):
        options = NATIVE | {"fill_value": 7}
        if not gathers:
            return [unsorted(op)(table, ids, segments, **options) for op in ("sum", "max")]
        each = functools.partial(jsegment.gather_reduce, table, indices, ids, segments, **options)
        return each(), each(op="max"), each(weights=weights)

    live = (ids >= 0) & (rows >= 0)
    for table, results in zip(tables, on(route, lambda x: [*map(reduce, x)], tables), strict=True):
        terms = table[rows[live]].astype(np.float32)
        cases = ("sum", terms), ("max", terms), ("sum", terms * np.float32(weights[live, None]))
        for result, (op, each) in zip(results, cases, strict=False):
            wanted = expected(op, each, ids[live], segments).astype(dtype)
            np.testing.assert_array_equal(np.float32(result), np.float32(wanted))


@pytest.mark.usefixtures("x64")
@each_reduction
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_a_weight_for_each_head(route, dtype):
    shapes = [
        (2, 2),
        (3, 2),
        (2, 3),
        (4, 4),
        (7, 3),
        (3, 1),
        (13, 2),
        (3, 8),
        (5, 9),
        (4, 16),
        (9, 17),
        (33, 4),
        (3, 200),
    ]
    indices, ids, segments = graph(route)
    pairs = [
        (integers(ROWS, *x, dtype=dtype), integers(len(ids), x[0], dtype=dtype, seed=2))
        for x in shapes
    ]

    def reduce(pair):
        return jsegment.gather_reduce(pair[0], indices, ids, segments, weights=pair[1], **NATIVE)

    for (table, weights), result in zip(
        pairs, on(route, lambda x: [*map(reduce, x)], pairs), strict=True
    ):
        terms = np.float64(table[indices]) * np.float64(weights[..., None])
        wanted = oracle.reduce("sum", terms, np.where(indices < 0, -1, ids), segments)
        np.testing.assert_array_equal(np.float64(result), np.float64(wanted.astype(dtype)))


def sizes_of(kind):
    stretches = [[3], [9], [1], [2, 0], [1] + [0] * 40, [2] * 300 + [63, 64, 129]]
    return {
        "mixed": np.concatenate([np.resize(x, 5000 * len(x) // sum(x)) for x in stretches]),
        "one hub": [40_000],
        "a few": [9000] * 5,
        "one row each": [1] * 40_000,
        "mostly empty": np.resize([0] * 30 + [2], 90_000),
    }[kind]


@pytest.mark.parametrize("route", [*REDUCTIONS, Routes.scatter_in_double], ids=lambda x: x.name)
@pytest.mark.parametrize("kind", ["mixed", "one hub", "a few", "one row each", "mostly empty"])
def test_segments_of_each_size_on_several_threads(route, kind):
    sizes = sizes_of(kind)
    ids = in_order_for(
        route, np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    )
    doubles = route is Routes.scatter_in_double
    arrays = [integers(len(ids), n) for n in ((1, 2, 3, 5, 6, 7) if doubles else (1, 3, 8, 40))]
    ops = ("sum", "mean") if doubles else ("sum", "mean", "max")

    def reduce(x):
        return [unsorted(op)(x, ids, len(sizes), fill_value=7, **NATIVE) for op in ops]

    for x, results in zip(arrays, on(route, lambda x: [*map(reduce, x)], arrays), strict=True):
        for op, result in zip(ops, results, strict=True):
            np.testing.assert_allclose(result, expected(op, x, ids, len(sizes)), rtol=2e-7)


@pytest.mark.parametrize(("rows", "segments"), [(3066, 511), (140_001, 40_000)])
def test_totals_in_double_with_padding_and_no_counts(rows, segments):
    ids = random_ids(rows, segments, padding=0.3)
    arrays = [integers(rows, width) for width in range(1, 8)]
    for x in arrays:
        x[ids < 0] = np.nan
        x[np.argmax(ids == 3), 0] = np.inf  # It is read along with the row before it.
    total = functools.partial(unsorted("sum"), segment_ids=ids, num_segments=segments, **NATIVE)
    for x, result in zip(
        arrays, on(Routes.scatter_in_double, lambda x: [*map(total, x)], arrays), strict=True
    ):
        assert np.array_equal(
            result.T, [np.bincount(ids[ids >= 0], y, segments) for y in x[ids >= 0].T]
        )


@pytest.mark.parametrize("route", [*REDUCTIONS, Routes.scatter_in_double], ids=lambda x: x.name)
def test_a_long_run_keeps_the_error_bound(route):
    # No piece of 16 terms can move a float32 total that holds the first.
    indices, ids = np.minimum(np.arange(40_000), 1), np.zeros(40_000, np.int32)
    widths = (1, 3) if route is Routes.scatter_in_double else (1, 2, 8, 40, 300)
    tables = [np.float32([[1.0], [0.99 * 2.0**-28]]).repeat(n, 1) for n in widths]

    def both(table):
        return jsegment.gather_reduce(table, indices, ids, 1), unsorted("sum")(
            table[indices], ids, 1
        )

    for result in jax.tree.leaves(on(route, lambda x: [*map(both, x)], tables)):
        np.testing.assert_allclose(result, 1 + 39_999 * 0.99 * 2.0**-28, rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "width", "segments", "dtype", "gathers"),
    [
        ("sum", 17, 90, np.float32, True),  # Straight to the result.
        ("sum", 70, 1500, np.float32, True),  # With gaps.
        ("sum", 31, EDGES // 2, np.float32, True),  # Written in place, and not.
        ("sum", 31, EDGES // 2 + 1, np.float32, True),
        ("mean", 20, 500, np.float32, True),  # Scaled where they lie.
        ("mean", 3, 90, np.float32, True),  # Through a buffer.
        ("max", 100, 400, jnp.bfloat16, True),  # Which fills within a piece.
        ("sum", 1, 90, np.float32, True),
        ("sum", 1, 700, np.float32, True),
        ("mean", 32, 900, np.float32, True),
        ("sum", 3, 700, np.float32, False),
        ("sum", 8, 90, np.float32, False),
        ("max", 130, 90, np.float32, False),  # Too wide for the registers.
        ("mean", 33, EDGES, np.float32, False),  # A row for each segment.
    ],
)
def test_a_sweep_finds_one_fault_at_any_place(op, width, segments, dtype, gathers):
    rng = np.random.default_rng(0)
    ids = np.arange(EDGES) if segments == EDGES else np.sort(rng.integers(segments, size=EDGES))
    table = rng.integers(-9, 9, (ROWS if gathers else EDGES, width)).astype(dtype)
    weights = rng.integers(1, 4, EDGES).astype(dtype) if gathers and op != "max" else None
    options = {"fill_value": 7, "validate": False, "implementation": "native"}

    def reduce(indices, ids):
        if not gathers:
            return getattr(jsegment, f"segment_{op}")(table, ids, segments, **options)
        return jsegment.gather_reduce(
            table, indices, ids, segments, op=op, weights=weights, **options
        )

    batch = with_faults(rng.integers(ROWS, size=EDGES), ids, segments)
    batch = batch if gathers else batch[:, 2 * len(PLACES) :]
    # An id out of order makes the sweep give up.
    results = on(Routes.sweep, jax.vmap(reduce), *batch, besides=Routes.scatter)
    table = table.astype(np.float32)
    for result, indices, ids in zip(results, *batch, strict=True):
        live = (ids >= 0) & (ids < segments) & (indices >= 0) & (indices < ROWS)
        terms = table[indices[live]] if gathers else table[live]
        terms = terms if weights is None else terms * weights[live, None]
        assert np.array_equal(result, expected(op, terms, ids[live], segments))


def test_more_runs_than_a_sweep_has_room_for():
    ids = np.arange(9000) // 3 * 5 // 4
    indices, table = random_ids(len(ids), ROWS), integers(ROWS, 17)
    for op in ("sum", "mean"):
        reduce = functools.partial(jsegment.gather_reduce, num_segments=3750, op=op, fill_value=7)
        result = on(Routes.sweep, reduce, table, indices, ids)
        np.testing.assert_array_equal(result, expected(op, table[indices], ids, 3750))


@pytest.mark.parametrize(("rows", "segments"), [(1303, 300), (9000, 2**17)])
def test_a_scatter_of_rows_that_repeat_as_in_the_gradient_of_sorted_edges(rows, segments):
    indices, ids = random_ids(rows, ROWS, ordered=True), random_ids(rows, segments)
    tables, weights = [integers(ROWS, n) for n in (2, 3, 7, 16, 24)], integers(rows, seed=2)
    reduce = functools.partial(
        jsegment.gather_reduce,
        indices=indices,
        segment_ids=ids,
        num_segments=segments,
        weights=weights,
        fill_value=7,
        **NATIVE,
    )
    for table, result in zip(
        tables, on(Routes.scatter, lambda x: [*map(reduce, x)], tables), strict=True
    ):
        assert np.array_equal(
            result, expected("sum", table[indices] * weights[:, None], ids, segments)
        )


@pytest.mark.parametrize("route", REDUCTIONS[:2], ids=lambda route: route.name)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_packed_columns(route, dtype):
    indices, ids, segments = graph(route)
    pairs = [
        (integers(ROWS, *x, dtype=dtype), integers(len(ids), x[0], dtype=dtype))
        for x in ((1, 200), (16, 32), (5, 100), (2, 256), (1, 700))
    ]

    def reduce(pair):
        each = functools.partial(jsegment.gather_reduce, pair[0], indices, ids, segments, **NATIVE)
        return each(weights=pair[1]), each(op="mean"), each(op="max")

    live = np.where(indices < 0, -1, ids)
    for pair, results in zip(
        pairs, on(route | Routes.packed, lambda x: [*map(reduce, x)], pairs), strict=True
    ):
        rows = np.float64(pair[0][indices])
        cases = ("sum", rows * np.float64(pair[1][..., None])), ("mean", rows), ("max", rows)
        for result, (op, terms) in zip(results, cases, strict=True):
            assert_close(result, oracle.reduce(op, terms, live, segments, 0))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.int64])
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("live", [0, 2, 40_000])
def test_a_sort_of_skewed_ids_of_each_size(dtype, prepared, live):
    ids = np.random.default_rng(0).zipf(1.3, 40_000) % 3000
    indices = np.where(np.arange(len(ids)) < live, random_ids(len(ids), ROWS), ROWS)
    table, weights = integers(ROWS, 16), integers(len(ids), seed=2)
    ends = indices.astype(dtype), Segments.from_ids(ids, 3000) if prepared else ids.astype(dtype)
    reduce = functools.partial(
        jsegment.gather_reduce, num_segments=3000, weights=weights, fill_value=7
    )
    result, ran = observed(reduce, table, *ends, forced=Routes.sort_and_sweep)
    assert ran == (Routes.sort_and_sweep if live or prepared else Routes.scatter)
    terms = table[indices[:live]] * weights[:live, None]
    assert np.array_equal(
        result, expected("sum", terms, ids[:live], 3000) if live else np.full((3000, 16), 7)
    )


# A bucket has 2**10 groups, which leaves 22 bits of a word for the other end.
@pytest.mark.parametrize("rows", [2**22, 2**22 + 1])
def test_ends_that_share_a_word_in_a_sort_and_ends_that_cannot(rows):
    size = 2**19 + 1
    indices, ids = random_ids(9000, rows), random_ids(9000, size, seed=1)
    indices[0], table = rows - 1, integers(rows)
    result = on(
        Routes.sort_and_sweep, lambda *x: jsegment.gather_reduce(*x, size), table, indices, ids
    )
    assert np.array_equal(result, np.bincount(ids, table[indices], size))


def test_a_sort_that_is_wrong_stays_inside_the_arrays():
    indices, ids, segments = graph(Routes.scatter, 3000)
    order = jnp.arange(3000) * 1_000_003
    forged = dataclasses.replace(Segments.from_ids(ids, segments), order=order)
    reduce = functools.partial(jsegment.gather_reduce, weights=integers(3000))
    result, _ = observed(reduce, integers(ROWS, 64), indices, forged, forced=Routes.sort_and_sweep)
    assert np.abs(result).max() <= 9 * 3000
