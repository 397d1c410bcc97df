"""The reductions under JAX's transformations."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jsegment
from tests import oracle
from tests.support import KINDS, assert_close, normal, pull_back, random_ids, unsorted

DATA, IDS, COTANGENT = normal(12, 3), random_ids(12, 4, padding=0.2), normal(5, 3, seed=1)


def reduction(kind, implementation):
    return lambda x, ids: unsorted(kind)(x, ids, 5, fill_value=0, implementation=implementation)


def without_jit(function):
    return jax.disable_jit()(function)


def in_scan(function):
    return lambda x, ids: jax.lax.scan(lambda c, _: (c, function(c, ids)), x, length=2)[1][1]


def in_cond(function):
    return lambda x, ids: jax.lax.cond(
        ids[0] < 9, function, lambda x, ids: 2 * function(x, ids), x, ids
    )


def checked(function):
    def run(*arguments):
        error, result = checkify.checkify(function, checkify.all_checks)(*arguments)
        error.throw()
        return result

    return run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, without_jit, in_scan, in_cond])
def test_value_and_gradient(implementation, kind, transform):
    function = transform(reduction(kind, implementation))
    value, backward = jax.vjp(lambda x: function(x, jnp.asarray(IDS)), DATA)
    assert_close(value, oracle.reduce(kind, DATA, IDS, 5, 0))
    assert_close(backward(COTANGENT)[0], oracle.gradient(kind, DATA, IDS, COTANGENT))


@pytest.mark.parametrize("kind", KINDS)
def test_padding_sets_off_none_of_checkifys_own_checks(implementation, kind):
    function = reduction(kind, implementation)
    gradient = checked(lambda x, ids: pull_back(lambda x: function(x, ids), x, COTANGENT))
    assert_close(gradient(DATA, IDS), oracle.gradient(kind, DATA, IDS, COTANGENT))


@pytest.mark.parametrize("kind", KINDS)
def test_eval_shape(kind):
    rows, ids = (
        jax.ShapeDtypeStruct((10**9, 8), jnp.bfloat16),
        jax.ShapeDtypeStruct((10**9,), np.int32),
    )
    result = jax.eval_shape(reduction(kind, None), rows, ids)
    assert (result.shape, result.dtype) == ((5, 8), jnp.bfloat16)


@pytest.mark.parametrize("kind", ["sum", "mean", "prod", "max"])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0), (2, 1)])
def test_vmap(implementation, kind, axes):
    data = [normal(12, 3, seed=i * (axes[0] is not None)) for i in range(3)]
    # Neither padding nor an id past the bound may reach a neighbouring example.
    ids = [random_ids(12, 7, seed=i * (axes[1] is not None), padding=0.2) for i in range(3)]
    arguments = [
        each[0] if axis is None else np.stack(each, axis)
        for each, axis in zip((data, ids), axes, strict=True)
    ]
    function = jax.jit(jax.vmap(reduction(kind, implementation), axes))
    got, backward = jax.vjp(lambda x: function(x, arguments[1]), arguments[0])
    assert_close(got, [oracle.reduce(kind, *pair, 5, 0) for pair in zip(data, ids, strict=True)])
    shares = [oracle.gradient(kind, *pair, COTANGENT) for pair in zip(data, ids, strict=True)]
    expected = sum(shares) if axes[0] is None else np.stack(shares, axes[0])
    assert_close(backward(np.stack([COTANGENT] * 3))[0], expected)


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([(0, None), (None, 0), (0, 0)], repeat=2))
)
def test_nested_vmap(implementation, outer, inner):
    def shape(i):
        return (2,) * (outer[i] == 0) + (3,) * (inner[i] == 0)

    def pick(array, i, a, b):
        return array[(a,) * (outer[i] == 0) + (b,) * (inner[i] == 0)]

    data, ids = normal(*shape(0), 12, 2), random_ids((*shape(1), 12), 5, padding=0.2)
    got = jax.vmap(jax.vmap(reduction("mean", implementation), inner), outer)(data, ids)
    for a, b in np.ndindex(2, 3):
        assert_close(got[a, b], oracle.reduce("mean", pick(data, 0, a, b), pick(ids, 1, a, b), 5))


def test_vmap_over_no_examples(implementation):
    assert jax.vmap(reduction("max", implementation), (0, None))(normal(0, 12), IDS).shape == (0, 5)


def test_hessian(implementation):
    def loss(x):
        return (jsegment.segment_mean(x, [0, 0, 1], implementation=implementation) ** 2).sum()

    assert jax.hessian(loss)(jnp.ones(3)).tolist() == [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 2]]


def test_new_ids_do_not_retrace():
    chex.clear_trace_counter()
    function = jax.jit(chex.assert_max_traces(reduction("max", None), n=1))
    for seed in range(3):
        ids = random_ids(12, 5, seed=seed)
        assert_close(function(DATA, ids), oracle.reduce("max", DATA, ids, 5))


def test_the_default_adds_no_effect_to_a_trace():
    assert not jax.make_jaxpr(functools.partial(jsegment.segment_max, num_segments=5))(
        DATA, IDS
    ).effects
