"""Where plain JAX is finite, so is `accelerate`, and ties survive being computed twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment import accelerate, edge_reduce
from tests.programs.test_transformations import EDGES, NODES, RECEIVERS, SENDERS, W, X, total
from tests.support import KERNELS, accelerate_for, assert_close, couple, lowered, normal

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
each_machine = pytest.mark.parametrize(
    "machine",
    [
        {},
        {"has_tapes": False},
        {"on_cpu": False, "no_kernels": "it is a test", "max_edge_bytes": 9999},
    ],
    ids=["tapes", "kernels", "device"],
)
LOWEST = np.finfo(np.float32).min
ROWS = normal(EDGES, 16)
CHANNELS, POSITIONS = normal(NODES, 32, 3), normal(NODES, 3, seed=1)


def assert_finite_and_alike(function, machine, *arrays):
    got, expected = (jax.jit(f)(*arrays) for f in (accelerate_for(function, **machine), function))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(np.float32(b)).all()
        assert_close(
            a, b, scale=np.abs(np.float64(b)).max() * (100 if b.dtype == np.float16 else 1)
        )


IS_PADDING = np.arange(EDGES) % 7 == 0
CASES = {
    "two tiny divisors": (
        lambda x, s, d: total(x[s] / d / d),
        [
            np.concatenate([0 * X[:1], X[1:]]),
            SENDERS * ~IS_PADDING,
            np.float32(np.where(IS_PADDING, 1e-20, 2))[:, None],
        ],
    ),
    "two huge weights": (
        lambda x, w: total(x[SENDERS] * w * w),
        [X * 1e-30, np.full((EDGES, 1), 1e25, np.float32)],
    ),
    "a constant divisor": (lambda x: total(x[SENDERS] / 64), [np.full_like(X, LOWEST)]),
    "a traced factor": (
        lambda x, c: total(x * c),
        [np.full_like(ROWS, 1e38), np.float32(1e-3)[None]],
    ),
    "a factor for each column": (lambda x, c: total(x * c), [np.full_like(ROWS, 1e38), X[0] / 999]),
    "a matrix": (lambda x, w: total(x @ w), [np.full_like(ROWS, 1e38), W / 999]),
    "the gradient of a matrix": (
        lambda x, g: jax.vjp(lambda x, w: x[SENDERS] @ w, x, W / 999)[1](g),
        [X * 1e-9, np.full((EDGES, 24), 1e38, np.float32)],
    ),
    "a factor above 1": (
        lambda x, y: total(jnp.tanh(x[SENDERS]) * y * 8 + y),
        [X / 9999, np.where(np.arange(EDGES)[:, None] == 5, np.float32(1e38), ROWS)],
    ),
    "a mask of the lowest float": (
        lambda x, m: total(jnp.exp(x[SENDERS] + m * LOWEST) * 1e-30),
        [X, np.float32(IS_PADDING)[:, None]],
    ),
}


@each_machine
@pytest.mark.parametrize("name", CASES)
def test_a_factor_is_applied_where_it_was_written(name, machine):
    function, arrays = CASES[name]
    assert_finite_and_alike(function, machine, *arrays)


@each_machine
def test_a_product_with_an_algorithm_stays_where_it_is(machine):
    def layer(rows, w):
        return total(jnp.dot(rows, w, precision="F16_F16_F16"), RECEIVERS % 8)

    assert_finite_and_alike(layer, machine, np.full_like(ROWS, 300), np.float32(np.eye(16)))


@pytest.mark.parametrize(
    "cleaned",
    [
        lambda m: jnp.where(jnp.isnan(m * 0), 0, m),
        lambda m: jnp.where(m * 0 == 0, m, 0),
        lambda m: jnp.where(jnp.isfinite(m @ np.diag(np.float32([1, 0, 0, 0]))), m, 0),
    ],
)
def test_a_nan_that_is_asked_for_is_not_folded(cleaned):
    def layer(x, y):
        return total(cleaned(couple(x[SENDERS], y) + x[RECEIVERS, :, :1]))

    x = CHANNELS.copy()
    x[3, 0, 0] = np.inf
    assert "jsegment_cpu_tape" in lowered(accelerate(layer), x, ROWS[:, :3])
    ours, plain = (np.asarray(jax.jit(f)(x, ROWS[:, :3])) for f in (accelerate(layer), layer))
    assert np.isfinite(plain).all()
    assert_close(ours[:, 1:], plain[:, 1:])
    assert np.isfinite(ours).all()


@pytest.mark.parametrize("has_tapes", [True, False])
@pytest.mark.parametrize("side", [0, 1])
def test_an_infinity_in_the_last_rows_of_a_product_over_the_edges(side, has_tapes):
    def product(a, b):
        return (jnp.exp(jnp.asarray(X)[SENDERS[:-9]]) * a).T @ (jnp.exp(ROWS[:-9]) * b)

    ours = jax.jit(accelerate_for(product, 9999, has_tapes=has_tapes))
    for edge in range(-130, 0, 3):
        factors = np.ones((2, EDGES - 9, 1), np.float32)
        factors[side, edge] = np.inf
        assert np.isposinf(ours(*factors)).all()


def _angles(x, y):
    d = jnp.maximum(((y[SENDERS] - y[RECEIVERS]) ** 2).sum(-1, keepdims=True) / 200, 1e-6)
    rows = couple(x[SENDERS] * jnp.arccos(d)[..., None], y[SENDERS] - y[RECEIVERS])
    return jnp.sin(total(rows) / 99).sum()


@pytest.mark.optimized
@pytest.mark.parametrize("has_tapes", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        lambda f, wrap: jax.grad(wrap(jax.checkpoint(f)), 1),
        lambda f, wrap: wrap(lambda x, y: jax.jvp(lambda y: f(x, y), (y,), (y,))[1]),
    ],
    ids=["checkpoint", "jvp"],
)
def test_the_gradient_of_a_maximum_before_a_slow_function(form, has_tapes):
    ours = form(_angles, lambda f: accelerate_for(f, 9999, has_tapes=has_tapes))
    got, expected = (
        jax.jit(ours)(CHANNELS, POSITIONS),
        form(_angles, lambda f: f)(CHANNELS, POSITIONS),
    )
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("way", ["inside", "outside", "edge_reduce"])
def test_repeated_edges_share_the_gradient_of_their_max(way, dtype):
    """Each edge comes twice, and a shift of the messages moves every max by as much."""

    def message(rows, _, shifts):
        return jnp.tanh(rows * 0.3535 + rows[:, ::-1] * 0.7) @ W.astype(dtype) * 1.1 + shifts

    def loss(shifts, x):
        senders, receivers = np.tile(SENDERS, 2), np.tile(RECEIVERS, 2)
        if way == "edge_reduce":
            options = {"sources": x, "edges": shifts, "op": "max", "block_size": 256}
            return edge_reduce(message, senders, receivers, NODES, **options).sum()
        return jax.ops.segment_max(message(x[senders], None, shifts), receivers, NODES).sum()

    step = accelerate(jax.grad(loss)) if way == "outside" else jax.grad(accelerate(loss))
    arrays = np.zeros((2 * EDGES, 24), dtype), X.astype(dtype)
    assert "jsegment_cpu_tape" in lowered(step, *arrays)
    shares = np.float32(jax.jit(step)(*arrays))
    np.testing.assert_array_equal(shares[:EDGES], shares[EDGES:])
    np.testing.assert_allclose(total(2 * shares[:EDGES]), 1, rtol=2 * float(jnp.finfo(dtype).eps))
