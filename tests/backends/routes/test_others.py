"""The routes that are not reductions: maps, moments, scans and selections."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment._backends.cpu import Routes
from tests import oracle
from tests.backends.routes.forcing import MARKS, NATIVE, on
from tests.support import integers, random_ids

pytestmark = MARKS


@pytest.mark.parametrize("ordered", [True, False])
def test_a_map_copies_rows_of_each_width(ordered):
    # The first block is whole, and the second has padding and ends within a turn.
    ids = random_ids(2003, 50, ordered=ordered)
    ids[1500:1503] = -1
    tables = [
        integers(50, n, dtype=t)
        for n in (1, 2, 3, 4, 8, 16, 40)
        for t in (np.float32, jnp.bfloat16)
    ]
    gather = functools.partial(jsegment.segment_gather, segment_ids=ids, **NATIVE)
    for table, result in zip(
        tables, on(Routes.map, lambda x: [*map(gather, x)], tables), strict=True
    ):
        assert np.array_equal(result, np.where(ids[:, None] < 0, 0, table[ids]))


@pytest.mark.parametrize("route", [Routes.stream_top, Routes.sort_and_select], ids=lambda x: x.name)
@pytest.mark.parametrize("width", [1, 5])
def test_the_top_of_skewed_segments(route, width):
    ids = np.random.default_rng(0).zipf(1.3, 40_000).astype(np.int32) % 3000 - 2
    data = integers(len(ids), width)
    top = functools.partial(jsegment.segment_top_k, num_segments=3000, k=17)
    _, got = on(route, top, data, ids, besides=Routes.map)
    for segment in (0, 1, 40, 2997):
        own = np.flatnonzero(ids == segment)
        wanted = own[np.argsort(-data[own], 0, kind="stable")[:17]]
        assert np.array_equal(got[segment, : len(wanted)], wanted)


def check_moments(data, ids, segments):
    functions = jsegment.segment_var, jsegment.segment_std, jsegment.segment_normalize
    var, std, scores = on(
        Routes.moments,
        lambda *x: [f(*x, segments) for f in functions],
        data,
        ids,
        besides=Routes.map,
    )
    rows, groups = data[ids >= 0].astype(float), ids[ids >= 0]
    counts = np.maximum(np.bincount(groups, minlength=segments), 1)
    with np.errstate(invalid="ignore"):
        deviations = rows - (np.bincount(groups, rows, segments) / counts)[groups]
    wanted = np.bincount(groups, deviations**2, segments) / counts
    np.testing.assert_allclose(var, wanted, rtol=2e-7)
    np.testing.assert_allclose(std, np.sqrt(wanted), rtol=2e-7)
    # The mean is not a float32, so these need what its rounding left.
    scores, spreads = np.asarray(scores)[ids >= 0], np.sqrt(wanted[groups] + 1e-5)
    np.testing.assert_allclose(scores, deviations / spreads, atol=2e-6)


@pytest.mark.parametrize(
    ("rows", "segments"),
    [
        (5000, 37),  # Blocks in which cells are often empty, and later ones.
        (60_000, 2**15),  # Both sides of the cells for which threads own some groups.
        (60_000, 2**15 + 1),
        (60_000, 20_000),  # Two parts, in which many cells are empty.
    ],
)
def test_moments_of_unsorted_rows_far_from_zero(rows, segments):
    data, ids = 2**22 + integers(rows), random_ids(rows, segments, padding=0.05)
    ids[[0, 1, -2, -1]] = 2, 1, 3, 4
    data[[0, 1, -2, -1]] = np.inf, np.nan, -np.inf, np.nan
    check_moments(data, ids, segments)


@pytest.mark.parametrize("segments", [50, 2**15 + 1])
def test_moments_of_long_runs_among_unsorted_rows(segments):
    ids = random_ids(9000, segments)
    ids[1024:5000] = np.sort(ids[1024:5000] % 20)
    ids[3072:3074] = ids[3072] + 1, ids[3072]
    check_moments(2**22 + integers(9000), ids, segments)


def spread_ids(rows, segments):
    """Few segments have rows, which keeps the oracle quick."""
    ids = random_ids(rows, 50, padding=0.01)
    return np.where(ids < 0, ids, ids * (segments // 50))


# With one owner of the segments, and with several.
@pytest.mark.parametrize(
    ("rows", "segments", "width"),
    [(33_000, 2**18, 4), (33_000, 2**18 + 1, 4), (9000, 50, 15), (9000, 50, 16)],
)
def test_cumsum(rows, segments, width):
    data, ids = integers(rows, width), spread_ids(rows, segments)
    wanted = oracle.per_row(lambda own, _: own.cumsum(0), data, ids, segments)
    assert np.array_equal(
        on(Routes.scan, lambda *x: jsegment.segment_cumsum(*x, segments), data, ids), wanted
    )


@pytest.mark.parametrize("segments", [50, 500])  # The same.
def test_the_gradient_of_a_product(segments):
    data, ids = np.float32(np.where(integers(33_000, 4) < 0, -1, 1)), spread_ids(33_000, segments)
    slopes = jax.grad(lambda x: jsegment.unsorted_segment_prod(x, ids, segments).sum())
    gradient = on(Routes.scan, slopes, data, besides=Routes.map | Routes.scatter)
    assert np.array_equal(gradient, oracle.gradient("prod", data, ids, np.ones((segments, 4))))
