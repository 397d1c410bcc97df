"""A weighted gather's two gradients, which travel as one equation."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment._backends import cpu
from tests.support import KERNELS, integers, lowered, random_ids

ROWS, EDGES = 20, 400
INDICES, IDS = random_ids(EDGES, ROWS, ordered=True), random_ids(EDGES, ROWS, seed=1)
TABLE, WEIGHTS = integers(ROWS, 32), integers(EDGES, seed=1)
COTANGENT = integers(ROWS, 32, seed=2)


def ours(table, weights, **options):
    return jsegment.gather_reduce(table, INDICES, IDS, ROWS, weights=weights, **options)


def plain(table, weights):
    return jax.ops.segment_sum(jnp.asarray(table)[INDICES] * weights[:, None], IDS, ROWS)


def backward(function, table, weights, cotangent=COTANGENT):
    return jax.vjp(function, table, weights)[1](jnp.asarray(cotangent))


def in_a_scan(function, table, weights):
    def step(total, sign):
        return total + jax.checkpoint(function)(table * sign, weights), None

    return jax.lax.scan(step, jnp.zeros_like(table), jnp.float32([1, 2]))[0]


@jax.custom_jvp
def frozen(x):
    return x


frozen.defjvp(lambda primals, tangents: (primals[0], jnp.zeros_like(tangents[0])))

TRANSFORMATIONS = {
    "vjp": backward,
    "jvp": lambda f, x, w: jax.jvp(f, (x, w), (x + 1, w - 1)),
    "jvp of vjp": lambda f, x, w: jax.jvp(functools.partial(backward, f), (x, w), (x + 1, w - 1)),
    "vjp of vjp": lambda f, x, w: jax.vjp(functools.partial(backward, f), x, w)[1]((x + 1, w - 1)),
    "transpose of vjp": lambda f, x, w: jax.linear_transpose(jax.vjp(f, x, w)[1], x)((x, w)),
    "batched cotangents": lambda f, x, w: jax.vmap(jax.vjp(f, x, w)[1])(jnp.stack([x, x + 1])),
    "batched tables": lambda f, x, w: jax.vmap(backward, (None, 0, None), (None, 0))(
        f, jnp.stack([x, x + 1]), w
    ),
    "one known tangent": lambda f, x, w: backward(lambda x, w: f(frozen(x), w), x, w),
    "scan and remat": lambda f, x, w: backward(functools.partial(in_a_scan, f), x, w),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_agree_with_plain_jax(name):
    def both(table, weights):
        return [TRANSFORMATIONS[name](function, table, weights) for function in (ours, plain)]

    chex.assert_trees_all_equal(*jax.jit(both)(TABLE, WEIGHTS))


def test_without_jit_and_exported():
    gradients, wanted = functools.partial(backward, ours), backward(plain, TABLE, WEIGHTS)
    with jax.disable_jit():
        chex.assert_trees_all_equal(gradients(TABLE, WEIGHTS), wanted)
    exported = jax.export.export(jax.jit(gradients))(TABLE, WEIGHTS)
    assert "custom_call" not in exported.mlir_module()
    chex.assert_trees_all_equal(exported.call(TABLE, WEIGHTS), wanted)


def test_edges_split_over_devices():
    mesh = jax.make_mesh((2,), ("edges",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    shared, split = jax.P(), jax.P("edges")

    def reduce(table, weights, *ends, **options):
        return jsegment.gather_reduce(table, *ends, ROWS, weights=weights, **options)

    own = functools.partial(reduce, axis_name="edges")
    manual = jax.shard_map(own, mesh=mesh, in_specs=(shared, *[split] * 3), out_specs=shared)
    lists = jax.device_put((WEIGHTS, INDICES, IDS), jax.NamedSharding(mesh, split))
    for function in manual, reduce:
        gradients = jax.jit(lambda x, w, *ends, f=function: backward(lambda *a: f(*a, *ends), x, w))
        chex.assert_trees_all_equal(gradients(TABLE, *lists), backward(plain, TABLE, WEIGHTS))


@KERNELS
@pytest.mark.usefixtures("on_cpu")
class TestLowering:
    def targets(self, function, *arguments):
        return re.findall(r"custom_call @(\w+)", lowered(function, *arguments))

    @pytest.mark.parametrize(
        ("width", "dtype", "paired"),
        [(32, np.float32, True), (31, np.float32, False), (32, jnp.bfloat16, False)],
    )
    def test_one_call_gives_both_gradients(self, width, dtype, paired):
        table = integers(ROWS, width, dtype=dtype)
        gradients = functools.partial(backward, ours, cotangent=table)
        wanted = [cpu.PAIR_TARGET] if paired else [cpu.TARGET] * 2
        assert self.targets(gradients, table, WEIGHTS.astype(dtype)) == wanted

    @pytest.mark.parametrize("kept", [0, 1])
    def test_a_gradient_that_nothing_reads_is_not_computed(self, kept):
        def one(table, weights):
            return backward(ours, table, weights)[kept]

        assert self.targets(one, TABLE, WEIGHTS) == [cpu.TARGET]
        assert np.array_equal(jax.jit(one)(TABLE, WEIGHTS), backward(plain, TABLE, WEIGHTS)[kept])

    def test_a_mean_hands_both_calls_one_cotangent(self):
        """The kernel takes one pass only if they read the same buffers."""
        mean = functools.partial(ours, op="mean")
        text = jax.jit(functools.partial(backward, mean)).lower(TABLE, WEIGHTS, COTANGENT)
        (operands,) = re.findall(
            rf"custom-call\((.*)\).*{cpu.PAIR_TARGET}", text.compile().as_text()
        )
        names = re.findall(r"%[\w.-]+", operands)
        assert [names[place] for place in (0, 1, 3)] == [names[place] for place in (4, 5, 7)]

    def test_explain_lists_both(self):
        steps = jsegment.explain(functools.partial(backward, ours), TABLE, WEIGHTS)
        results = [step.work.split(" -> ")[1] for step in steps]
        assert results == ["float32[20,32]", "float32[400]"]
