"""The routes of a weighted gather's gradients: dot products, alone and in a paired sweep."""

import dataclasses
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from jsegment._backends import cpu
from jsegment._backends.cpu import Routes
from tests import oracle
from tests.backends.routes.forcing import MARKS, NATIVE, in_order_for, observed, on
from tests.support import integers, random_ids

pytestmark = MARKS
ROWS = 50


@pytest.fixture(params=[Routes.paired_sweep, Routes.sort_and_paired_sweep], ids=lambda x: x.name)
def paired(request):
    if cpu.load() == "baseline" and platform.machine() not in ("aarch64", "arm64"):
        pytest.skip("these vectors have no paired sweep")
    return request.param


def gradients(table, weights, cotangent, indices, ids):
    def reduce(table, weights):
        return jsegment.gather_reduce(
            table, indices, ids, len(cotangent), weights=weights, **NATIVE
        )

    return jax.vjp(reduce, table, weights)[1](cotangent)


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


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("ordered", [True, False], ids=["sorted", "shuffled"])
def test_dot_products_of_each_shape(dtype, ordered):
    spans = (2, 3, 5, 8, 15, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 513, 1100)
    shapes = [(1, span) for span in spans] + [(3, 24), (3, 25), (2, 65), (3, 130), (2, 600)]
    if dtype == np.float32:  # Each unrolled count of vectors, and heads that share vectors.
        shapes += [(1, span) for span in range(49, 250, 16)] + [
            (heads, 16) for heads in range(2, 10)
        ]
        shapes += [(2, 8), (18, 8), (12, 4), (5, 4), (8, 2), (72, 2), (7, 5), (6, 3), (4, 32)]
    indices, ids = random_ids(70, ROWS, seed=1, padding=0.05), random_ids(70, ROWS, ordered=ordered)
    problems = [integers(2, ROWS, *shape, dtype=dtype) for shape in shapes]

    def dot(tables):
        return jsegment.gather_dot(tables[0], indices, tables[1], ids, **NATIVE)

    for tables, result in zip(
        problems, on(Routes.dot, lambda x: [*map(dot, x)], problems), strict=True
    ):
        wanted = (np.float64(tables[0, indices]) * np.float64(tables[1, ids])).sum(-1)
        wanted[indices < 0] = 0
        np.testing.assert_array_equal(np.float64(result), np.float64(wanted.astype(dtype)))


@pytest.mark.parametrize(("heads", "span"), [(1, 530), (16, 32), (5, 100), (2, 256)])
def test_dot_products_over_packed_columns(heads, span):
    indices, ids = random_ids(3000, ROWS, seed=1, padding=0.01), random_ids(3000, ROWS)
    indices[-1500:] = -1  # A whole block of padding.
    table, weights, cotangent = problem(ROWS, len(ids), heads, span)
    result = on(Routes.dot | Routes.packed, jsegment.gather_dot, table, indices, cotangent, ids)
    assert np.array_equal(result, expected(table, weights, cotangent, indices, ids)[1])


@pytest.mark.parametrize("packed", [Routes(0), Routes.packed], ids=["in place", "packed"])
def test_each_count_of_held_vectors(paired, packed):
    spans = (32, 33, 48, 51, 64, 70, 80, 96, 97, 112, 128, 129, 160, 175, 192, 193, 256, 512)
    shapes = [(1, span) for span in spans] + [(heads, 16) for heads in range(2, 10)]
    shapes += [(2, 32), (3, 32), (4, 32), (2, 48), (2, 64), (2, 208), (16, 32)]
    indices = np.concatenate([random_ids(1100, 60) ** 2 // 60, 60 + random_ids(1100, 300)])
    indices, ids = in_order_for(paired, indices), random_ids(len(indices), 360, seed=1)
    ids[:900:50] = -1
    problems = [problem(360, len(ids), *shape, segments=360) for shape in shapes]
    results = on(
        paired | packed, lambda x: [gradients(*each, indices, ids) for each in x], problems
    )
    for arrays, got in zip(problems, results, strict=True):
        jax.tree.map(np.testing.assert_array_equal, got, expected(*arrays, indices, ids))


@pytest.mark.parametrize("kind", ["skewed", "short", "padded", "empty", "late"])
def test_edges_of_each_kind(paired, kind):
    rows, edges = 3000, 12_000
    indices, ids = in_order_for(paired, random_ids(edges, rows)), random_ids(edges, 50, seed=1)
    if kind == "skewed":
        indices[2000:9000] = indices[2000]
    elif kind == "padded":  # Whole chunks of it, at each end and between.
        indices[:2500], ids[5000:8000], indices[-2500:], ids[::7] = -1, 50, rows, -1
    elif kind == "empty":
        ids[:] = -1
    elif kind == "late":
        indices[-5] = 0
    arrays = problem(rows, edges, 4, 16)
    for given in indices, Segments.from_ids(indices, rows, validate=False):
        got, ran = observed(gradients, *arrays, given, ids, forced=paired)
        if kind != "empty":
            assert (ran == paired) == (kind != "late" or paired is Routes.sort_and_paired_sweep)
        jax.tree.map(np.testing.assert_array_equal, got, expected(*arrays, indices, ids))


def test_a_wrong_sort_stays_inside_the_arrays(paired):
    indices, ids = random_ids(9000, 3000), random_ids(9000, 50, seed=1)
    prepared, arrays = Segments.from_ids(indices, 3000), problem(3000, 9000, 1, 48)
    backwards = dataclasses.replace(prepared, order=prepared.order[::-1])
    got, _ = observed(gradients, *arrays, backwards, ids, forced=paired)
    jax.tree.map(np.testing.assert_array_equal, got, expected(*arrays, indices, ids))
    wild = dataclasses.replace(prepared, order=jnp.full(9000, 2**31 - 1))
    assert np.abs(observed(gradients, *arrays, wild, ids, forced=paired)[0][1]).max() <= 9 * 48


@pytest.mark.parametrize("heads", [1, 8])
def test_one_long_run_keeps_the_error_bound(paired, heads):
    # No piece of terms can move a float32 total that holds the first.
    cotangent = np.float32([1.0, 0.99 * 2.0**-30])[:, None, None] * np.ones((heads, 48), np.float32)
    ids = np.minimum(np.arange(40_000), 1)
    got, _ = on(
        paired, gradients, cotangent[:1], np.ones((len(ids), heads)), cotangent, ids * 0, ids
    )
    np.testing.assert_allclose(got[0], cotangent[ids].sum(0, dtype=float), rtol=1e-5)


def test_an_infinity_where_vectors_overlap_counts_once(paired):
    table, weights, cotangent = (np.abs(x) + 1 for x in problem(20, 700, 1, 67))
    cotangent[3, 0, 60] = np.inf
    indices, ids = random_ids(700, 20, ordered=True), random_ids(700, 50, seed=1)
    _, *wanted = oracle.gather_reduce("sum", table, indices, ids, 50, weights, cotangent)
    got = on(paired, gradients, table, weights, cotangent, indices, ids)
    jax.tree.map(np.testing.assert_array_equal, list(got), wanted)
    assert np.array_equal(
        on(Routes.dot, jsegment.gather_dot, table, indices, cotangent, ids), wanted[1]
    )
