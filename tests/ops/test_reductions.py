"""Values: empty segments, padding, axes, dtypes and accuracy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import FLOATS, KERNELS, KINDS, NAMES, assert_close, normal, random_ids, unsorted

pytestmark = pytest.mark.once


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_oracle(implementation, name):
    data, ids = normal(40, 2, 3), random_ids(40, 9, ordered=not name.startswith("un"), padding=0.2)
    data[ids < 0] = np.nan
    got = getattr(jsegment, name)(data, ids, 11, fill_value=-2, implementation=implementation)
    chex.assert_type(got, np.float32)
    assert_close(got, oracle.reduce(name.partition("segment_")[2], data, ids, 11, -2))


@pytest.mark.parametrize(
    ("dtype", "largest", "lowest"),
    [
        (np.float32, np.finfo(np.float32).max, -np.finfo(np.float32).max),
        (np.float16, 65504, -65504),
        (np.int32, 2**31 - 1, 1 - 2**31),
        (np.int8, 127, -127),
        (np.uint8, 255, 0),
        (np.bool_, True, False),
    ],
)
def test_empty_segments(dtype, largest, lowest):
    special = {"unsorted_segment_max": lowest, "unsorted_segment_min": largest}
    for name in NAMES:
        got = getattr(jsegment, name)(np.ones(200, dtype), np.ones(200, int), 3)
        expected = special.get(name, int(name.endswith("prod")))
        assert got.tolist()[::2] == [expected] * 2, name


@pytest.mark.parametrize("ids", [[0, 2, 2, 2], [2, 0, 2, 2]])
@pytest.mark.parametrize("features", [(), (3,), (20,)])
@pytest.mark.parametrize("segments", [3, 30])
def test_a_segment_is_empty_by_count_and_not_by_value(implementation, ids, features, segments):
    for kind, value in (("max", -np.inf), ("min", np.inf), ("sum", 0.0), ("prod", 1.0)):
        data = np.full((4, *features), value, np.float32)
        got = unsorted(kind)(data, ids, segments, fill_value=5, implementation=implementation)
        assert_close(got, oracle.reduce(kind, data, ids, segments, 5))
    lowest = np.full((4, *features), -(2**31), np.int32)
    got = unsorted("max")(lowest, ids, segments, fill_value=5, implementation=implementation)
    assert_close(got, oracle.reduce("max", lowest, ids, segments, 5))


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_nan_propagates_from_any_position(implementation, kind, nan):
    data = np.where(np.eye(40, dtype=bool), np.float32(nan), normal(40, 40))
    for rows in (data, data.T):
        got = unsorted(kind)(rows, np.indices((40, 40))[0], implementation=implementation)
        assert np.isnan(got).all()
    assert np.isnan(unsorted(kind)(data, np.zeros(40, int), implementation=implementation)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "segments", "width"), [(0, 3, 2), (4, 0, 2), (4, 3, 0), (0, 0, 0)]
)
def test_zero_sizes(implementation, kind, rows, segments, width):
    data, ids = normal(rows, width), random_ids(rows, segments)

    def function(x):
        return unsorted(kind)(x, ids, segments, fill_value=3, implementation=implementation)

    assert_close(function(data), oracle.reduce(kind, data, ids, segments, 3))
    assert_close(jax.grad(lambda x: function(x).sum())(data), np.zeros_like(data))


def test_num_segments_is_inferred():
    assert jsegment.segment_sum([1, 2], [0, 3]).tolist() == [1, 0, 0, 2]
    assert jsegment.segment_sum([1, 2], [-1, -5]).shape == (0,)
    assert jsegment.segment_sum([], []).shape == (0,)
    ids = jnp.array([0, 1])
    assert jax.jit(lambda x: jsegment.segment_sum(x, ids))(jnp.ones(2)).shape == (2,)


@pytest.mark.parametrize(("axis", "rank"), [(1, 1), (-1, 1), (0, 2), (1, 2), (-3, 3)])
def test_axis_and_ids_of_any_rank(implementation, axis, rank):
    data, start = normal(2, 5, 3, 4), axis % 4
    ids = random_ids(data.shape[start : start + rank], 4)
    rows = data.reshape(*data.shape[:start], -1, *data.shape[start + rank :])
    expected = oracle.reduce("mean", np.moveaxis(rows, start, 0), ids.ravel(), 4)
    got = unsorted("mean")(data, ids, 4, axis=axis, implementation=implementation)
    assert_close(got, np.moveaxis(expected, 0, start))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint16, np.int32, np.int64, np.complex64])
def test_dtypes_follow_jax_numpy(dtype, wide):
    with jax.enable_x64(wide):
        data, ids = (normal(200) * 3 + 20).astype(dtype), random_ids(200, 100)
        data = np.asarray(jnp.asarray(data))
        for kind in KINDS[:4] if dtype == np.complex64 else KINDS:
            got = unsorted(kind)(data, ids, 100, fill_value=0)
            chex.assert_type(
                got, jnp.mean(data).dtype if kind in ("mean", "sqrt_n") else data.dtype
            )
            expected = oracle.reduce(kind, data, ids, 100, 0)
            assert_close(got, expected, scale=np.abs(expected))


def test_bools():
    data, ids = np.array([True, True, False, True, False]), [0, 0, 1, 1, 2]
    assert jsegment.segment_sum(data, ids).tolist() == [2, 1, 0]
    chex.assert_type(jsegment.segment_sum(data, ids), jnp.sum(data).dtype)
    assert jsegment.segment_mean(data, ids).tolist() == [1, 0.5, 0]
    for op, expected in (("max", [1, 1, 0]), ("min", [1, 0, 0]), ("prod", [1, 0, 0])):
        chex.assert_trees_all_equal(unsorted(op)(data, ids), jnp.array(expected, bool), strict=True)


def test_integers_wrap_in_sums_but_not_in_means(implementation):
    assert jsegment.segment_sum(np.int8([100, 100]), [0, 0]).tolist() == [-56]
    assert jsegment.segment_mean(np.int8([100, 100]), [0, 0]).tolist() == [100]
    large = np.int32([2**30] * 4)
    assert jsegment.segment_sum(large, [0] * 4, implementation=implementation).tolist() == [0]
    assert jsegment.segment_mean(large, [0] * 4, implementation=implementation).tolist() == [2**30]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_ids_of_any_dtype(implementation, dtype):
    top = min(np.iinfo(dtype).max, 255)
    ids = np.array([1, top, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    expected = oracle.reduce("sum", [1.0, 2, 4, 8], ids, 256)
    for given in (ids, jnp.asarray(ids)):
        got = unsorted("sum")(
            [1.0, 2, 4, 8], given, 256, validate=False, implementation=implementation
        )
        assert_close(got, expected)
    assert jsegment.segment_sum([1.0, 2], ids[:2], 256, implementation=implementation)[top] == 2


@pytest.mark.parametrize("wide", [False, True])
def test_large_ids_do_not_wrap_into_range(implementation, wide):
    ids = np.array([2**32, 1, -(2**32) + 1])
    with jax.enable_x64(wide):
        given = jnp.asarray(ids) if wide else ids
        got = unsorted("sum")([1.0, 2, 4], given, 2, validate=False, implementation=implementation)
    assert got.tolist() == [0, 2]


def test_a_broken_promise_of_order_gives_the_right_result(implementation):
    function = jax.jit(
        lambda x, ids: jsegment.segment_sum(x, ids, 2, implementation=implementation)
    )
    assert function(jnp.array([1, 2, 3]), jnp.array([1, 0, 1])).tolist() == [2, 4]
    assert function(jnp.array([1, 2, 3]), jnp.array([1, 2, 1])).tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("features", [(), (3,), (40,)])
@pytest.mark.parametrize("ordered", [True, False])
def test_half_precision_accumulates_in_float32(implementation, dtype, features, ordered):
    ids = np.arange(8192) // 4096 if ordered else np.arange(8192) % 2
    ones = np.ones((8192, *features), dtype)
    assert (unsorted("sum")(ones, ids, implementation=implementation) == 4096).all()
    assert unsorted("sum")(ones[:1000], [0] * 1000, implementation=implementation).min() == 1000
    data = np.concatenate([ones[:500], 3 * ones[:500]]).astype(dtype)
    assert (jsegment.segment_mean(data, [0] * 1000, implementation=implementation) == 2).all()


@KERNELS
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_half_precision_value_is_read_and_rounded_exactly(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    pairs = np.stack([every, np.random.default_rng(0).permutation(every), np.roll(every, 1)])
    with np.errstate(all="ignore"):
        wide = pairs.astype(np.float32)
        pairs[np.abs(wide) < 1e-30] = 0  # XLA's threads flush float32 subnormals.
        for rows in (pairs[:2], pairs[::2]):
            expected = rows.astype(np.float32).sum(0).astype(dtype).astype(np.float32)
            got = jsegment.segment_sum(rows, [0, 0], implementation="native")[0]
            np.testing.assert_array_equal(np.asarray(got, np.float32), expected)


@KERNELS
class TestAccuracy:
    def test_a_tenth_100_000_times(self):
        tenths = np.full(200_000, 0.1, np.float32)
        assert jsegment.segment_sum(tenths[:100_000], np.zeros(100_000, int)).tolist() == [10000]
        assert unsorted("sum")(tenths, np.arange(200_000) % 2).tolist() == [10000, 10000]
        assert jsegment.segment_sum(tenths, np.arange(200_000) % 2 - 1).tolist() == [10000]

    @pytest.mark.parametrize("features", [(), (2,), (7,), (32,), (70,)])
    @pytest.mark.parametrize("ordered", [True, False])
    @pytest.mark.parametrize("segments", [2, 5000, 40_000])
    def test_long_sums(self, features, ordered, segments):
        # Each small term alone is lost against the first.
        data = np.full((200_000, *features), 2**-24, np.float32)
        ids = np.arange(200_000) // 100_000 if ordered else np.arange(200_000) % 2
        data[[0, np.argmax(ids)]] = 1
        got = unsorted("sum")(data, ids, segments)[:2]
        np.testing.assert_allclose(got, 1 + 99_999 * 2**-24, rtol=1e-5)


def test_a_product_is_taken_in_row_order(implementation):
    data = np.float32([1e30, 1e-30] * 600)
    got = jsegment.segment_prod(data, [0] * 1200, implementation=implementation)
    np.testing.assert_allclose(got, 1, rtol=1e-4)
