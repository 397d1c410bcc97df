"""The fused gather. test_properties.py covers its values and gradients at many sizes."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment import Segments, gather_reduce
from tests import oracle
from tests.support import (
    KERNELS,
    assert_close,
    check_second_order,
    lowered,
    normal,
    random_ids,
    temporary_bytes,
)

OPS = ["sum", "mean", "sqrt_n", "max", "min"]


def test_bags(implementation):
    bag = functools.partial(
        gather_reduce, np.float32([[1, 2], [10, 20]]), implementation=implementation
    )
    assert bag([[0, 1], [1, -1], [-1, -1]], op="mean").tolist() == [[5.5, 11], [10, 20], [0, 0]]
    assert bag([[[0, 1]], [[-1, -1]]], op="max", fill_value=-3).tolist() == [[[10, 20]], [[-3, -3]]]
    assert bag([1, 1, 0]).tolist() == [21, 42]
    assert bag(np.zeros((1, 0), int)).tolist() == [[0, 0]]
    assert bag([[0, 1]], op="mean", weights=np.float32([[4, 0]])).tolist() == [[2, 4]]
    assert bag([[0, 1], [1, 0]], [[1, 1], [0, -1]]).tolist() == [[10, 20], [11, 22]]
    assert bag(Segments.from_ids([[0, 1], [1, -1]])).tolist() == [[11, 22], [10, 20]]


def test_an_empty_table(implementation):
    def total(table):
        return gather_reduce(table, [[-1]], op="max", implementation=implementation).sum()

    value, gradient = jax.value_and_grad(total)(jnp.zeros((0, 2)))
    assert (value, gradient.shape) == (0, (0, 2))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("op", ["mean", "max"])
@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_second_order_in_both_modes(implementation, op, heads):
    indices, ids = random_ids(9, 4, padding=0.2), random_ids(9, 3, seed=1, padding=0.2)

    @jax.jit
    def function(table, weights):
        return gather_reduce(
            table, indices, ids, 4, op=op, weights=weights, implementation=implementation
        )

    check_second_order(
        function, normal(4, 2, 3, dtype=float), normal(9, *heads, seed=1, dtype=float)
    )


@pytest.mark.parametrize(
    "options", [{"op": "mean"}, {"op": "max"}, {"op": "min", "ties": "first"}], ids=str
)
@pytest.mark.parametrize("batched", ["t", "w", "i", "s", "is", "tw", "twis"])
def test_vmap(implementation, options, batched):
    def example(i):
        seeds = {letter: i * (letter in batched) + 10 * at for at, letter in enumerate("twis")}
        table, weights = normal(4, 2, seed=seeds["t"]), normal(9, seed=seeds["w"]).round()
        return (
            table,
            weights,
            *(random_ids(9, 5, seed=seeds[letter], padding=0.1) for letter in "is"),
        )

    def function(table, weights, indices, ids):
        return gather_reduce(
            table,
            indices,
            ids,
            3,
            weights=weights,
            validate=False,
            implementation=implementation,
            **options,
        )

    examples, cotangent = [example(i) for i in range(3)], normal(3, 3, 2)
    axes = [0 if letter in batched else None for letter in "twis"]
    arguments = [
        np.stack(each) if axis == 0 else each[0]
        for each, axis in zip(zip(*examples, strict=True), axes, strict=True)
    ]

    @jax.jit
    def everything(table, weights):
        value, backward = jax.vjp(
            lambda t, w: jax.vmap(function, axes)(t, w, *arguments[2:]), table, weights
        )
        return value, *backward(cotangent)

    expected = [
        oracle.gather_reduce(options["op"], t, i, s, 3, w, g, options.get("ties", "split"))
        for (t, w, i, s), g in zip(examples, cotangent, strict=True)
    ]
    for got, each, axis in zip(
        everything(*arguments[:2]), zip(*expected, strict=True), [0, *axes[:2]], strict=True
    ):
        assert_close(got, np.stack(each) if axis == 0 else sum(each))


@pytest.mark.lenient
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize(
    "dtypes",
    [
        (jnp.bfloat16, np.float32),
        (np.float32, np.float16),
        (np.float32, np.float64),
        (np.float16, jnp.bfloat16),
    ],
    ids=str,
)
def test_mixed_dtypes(implementation, op, dtypes):
    table, weights = normal(5, 20, dtype=dtypes[0]), normal(30, dtype=dtypes[1])
    indices, ids = random_ids(30, 5), random_ids(30, 4, seed=1)
    value, backward = jax.vjp(
        lambda t, w: gather_reduce(
            t, indices, ids, op=op, weights=w, implementation=implementation
        ),
        table,
        weights,
    )
    got = (value, *backward(jnp.ones_like(value)))
    chex.assert_type(list(got), [jnp.result_type(*dtypes), *dtypes])
    for ours, right in zip(
        got,
        oracle.gather_reduce(op, table, indices, ids, 4, weights, np.ones((4, 20))),
        strict=True,
    ):
        assert_close(ours, right)


@pytest.mark.lenient
def test_integers(implementation):
    bag = functools.partial(gather_reduce, np.int32([3, 4]), [0, 1], implementation=implementation)
    for options, expected in (
        ({}, 7),
        ({"weights": [2, -1], "op": "min"}, -4),
        ({"op": "mean"}, 3.5),
        ({"weights": [0.5, 1]}, 5.5),
    ):
        chex.assert_trees_all_equal(bag(**options), jnp.array(expected), strict=True)
    assert (
        gather_reduce([1.0, 2], [0, 1], weights=[False, True], implementation=implementation) == 2
    )


@pytest.mark.parametrize("mapped", [False, True])
def test_a_half_precision_row_looked_up_1000_times(implementation, mapped):
    def total(table):
        bag = functools.partial(gather_reduce, table, implementation=implementation)
        return (jax.vmap(bag) if mapped else bag)(np.zeros((1000, 1), int)).sum()

    assert jax.grad(total)(jnp.ones((2, 1), jnp.bfloat16)).tolist() == [[1000], [0]]


@KERNELS
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("heads", [(), (4,)])
def test_memory(op, heads):
    edges, nodes = 10**6, 10**4 if op in ("max", "min") else 5 * 10**4

    def loss(table, weights, indices, ids):
        return (gather_reduce(table, indices, ids, nodes, op=op, weights=weights) ** 2).sum()

    shapes = [
        ((nodes, 4, 32), np.float32),
        ((edges, *heads), np.float32),
        *[((edges,), np.int32)] * 2,
    ]
    arguments = [jax.ShapeDtypeStruct(*each) for each in shapes]
    assert temporary_bytes(jax.value_and_grad(loss, (0, 1)), *arguments) < 64e6
    assert "stablehlo.gather" not in lowered(jax.value_and_grad(loss, (0, 1)), *arguments)


@KERNELS
def test_a_table_shared_under_vmap_has_one_gradient_buffer():
    def loss(table, bags):
        return jax.vmap(lambda bag: gather_reduce(table, bag))(bags).sum()

    table, bags = (
        jax.ShapeDtypeStruct((10**5, 64), np.float32),
        jax.ShapeDtypeStruct((512, 20), np.int32),
    )
    assert temporary_bytes(jax.grad(loss), table, bags) < 10**6


TABLE = np.ones((3, 2, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: gather_reduce(TABLE, [0, 3]),
            ValueError,
            r"indices\[1\] is 3, but table.shape\[0\] is 3",
        ),
        (lambda: gather_reduce(TABLE, [0.0]), TypeError, "indices must hold integers"),
        (lambda: gather_reduce(TABLE, 0), ValueError, "indices is a scalar"),
        (lambda: gather_reduce(1.0, [0]), ValueError, "table is a scalar"),
        (lambda: gather_reduce(TABLE, [0, 1], [0]), ValueError, r"\(1,\).*\(2,\)"),
        (
            lambda: gather_reduce(TABLE, [0], weights=np.ones((1, 4))),
            ValueError,
            r"\(1,\) or \(1, 2\) or",
        ),
        (lambda: gather_reduce(TABLE, [0], op="prod"), ValueError, "op must be one of"),
        (lambda: gather_reduce(TABLE, [0], ties="none"), ValueError, "ties must be one of"),
        (lambda: gather_reduce(TABLE, [[0]], num_segments=2), ValueError, "has 1 bags"),
        (lambda: gather_reduce(TABLE, Segments.from_ids([0])), ValueError, "is 3.*num_segments 1"),
        (lambda: gather_reduce(TABLE, [0], weights=[1j], op="max"), TypeError, "real weights"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@KERNELS
def test_a_shared_table_has_one_gradient_for_a_batch_of_segments():
    table, indices = normal(4000, 8), random_ids((16, 300), 4000)
    prepared = jax.vmap(lambda ids: Segments.from_ids(ids, 4000))(indices)

    def gradient(table, indices):
        return jax.grad(
            lambda t: jax.vmap(lambda each: gather_reduce(t, each, np.arange(300) // 30))(
                indices
            ).sum()
        )(table)

    assert_close(gradient(table, prepared), gradient(table, indices))
    assert temporary_bytes(gradient, table, prepared) < table.nbytes
