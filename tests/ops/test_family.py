"""The functions beyond the twelve reductions. test_properties.py covers them at many sizes."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import (
    FAMILY,
    KERNELS,
    SMOOTH,
    assert_close,
    check_second_order,
    lowered,
    member,
    normal,
    random_ids,
)


@pytest.fixture
def call(implementation):
    """Calls a function of the family by its short name, on one segment unless there are ids."""

    def function(name, data, ids=None, size=None, **options):
        ids = [0] * len(data) if ids is None else ids
        return member(name)(data, ids, size, implementation=implementation, **options)

    return function


def gradient(function, data):
    return jax.grad(lambda x: function(x).ravel()[0])(jnp.asarray(data))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.once
def test_second_order_in_both_modes(call, name):
    ids = [0, 2, -1, 0, 2, 2, 0, 0, 3]
    function = jax.jit(lambda x: call(name, x, ids, 5, fill_value=3))
    check_second_order(function, normal(9, 2, dtype=float))


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_padding_changes_no_derivative_and_half_precision_rounds_once(call, name, dtype):
    ids, data = np.array([-1, 0, 0, -1, 0, 1, 1] * 9), normal(63, dtype=dtype)
    cotangent = normal(63 if oracle.FAMILY[name][0] else 3, seed=1, dtype=dtype)

    @jax.jit
    def backward(x, cotangent):
        return jax.vjp(lambda x: call(name, x, ids, 3), x)[1](cotangent)[0]

    expected = backward(data.astype(np.float32), cotangent.astype(np.float32))
    data[ids < 0] = np.nan
    cotangent[ids < 0 if len(cotangent) == 63 else 2] = np.nan
    got = backward(data, cotangent)
    assert_close(got, expected)
    assert (got[ids < 0] == 0).all()


@pytest.mark.parametrize("name", FAMILY)
def test_axis_rank_and_vmap(call, name):
    data, ids = normal(2, 3, 4, 5, 2), random_ids((2, 4, 5), 3, padding=0.2)
    got = jax.jit(jax.vmap(jax.checkpoint(lambda x, ids: call(name, x, ids, 4, axis=1))))(data, ids)
    for example, lead in np.ndindex(2, 3):
        expected = oracle.family(name, data[example, lead].reshape(20, 2), ids[example].ravel(), 4)
        assert_close(
            got[example, lead], expected.reshape((4, 5, 2) if len(expected) == 20 else (4, 2))
        )


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize(("rows", "size", "width"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_zero_sizes(call, name, rows, size, width):
    data, ids = normal(rows, width), random_ids(rows, size)
    assert_close(call(name, data, ids, size), oracle.family(name, data, ids, size))


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("dtype", [np.int8, np.bool_])
def test_integers_and_bools(name, dtype):
    data, ids = np.array([1, 0, 1, 1, 0], dtype), [0, 0, 0, 1, 1]
    got = member(name)(data, ids)
    kept = name == "cumsum" and dtype == np.int8
    chex.assert_type(got, dtype if kept else np.int32 if name[:3] in ("cum", "arg") else np.float32)
    assert_close(got, oracle.family(name, data.astype(float), ids, 2))


@KERNELS
@pytest.mark.parametrize("name", FAMILY)
def test_the_default_is_the_kernel(name):
    program = lowered(
        lambda x, ids: member(name)(x, ids, 50), normal(1000, 4), random_ids(1000, 50)
    )
    assert "@jsegment_" in program
    assert "stablehlo.scatter" not in program
    assert "stablehlo.sort" not in program


def test_count_and_gather(implementation):
    counts = jsegment.segment_count([[2, 0], [-1, 2]], 4, implementation=implementation)
    chex.assert_trees_all_equal(counts, jnp.int32([1, 0, 2, 0]), strict=True)
    gather = functools.partial(jsegment.segment_gather, implementation=implementation)
    assert gather([[1, 2], [3, 4]], [[1, -1, 0]], axis=1, fill_value=9).tolist() == [
        [[2, 9, 1]],
        [[4, 9, 3]],
    ]
    assert jax.jit(gather)(jnp.ones(2), jnp.array([1, 2])).tolist() == [1, 0]
    ones = jnp.ones(2, jnp.bfloat16)
    assert jax.grad(lambda v: gather(v, [0] * 1000 + [-1]).sum())(ones).tolist() == [1000, 0]
    with pytest.raises(ValueError, match=r"is 2, but values.shape\[0\] is 2"):
        gather([1, 2], [2])


@pytest.mark.parametrize(
    ("data", "expected"),
    [([10000, 10001, 10002], 2 / 3), ([1e8, 1e8 + 8], 16), ([1e8] * 3 + [1e8 + 8], 12)],
)
def test_var_does_not_cancel(call, data, expected):
    np.testing.assert_allclose(call("var", np.float32(data)), [expected], rtol=1e-6)
    deviations = np.array(data) - np.mean(data)
    assert_close(call("normalize", np.float32(data), eps=0), deviations / expected**0.5)


def test_ddof(call):
    data, ids = np.float32([1, 3, 5]), [0, 0, 1]
    assert call("var", data, ids, 3, ddof=1, fill_value=-1).tolist() == [2, 0, -1]
    assert call("std", data, ids, ddof=2).tolist() == [0, 0]
    assert jax.grad(lambda x: call("var", x, ids, ddof=1).sum())(data).tolist() == [-2, 2, 0]


def test_complex_var():
    data = jnp.array([1 + 2j, 3j, -2])
    ours = jax.value_and_grad(lambda x: jsegment.segment_var(x, [0, 0, 0])[0])(data)
    chex.assert_trees_all_close(ours, jax.value_and_grad(jnp.var)(data), rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 3, 7, 5000])
def test_std_of_equal_rows(call, rows):
    data = np.tile(np.float32([0.1, 1 / 3, 1e7 + 1, 0]), (rows, 1))
    value, backward = jax.vjp(lambda x: call("std", x), data)
    assert not value.any()
    assert not backward(jnp.ones_like(value))[0].any()


@pytest.mark.parametrize(
    ("name", "value"), [("softmax", 0), ("log_softmax", -np.inf), ("logsumexp", -np.inf)]
)
def test_a_segment_of_only_minus_infinity(call, name, value):
    data = np.float32([-np.inf, -np.inf])
    assert (call(name, data, fill_value=5) == value).all()
    assert np.isfinite(gradient(lambda x: call(name, x), data)).all()
    assert np.isfinite(jax.hessian(lambda x: call(name, x)[0])(data)).all()


def test_softmax_at_the_extremes(call):
    got = call("softmax", [1000, np.nan, 1001], [0, -1, 0])
    np.testing.assert_allclose(got, [1 / (1 + np.e), 0, np.e / (1 + np.e)], rtol=1e-6)
    assert call("logsumexp", [np.inf, 1, np.nan], [0, 0, 2]).tolist()[:2] == [np.inf, -np.inf]
    np.testing.assert_allclose(call("log_softmax", [1e8, 1e8]), [-np.log(2)] * 2, rtol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -87), (np.float64, -700)])
def test_the_exponential_is_accurate_over_its_range(call, dtype, lowest):
    x = np.linspace(lowest, -40, 5000).astype(dtype)
    got = call("softmax", np.stack([0 * x, x]))[1]
    np.testing.assert_allclose(got, np.exp(x.astype(np.longdouble)), rtol=2 * np.finfo(dtype).eps)


def test_argmax(call):
    assert call("argmax", [5, 7, 7], size=2).tolist() == [1, -1]
    assert call("argmax", [np.inf, np.nan, np.nan, -np.inf], [0, 0, 0, 1]).tolist() == [1, 3]
    assert call("argmin", [2**30 + 1, 2**30], size=2, fill_value=0).tolist() == [1, 0]
    assert call("argmax", [1.2e-38, 1.3e-38]).tolist() == [1]


@pytest.mark.parametrize(
    ("reverse", "exclusive", "rows"),
    [*itertools.product([False, True], [False, True], [1, 30]), (True, True, 5000)],
)
def test_cumsum(call, reverse, exclusive, rows):
    def running(rows, _, step=-1 if reverse else 1):
        return rows[::step].cumsum(0)[::step] - exclusive * rows

    data, ids = (9 * normal(rows, 2)).round(), random_ids(rows, 4, padding=0.1)
    got, backward = jax.vjp(
        lambda x: call("cumsum", x, ids, 4, reverse=reverse, exclusive=exclusive), data
    )
    np.testing.assert_array_equal(got, oracle.per_row(running, data, ids, 4))
    transposed = functools.partial(running, step=1 if reverse else -1)
    np.testing.assert_array_equal(backward(data)[0], oracle.per_row(transposed, data, ids, 4))


def test_cumsum_does_not_cancel_against_earlier_segments(call):
    assert call("cumsum", np.float32([1e8, 1, 1]), [0, 1, 1]).tolist() == [1e8, 1, 2]
    assert call("cumsum", np.float32([1, 1e8]), exclusive=True).tolist() == [0, 1]


def test_quantile(call):
    data, ids, qs = (
        normal(60, 3),
        random_ids(60, 5, padding=0.2),
        np.float32([0, 0.1, 0.5, 0.99, 1]),
    )
    expected = [
        oracle.per_segment(functools.partial(np.quantile, q=q, axis=0), data, ids, 6, 0) for q in qs
    ]
    assert_close(call("quantile", data, ids, 6, q=qs), expected)
    traced = jax.jit(lambda q: call("quantile", [0.0, 10], q=q)[0])
    assert (traced(0.25), jax.grad(traced)(0.25)) == (2.5, 10)
    assert np.isnan(traced(1.5))
    assert gradient(lambda x: call("quantile", x, q=0.25), [10.0, 0]).tolist() == [0.25, 0.75]
    assert call("median", [-np.inf, 1, np.inf]).tolist() == [1]
    assert call("median", [1, np.inf, np.inf]).tolist() == [np.inf]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("var", {"ddof": -1}, ValueError, "ddof must be at least 0"),
        ("normalize", {"eps": None}, TypeError, "eps must be a Python number"),
        ("quantile", {"q": 50}, ValueError, "q must be from 0 to 1"),
        ("quantile", {"q": [[0.5]]}, ValueError, "q must be a real number or a vector"),
        ("cumsum", {"reverse": "no"}, ValueError, "reverse must be one of"),
        *(
            (name, {"data": [1j]}, TypeError, "real data")
            for name in ("softmax", "argmax", "median")
        ),
    ],
)
def test_refusals(name, options, error, message):
    with pytest.raises(error, match=message):
        member(name)(**{"data": [1.0], "segment_ids": [0]} | options)
