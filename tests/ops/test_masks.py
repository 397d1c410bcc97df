"""`where=`, against a NumPy loop over each column."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from tests import oracle
from tests.support import (
    FAMILY,
    KERNELS,
    KINDS,
    assert_close,
    check_second_order,
    integers,
    member,
    normal,
    pull_back,
    random_ids,
    temporary_bytes,
    unsorted,
)

ROWS, SIZE = 200, 6
IDS = random_ids(ROWS, SIZE - 1, padding=0.1)
MASK = normal(ROWS, 3, seed=3) > -0.5
MASK[IDS == 2, 1] = False
MASKED = {kind: unsorted(kind) for kind in KINDS}
MASKED |= {name: member(name) for name in FAMILY if name != "cumsum"}


def by_column(name, x, columns, size, fill):
    """The oracle, where each column has ids of its own."""
    loop = oracle.reduce if name in KINDS else oracle.family
    return np.stack([loop(name, *each, size, fill) for each in zip(x.T, columns.T, strict=True)], 1)


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_is_padding_for_its_column(name):
    x = np.where(MASK, 1 + normal(ROWS, 3) / 4, np.nan)
    function = functools.partial(MASKED[name], num_segments=SIZE, fill_value=7)
    columns = np.where(MASK, IDS[:, None], -1)
    expected = by_column(name, x, columns, SIZE, 7)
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


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("mean", jnp.bfloat16), ("max", np.float16), ("min", np.int32), ("sum", bool)],
)
def test_other_dtypes(kind, dtype, implementation):
    x, columns = integers(ROWS, 3).astype(dtype), np.where(MASK, IDS[:, None], -1)
    got = MASKED[kind](x, IDS, SIZE, where=MASK, fill_value=7, implementation=implementation)
    assert_close(got, by_column(kind, x.astype(np.float64), columns, SIZE, 7))


@pytest.mark.parametrize("width", [1, 19, 600])
def test_a_mean_that_threads_share(width):
    rows = 150_000 // width
    x, ids = normal(rows, width), random_ids(rows, SIZE, padding=0.1)
    total, count = (oracle.reduce("sum", y, ids, SIZE) for y in (x * (x > 0), 1 * (x > 0)))
    assert_close(jsegment.unsorted_segment_mean(x, ids, where=x > 0), total / count.clip(1))


@KERNELS
@pytest.mark.once
@pytest.mark.parametrize(
    ("rows", "size", "width", "ordered"),
    [
        (150_000, 6, 1, False),  # Totals in double.
        (50_000, 6, 3, False),
        (9000, 3000, 4, True),  # Short runs.
        (9000, 6, 16, True),  # Rows that would be read where they lie.
        (9000, 300, 19, False),
        (5200, 1026, 520, False),  # A sorted copy, and two panels.
    ],
)
def test_each_kernel(rows, size, width, ordered):
    ids = random_ids(rows, size, ordered=ordered, padding=0.01)
    # Each column repeats one of three, which keeps the oracle small.
    picks, kept = random_ids(width, 3), normal(rows, 3, seed=1) > 0
    x, slopes = np.where(kept, integers(rows, 3), np.nan), integers(size, 3, seed=2)
    columns = np.where(kept, ids[:, None], -1)

    @jax.jit
    def run(x, slopes, ids, mask):
        total, best = (
            functools.partial(MASKED[kind], segment_ids=ids, num_segments=size, where=mask)
            for kind in ("sum", "max")
        )
        return (
            total(x),
            best(x, fill_value=7),
            pull_back(total, x, slopes),
            pull_back(best, x, slopes),
        )

    total, best = by_column("sum", x, columns, size, 0), by_column("max", x, columns, size, 7)
    shares = np.where(columns >= 0, slopes[ids], 0)
    got = run(x[:, picks], slopes[:, picks], ids, kept[:, picks])
    for ours, expected in zip(got, (total, best, shares, shares * (x == best[ids])), strict=True):
        np.testing.assert_array_equal(ours, expected[:, picks])


@pytest.mark.parametrize("name", ["max", "softmax"])
def test_a_batch_of_masks_over_the_same_rows(name):
    x, masks = normal(ROWS, 3), np.stack([MASK, ~MASK])

    def loss(x, mask):
        return jnp.sin(MASKED[name](x, IDS, SIZE, where=mask, fill_value=1)).sum()

    together = jax.jit(jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, masks).sum()))
    alone = jax.jit(jax.grad(loss))
    assert_close(together(x), sum(alone(x, mask) for mask in masks))


@pytest.mark.usefixtures("x64")
def test_second_derivatives_of_a_softmax(implementation):
    function = functools.partial(
        jsegment.segment_softmax, where=MASK[:30], implementation=implementation
    )
    check_second_order(lambda x: function(x, IDS[:30], SIZE), normal(30, 3, dtype=np.float64))


@KERNELS
@pytest.mark.parametrize("name", ["mean", "max", "softmax", "argmin"])
def test_the_kernels_hold_no_masked_copy(name):
    x, ids = normal(5000, 32), random_ids(5000, SIZE)
    held = temporary_bytes(lambda x, i, m: MASKED[name](x, i, SIZE, where=m), x, ids, x > 0)
    assert held < x.nbytes // 8


@pytest.mark.parametrize("name", ["max", "var", "argmin"])
def test_no_rows(name):
    assert MASKED[name](np.ones((0, 3)), IDS[:0], 2, where=MASK[:0]).shape == (2, 3)


def test_refusals():
    with pytest.raises(TypeError, match="where must hold bools"):
        jsegment.segment_sum([1], [0], where=[1])
    with pytest.raises(ValueError, match=r"where\[:, None\]"):
        jsegment.segment_var(MASK, IDS, where=IDS > 0)
