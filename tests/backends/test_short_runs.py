"""The CPU's loop for sorted narrow rows in short runs."""

import jax
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import KERNELS, integers, random_ids, unsorted

pytestmark = [KERNELS, pytest.mark.once]
ROWS = 50


def ids_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_each_width_with_and_without_weights(dtype):
    ids, indices = np.sort(random_ids(2500, 900)), random_ids(2500, ROWS, seed=1)
    tables = [integers(ROWS, n, dtype=dtype) for n in (1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 31, 32, 33)]
    weights = integers(2500, dtype=dtype, seed=2)

    def reduce(table):
        return [
            jsegment.gather_reduce(table, indices, ids, 900, weights=each)
            for each in (None, weights)
        ]

    results = jax.jit(lambda tables: [reduce(table) for table in tables])(tables)
    for table, (plain, weighted) in zip(tables, results, strict=True):
        rows = table[indices]
        assert np.array_equal(plain, oracle.reduce("sum", rows, ids, 900))
        assert np.array_equal(weighted, oracle.reduce("sum", rows * weights[:, None], ids, 900))


@pytest.mark.parametrize("width", [1, 8, 20])
@pytest.mark.parametrize("op", ["sum", "mean", "sqrt_n"])
def test_stretches_of_every_kind_in_one_call(op, width):
    # Runs on both sides of kShortRun and of its half, gaps, hubs, and blocks of two runs.
    stretches = [[3], [4], [5], [8], [9], [1], [2, 0], [1] + [0] * 40, [2] * 300 + [63, 64, 129]]
    sizes = np.concatenate([np.resize(s, 9000 * len(s) // sum(s)) for s in stretches])
    ids = ids_of([*sizes, 1021, 1, 2, *[1] * 3000])
    segments = ids[-1] + 3
    table, indices = integers(ROWS, width), random_ids(len(ids), ROWS)
    result = jsegment.gather_reduce(table, indices, ids, segments, op=op, fill_value=7)
    wanted = oracle.reduce(op, table[indices], ids, segments)
    wanted[np.bincount(ids, minlength=segments) == 0] = 7
    np.testing.assert_allclose(result, wanted, rtol=2e-7)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_rows_of_one_vector_that_are_not_gathered(kind, dtype):
    # Both sides of each short_dense_run, gaps, and runs that cover the middle of a block.
    stretches = [[2], [5], [6], [8], [9], [16], [17], [1, 0, 3], [1] * 97 + [60]]
    ids = ids_of(np.concatenate([np.resize(s, 7500 * len(s) // sum(s)) for s in stretches]))
    segments, matrices = ids[-1] + 3, [integers(len(ids), n, dtype=dtype) for n in (1, 2, 4, 8, 16)]

    def reduce(matrices, ids):
        return [unsorted(kind)(x, ids, segments, fill_value=7) for x in matrices]

    wanted = oracle.reduce(kind, np.hstack(matrices), ids, segments, 7)
    assert np.array_equal(np.hstack(jax.jit(reduce)(matrices, ids)), wanted)


@pytest.mark.parametrize("width", [1, 3, 4])
@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_a_run_does_not_inherit_what_is_not_finite(kind, width):
    runs = np.ones((30_000, 3, width), np.float32)
    runs[::4, 2] = np.resize([np.nan, np.inf, -np.inf], (7500, width))
    runs[1::8, 0] = np.nan
    result = unsorted(kind)(runs.reshape(-1, width), ids_of([3] * len(runs)), len(runs))
    np.testing.assert_array_equal(result, getattr(runs, kind)(1))


def test_an_extreme_tells_the_zeros_apart():
    runs = np.resize(np.float32([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0], [0.0, 0.0]]), (2000, 2))
    data, ids = np.repeat(runs.reshape(-1, 1), 4, axis=1), ids_of([2] * len(runs))
    for kind, negative in ("max", np.signbit(runs).all(1)), ("min", np.signbit(runs).any(1)):
        assert (np.signbit(unsorted(kind)(data, ids, len(runs))) == negative[:, None]).all()


@pytest.mark.parametrize("before", [0, 1, 63, 700])
@pytest.mark.parametrize(("length", "width"), [(127, 2), (200, 1), (200, 2), (200, 3), (320, 2)])
def test_a_long_run_among_short_ones_is_accurate(before, length, width):
    # No small term can move a float32 total that holds the first.
    ids = ids_of([1] * before + [length] + [2] * 1000)
    data = np.full((len(ids), width), 0.99 * 2.0**-24, np.float32)
    data[before] = 1
    result = jsegment.segment_sum(data, ids, before + 1001)
    np.testing.assert_allclose(result[before], data[ids == before].sum(0, dtype=float), rtol=1e-5)
