"""The best few rows, and padded batches, each against a NumPy loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jsegment import Segments, segment_from_dense, segment_to_dense, segment_top_k
from tests import oracle
from tests.support import (
    assert_close,
    normal,
    pull_back,
    random_ids,
)

ROWS, SIZE = 200, 6
IDS = random_ids(ROWS, SIZE - 1, padding=0.1)


def top_rows(x, ids, k, largest):
    rows = np.full((SIZE, k, x.shape[1]), -1)
    for segment, members in oracle.members(ids, SIZE):
        for c, column in enumerate(oracle.widen(x).T.astype(float)):
            keys = {
                row: (
                    column[row] != column[row],
                    np.nan_to_num(column[row], posinf=np.inf, neginf=-np.inf),
                )
                for row in members
            }
            best = sorted(members, key=keys.get, reverse=largest)[:k]
            rows[segment, : len(best), c] = best
    return rows


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [4, 5, 16, 17, 60])
def test_top_k(k, largest, implementation):
    x = normal(ROWS, 18).round()
    x[::7, 0], x[::2, 1], x[1::2, 1], x[:, 2] = np.nan, np.inf, -np.inf, -np.inf
    values, rows = segment_top_k(x, IDS, SIZE, k=k, largest=largest, implementation=implementation)
    expected = top_rows(x, IDS, k, largest)
    np.testing.assert_array_equal(rows, expected)
    worst = -np.inf if largest else np.inf
    assert_close(values, np.where(expected < 0, worst, x[expected, np.arange(18)]))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, jnp.bfloat16, bool])
def test_top_k_of_other_dtypes(dtype):
    x = (normal(ROWS, 1) * 9).astype(np.int32).astype(dtype)
    values, rows = segment_top_k(x[:, 0], IDS, SIZE, k=3)
    assert values.dtype == dtype
    np.testing.assert_array_equal(rows, top_rows(x, IDS, 3, True)[..., 0])


@pytest.mark.parametrize("width", [1, 19, 600])
def test_selections_that_threads_share(width):
    rows = 150_000 // width
    x, ids = normal(rows, width), random_ids(rows, SIZE, padding=0.1)
    dense, _ = segment_to_dense(x, ids, fill_value=-np.inf)
    assert_close(segment_top_k(x, ids, k=3)[0], -np.sort(-np.asarray(dense), 1)[:, :3])
    assert_close(segment_from_dense(dense, ids), x * (ids >= 0)[:, None])


def test_top_k_under_vmap_and_grad():
    def total(x, ids):
        return segment_top_k(x, ids, 2, k=2, fill_value=0)[0].sum()

    x, ids = jnp.array([3.0, 1, 2, np.nan]), jnp.array([[0, 0, 0, -1], [1, 0, -1, 5]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0)))(x, ids)
    assert (values.tolist(), slopes.tolist()) == ([5, 4], [[1, 0, 1, 0], [1, 1, 0, 0]])


def test_to_dense_and_back(implementation):
    x = np.where(IDS[:, None] < 0, np.nan, normal(ROWS, 2))
    to_dense = functools.partial(segment_to_dense, num_segments=SIZE, implementation=implementation)
    dense, mask = to_dense(x, IDS, fill_value=7)
    expected = np.full((SIZE, np.bincount(IDS[IDS >= 0]).max(), 2), 7.0)
    for segment, rows in oracle.members(IDS, SIZE):
        expected[segment, : len(rows)] = x[rows]
    assert_close(dense, expected)
    np.testing.assert_array_equal(mask, expected[..., 0] != 7)
    back = functools.partial(segment_from_dense, dense, implementation=implementation)
    assert_close(back(Segments.from_ids(IDS, SIZE), fill_value=np.nan), x)
    assert_close(pull_back(lambda x: to_dense(x, IDS)[0], x, dense), back(IDS))


def test_a_segment_that_is_too_long():
    x, ids, fault = (
        jnp.arange(4),
        jnp.array([1, 0, 1, 1]),
        "Segment 1 has 3 rows, but max_length is 2",
    )
    short = functools.partial(segment_to_dense, num_segments=2, max_length=2)
    assert jax.jit(short)(x, ids)[0].tolist() == [[1, 0], [0, 2]]
    assert jax.jit(segment_from_dense)(x.reshape(2, 2), ids).tolist() == [2, 0, 3, 0]
    with pytest.raises(ValueError, match=fault):
        short(x, ids)
    checked = checkify.checkify(jax.jit(functools.partial(short, validate="checkify")))
    assert fault in checked(x, ids)[0].get()


def test_empty_shapes():
    x, none = np.ones((2, 3), np.float32), np.zeros(0, int)
    assert segment_top_k(x[:0], none, 2, k=1)[1].tolist() == [[[-1] * 3]] * 2
    assert segment_top_k(x, [0, 1], k=0)[0].shape == (2, 0, 3)
    assert segment_to_dense(x[:0], none, 2)[0].shape == (2, 0, 3)
    assert not segment_to_dense(x[:0], none, 2, max_length=1)[1].any()
    assert segment_from_dense(np.ones((2, 0)), [-1]).tolist() == [0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: segment_top_k([1], [0], k=-1), ValueError, "k must not be negative"),
        (lambda: segment_top_k([1j], [0], k=1), TypeError, "needs real data"),
        (lambda: segment_top_k([1], [0], 2**20, k=2**20), ValueError, "num_segments × k"),
        (
            lambda: jax.jit(lambda i: segment_to_dense(i, i, 2))(IDS),
            TypeError,
            "max_length is None",
        ),
        (lambda: segment_from_dense([1], [0]), ValueError, "dense has shape"),
        (lambda: segment_from_dense([[1]], [0, 0]), ValueError, r"dense.shape\[1\] is 1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
