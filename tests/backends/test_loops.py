"""The CPU's inner loops, on small integers, whose sums are exact in any order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import KERNELS, integers, pull_back, random_ids, unsorted

pytestmark = [KERNELS, pytest.mark.once]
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


@pytest.mark.parametrize(
    ("op", "width", "segments", "dtype", "gathers"),
    [
        ("sum", 17, 90, np.float32, True),  # Straight to the result.
        ("sum", 70, 1500, np.float32, True),  # With gaps.
        ("sum", 31, EDGES // 2, np.float32, True),  # Both sides of kDirectRun.
        ("sum", 31, EDGES // 2 + 1, np.float32, True),
        ("mean", 20, 500, np.float32, True),  # Scaled where they lie.
        ("mean", 3, 90, np.float32, True),  # Through a buffer.
        ("max", 100, 400, jnp.bfloat16, True),  # Which fills within a piece.
        ("sum", 1, 90, np.float32, True),
        ("sum", 1, 700, np.float32, True),  # These three have the loop for short runs.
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
    results = np.asarray(jax.jit(jax.vmap(reduce))(*batch))
    table = table.astype(np.float32)
    for result, indices, ids in zip(results, *batch, strict=True):
        live = (ids >= 0) & (ids < segments) & (indices >= 0) & (indices < ROWS)
        terms = table[indices[live]] if gathers else table[live]
        terms = terms if weights is None else terms * weights[live, None]
        assert np.array_equal(result, expected(op, terms, ids[live], segments))


@pytest.mark.parametrize("width", [2, 8])
def test_a_long_block_bounds_the_roundings_of_one_run(width):
    # Each piece of 16 terms is too small to move a float32 total that holds the first term.
    table = np.float32([[1.0], [0.99 * 2.0**-28]]).repeat(width, 1)
    indices = np.minimum(np.arange(40_000), 1)
    result = jsegment.gather_reduce(table, indices, np.zeros_like(indices), 1)
    np.testing.assert_allclose(result[0], table[indices].sum(0, dtype=float), rtol=1e-5)


def test_more_runs_than_a_sweep_has_room_for():
    ids = np.arange(9000) // 3 * 5 // 4
    indices, table = random_ids(len(ids), ROWS), integers(ROWS, 17)
    for op in ("sum", "mean"):
        result = jsegment.gather_reduce(table, indices, ids, 3750, op=op, fill_value=7)
        np.testing.assert_array_equal(result, expected(op, table[indices], ids, 3750))


@pytest.mark.parametrize(
    ("rows", "segments", "width"),
    [
        *[(2400, segments, 3) for segments in (256, 299, 300, 2400, 2401)],
        *[(70_000, segments, 1) for segments in (69_999, 70_001, 2**21, 2**21 + 1)],
        *[(24_000, segments, width) for segments in (6000, 6001, 24_000) for width in (7, 8)],
        *[(24_000, segments, 9) for segments in (12_000, 12_001)],
        *[(rows, 3, 32) for rows in (2560, 2561)],  # One chunk, and two.
    ],
)
def test_short_runs_on_both_sides_of_the_scatter(rows, segments, width):
    ids, data = np.sort(random_ids(rows, segments)), integers(rows, width)
    ops = ("sum", "mean", "max")

    def reduce(data, ids):
        return [getattr(jsegment, f"segment_{op}")(data, ids, segments, fill_value=7) for op in ops]

    for op, result in zip(ops, jax.jit(reduce)(data, ids), strict=True):
        np.testing.assert_allclose(result, expected(op, data, ids, segments), rtol=2e-7)


@pytest.mark.parametrize("op", ["sum", "max"])
def test_masked_vectors_and_the_widest_held_streams(op):
    # Either side of kStreamedVectors. A value that is not finite must stay in its own row.
    arrays = [integers(700, n) for n in (3, 5, 6, 7, 64, 65, 128, 129, 255, 256, 257)]
    ids = np.sort(random_ids(700, 20))
    for data in arrays:
        data[np.searchsorted(ids, 9)] = np.nan

    def reduce(data):
        return getattr(jsegment, f"segment_{op}")(data, ids, 21, fill_value=7)

    results = jax.jit(lambda arrays: [reduce(data) for data in arrays])(arrays)
    for data, result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result, expected(op, data, ids, 21))


@pytest.mark.parametrize("ordered", [True, False])
def test_rows_that_end_in_half_a_vector_or_a_whole_one(ordered):
    # Up to kHalvedVectors, and one more. A value that is not finite must stay in its own row.
    tables = [integers(ROWS, n) for n in (17, 24, 25, 40, 41, 56, 57, 72, 73, 88)]
    indices, ids = random_ids(900, ROWS, seed=1), random_ids(900, 40, ordered=ordered)
    weights = integers(900, seed=2)
    for table in tables:
        table[indices[0]] = np.nan

    def reduce(table):
        each = functools.partial(jsegment.gather_reduce, table, indices, ids, 40)
        return each(), each(weights=weights)

    results = jax.jit(lambda tables: [reduce(table) for table in tables])(tables)
    for table, got in zip(tables, results, strict=True):
        for result, factors in zip(got, (1, weights[:, None]), strict=True):
            wanted = oracle.reduce("sum", table[indices] * factors, ids, 40)
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("ordered", [True, False])
def test_short_rows_that_are_copied_several_at_a_time(ordered):
    # The first block is whole, and the second has padding and ends within a turn.
    ids = random_ids(2003, ROWS, ordered=ordered)
    ids[1500:1503] = -1
    tables = [integers(ROWS, n, dtype=t) for n in (2, 3, 4, 8) for t in (np.float32, jnp.bfloat16)]
    gather = functools.partial(jsegment.segment_gather, segment_ids=ids, implementation="native")
    for table, result in zip(tables, jax.jit(lambda x: [*map(gather, x)])(tables), strict=True):
        assert np.array_equal(result, np.where(ids[:, None] < 0, 0, table[ids]))


def test_paired_vectors_of_bfloat16_keep_their_columns():
    # Every count of vectors of each size, whole and with an overlap.
    tables = [integers(ROWS, n, dtype=jnp.bfloat16) for n in (9, 16, 17, 31, 33, 49, 65, 97, 131)]
    indices, ids = random_ids(200, ROWS), np.sort(random_ids(200, 40, seed=1))
    weights = integers(200, dtype=jnp.bfloat16, seed=2)

    def reduce(table):
        each = functools.partial(jsegment.gather_reduce, table, indices, ids, 40, fill_value=7)
        return each(), each(weights=weights), each(op="max")

    results = jax.jit(lambda tables: [reduce(table) for table in tables])(tables)
    for table, got in zip(tables, results, strict=True):
        rows = table[indices].astype(np.float32)
        weighted = rows * weights[:, None].astype(np.float32)
        for result, op, terms in zip(
            got, ("sum", "sum", "max"), (rows, weighted, rows), strict=True
        ):
            assert np.array_equal(result, expected(op, terms, ids, 40).astype(jnp.bfloat16))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.float16])
@pytest.mark.parametrize(("ordered", "segments"), [(True, 40), (False, 256), (False, 257)])
def test_narrow_and_widened_rows_in_each_loop(ordered, segments, dtype):
    # Either side of kFewGroups and of kScatteredVectors, with one segment that ends a lap.
    tables = [integers(ROWS, n, dtype=dtype) for n in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 41, 96, 97)]
    indices, ids = random_ids(900, ROWS, seed=1), random_ids(900, segments)
    ids[::6] = 3
    ids, weights = np.sort(ids) if ordered else ids, integers(900, dtype=dtype, seed=2)

    def reduce(table):
        each = functools.partial(jsegment.gather_reduce, table, indices, ids, segments)
        return each(), each(weights=weights)

    results = jax.jit(lambda tables: [reduce(table) for table in tables])(tables)
    for table, got in zip(tables, results, strict=True):
        rows = table[indices].astype(float)
        for result, terms in zip(got, (rows, rows * weights[:, None].astype(float)), strict=True):
            assert np.array_equal(result, oracle.reduce("sum", terms, ids, segments).astype(dtype))


@pytest.mark.parametrize("segments", [300, 2**17, 2**17 + 1])  # Either side of kUnrolledGroups.
def test_narrow_rows_that_repeat_as_in_the_gradient_of_sorted_edges(segments):
    # With 7 columns, the many totals are past kFarTableBytes, and straddle cache lines.
    tables = [integers(ROWS, n) for n in (2, 3, 4, 7, 8, 16)]
    indices, ids = random_ids(1303, ROWS, ordered=True, padding=0.01), random_ids(1303, segments)
    ids[::5], ids[1::5], weights = 6, segments - 1, integers(1303, seed=2)  # These two end laps.

    def reduce(table):
        each = functools.partial(jsegment.gather_reduce, table, indices, ids, segments)
        return each(), each(weights=weights)

    results = jax.jit(lambda tables: [reduce(table) for table in tables])(tables)
    for table, got in zip(tables, results, strict=True):
        for result, factors in zip(got, (1, weights), strict=True):
            terms = table[indices].T * factors * (indices >= 0)
            assert np.array_equal(result.T, [np.bincount(ids, each, segments) for each in terms])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float64, jnp.bfloat16, np.float16])
@pytest.mark.parametrize(("heads", "span"), [(9, 2), (7, 3), (3, 7), (3, 8), (5, 9), (9, 17)])
def test_vectors_that_span_heads(dtype, heads, span):
    rng = np.random.default_rng(2)
    indices, ids = rng.integers(ROWS, size=300), np.sort(rng.integers(ROWS, size=300))
    table, weights = rng.integers(-3, 4, (ROWS, heads, span)), rng.integers(-3, 4, (300, heads))
    for rows, groups in (indices, ids), (ids, indices):  # Swept, and scattered.
        result = jsegment.gather_reduce(
            table.astype(dtype), rows, groups, ROWS, weights=weights.astype(dtype)
        )
        wanted = oracle.reduce("sum", table[rows] * weights[..., None], groups, ROWS)
        np.testing.assert_array_equal(np.asarray(result, float), wanted)


@pytest.mark.parametrize("ordered", [True, False])
def test_heads_in_short_vectors(ordered):
    shapes = [(2, 2), (2, 3), (3, 2), (2, 4), (4, 2), (3, 3), (2, 7), (7, 2), (5, 3), (3, 1)]
    indices, ids = random_ids(1300, ROWS, seed=1), random_ids(1300, 40, ordered=ordered)
    pairs = [(integers(ROWS, *shape), integers(1300, shape[0], seed=2)) for shape in shapes]

    def reduce(table, weights):
        return jsegment.gather_reduce(table, indices, ids, 40, weights=weights)

    results = jax.jit(lambda pairs: [reduce(*pair) for pair in pairs])(pairs)
    for (table, weights), result in zip(pairs, results, strict=True):
        wanted = oracle.reduce("sum", table[indices] * weights[..., None], ids, 40)
        assert np.array_equal(result, wanted)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.float16])
def test_dot_products_in_one_pass_and_in_several(dtype):
    # Either side of kLoneHeadVectors with each size of vector, and of the width of a panel.
    shapes = [
        (1, span) for span in (2, 3, 5, 16, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1100)
    ]
    shapes += [(3, 24), (3, 25), (3, 49), (2, 65), (3, 130), (2, 257), (2, 600)]
    # Heads that share vectors, in one pass and in two.
    shapes += [(2, 8), (6, 8), (18, 8), (12, 4), (8, 2), (72, 2)] * (dtype == np.float32)
    indices, ids = random_ids(70, ROWS, seed=1), random_ids(70, ROWS)

    def gradient(table, cotangent):
        def reduce(weights):
            return jsegment.gather_reduce(table, indices, ids, ROWS, weights=weights)

        return pull_back(reduce, jnp.ones((len(ids), table.shape[1]), dtype), cotangent)

    problems = [integers(2, ROWS, *shape, dtype=dtype) for shape in shapes]
    results = jax.jit(lambda problems: [gradient(*each) for each in problems])(problems)
    for problem, result in zip(problems, results, strict=True):
        table, cotangent = problem.astype(float)
        wanted = (table[indices] * cotangent[ids]).sum(-1).astype(dtype)
        np.testing.assert_array_equal(np.asarray(result, float), wanted.astype(float))


@pytest.mark.parametrize("ordered", [True, False], ids=["sorted", "shuffled"])
def test_each_count_of_vectors(ordered):
    # Heads and their width: a row of each unrolled length, whole and with an overlap, and longer.
    spans = (4, 6, 8, 15, 31, 48, 75, 95, 128, 150, 177, 209, 241, 256, 257, 400)
    shapes = [(1, span) for span in (*spans, *range(17, 130, 16))]
    shapes += [(5, 4), (3, 9), (8, 8), (9, 8), (3, 16), (8, 16), (4, 18), (4, 32), (9, 32), (2, 50)]
    shapes += [(4, 4), (32, 4), (33, 4), (7, 5), (6, 3), (13, 2), (33, 2), (3, 24), (5, 19)]
    rng = np.random.default_rng(1)
    indices, ids = rng.integers(-1, ROWS, (2, 1100))
    ids = np.sort(ids) ** 3 // ROWS**2 if ordered else ids  # Long runs and short ones.

    def draw(*shape):
        return rng.integers(-9, 9, shape).astype(np.float32)

    def products(table, weights, cotangent):
        def reduce(table, weights):
            return jsegment.gather_reduce(table, indices, ids, ROWS, weights=weights)

        value, backward = jax.vjp(reduce, table, weights)
        return value, *backward(cotangent)

    problems = [(draw(ROWS, *s), draw(len(ids), s[0]), draw(ROWS, *s)) for s in shapes]
    results = jax.jit(lambda problems: [products(*each) for each in problems])(problems)
    for (table, weights, cotangent), result in zip(problems, results, strict=True):
        wanted = oracle.gather_reduce("sum", table, indices, ids, ROWS, weights, cotangent)
        jax.tree.map(np.testing.assert_array_equal, result, wanted)


# Both sides of edges_for_parts, of kScatterCost and of kCachedStreamBytes, and owners that count.
@pytest.mark.parametrize(
    ("rows", "segments", "width"),
    [
        *[(24_000, segments, 8) for segments in (8000, 8001)],
        *[(rows, 300, 8) for rows in (16_383, 16_384)],
        *[(rows, 300, 16) for rows in (2**17, 2**17 + 1)],
        *[(2500, segments, 64) for segments in (60, 100, 700)],
    ],
)
def test_the_ways_to_share_a_scatter(rows, segments, width):
    ids, data = random_ids(rows, segments), integers(rows, width)
    for op in ("sum", "mean"):
        result = unsorted(op)(data, ids, segments, fill_value=7)
        np.testing.assert_allclose(result, expected(op, data, ids, segments), rtol=2e-7)
