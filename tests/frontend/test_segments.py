"""Prepared segments."""

import dataclasses
import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jsegment
from jsegment import Segments
from tests.support import FAMILY, KERNELS, NAMES, assert_close, normal, random_ids


def assert_describes(segments, ids, size):
    ids = np.asarray(ids, np.int32)
    counts = np.bincount(ids[ids >= 0], minlength=size)
    expected = {
        "ids": np.where(ids < 0, -1, ids),
        "counts": counts,
        "order": np.argsort(np.where(ids < 0, size, ids).ravel(), kind="stable"),
        "offsets": np.concatenate([[0], counts.cumsum()]),
    }
    assert segments.num_segments == size
    for field, values in expected.items():
        np.testing.assert_array_equal(
            getattr(segments, field), values.astype(np.int32), strict=True
        )


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("shape", "size"), [(0, 0), (0, 2), (3, 0), (9, 4), ((3, 5), 4), (200_000, 999)]
)
def test_from_ids(shape, size, wide):
    ids = 3 * random_ids(shape, size // 3 + (size > 0) * (size % 3 > 0), padding=0.2)
    with jax.enable_x64(wide):
        assert_describes(Segments.from_ids(ids, size), ids, size)
        assert_describes(jax.jit(lambda ids: Segments.from_ids(ids, size))(ids), ids, size)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("build", "vector", "rows", "ids"),
    [
        (Segments.from_lengths, [2, 1], 5, [0, 0, 1, -1, -1]),
        (Segments.from_lengths, [0, 2, 0, 1, 0], 3, [1, 1, 3]),
        (Segments.from_lengths, [], 2, [-1, -1]),
        (Segments.from_lengths, [0], 0, []),
        (Segments.from_offsets, [0, 2, 2, 3], 4, [0, 0, 2, -1]),
        (Segments.from_offsets, [2, 3, 5], 6, [-1, -1, 0, 1, 1, -1]),
        (Segments.from_offsets, [0], 0, []),
    ],
)
def test_from_lengths_and_offsets(build, vector, rows, ids, wide):
    size = len(vector) - (build is Segments.from_offsets)
    with jax.enable_x64(wide):
        assert_describes(build(vector, rows), ids, size)
        assert_describes(jax.jit(lambda v: build(v, rows))(np.array(vector, np.int8)), ids, size)
        assert_describes(
            build(vector), ids[: np.flatnonzero(np.array(ids) >= 0).max(initial=-1) + 1], size
        )


def test_unchecked_faults_give_valid_segments():
    assert_describes(Segments.from_ids([0, 9, 1], 2, validate=False), [0, -1, 1], 2)
    assert_describes(Segments.from_lengths([-4, 1, 9], 3, validate=False), [1, 2, 2], 3)
    assert_describes(
        Segments.from_lengths([1, 2**40, 2**31 - 1, 2, 1], 3, validate=False), [0, 1, 1], 5
    )
    assert_describes(Segments.from_offsets([-1, 2, 1, 9], 3, validate=False), [0, 0, 2], 3)


@pytest.mark.parametrize(
    ("build", "vector", "message"),
    [
        (Segments.from_ids, [0, 4], r"segment_ids\[1\] is 4"),
        (Segments.from_lengths, [1, -1], r"negative.*lengths\[1\] is -1"),
        (Segments.from_lengths, [3, 2], "covers 5 rows, but num_rows is 4"),
        (Segments.from_offsets, [0, 2, 1], r"decrease.*offsets\[2\] is 1"),
        (Segments.from_offsets, [-1, 2], r"negative.*offsets\[0\] is -1"),
        (Segments.from_offsets, [0, 5], "covers 5 rows, but num_rows is 4"),
    ],
)
def test_faults_are_refused_concrete_and_under_checkify(build, vector, message):
    with pytest.raises(ValueError, match=message):
        build(vector, 4)
    function = jax.jit(checkify.checkify(lambda v: build(v, 4, validate="checkify")))
    with pytest.raises(ValueError, match=message):
        function(jnp.array(vector))[0].throw()
    assert function(jnp.arange(len(vector)))[0].get() is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jax.jit(Segments.from_lengths)(jnp.ones(2, int)), TypeError, "num_rows is None"),
        (lambda: Segments.from_lengths([1.5]), TypeError, "lengths must hold integers"),
        (lambda: Segments.from_lengths([[1]]), ValueError, r"lengths has shape \(1, 1\)"),
        (lambda: Segments.from_lengths([2**30, 2**30]), ValueError, r"2\*\*31"),
        (lambda: Segments.from_offsets([]), ValueError, "and one more"),
        (
            lambda: jsegment.segment_sum([1], Segments.from_ids([0]), 2),
            ValueError,
            "is 2.*num_segments 1",
        ),
        (
            lambda: jsegment.segment_sum([1, 2], Segments.from_ids([0])),
            ValueError,
            r"\(1,\).*\(2,\)",
        ),
        (lambda: setattr(Segments.from_ids([0]), "ids", 0), dataclasses.FrozenInstanceError, "ids"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", [*NAMES, *(f"segment_{name}" for name in FAMILY)])
def test_every_function_takes_one(name):
    data, ids = normal(600, 16), random_ids(600, 7, padding=0.1)
    function = getattr(jsegment, name)
    assert_close(function(data, Segments.from_ids(ids, 8)), function(data, ids, 8, validate=False))


@KERNELS
def test_long_sums_are_accurate():
    segments = Segments.from_ids(np.arange(200_000) % 2)
    for width in (3, 16):
        got = jsegment.segment_sum(np.full((200_000, width), 0.1, np.float32), segments)
        np.testing.assert_allclose(got, 10000, rtol=1e-5)


def test_a_new_graph_does_not_retrace():
    chex.clear_trace_counter()
    function = jax.jit(chex.assert_max_traces(jsegment.segment_sum, n=1))
    assert function(jnp.arange(3), Segments.from_lengths([2, 1])).tolist() == [1, 2]
    assert function(jnp.arange(3), Segments.from_ids([1, 1, 0])).tolist() == [2, 1]


def test_vmap(implementation):
    ids, data = random_ids((3, 20), 4, padding=0.2), normal(3, 20, 16)
    batch = jax.vmap(lambda ids: Segments.from_ids(ids, 4))(ids)
    lengths = jax.vmap(lambda counts: Segments.from_lengths(counts, 20))(batch.counts)
    got = jax.vmap(lambda x, s: jsegment.segment_mean(x, s, implementation=implementation))(
        data, batch
    )
    for i in range(3):
        assert_describes(jax.tree.map(lambda leaf, i=i: leaf[i], batch), ids[i], 4)
        assert_close(got[i], jsegment.unsorted_segment_mean(data[i], ids[i], 4))
    np.testing.assert_array_equal(lengths.offsets, batch.offsets)
    with pytest.raises(ValueError, match="batch of Segments"):
        jsegment.segment_mean(data, batch)


def test_a_pickle_of_the_first_release_loads_whole():
    # Segments.from_ids([[2, 0, -1], [2, 4, 0]], 6), as commit da1a16c pickled it.
    segments = pickle.loads(Path(__file__).with_name("segments_da1a16c.pickle").read_bytes())
    assert type(segments) is Segments
    assert_describes(segments, [[2, 0, -1], [2, 4, 0]], 6)
    assert jax.jit(jsegment.segment_sum)(jnp.ones((2, 3)), segments).tolist() == [2, 0, 2, 0, 1, 0]


def test_a_new_pickle_names_the_public_path():
    stored = pickle.dumps(Segments.from_ids([1, -1, 0]))
    assert b"jsegment._" not in stored
    assert_describes(pickle.loads(stored), [1, -1, 0], 2)
