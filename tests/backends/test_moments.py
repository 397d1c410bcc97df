"""The CPU's one pass for the mean and the variance of scalars."""

import jax
import numpy as np
import pytest

import jsegment
from tests.support import KERNELS, integers, random_ids

pytestmark = [KERNELS, pytest.mark.once]


def check(data, ids, segments):
    functions = jsegment.segment_var, jsegment.segment_std, jsegment.segment_normalize
    var, std, scores = jax.jit(lambda *args: [f(*args, segments) for f in functions])(data, ids)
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
        (5000, 37),  # Blocks before kEdgesToMeetGroup, and after it.
        (60_000, 2**15),  # Both sides of the cells for which threads own some groups.
        (60_000, 2**15 + 1),
        (60_000, 20_000),  # Two parts, in which many cells are empty.
    ],
)
def test_unsorted_rows_far_from_zero(rows, segments):
    data, ids = 2**22 + integers(rows), random_ids(rows, segments, padding=0.05)
    ids[[0, 1, -2, -1]] = 2, 1, 3, 4
    data[[0, 1, -2, -1]] = np.inf, np.nan, -np.inf, np.nan
    check(data, ids, segments)


@pytest.mark.parametrize("segments", [50, 2**15 + 1])
def test_long_runs_among_unsorted_rows(segments):
    ids = random_ids(9000, segments)
    ids[1024:5000] = np.sort(ids[1024:5000] % 20)
    ids[3072:3074] = ids[3072] + 1, ids[3072]
    check(2**22 + integers(9000), ids, segments)
