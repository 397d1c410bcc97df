"""Many small examples that share their ids run as one wide example, with the same results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests.support import KERNELS, assert_close, lowered, member, normal, random_ids, unsorted

pytestmark = KERNELS
ROWS, SEGMENTS, BATCH = 24, 7, (4, 100)
IDS, INDICES = random_ids(ROWS, 6, padding=0.2), random_ids(ROWS, ROWS, seed=1, padding=0.1)
DATA = normal(*BATCH, ROWS, 2).round(1)


def gathered(table, ids, segments, *, heads, **options):
    weights = normal(ROWS, *heads, seed=2).astype(table.dtype)
    return jsegment.gather_reduce(table, INDICES, ids, segments, weights=weights, **options)


FUNCTIONS = {
    "mean": functools.partial(unsorted("mean"), fill_value=3),
    "prod": unsorted("prod"),
    "max": functools.partial(unsorted("max"), fill_value=0, ties="split"),
    "min": functools.partial(unsorted("min"), fill_value=0, ties="first"),
    "masked max": functools.partial(unsorted("max"), fill_value=0, where=DATA[0, 0] > 0),
    "masked softmax": functools.partial(member("softmax"), where=DATA[0, 0] > 0),
    "weighted sum": functools.partial(gathered, heads=()),
    "weighted max": functools.partial(gathered, heads=(2,), op="max"),
    **{name: member(name) for name in ("normalize", "softmax", "cumsum", "median")},
}


def batched(name, implementation=None):
    return jax.vmap(
        jax.vmap(lambda x: FUNCTIONS[name](x, IDS, SEGMENTS, implementation=implementation))
    )


def value_and_gradient(function, x):
    def both(x):
        value, backward = jax.vjp(function, x)
        return value, *backward(normal(*value.shape, seed=3, dtype=value.dtype))

    return jax.jit(both)(x)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, np.float32) for name in FUNCTIONS), ("mean", jnp.bfloat16)]
)
def test_columns_agree_with_one_example_at_a_time(name, dtype):
    x = DATA.astype(dtype)
    got, expected = (value_and_gradient(batched(name, way), x) for way in (None, "native"))
    for ours, right in zip(got, expected, strict=True):
        assert_close(ours, right)


def test_the_kernel_gets_the_batch_inside_each_row():
    (call,) = (line for line in lowered(batched("mean"), DATA).splitlines() if "@jsegment_" in line)
    assert call.endswith("-> tensor<7x4x100x2xf32>")


def test_columns_inside_shard_map():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x = np.concatenate([DATA, -DATA])
    function = jax.shard_map(batched("max"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    got, expected = value_and_gradient(function, x), value_and_gradient(batched("max", "native"), x)
    for ours, right in zip(got, expected, strict=True):
        assert_close(ours, right)
