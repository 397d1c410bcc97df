"""The CPU's scans of shuffled rows, with one owner of the segments and with several."""

import jax
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import KERNELS, integers, random_ids

pytestmark = [KERNELS, pytest.mark.once]


def spread_ids(rows, segments):
    """Few segments have rows, which keeps the oracle quick."""
    ids = random_ids(rows, 50, padding=0.01)
    return np.where(ids < 0, ids, ids * (segments // 50))


# Both sides of kLoneSumBytes, and of kOwnedRowBytes.
@pytest.mark.parametrize(
    ("rows", "segments", "width"),
    [(33_000, 2**18, 4), (33_000, 2**18 + 1, 4), (9000, 50, 15), (9000, 50, 16)],
)
def test_cumsum(rows, segments, width):
    data, ids = integers(rows, width), spread_ids(rows, segments)
    wanted = oracle.per_row(lambda own, _: own.cumsum(0), data, ids, segments)
    assert np.array_equal(jsegment.segment_cumsum(data, ids, segments), wanted)


@pytest.mark.parametrize("segments", [50, 500])  # Both sides of kLoneProductBytes.
def test_the_gradient_of_a_product(segments):
    data, ids = np.float32(np.where(integers(33_000, 4) < 0, -1, 1)), spread_ids(33_000, segments)
    gradient = jax.grad(lambda x: jsegment.unsorted_segment_prod(x, ids, segments).sum())(data)
    assert np.array_equal(gradient, oracle.gradient("prod", data, ids, np.ones((segments, 4))))
