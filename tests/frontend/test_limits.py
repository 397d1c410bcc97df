"""Refusals come before any allocation, and heavy use stays right and leaks nothing."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jsegment
from jsegment import Segments
from tests import oracle
from tests.support import KERNELS, KINDS, assert_close, normal, random_ids, run_python, unsorted


def endless(dtype, *shape):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(np.zeros((), dtype), shape)


ROWS, IDS = endless(np.float32, 2**30, 64), endless(np.int64, 2**30)
# Each call, by what its error must say.
REFUSED = {
    "size of segment_ids is 2147483648": lambda: jsegment.segment_sum(
        endless("f", 2**31), endless("i", 2**31), 1
    ),
    "segment_ids is 2147483648": lambda: jsegment.segment_count(endless("i", 2**16, 2**15)),
    "num_segments is 2147483648": lambda: jsegment.segment_sum(ROWS, IDS, 2**31),
    "look like keys": lambda: jsegment.segment_sum([1.0], [2**30]),
    "keys and not positions": lambda: Segments.from_ids([2**30]),
    "rows in lengths is 2147483648": lambda: Segments.from_lengths([2**30] * 2),
    "rows in offsets is 2147483648": lambda: Segments.from_offsets([0, 2**31]),
    "size of indices is 2147483648": lambda: jsegment.gather_reduce(
        [1.0], endless("i", 2**16, 2**15)
    ),
    "table.shape.0. is 2147483648": lambda: jsegment.gather_reduce(endless("f", 2**31), [[0]]),
    "segment_ids must hold integers": lambda: jsegment.segment_sum(ROWS, endless("f", 2**30), 1),
    "needs real data": lambda: jsegment.segment_max(endless("F", 2**30), IDS, 1),
    "one id for each row": lambda: jsegment.segment_softmax(ROWS, IDS[1:]),
    "axis is 2": lambda: jsegment.segment_var(ROWS, IDS, axis=2),
    "must not be negative": lambda: jsegment.segment_sum(ROWS, IDS, -1),
    "ties must be one of": lambda: jsegment.segment_max(ROWS, IDS, ties="last"),
    "implementation must be one of": lambda: jsegment.segment_sum(ROWS, IDS, implementation="cuda"),
    "fill_value must be a scalar": lambda: jsegment.segment_sum(ROWS, IDS, fill_value=[0, 0]),
    "ddof must be at least 0": lambda: jsegment.segment_std(ROWS, IDS, ddof=-1),
    "q must be from 0 to 1": lambda: jsegment.segment_quantile(ROWS, IDS, q=2),
    "out_sharding must be": lambda: jsegment.segment_sum(ROWS, IDS, out_sharding="x"),
    "weights has shape": lambda: jsegment.gather_reduce(ROWS, IDS, IDS, weights=[1.0]),
    "one id for each index": lambda: jsegment.gather_reduce(ROWS, IDS, IDS[1:]),
    "num_segments must not be negative": lambda: jsegment.gather_reduce(ROWS, IDS, IDS, -1),
    "indices has 1 bags": lambda: jsegment.gather_reduce(ROWS, IDS, None, 2),
    "fill_value must be a number": lambda: jsegment.gather_reduce(ROWS, IDS, fill_value="zero"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_refusal_allocates_nothing_large(fault):
    tracemalloc.start()
    try:
        with pytest.raises((TypeError, ValueError), match=fault):
            REFUSED[fault]()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_eight_threads_at_once():
    def work(thread):
        kind = KINDS[thread % len(KINDS)]
        data = 1 + normal(40_000, 5, seed=thread) / 100
        ids = random_ids(40_000, 900, seed=thread, ordered=thread % 2, padding=0.1)
        first = unsorted(kind)(data, ids, 900)
        for _ in range(30):
            np.testing.assert_array_equal(unsorted(kind)(data, ids, 900), first)
        return first, kind, data, ids

    with jax.default_device(jax.devices("cpu")[0]), ThreadPoolExecutor(8) as pool:
        for result, *problem in pool.map(work, range(8)):
            assert_close(result, oracle.reduce(*problem, 900))


@KERNELS
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.newest
def test_many_calls_do_not_grow_the_process():
    # A leak of 16 bytes a call would exceed this.
    assert int(run_python("-m", "tests.frontend.many_calls")) < 1.5 * 2**20
