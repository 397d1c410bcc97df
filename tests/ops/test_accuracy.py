"""Statistics at large means and at the ends of the range, on every route."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import KERNELS, assert_close, member, normal

# Both sides of the size at which the default leaves XLA for the kernels.
SIZES = [6, 60, 1002]
each_route = pytest.mark.parametrize("route", [None, "xla", pytest.param("native", marks=KERNELS)])
# XLA fuses a product into a sum only when it optimises.
pytestmark = [pytest.mark.optimized, pytest.mark.newest]


@each_route
@pytest.mark.parametrize("rows", SIZES)
def test_a_large_mean_costs_no_accuracy(route, rows):
    data, ids = np.float32(1e6) + normal(rows, 8), np.arange(rows) // 3
    data[:, 0], data[:, 1] = 1e7, 0.1
    for name in ("var", "std", "normalize"):
        got = member(name)(data, ids, implementation=route)
        expected = oracle.family(name, data, ids, rows // 3)
        assert not got[:, :2].any()
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6 * (name == "normalize"))


@each_route
@pytest.mark.parametrize("segments", [1, 5000])
def test_many_equal_rows_have_no_spread(route, segments):
    data, ids = np.full(100_000, 0.1, np.float32), np.zeros(100_000, np.int32)
    value, backward = jax.vjp(
        lambda x: jsegment.segment_std(x, ids, segments, implementation=route), data
    )
    assert not value.any()
    assert not backward(jnp.ones_like(value))[0].any()
    assert not jsegment.segment_normalize(data, ids, segments, implementation=route).any()


@each_route
def test_an_outlier_in_the_first_row(route):
    data, ids = normal(4000), np.zeros(4000, np.int32)
    data[0] = 1e6
    got = jsegment.segment_var(data, ids, implementation=route)
    np.testing.assert_allclose(got, oracle.family("var", data, ids, 1), rtol=1e-5)
    got = jsegment.segment_normalize(data, ids, implementation=route)
    np.testing.assert_allclose(got, oracle.family("normalize", data, ids, 1), rtol=2e-5)


@KERNELS
@pytest.mark.parametrize("route", [None, "native"])
@pytest.mark.parametrize("rows", [2, 1000])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_on_cpu_a_result_in_range_does_not_overflow(route, rows, dtype):
    ids, signs = np.zeros(rows, np.int32), np.resize([1, -1], rows)
    with jax.default_device(jax.devices("cpu")[0]):
        for name, data, expected in [
            ("mean", np.full(rows, 2.0**127), [2.0**127]),
            ("var", np.full(rows, 2.0**127), [0]),
            ("var", 2.0**63 * signs, [2.0**126]),
            ("std", 2.0**70 * signs, [2.0**70]),
            ("normalize", 2.0**70 * signs, signs),
        ]:
            assert_close(member(name)(data.astype(dtype), ids, implementation=route), expected)
        slopes = jax.grad(lambda x: jsegment.segment_std(x, ids, implementation=route)[0])
        assert_close(slopes((2.0**70 * signs).astype(dtype)), signs / rows)


@each_route
def test_a_quantile_stays_within_the_data_and_never_falls(route):
    data = np.float32(
        [[3.3, 1, -3e38, 1e7], [3.3, 1.0000001, 3e38, 1e7 + 1], [3.3, 1.1, 3e38, 2e7]]
    )
    q = np.linspace(0, 1, 1001, dtype=np.float32)
    got = np.asarray(jsegment.segment_quantile(data, [0, 0, 0], q=q, implementation=route))[:, 0]
    assert (got[1:] >= got[:-1]).all()
    assert got[[0, 500, -1]].tolist() == data.tolist()
    expected = np.quantile(data.astype(float), q.astype(float), axis=0)
    assert_close(got, expected, scale=np.abs(data).max(0) / 10)


@each_route
def test_a_quantile_has_one_sided_slopes_at_its_ends(route):
    def quantiles(q, data):
        return jsegment.segment_quantile(data, [0, 0, 0, 1], 3, q=q, implementation=route)

    slopes = jax.jit(jax.jacrev(quantiles, (0, 1)))
    for q, slope, row in [(0.0, 2, 1), (1.0, 18, 0)]:
        in_q, in_data = slopes(q, np.float32([10, 0, 1, 5]))
        assert in_q.tolist() == [slope, 0, 0]
        assert in_data.tolist() == [np.eye(4)[row].tolist(), [0, 0, 0, 1], [0] * 4]
    assert quantiles(1.0, [-np.inf, -np.inf, 1, np.inf]).tolist() == [1, np.inf, 0]
