"""Derivatives of the reductions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import (
    KINDS,
    NAMES,
    assert_close,
    check_second_order,
    normal,
    pull_back,
    random_ids,
    unsorted,
)


def gradient(op, data, ids=None, **options):
    ids = [0] * len(data) if ids is None else ids
    return jax.grad(lambda x: op(x, ids, **options).sum())(jnp.asarray(data))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", KINDS)
def test_second_order_in_both_modes(implementation, kind):
    ids = random_ids(9, 4, padding=0.2)
    function = jax.jit(
        lambda x: unsorted(kind)(x, ids, 5, fill_value=0, implementation=implementation)
    )
    check_second_order(function, normal(9, 2, dtype=float))


@pytest.mark.parametrize("name", NAMES)
def test_padding_has_no_gradient_and_changes_none(implementation, name):
    data, ids = normal(12, 3), random_ids(12, 3, ordered=True, padding=0.4)
    data[ids < 0] = [np.nan, np.inf, -np.inf]
    op = functools.partial(
        getattr(jsegment, name), segment_ids=ids, num_segments=4, implementation=implementation
    )
    cotangent = normal(4, 3, seed=1)
    cotangent[3] = np.nan  # That segment is empty.
    expected = oracle.gradient(name.partition("segment_")[2], data, ids, cotangent)
    assert_close(pull_back(op, data, cotangent), expected)
    assert np.isfinite(jax.jvp(op, (data,), (data,))[1]).all()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ([2.0, 0, 3], [0, 6, 0]),
        ([2.0, 0, 0], [0, 0, 0]),
        ([2.0, -np.inf, 3], [-np.inf, 6, -np.inf]),
        ([0.0, np.inf, 3], [np.inf, 0, np.nan]),
        ([2.0, np.nan, 3], [np.nan, 6, np.nan]),
        ([1e-30, 1e-30, 1], [1e-30, 1e-30, 0]),
        ([1e30, 1e30, 1], [1e30, 1e30, np.inf]),
        ([1e-25, 1e-25, 1e25, 1e25], [1e25, 1e25, 1e-25, 1e-25]),
        ([5.0], [1]),
    ],
)
def test_prod_gives_the_product_of_the_others(implementation, data, expected):
    got = gradient(jsegment.segment_prod, data, implementation=implementation)
    np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("data", [[2.0, 0, 3], [0.0, 0, 3], [0.0, 0, 0], [1e-30, 1e-30, 1e-30]])
def test_hessian_of_prod(implementation, data):
    a, b, c = data

    def function(x):
        return jsegment.segment_prod(x, [0, 0, -1, 0, 1], implementation=implementation)[0]

    expected = np.zeros((5, 5))
    expected[np.ix_([0, 1, 3], [0, 1, 3])] = [[0, c, b], [c, 0, a], [b, a, 0]]
    x = jnp.array([a, b, np.nan, c, 7])
    for second in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(second(jax.grad(function))(x), expected, rtol=1e-6)


def test_complex_gradients():
    data = jnp.array([1 + 2j, 0, 3 - 1j])
    for op, reference in ((jsegment.segment_prod, jnp.prod), (jsegment.segment_mean, jnp.mean)):
        got = jax.grad(lambda x, op=op: op(x, [0, 0, 0])[0], holomorphic=True)(data)
        assert_close(got, jax.grad(reference, holomorphic=True)(data))


@pytest.mark.parametrize("tied", [7.0, np.inf, np.nan])
@pytest.mark.parametrize(
    ("ties", "expected"), [("all", [0, 1, 1]), ("split", [0, 0.5, 0.5]), ("first", [0, 1, 0])]
)
def test_tie_rules(implementation, tied, ties, expected):
    data, options = np.float32([5, tied, tied]), {"ties": ties, "implementation": implementation}
    assert gradient(jsegment.segment_max, data, **options).tolist() == expected
    assert gradient(jsegment.segment_min, -data, **options).tolist() == expected
    _, tangent = jax.jvp(
        lambda x: jsegment.segment_max(x, [0] * 3, **options), (data,), (np.float32([1, 2, 4]),)
    )
    assert tangent.item() == np.dot(expected, [1, 2, 4])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("result", [1e-20, -1e-8, 0.25, 1, -7, 1000])
@pytest.mark.parametrize(
    ("name", "tied"),
    [
        ("segment_max", 2),
        ("segment_min", 4),
        ("unsorted_segment_max", 4),
        ("unsorted_segment_min", 2),
    ],
)
def test_default_tolerances(implementation, name, tied, result):
    gaps = np.array([0, 0.99e-6, 1.01e-6, 0.99e-5, 1.01e-5]) * min(1, abs(result))
    data = result - gaps if name.endswith("max") else result + gaps
    op = functools.partial(gradient, getattr(jsegment, name), data, implementation=implementation)
    assert op().tolist() == [1] * tied + [0] * (5 - tied)
    assert op(tie_atol=0).tolist() == op(ties="split").tolist() == [1, 0, 0, 0, 0]
    assert op(ties="split", tie_atol=1).tolist() == [0.2] * 5


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("pair", [(1e-8, 2e-8), (-1e-30, 0), (1.5e-38, 2e-38), (1, np.inf)])
def test_small_data_does_not_all_tie(implementation, dtype, pair):
    data = np.array(pair, dtype)
    for op, x in [(jsegment.segment_max, data), (jsegment.unsorted_segment_min, -data)]:
        assert gradient(op, x, implementation=implementation).tolist() == [0, 1]


def test_a_given_tolerance_does_not_shrink(implementation):
    options = {"tie_atol": 1e-6, "implementation": implementation}
    assert gradient(jsegment.segment_max, np.float32([1e-8, 2e-8]), **options).tolist() == [1, 1]


def test_an_infinite_cotangent_reaches_only_the_extreme(implementation):
    op = functools.partial(jsegment.segment_max, segment_ids=[0, 0], implementation=implementation)
    assert pull_back(op, [1.0, 2.0], [np.inf]).tolist() == [0, np.inf]


@pytest.mark.parametrize("kind", ["mean", "sqrt_n", "max"])
def test_half_precision_gradients_round_once(implementation, kind):
    data, options = np.ones(1001, jnp.bfloat16), {"ties": "split"} if kind == "max" else {}
    op = functools.partial(
        unsorted(kind), segment_ids=[0] * 1001, implementation=implementation, **options
    )
    got = pull_back(op, data, jnp.array([3], jnp.bfloat16))
    expected = np.float32(3 / (1001**0.5 if kind == "sqrt_n" else 1001)).astype(jnp.bfloat16)
    assert got.dtype == jnp.bfloat16
    assert (got == expected).all()


@pytest.mark.parametrize("kind", KINDS)
def test_fill_value_is_traced_and_has_no_gradient(implementation, kind):
    def total(fill):
        return unsorted(kind)([1.0], [0], 2, fill_value=fill, implementation=implementation).sum()

    assert jax.jit(jax.value_and_grad(total))(3.0) == (4, 0)
    assert jax.vmap(total)(jnp.array([1.0, 2.0])).tolist() == [2, 3]


def test_linear_ops_transpose(implementation):
    op = functools.partial(
        jsegment.segment_mean, segment_ids=[0, 0, 1], implementation=implementation
    )
    assert jax.linear_transpose(op, jnp.zeros(3))(jnp.array([4.0, 1]))[0].tolist() == [2, 2, 1]
