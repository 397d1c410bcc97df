"""`where=`, the best few rows, and padded batches, each against a NumPy loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jsegment
from jsegment import Segments, segment_from_dense, segment_to_dense, segment_top_k
from tests import oracle
from tests.support import (
    FAMILY,
    KINDS,
    assert_close,
    member,
    normal,
    pull_back,
    random_ids,
    unsorted,
)

ROWS, SIZE = 200, 6
IDS = random_ids(ROWS, SIZE - 1, padding=0.1)
MASK = normal(ROWS, 3, seed=3) > -0.5
MASK[IDS == 2, 1] = False
MASKED = {kind: unsorted(kind) for kind in KINDS}
MASKED |= {name: member(name) for name in FAMILY if name != "cumsum"}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_is_padding_for_its_column(name):
    x = np.where(MASK, 1 + normal(ROWS, 3) / 4, np.nan)
    function = functools.partial(MASKED[name], num_segments=SIZE, fill_value=7)
    columns = np.where(MASK, IDS[:, None], -1)
    loop = oracle.reduce if name in KINDS else oracle.family
    expected = np.stack([loop(name, x[:, c], columns[:, c], SIZE, 7) for c in range(3)], 1)
    assert_close(function(x, IDS, where=MASK), expected)
    assert_close(function(x[:, 1], IDS, where=MASK[:, 1]), expected[:, 1])
    if not name.startswith("arg"):
        forms = (
            lambda x: function(x, IDS, where=MASK),
            lambda x: jax.vmap(function, 1, 1)(x, columns),
        )
        slopes = jax.jit(
            lambda x: [pull_back(f, x, normal(*expected.shape, seed=1)) for f in forms]
        )(x)
        assert_close(*slopes)
        assert not slopes[0][~MASK].any()


@pytest.mark.parametrize("shape", [(), (3,), (ROWS, 1), (2, 1, 1), (2, ROWS, 1), (1, ROWS, 3)])
def test_a_mask_broadcasts(shape):
    x, mask = normal(2, ROWS, 3), np.asarray(normal(*shape, seed=4) > -0.7)
    got = jsegment.segment_mean(x, Segments.from_ids(IDS, SIZE), axis=1, where=mask)
    kept = np.broadcast_to(mask, x.shape)
    total, count = (oracle.reduce("sum", y.swapaxes(0, 1), IDS, SIZE) for y in (x * kept, kept * 1))
    assert_close(got, (total / count.clip(1)).swapaxes(0, 1))


@pytest.mark.parametrize(
    ("ties", "shares"), [("all", [1, 1]), ("split", [0.5, 0.5]), ("first", [1, 0])]
)
def test_what_is_left_out_never_ties(ties, shares):
    x, mask, ids = np.full((3, 2), -np.inf), np.array([[0, 0], [1, 0], [1, 0]], bool), [0, 0, 0]
    best = functools.partial(jsegment.segment_max, segment_ids=ids, where=mask, ties=ties)
    assert best(x).tolist() == [[-np.inf, 0]]
    assert pull_back(best, x, np.ones((1, 2))).T.tolist() == [[0, *shares], [0, 0, 0]]
    for data in (x, np.zeros((3, 2), np.uint8), np.zeros((3, 2), bool)):
        assert jsegment.segment_argmax(data, ids, where=mask).tolist() == [[1, -1]]


@pytest.mark.parametrize("name", ["mean", "max", "std", "softmax"])
def test_a_mask_across_devices(name):
    x, function = normal(ROWS, 3), functools.partial(MASKED[name], num_segments=SIZE)
    parts = (y.reshape(2, -1, *y.shape[1:]) for y in (x, IDS, MASK))
    got = jax.vmap(lambda x, i, m: function(x, i, where=m, axis_name="d"), axis_name="d")(*parts)
    got = got.reshape(x.shape) if name == "softmax" else got[0]
    assert_close(got, function(x, IDS, where=MASK))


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
    expected = oracle.reduce("sum", x * (x > 0), ids, SIZE) / oracle.reduce(
        "sum", 1 * (x > 0), ids, SIZE
    ).clip(1)
    assert_close(jsegment.unsorted_segment_mean(x, ids, where=x > 0), expected)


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
    for name in ("max", "var", "argmin"):
        assert MASKED[name](x[:0], none, 2, where=x[:0] > 0).shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jsegment.segment_sum([1], [0], where=[1]), TypeError, "where must hold bools"),
        (lambda: jsegment.segment_var(MASK, IDS, where=IDS > 0), ValueError, r"where\[:, None\]"),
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
