"""The CPU's totals in double, for unsorted rows of up to seven columns."""

import jax
import numpy as np
import pytest

from tests import oracle
from tests.support import KERNELS, assert_close, integers, random_ids, unsorted

pytestmark = [KERNELS, pytest.mark.once]


# Both sides of kEdgesForWideCell, blocks that end on a whole turn or not, and several parts.
@pytest.mark.parametrize(
    ("rows", "segments"), [(3066, 511), (3066, 512), (3072, 9), (140_001, 700)]
)
@pytest.mark.parametrize("padding", [0, 0.3])
def test_each_width_with_and_without_counts(rows, segments, padding):
    ids = random_ids(rows, segments - 2, padding=padding)
    matrices = [integers(rows, width) for width in range(1, 9)]
    for matrix in matrices:
        matrix[ids < 0] = np.nan
        matrix[np.argmax(ids == 3), 0] = np.inf  # It is read along with the row before it.
    calls = [("sum", None), ("sum", 7), ("mean", 7)]

    def reduce(x, ids):
        return [unsorted(kind)(x, ids, segments, fill_value=fill) for kind, fill in calls]

    results = jax.jit(lambda matrices, ids: [reduce(x, ids) for x in matrices])(matrices, ids)
    for matrix, each in zip(matrices, results, strict=True):
        for (kind, fill), result in zip(calls, each, strict=True):
            assert_close(result, oracle.reduce(kind, matrix, ids, segments, fill or 0), scale=0)


@pytest.mark.parametrize(
    ("segments", "width"), [(2**17, 3), (2**17 + 1, 3), (2**16, 5), (2**16 + 1, 5)]
)
def test_a_long_sum_on_both_sides_of_the_most_cells(segments, width):
    ids = np.arange(6 * segments) % 2
    data = np.full((len(ids), width), 2**-24, np.float32)
    data[:2] = 1
    result = np.asarray(unsorted("sum")(data, ids, segments))
    np.testing.assert_allclose(result[:2], 1 + (3 * segments - 1) * 2**-24, rtol=1e-5)
    assert not result[2:].any()


@pytest.mark.parametrize("width", [2, 4, 5])
def test_the_last_columns_of_wide_rows(width):
    data, ids = integers(700, 512 + width), random_ids(700, 9, padding=0.1)
    assert np.array_equal(unsorted("sum")(data, ids, 9), oracle.reduce("sum", data, ids, 9))


def test_a_mean_whose_sum_overflows():
    data = np.full((700, 3), 3e38, np.float32)
    assert_close(unsorted("mean")(data, random_ids(700, 9), 9), data[:9])


@pytest.mark.parametrize(("rows", "segments"), [(30_000, 15_000), (30_000, 15_001)])
def test_scalars_on_both_sides_of_the_edges_for_a_cell(rows, segments):
    data, ids = integers(rows), random_ids(rows, segments, padding=0.01)
    wanted = np.bincount(ids[ids >= 0], data[ids >= 0], segments)
    assert np.array_equal(unsorted("sum")(data, ids, segments), wanted)


@pytest.mark.parametrize("segments", [2**14, 2**14 + 1])
def test_both_sides_of_the_cells_that_are_asked_for_early(segments):
    data, ids = integers(7 * segments, 5), random_ids(7 * segments, segments)
    ids[: 2 * segments : 7] = -1
    wanted = [np.bincount(ids[ids >= 0], column[ids >= 0], segments) for column in data.T]
    assert np.array_equal(np.asarray(unsorted("sum")(data, ids, segments)).T, wanted)
