"""The gain does not depend on how a model is written."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

from jsegment import accelerate, edge_reduce, explain
from tests.support import KERNELS, assert_close, lowered, normal, random_ids, temporary_bytes, told

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
NODES, EDGES, WIDTH = 50, 1777, 24
X, W = normal(NODES, WIDTH), normal(WIDTH, WIDTH, seed=1) / 5
SENDERS, RECEIVERS = random_ids((2, EDGES), NODES)


def total(rows, receivers):
    return jax.ops.segment_sum(rows, receivers, NODES)


def assert_holds_no_rows(layer, *arrays, inside=True):
    """Its gradient, which is also compared. The last two arrays have the edges last."""

    def loss(floats, *ends):
        return jnp.sin(layer(*floats, *ends).astype(np.float32) / 9).sum()

    floats, ends = arrays[:-2], arrays[-2:]
    large = [jax.ShapeDtypeStruct((*x.shape[:-1], 200 * x.shape[-1]), x.dtype) for x in ends]
    expected = jax.jit(jax.grad(loss))(floats, *ends)
    for step in [accelerate(jax.grad(loss)), jax.grad(accelerate(loss))][: 1 + inside]:
        assert temporary_bytes(step, floats, *large) < 200 * ends[0].size * WIDTH * 4 / 2
        jax.tree.map(assert_close, jax.jit(step)(floats, *ends), expected)
    return explain(accelerate(jax.grad(loss)), floats, *ends)


def _projected(x, w, senders, receivers):
    return total(jnp.tanh(x[senders] @ w), receivers)


@pytest.mark.parametrize("graphs", [1, 3])
@pytest.mark.parametrize("matrices", [None, 0], ids=["one matrix", "a matrix each"])
def test_a_batch_of_graphs_gets_the_same_rewrites(graphs, matrices):
    def batch(*arrays):
        return jax.vmap(_projected, (0, matrices, 0, 0))(*arrays)

    w = W if matrices is None else normal(graphs, WIDTH, WIDTH) / 5
    arrays = normal(graphs, NODES, WIDTH), w, *random_ids((2, graphs, EDGES), NODES + 2) - 1
    report = assert_holds_no_rows(batch, *arrays)
    assert told(report).count("runs on the nodes") == 3
    on_a_gpu = jax.jit(accelerate(batch)).trace(*arrays).lower(lowering_platforms=("cuda",))
    products = (x for x in on_a_gpu.as_text().splitlines() if "dot_general" in x)
    assert not any(str(EDGES) in x for x in products)


def test_a_clamping_gather_is_transposed_into_one_scatter():
    def loss(p, senders, receivers):
        rows = p[0].at[senders].get(mode="clip", wrap_negative_indices=False)
        return jnp.sin(total(jnp.tanh(rows @ p[1]), receivers)).sum()

    arrays = (normal(NODES, WIDTH), W), *random_ids((2, EDGES), NODES + 6) - 3
    step = jax.jit(accelerate(jax.grad(loss)))
    jax.tree.map(assert_close, step(*arrays), jax.grad(loss)(*arrays))
    on_a_gpu = step.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert on_a_gpu.count('"stablehlo.scatter"') == 3, "The sum, its gradient, and a count."


def test_graphs_that_share_their_receivers():
    def layer(x, w, senders, receivers):
        def one(x, senders):
            return x.at[receivers].add(jnp.tanh(jnp.tanh(x[senders] - x[receivers]) @ w))

        return jax.vmap(one)(x, senders)

    assert_holds_no_rows(
        layer, normal(2, NODES, WIDTH), W, random_ids((2, EDGES), NODES), RECEIVERS
    )


def test_each_graph_has_its_own_gradient():
    def gradients(*arrays):
        def loss(w, x, s, r):
            return (total(jnp.tanh(jnp.tanh(x[s] - x[r]) @ w), r) ** 2).sum()

        return jax.vmap(jax.grad(loss), (None, 0, 0, 0))(*arrays)

    arrays = W, normal(2, NODES, WIDTH), *random_ids((2, 2, EDGES), NODES)
    assert f"{EDGES}x{WIDTH}x{WIDTH}" not in lowered(accelerate(gradients), *arrays)
    assert_close(*(jax.jit(f)(*arrays) for f in (accelerate(gradients), gradients)))


@pytest.mark.parametrize("graph", ["given", "closed over"])
def test_a_tensor_product_by_constant_indices(graph):
    rng = np.random.default_rng(0)
    i, j, k = (jnp.asarray(rng.integers(size, size=200), np.uint8) for size in (9, 6, 4))
    c = jnp.asarray(normal(200))

    def layer(x, y, senders, receivers):
        terms = x[senders][:, j] * (y[senders] - y[receivers])[:, k, None] * c[:, None]
        return total(jnp.zeros((len(senders), 9, 4)).at[:, i].add(terms), receivers)

    arrays = normal(NODES, 6, 4), normal(NODES, 4)
    if graph == "given":
        assert_holds_no_rows(layer, *arrays, SENDERS, RECEIVERS)
    else:
        closed = lambda x, y: layer(x, y, SENDERS, RECEIVERS)  # noqa: E731
        assert f"{EDGES}x200x" not in lowered(accelerate(closed), *arrays)
        assert_close(*(jax.jit(f)(*arrays) for f in (accelerate(closed), closed)))


def test_constants_reach_the_body_of_a_scan():
    places = np.arange(2 * WIDTH) % WIDTH

    def model(x, senders, receivers):
        def step(x, _):
            rows = (x[senders] - x[receivers])[:, places]
            return total(jnp.sin(rows[:, :WIDTH] * rows[:, WIDTH:]), receivers) / 9, None

        return jax.lax.scan(step, x, length=2)[0]

    assert "stablehlo.gather" not in lowered(accelerate(model), X, SENDERS, RECEIVERS)
    assert_close(*(jax.jit(f)(X, SENDERS, RECEIVERS) for f in (accelerate(model), model)))


@pytest.mark.parametrize(
    "logits",
    [
        lambda w, a, b: a[..., :1] + b[..., 1:2],
        lambda w, a, b: ((a * w).sum(-1) + b.sum(-1))[..., None],
    ],
    ids=["a slice", "a sum"],
)
def test_the_logits_of_attention_are_taken_on_the_nodes(logits):
    def layer(x, w, senders, receivers):
        graph = jraph.GraphsTuple(x, None, receivers, senders, None, jnp.array([len(x)]), None)
        return jraph.GAT(lambda x: x, lambda a, b, _: logits(w, a, b))(graph).nodes

    report = assert_holds_no_rows(
        layer, normal(NODES, 2, 48), normal(2, 48) / 9, SENDERS, RECEIVERS
    )
    held = (x.reason.split("not ")[1] for x in report if "tape" in x.runs_on)
    assert all(x.endswith("bytes") or float(x.split()[0]) * 1e6 < EDGES * 96 * 4 / 2 for x in held)


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("way", ["accelerate", "edge_reduce"])
def test_an_extreme_of_an_mlp_holds_no_messages(op, way):
    def layer(x, w, senders, receivers):
        def message(source, target, _):
            return jax.nn.silu((source - target) @ w) @ w.T

        if way == "edge_reduce":
            return edge_reduce(message, senders, receivers, sources=x, targets=x, op=op)
        rows = message(x[senders], x[receivers], None)
        return getattr(jax.ops, f"segment_{op}")(rows, receivers, NODES)

    assert_holds_no_rows(layer, X, W, SENDERS, RECEIVERS)


def test_a_product_with_a_wider_result_moves():
    def layer(x, w):
        rows = jnp.dot(x[SENDERS], w, preferred_element_type=np.float32)
        return total(jnp.tanh(rows), RECEIVERS)

    arrays = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert "runs on the nodes" in told(explain(accelerate(layer), *arrays))
    assert_close(*(jax.jit(f)(*arrays) for f in (accelerate(layer), layer)))


FUNCTIONS = {
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "sinc": lambda x: jnp.sinc(x + 9),
    "polyval": lambda x: jnp.polyval(np.float32([0.1, 0.2, -0.3, 1]), x),
    "traced": lambda x: jax.jit(jnp.tanh).trace(x)(x),
    "top_k": lambda x: jnp.tile(jax.lax.top_k(x, WIDTH // 2)[0], 2),
    "empty parts": lambda x: jnp.concatenate([x[:, :0], *jnp.split(jnp.sin(x), [0, 9], 1)], 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_in_an_edge_mlp_does_not_end_its_region(name):
    if name == "traced" and not callable(jax.jit(jnp.tanh).trace(X)):
        name = "gelu"  # JAX 0.10 cannot call one.

    def layer(x, w, senders, receivers):
        return total(jnp.tanh(FUNCTIONS[name]((x[senders] - x[receivers]) @ w) @ w), receivers)

    report = assert_holds_no_rows(layer, X, W, SENDERS, RECEIVERS)
    assert name == "top_k" or "blocks" not in told(report)


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8", "bool"])
def test_integers_times_a_matrix_do_not_end_a_region(dtype):
    def layer(x, w, senders, receivers):
        counts = (senders[:, None] % np.arange(2, 5) - 1).astype(dtype)
        return total(jnp.tanh(x[senders] + counts @ w), receivers)

    w = W[:3] / (255 if dtype == "uint8" else 1)
    assert "dot_general" not in str(assert_holds_no_rows(layer, X, w, SENDERS, RECEIVERS))
    assert "stablehlo.dot_general" not in lowered(accelerate(layer), X, w, SENDERS, RECEIVERS)


def test_group_effects_take_no_pass_to_count_their_ids():
    def loss(p, x, y, groups):
        a, b, scale = p
        return (((a[groups] + (b[groups] * x).sum(-1) - y) / scale) ** 2).sum()

    arrays = (
        (normal(99), normal(99, 4), np.float32([2])),
        normal(9999, 4),
        normal(9999),
        random_ids(9999, 99),
    )
    assert [x.runs_on for x in explain(accelerate(jax.grad(loss)), *arrays)] == ["a native tape"]
    jax.tree.map(
        assert_close, *(jax.jit(f)(*arrays) for f in (accelerate(jax.grad(loss)), jax.grad(loss)))
    )
