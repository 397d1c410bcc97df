"""Ops that compare rows with their own statistics, on rows that XLA computes in the same program.

XLA may compute those rows anew for each use, and round them differently each time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import KERNELS, assert_close, member, normal

pytestmark = pytest.mark.optimized
each_route = pytest.mark.parametrize("route", [None, "xla", pytest.param("native", marks=KERNELS)])
# So few that the default takes XLA, or at a width of 3 mixes it with the kernels.
LENGTH, SEGMENTS = 5, 40
IDS = np.arange(LENGTH * SEGMENTS) // LENGTH


def scaled(x, y):
    return x * 0.3535


def shifted(x, y):
    return x * 0.3535 + y


each_input = pytest.mark.parametrize(
    ("compute", "dtype", "size", "row"),
    [
        (scaled, np.float32, 1e6, ()),
        (scaled, np.float32, 1e8, ()),
        (shifted, np.float32, 1e8, (3,)),
        (shifted, np.float32, 1e8, (8,)),
        (scaled, jnp.bfloat16, 1e3, ()),
        (shifted, jnp.bfloat16, 1e3, (3,)),
    ],
)


def equal_rows(size, row, dtype, seed):
    """Each segment's rows are equal, so the right results do not depend on how they are rounded."""
    return (size * (4 + normal(SEGMENTS, *row, seed=seed))).astype(dtype)[IDS]


def slopes(function, x):
    value, backward = jax.vjp(function, x)
    return backward(jnp.ones_like(value))[0]


@each_route
@each_input
@pytest.mark.parametrize(
    ("name", "options", "differentiated", "expected"),
    [
        ("softmax", {}, False, 1 / LENGTH),
        ("log_softmax", {}, False, -np.log(LENGTH)),
        ("logsumexp", {}, True, 1 / LENGTH),
        ("max", {}, True, 1),
        ("min", {"ties": "split"}, True, 1 / LENGTH),
        ("std", {}, True, 0),
        ("var", {}, False, 0),
        ("normalize", {}, False, 0),
    ],
)
def test_equal_rows(route, compute, dtype, size, row, name, options, differentiated, expected):
    op = functools.partial(member(name), segment_ids=IDS, implementation=route, **options)
    function = functools.partial(slopes, op) if differentiated else op
    x, y = (equal_rows(size, row, dtype, seed) for seed in (0, 1))
    got = jax.jit(lambda x, y: function(compute(x, y)))(x, y)
    assert_close(got, np.full(got.shape, expected))


@each_route
@each_input
def test_an_extreme_finds_its_own_row(route, compute, dtype, size, row):
    x, y = (equal_rows(size, row, dtype, seed) for seed in (0, 1))
    x[2::LENGTH] = 2 * np.abs(x[2::LENGTH]) + x.dtype.type(size)
    winners = np.broadcast_to(np.arange(2, len(IDS), LENGTH), (*row, SEGMENTS)).T

    @jax.jit
    def rows(x, y):
        z = compute(x, y)
        top = jsegment.segment_top_k(z, IDS, k=2, implementation=route)[1]
        return jsegment.segment_argmax(z, IDS, implementation=route), top[:, 0], top[:, 1] + 2

    for got in rows(x, y):
        np.testing.assert_array_equal(got, winners)


@each_route
@pytest.mark.parametrize("size", [1e6, 1e8])
def test_a_softmax_of_scaled_scores(route, size):
    x = equal_rows(size, (), np.float32, 0) + 10 * normal(len(IDS))
    got = jax.jit(lambda x: jsegment.segment_softmax(x * 0.3535, IDS, implementation=route))(x)
    assert_close(got, oracle.family("softmax", x * np.float32(0.3535), IDS, SEGMENTS))


@each_route
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("op", "share"), [("max", 1 / LENGTH), ("std", 0)])
def test_weighted_rows(route, dtype, op, share):
    table, weights = (equal_rows(1e3, row, dtype, len(row)) for row in ((3,), ()))

    @jax.jit
    def gradient(table, weights):
        reduce = functools.partial(
            jsegment.gather_reduce, op=op, weights=weights / 1024, implementation=route
        )
        return slopes(lambda x: reduce(x, np.arange(len(IDS)), IDS), table * 0.3535)

    expected = share * oracle.widen(weights)[:, None].repeat(3, 1) / 1024
    assert_close(gradient(table, weights), expected)


@each_route
@pytest.mark.parametrize("bias", [None, np.float32([0.1, 0.1])])
@pytest.mark.parametrize(("heads", "width"), [((), 2), ((), 8), ((3,), 8), ((8,), 3)])
def test_attention_with_large_equal_scores(route, bias, heads, width):
    query, key = (np.full((rows, *heads, width), 1e4, np.float32) for rows in (1, 2))
    value = np.stack([np.full((*heads, 1), each, np.float32) for each in (1, 3)])
    attend = functools.partial(
        jsegment.segment_attention, senders=[0, 1], receivers=[0, 0], implementation=route
    )
    for function in (attend, jax.jit(attend)):
        assert (function(query, key, value, bias=bias) == 2).all()


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_no_half_precision_value_is_changed(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    kept = (x.view(np.uint16) & 0x7F80 != 0) | (dtype == np.float16)  # Not float32's subnormals.
    got = jsegment.segment_max(x[kept], np.arange(kept.sum()), implementation="xla")
    np.testing.assert_array_equal(np.float32(got), np.float32(x[kept]))


def test_a_gpu_holds_no_rows_for_it():
    def loss(x):
        return jnp.vdot(jsegment.segment_softmax(x, IDS)[:SEGMENTS], jsegment.segment_max(x, IDS))

    traced = jax.jit(jax.grad(loss)).trace(normal(len(IDS), 3))
    assert "optimization_barrier" not in traced.lower(lowering_platforms=("cuda",)).as_text()
