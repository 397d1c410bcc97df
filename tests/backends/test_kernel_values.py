"""Signed zeros, and totals beyond float32's range, on each path through the CPU kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment._backends.spec import Factor, Operands, Scale, Slot, Spec
from jsegment._primitive.core import bind
from tests.support import FLOATS, KERNELS, assert_close, normal, random_ids, unsorted

pytestmark = [KERNELS, pytest.mark.usefixtures("x64"), pytest.mark.once]
ORDERS = pytest.mark.parametrize("ordered", [True, False], ids=["sorted", "shuffled"])
# Rows, width and segments. The long ones are cut into chunks or parts, which are merged.
SHAPES = pytest.mark.parametrize(
    "shape",
    [
        (40, 1, 16),
        (9000, 1, 3000),
        (300_000, 1, 9),
        (100_000, 3, 9),
        (900, 16, 50),
        (5000, 70, 9),
        (300, 600, 9),
    ],
    ids=str,
)


def check_signed_zeros(kind, dtype, shape, ordered, *, gather=False):
    """About half the results have one winning zero, at any place among the losing ones."""
    rows, width, segments = shape
    ids = random_ids(rows, segments, ordered=ordered)
    wins = np.random.default_rng(0).random((rows, width)) < 0.7 * segments / rows
    won = np.zeros((segments, width), bool)
    won[ids[np.nonzero(wins)[0]], np.nonzero(wins)[1]] = True
    winner = 0.0 if kind == "max" else -0.0
    data = np.where(wins, winner, -winner).astype(dtype)
    for implementation in ("native", "xla") if rows * width < 200_000 else ("native",):
        options = {"fill_value": -winner, "implementation": implementation}
        if gather:
            table, indices = data[::-1], np.arange(rows, dtype=np.int32)[::-1]
            got = jsegment.gather_reduce(table, indices, ids, segments, op=kind, **options)
        else:
            got = unsorted(kind)(data, ids, segments, **options)
        got = np.asarray(got).astype(np.float64)
        assert not got.any()
        np.testing.assert_array_equal(np.signbit(got), np.signbit(np.where(won, winner, -winner)))


@ORDERS
@SHAPES
@pytest.mark.parametrize("kind", ["max", "min"])
def test_zero_is_larger_than_minus_zero(kind, shape, ordered):
    for dtype in FLOATS:
        check_signed_zeros(kind, dtype, shape, ordered)
    check_signed_zeros(kind, np.float32, shape, ordered, gather=True)


def means(values, ids, segments):
    totals = np.zeros((segments, values.shape[1]))
    np.add.at(totals, ids, values)
    return totals / np.maximum(1, np.bincount(ids, minlength=segments))[:, None]


@ORDERS
@SHAPES
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_mean_whose_total_overflows(dtype, shape, ordered):
    rows, width, segments = shape
    ids, data = random_ids(rows, segments, ordered=ordered), normal(rows, width, dtype=dtype)
    data[ids == ids[-1], -1] = 3e38  # Perhaps only one task sees it.
    got = unsorted("mean")(data, ids, segments, implementation="native")
    expected = means(data.astype(np.float64), ids, segments)
    assert_close(got, expected, scale=np.abs(expected) + 1)


@pytest.mark.parametrize("width", [1, 3, 64])
def test_a_sum_over_a_root_whose_total_overflows(width):
    data, ids = np.full((10_000, width), 1e36, np.float32), np.zeros(10_000, np.int32)
    got = unsorted("sqrt_n")(data, ids, 2, fill_value=7, implementation="native")
    np.testing.assert_allclose(got, [[1e38] * width, [7] * width], rtol=1e-6)


def check_root_mean_square(dtype, size, shape, ordered):
    rows, width, segments = shape
    ids = random_ids(rows, segments, ordered=ordered)
    data = (normal(rows, width) * size).astype(dtype)
    center = np.full((segments + 1, width), size / 2, np.float32)
    spec = Spec(
        slot=Slot.segments,
        dtype=np.dtype(dtype),
        num_segments=segments + 1,
        scale=Scale.rms,
        factor=Factor.square,
        implementation="native",
    )
    operands = Operands(ids, probe=data, center=center, offset=center / 2, fill=dtype(-4))
    got = bind(spec, jax.tree.map(jnp.asarray, operands))
    expected = np.sqrt(means((data.astype(np.float64) - 0.75 * size) ** 2, ids, segments + 1))
    expected[np.bincount(ids, minlength=segments + 1) == 0] = -4
    assert_close(got, expected, scale=size)


@ORDERS
@SHAPES
def test_a_root_mean_square_whose_squares_are_out_of_range(shape, ordered):
    for size in (1, 1e20, 1e-25):
        check_root_mean_square(np.float32, size, shape, ordered)
    check_root_mean_square(np.float16, 1000, shape, ordered)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_does_not_cause_a_second_pass(special):
    """A second pass would round the other segments differently, as the overflow shows."""
    data, ids = normal(3000, 16), random_ids(3000, 50)

    def others(value):
        changed = np.where(ids[:, None] == 0, np.float32(value), data)
        return np.asarray(unsorted("mean")(changed, ids, 50, implementation="native"))[1:]

    assert not np.array_equal(others(3e38), others(1))
    assert np.array_equal(others(special), others(1))
