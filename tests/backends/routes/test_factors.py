"""Ties and deviations on each route. A sweep computes them in registers."""

import jax
import numpy as np
import pytest

import jsegment
from jsegment._backends.cpu import Routes
from tests.backends.routes.forcing import MARKS, each_reduction, in_order_for, on
from tests.support import integers, random_ids

pytestmark = MARKS
ROWS, SEGMENTS = 60, 45


def tied(table, indices, ids, tolerance):
    """Whether each element of each live edge ties, and the two ends of those edges."""
    live = np.flatnonzero((indices >= 0) & (ids >= 0))
    rows, largest = table[indices[live]], np.full((SEGMENTS, table.shape[1]), -np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(largest, ids[live], rows)
        center = largest[ids[live]]
        tolerance = 1e-5 * np.minimum(np.abs(center), 1) if tolerance is None else tolerance
        near = (np.abs(rows - center) <= tolerance) | (rows == center)
    return near | (np.isnan(rows) & np.isnan(center)), indices[live], ids[live]


def summed(terms, groups, size):
    totals = np.zeros((size, terms.shape[1]))
    np.add.at(totals, groups, terms)
    return totals


def check_ties(route, widths, indices, ids, ties, tolerance):
    def derivatives(table, tangent, cotangent):
        def reduce(table):
            return jsegment.gather_reduce(
                table, indices, ids, SEGMENTS, op="max", ties=ties, tie_atol=tolerance
            )

        _, forward = jax.linearize(reduce, table)
        return forward(tangent), *jax.linear_transpose(forward, table)(cotangent)

    def draw(n):
        table = 7 * integers(ROWS, n) + integers(ROWS, n, seed=3)
        if tolerance is None:  # Results on either side of 1, and rows on either side of a tie.
            table = ((1 + 3e-6 * table.astype(float)) * np.resize([1e-9, -0.5, 2, -8], n)).astype(
                "f"
            )
        return table, integers(ROWS, n, seed=1), integers(SEGMENTS, n, seed=2)

    problems = [draw(width) for width in widths]
    for table, tangent, _ in problems:
        table[3, -1], table[4:9, 0], table[:, 1], table[::2, 2] = np.nan, np.inf, 0.0, -0.0
        table[7, 3], tangent[7, 3] = -99, np.nan  # It never ties, so it must not spread.
    results = on(
        route,
        lambda problems: [derivatives(*each) for each in problems],
        problems,
        besides=Routes.scatter,
    )
    for (table, tangent, cotangent), (pushed, pulled) in zip(problems, results, strict=True):
        mask, rows, groups = tied(table, indices, ids, tolerance)
        counts = np.maximum(summed(mask, groups, SEGMENTS), 1) if ties == "split" else 1
        sums = summed(np.where(mask, tangent[rows], 0), groups, SEGMENTS)
        np.testing.assert_allclose(pushed, sums / counts, rtol=2e-7)
        shares = mask * (cotangent / counts)[groups]
        error = np.abs(pulled - summed(shares, rows, ROWS))
        assert (error <= 1e-5 * summed(np.abs(shares), rows, ROWS)).all()


def mean(terms, groups, size):
    return summed(terms, groups, size) / np.bincount(groups, minlength=size).clip(1)[:, None]


def deviations(rows, groups, size):
    return rows - mean(rows, groups, size)[groups]


def check_deviations(route, widths, indices, ids):
    def value_and_gradient(table, cotangent):
        value, backward = jax.vjp(
            lambda x: jsegment.gather_reduce(x, indices, ids, SEGMENTS, op="var"), table
        )
        return value, *backward(cotangent)

    problems = [(1000 + integers(ROWS, n), integers(SEGMENTS, n, seed=2)) for n in widths]
    results = on(
        route,
        lambda problems: [value_and_gradient(*each) for each in problems],
        problems,
        besides=Routes.scatter,
    )
    live = (indices >= 0) & (ids >= 0)
    rows, groups = indices[live], ids[live]
    for (table, cotangent), (value, gradient) in zip(problems, results, strict=True):
        apart = deviations(table[rows].astype(float), groups, SEGMENTS)
        np.testing.assert_allclose(value, mean(apart**2, groups, SEGMENTS), rtol=1e-5)
        shares = 2 * apart * cotangent[groups] / np.bincount(groups)[groups, None]
        error = np.abs(gradient - summed(shares, rows, ROWS))
        assert (error <= 1e-5 * summed(np.abs(shares), rows, ROWS)).all()


def graph(route, edges=1300):
    indices, ids = random_ids(edges, ROWS, seed=1), random_ids(edges, SEGMENTS)
    indices[[5, edges // 2]] = ids[[700, edges - 3]] = -1
    return indices, in_order_for(route, ids)


@each_reduction
@pytest.mark.parametrize(
    ("ties", "tolerance"), [("split", 0), ("split", 1.5), ("all", 1), ("all", None)]
)
def test_ties_in_each_count_of_vectors(route, ties, tolerance):
    widths = (7, 8, 15, 16, 17, 33, 50, 64, 90, 129, 530) if tolerance == 0 else (16, 41, 130)
    check_ties(route, widths, *graph(route), ties, tolerance)


@each_reduction
def test_deviations_in_each_count_of_vectors(route):
    check_deviations(route, (7, 8, 11, 16, 17, 33, 50, 64, 90, 129), *graph(route))
    check_deviations(route, (24,), *graph(route, 20_000))


# Long runs, short ones, and a row for each segment.
@pytest.mark.parametrize("segments", [3, 900, 2200])
def test_consecutive_rows(segments):
    ids = np.sort(np.arange(2200) % segments)
    ids[[1030, 2150]] = -1
    live = ids >= 0

    def results(data):
        largest = jax.grad(
            lambda x: jsegment.unsorted_segment_max(x, ids, segments, ties="split").sum()
        )
        return jsegment.segment_var(data, ids, segments), largest(data)

    # Either side of one vector, and of kUnrolledVectors.
    arrays = [1000 + integers(2200, n) for n in (7, 8, 13, 16, 20, 64, 65, 128, 129)]
    for data, (var, shares) in zip(
        arrays,
        on(Routes.sweep, lambda x: [*map(results, x)], arrays, besides=Routes.map),
        strict=True,
    ):
        rows, groups = data[live].astype(float), ids[live]
        np.testing.assert_allclose(
            var, mean(deviations(rows, groups, segments) ** 2, groups, segments), 1e-5
        )
        largest = np.zeros((segments, data.shape[1]))
        np.maximum.at(largest, groups, rows)
        mask = rows == largest[groups]
        np.testing.assert_allclose(
            shares[live], mask / summed(mask, groups, segments)[groups], 2e-7
        )
