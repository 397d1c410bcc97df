"""Calls so small that XLA serves them on CPU, and must then match the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.support import KERNELS, assert_close, integers, lowered, normal, random_ids, unsorted

pytestmark = [KERNELS, pytest.mark.usefixtures("on_cpu")]


@pytest.mark.parametrize(
    ("kind", "rows", "width", "segments", "native", "double"),
    [
        ("sum", 160, 4, 65, False, False),
        ("sum", 161, 4, 65, True, False),
        ("sum", 161, 4, 64, False, False),
        ("sum", 512, 4, 64, False, False),
        ("sum", 513, 4, 64, True, False),
        ("sum", 161, 3, 64, True, False),
        ("sum", 512, 2, 65, False, True),
        ("sum", 513, 2, 65, True, False),
        ("sum", 2048, 1, 65, False, True),
        ("sum", 2049, 1, 65, True, False),
        ("mean", 161, 2, 9, True, False),
        ("max", 512, 8, 300, False, False),
        ("max", 513, 8, 300, True, False),
        ("max", 161, 6, 9, True, False),
    ],
)
def test_the_shapes_decide_the_route(kind, rows, width, segments, native, double):
    def reduce(x, ids):
        return unsorted(kind)(x, ids, segments)

    program = lowered(reduce, normal(rows, width), random_ids(rows, segments))
    assert ("@jsegment_cpu" in program, "xf64>" in program) == (native, double)


@pytest.mark.optimized
@pytest.mark.parametrize(("rows", "width"), [(161, 4), (385, 8), (512, 32), (512, 2), (2048, 1)])
def test_one_long_segment_stays_accurate(rows, width):
    # Each small term alone is lost against the first.
    data = np.full((rows, width), 2**-24, np.float32)
    data[0] = 1
    got = jsegment.segment_sum(data, np.ones(rows, int), 3)
    np.testing.assert_allclose(got[1], 1 + (rows - 1) * 2**-24, rtol=1e-5)


def test_no_id_falls_on_another_stretch():
    ids = np.resize(np.int32([0, 4, 5, 9, -1, -5, 2**31 - 1, -(2**31), 2]), 400)
    data = np.where(((ids >= 0) & (ids < 5))[:, None], integers(400, 4), np.float32(np.nan))
    total = jax.jit(jax.vmap(lambda x, ids: unsorted("sum")(x, ids, 5)))
    got = total(np.stack([data, data[::-1]]), np.stack([ids, ids[::-1]]))
    assert (np.asarray(got) == oracle.reduce("sum", data, np.where(ids < 5, ids, -1), 5)).all()
    assert unsorted("sum")(data, np.full(400, -1), 0).shape == (0, 4)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_an_extreme_and_its_gradient_match_the_kernels(kind):
    ids, data = random_ids(300, 150, padding=0.1), integers(300, 8)
    data[:, :4] = np.random.default_rng(0).choice([np.inf, -np.inf, np.nan, 0.0, -0.0], (300, 4))

    def both(implementation):
        def reduce(x):
            return unsorted(kind)(x, ids, 160, fill_value=7, implementation=implementation)

        value, pull_back = jax.vjp(reduce, jnp.asarray(data))
        return value, jnp.signbit(value) & (value == 0), *pull_back(jnp.ones_like(value))

    jax.tree.map(assert_close, *jax.jit(lambda: (both(None), both("native")))())
