"""The segment ops in libnd4j's calling convention."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment import nd4j
from tests import oracle
from tests.support import NAMES, assert_close, normal, pull_back, random_ids

pytestmark = pytest.mark.once
OPS = [name for name in NAMES if name != "segment_sqrt_n"]
DATA, IDS, GRAD = normal(9, 2), random_ids(9, 4, ordered=True, padding=0.2), normal(5, 2, seed=1)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_forward_and_bp(name, transform):
    forward, backward = getattr(nd4j, name), getattr(nd4j, f"{name}_bp")
    bound = [5] if name.startswith("unsorted") else []
    expected = oracle.gradient(name.partition("segment_")[2], DATA, IDS, GRAD)

    @transform
    def everything(data, ids):
        by_rule = pull_back(lambda x: forward(x, ids, 5), data, GRAD)
        return forward(data, ids, 5), by_rule, *backward(data, ids, GRAD, *bound)

    value, by_rule, by_bp, ids = everything(DATA, IDS.astype(np.float32))
    np.testing.assert_array_equal(value, getattr(jsegment, name)(DATA, IDS, 5))
    assert_close(by_rule, expected)
    assert_close(by_bp, expected)
    np.testing.assert_array_equal(ids, IDS)


def test_transformations():
    def loss(x, ids):
        return nd4j.unsorted_segment_prod(x, ids, 1)[0]

    x, ids = jnp.array([2.0, 0, 3]), jnp.zeros(3, int)
    assert jax.jit(jax.vmap(jax.grad(loss)))(x[None], ids[None]).tolist() == [[0, 6, 0]]
    assert jax.jit(jax.grad(jax.checkpoint(loss)))(x, ids).tolist() == [0, 6, 0]
    hessian = jax.jit(jax.jacrev(jax.grad(loss)))
    assert hessian(x, ids).tolist() == [[0, 3, 0], [3, 0, 2], [0, 2, 0]]
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jit(jax.jacfwd(loss))(x, ids)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("copies", [1, 1000])  # On XLA, and on the kernels.
@pytest.mark.parametrize(
    ("name", "tied"),
    [
        ("segment_max", 3),
        ("segment_min", 4),
        ("unsorted_segment_max", 4),
        ("unsorted_segment_min", 2),
    ],
)
def test_the_tolerances_are_absolute(name, tied, copies):
    data = np.tile([0, 9e-7, 1e-6, 9e-6, 1e-5], copies) * (-1 if name.endswith("max") else 1)
    ids, expected = np.zeros(len(data), int), ([1] * tied + [0] * (5 - tied)) * copies
    bound = [1] if name.startswith("unsorted") else []
    assert getattr(nd4j, f"{name}_bp")(data, ids, [1.0], *bound)[0].tolist() == expected
    assert pull_back(lambda x: getattr(nd4j, name)(x, ids, 1), data, [1.0]).tolist() == expected


def test_bp_does_not_check_the_order():
    assert nd4j.segment_sum_bp([1.0, 2], [1, 0], [3.0, 4])[0].tolist() == [4, 3]


def test_bp_of_integer_data_is_floating():
    assert nd4j.segment_mean_bp([1, 2], [0, 0], [1.0])[0].tolist() == [0.5, 0.5]


def test_slips_of_the_reference_are_not_reproduced():
    assert nd4j.segment_max([4.0, 5], [0, 1]).tolist() == [4, 5]
    assert nd4j.segment_sum([[1.0, 2, 3]], [0]).tolist() == [[1, 2, 3]]
    assert nd4j.segment_max_bp([1, np.inf], [0, 0], [2.0])[0].tolist() == [0, 2]
    assert nd4j.unsorted_segment_max(np.uint8([3]), [1], 2).tolist() == [0, 3]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integer_mean_and_sqrt_n_are_exact_and_truncate(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    data = rng.integers(info.min, info.max, 3000, dtype, endpoint=True)
    ids = np.concatenate([[0, 0, 1, 1], rng.integers(2, 40, 2996)])
    data[:4] = [info.max, info.max, info.min, info.min + 1]
    sums = [(sum(data[ids == i].tolist()), int((ids == i).sum())) for i in range(40)]
    expected = [abs(total) // count * (-1 if total < 0 else 1) for total, count in sums]
    with jax.enable_x64(info.bits == 64):
        got = nd4j.unsorted_segment_mean(data, ids, 41)
        assert (got.dtype, got.tolist()) == (dtype, [*expected, 0])
        roots = [math.isqrt(total**2 // count) * (-1 if total < 0 else 1) for total, count in sums]
        expected = [min(max(root, info.min), info.max) for root in roots]
        got = nd4j.unsorted_segment_sqrt_n(data, ids, 41)
        assert (got.dtype, got.tolist()) == (dtype, [*expected, 0])


def test_integer_sqrt_n_beyond_the_precision_of_a_float():
    data, ids = [2**24 + 1, 2**29 + 1, 2**29, 1, 0], [0, 1, 1, 1, 1]
    assert nd4j.unsorted_segment_sqrt_n(data, ids, 2).tolist() == [2**24 + 1, 2**29 + 1]


def test_the_output_has_the_dtype_of_the_data():
    for name in OPS:
        for dtype in (np.int16, np.bool_, np.float16):
            op = functools.partial(getattr(nd4j, name), segment_ids=[0, 0], num_segments=1)
            assert jax.eval_shape(op, np.ones(2, dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nd4j.segment_sum([1.0, 2], [0, 0.5]), "whole numbers.*0.5 at position 1"),
        (lambda: nd4j.segment_sum([1.0, 2], [0, np.nan]), "whole numbers"),
        (lambda: nd4j.segment_sum([1.0, 2], [1.0, 0]), "non-decreasing"),
        (lambda: nd4j.unsorted_segment_sum([1.0], [2], 2), "is 2, but num_segments is 2"),
        (lambda: nd4j.segment_sum_bp([1.0, 2], [0, 1], [1.0]), "is 1, but num_segments is 1"),
        (lambda: nd4j.segment_sum_bp([[1.0, 2]], [0], [1.0]), r"grad_out has shape \(1,\)"),
        (lambda: nd4j.unsorted_segment_sum_bp([1.0], [0], [1.0], 2), "grad_out has shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
