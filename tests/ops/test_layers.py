"""Attention, messages, gathered variances and matrices by segment, each against a NumPy loop."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jsegment
from jsegment import Segments, edge_map, edge_reduce
from tests import oracle
from tests.support import KERNELS, assert_close, normal, random_ids, temporary_bytes

NODES, EDGES = 7, 44
SENDERS = random_ids(EDGES, NODES, padding=0.15)
RECEIVERS = random_ids(EDGES, NODES - 1, seed=1, padding=0.15)
IDS = np.where(SENDERS < 0, -1, RECEIVERS)
PADDING = IDS < 0


def per_edge(*features, seed=5):
    data = normal(EDGES, *features, seed=seed, dtype=float)
    data[PADDING] = np.nan
    return data


def message(np_, matrix, source, target, edge):
    """Singular where its input is 0, as padding would be."""
    step = source - target / 2 + edge
    return np_.tanh(step / np_.sqrt((step * step).sum(1, keepdims=True)) @ matrix)


def attention(query, key, value, bias):
    scores = (key[SENDERS] * query[RECEIVERS]).sum(-1) / np.sqrt(3) + bias[:, None]
    shares = oracle.family("softmax", scores, IDS, NODES)
    return oracle.reduce("sum", shares[..., None] * value[SENDERS], IDS, NODES)


def messages(op, size):
    def ours(matrix, x, data, senders, receivers, **options):
        function = edge_map if op == "map" else functools.partial(edge_reduce, op=op)
        inputs = {"sources": x, "targets": x, "edges": data, "block_size": size, "fill_value": 3}
        fn = functools.partial(message, jnp, matrix)
        return function(fn, senders, receivers, **inputs, **options)

    def loop(matrix, x, data):
        rows = message(np, matrix, x[SENDERS], x[RECEIVERS], data)
        if op == "map":
            return np.where(PADDING[:, None], 3, rows)
        return oracle.reduce(op, rows, IDS, NODES, 3)

    return ours, loop, (normal(3, 2), normal(NODES, 3)), (per_edge(3),)


def gathered(op, *weights):
    def ours(table, weights, senders, receivers, **options):
        graph = senders, receivers, NODES
        return jsegment.gather_reduce(table, *graph, op=op, weights=weights, **options)

    def loop(table, weights):
        rows = table[SENDERS] * np.expand_dims(weights, tuple(range(weights.ndim, 3)))
        return (oracle.reduce if op == "sum" else oracle.family)(op, rows, IDS, NODES)

    return ours, loop, (normal(NODES, 2, 3),), (per_edge(*weights),)


def matmul(width):
    def ours(weights, x, senders, receivers, **options):
        ids = jnp.where(senders < 0, -1, receivers)
        return jsegment.segment_matmul(x, weights, ids, **options)

    def loop(weights, x):
        return np.array(
            [row @ weights[i] if i >= 0 else [0] * width for row, i in zip(x, IDS, strict=True)]
        )

    return ours, loop, (normal(NODES, width, width) / width,), (per_edge(width),)


# Each layer, its loop, what all edges share, and what each edge has.
LAYERS = {
    "dot": (
        lambda x, y, s, r, **options: jsegment.gather_dot(x, s, y, r, fill_value=3, **options),
        lambda x, y: np.where(PADDING[:, None], 3, (x[SENDERS] * y[RECEIVERS]).sum(-1)),
        (normal(NODES, 2, 5), normal(NODES, 2, 5, seed=1)),
        (),
    ),
    "attention": (
        lambda q, k, v, b, *ends, **options: jsegment.segment_attention(
            q, k, v, *ends, bias=b, **options
        ),
        attention,
        (normal(NODES, 2, 3), normal(NODES, 2, 3, seed=1), normal(NODES, 2, 4, seed=2)),
        (per_edge(),),
    ),
    "map": messages("map", None),
    "map in blocks": messages("map", 8),
    "mean": messages("mean", None),
    "mean in blocks": messages("mean", 8),
    "max in blocks": messages("max", 8),
    "var": gathered("var", 2, 1),
    "std": gathered("std"),
    "broadcast": gathered("sum", 1, 3),
    "matmul": matmul(3),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def layer(name, dtype=np.float32, **options):
    """The layer as a function of its floats, and those."""
    ours, _, shared, own = LAYERS[name]
    arrays = tuple(x.astype(dtype) for x in (*shared, *own))
    return lambda *x: ours(*x, SENDERS, RECEIVERS, **options), arrays


def with_gradients(function):
    def both(*arrays):
        value, backward = jax.vjp(function, *arrays)
        return value, backward(normal(*value.shape, seed=9).round(1).astype(value.dtype))

    return jax.jit(both)


@each_layer
def test_values_and_padding(name, implementation):
    function, arrays = layer(name, implementation=implementation)
    value, gradients = with_gradients(function)(*arrays)
    assert_close(value, LAYERS[name][1](*map(oracle.widen, arrays)))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    if LAYERS[name][3]:
        assert not gradients[-1][PADDING].any()


@pytest.mark.newest
@pytest.mark.usefixtures("x64")
@each_layer
def test_second_order_in_both_modes(name):
    function, arrays = layer(name, float)
    arrays = tuple(np.nan_to_num(x, nan=1) for x in arrays)
    gradient = jax.jit(jax.grad(lambda x: (function(*x) ** 2).sum()))
    check_grads(jax.jit(function), arrays, order=1, modes=["fwd"], eps=1e-6)
    check_grads(gradient, (arrays,), order=1, eps=1e-6)


@pytest.mark.parametrize("name", ["attention", "max in blocks", "map in blocks", "std", "matmul"])
def test_a_batch_of_graphs_one_of_which_is_all_padding(name):
    ours, (function, arrays) = LAYERS[name][0], layer(name)
    senders = np.stack([SENDERS, np.full_like(SENDERS, -1)])

    def batched(*x):
        return jax.vmap(lambda s: ours(*x, s, RECEIVERS))(senders)[0]

    jax.tree.map(assert_close, *(with_gradients(f)(*arrays) for f in (batched, function)))


@pytest.mark.parametrize("name", ["attention", "mean in blocks", "max in blocks", "std"])
def test_edges_that_span_devices(name):
    ours, _, shared, _ = LAYERS[name]
    function, arrays = layer(name)
    spanning = jax.shard_map(
        functools.partial(ours, axis_name="x"),
        mesh=jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")),
        in_specs=(*[jax.P()] * len(shared), *[jax.P("x")] * 3),
        out_specs=jax.P(),
    )
    got = with_gradients(lambda *x: spanning(*x, SENDERS, RECEIVERS))(*arrays)
    jax.tree.map(assert_close, got, with_gradients(function)(*arrays))


def test_a_device_with_only_padding():
    ours, (_, (matrix, x, data)) = LAYERS["mean"][0], layer("mean")
    data[-11:], senders = np.nan, np.where(np.arange(EDGES) < EDGES - 11, SENDERS, -1)
    spanning = jax.shard_map(
        functools.partial(ours, axis_name="x"),
        mesh=jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")),
        in_specs=(jax.P(), jax.P(), *[jax.P("x")] * 3),
        out_specs=jax.P(),
    )
    forms = (lambda *a, f=f: f(*a, senders, RECEIVERS) for f in (spanning, ours))
    jax.tree.map(assert_close, *(with_gradients(f)(matrix, x, data) for f in forms))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "depth", "width"), [(9, 1, 17), (1100, 139, 91), (70, 64, 48)])
def test_products_across_tiles_and_panels(rows, depth, width, dtype, implementation):
    x, w, g = normal(rows, depth), normal(4, depth, width, seed=1), normal(rows, width, seed=9)
    ids = random_ids(rows, 2, padding=0.1) * 2
    x, w, g = (array.astype(dtype) for array in (x, w, g))
    options = {"segment_ids": ids, "implementation": implementation, "precision": "highest"}
    value, backward = jax.vjp(functools.partial(jsegment.segment_matmul, **options), x, w)
    expected = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for segment, own in oracle.members(ids, 4):
        a, b, c = map(oracle.widen, (x[own], w[segment], g[own]))
        expected[0][own], expected[1][own], expected[2][segment] = a @ b, c @ b.T, a.T @ c
    jax.tree.map(assert_close, (value, *backward(g)), expected)


@KERNELS
def test_a_forged_sort_is_refused():
    forged = dataclasses.replace(Segments.from_ids([0, 0]), order=jnp.int32([0, 7]))
    with (
        pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="not a sort"),
        jax.default_device("cpu"),
    ):
        np.asarray(jsegment.segment_matmul(normal(2, 2), normal(1, 2, 2), forged))


MIXING = {
    "softmax": lambda x: jax.nn.softmax(x, 0),
    "batch norm": lambda x: jnp.tanh(jax.nn.standardize(jnp.sin(x), 0)),
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape).astype(x.dtype),
    "arange": lambda x: x * jnp.arange(len(x), dtype=x.dtype)[:, None],
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("op", ["map", "sum", "max"])
def test_a_function_that_mixes_rows_sees_them_all(name, op):
    senders, receivers, calls = SENDERS % NODES, RECEIVERS % NODES, []

    def fn(source, target, edge):
        calls.append(len(source))
        return MIXING[name](jnp.sin(source * target) @ normal(3, 3))

    def ours(x):
        function = edge_map if op == "map" else functools.partial(edge_reduce, op=op)
        return function(fn, senders, receivers, sources=x, targets=x, block_size=8)

    def plain(x):
        rows = fn(x[senders], x[receivers], None)
        return rows if op == "map" else getattr(jax.ops, f"segment_{op}")(rows, receivers, NODES)

    got = with_gradients(ours).lower(normal(NODES, 3))
    assert calls == [EDGES]
    assert "stablehlo.while" in got.as_text() or "jsegment_cpu_tape" in got.as_text()
    jax.tree.map(
        assert_close, *(f(normal(NODES, 3)) for f in (got.compile(), with_gradients(plain)))
    )


def test_custom_rules_keys_and_effects_in_a_block(capsys):
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def total(x, key):
        def fn(source, target, edge):
            jax.debug.print("block")
            return doubled(source) + jax.random.normal(key)

        return edge_reduce(fn, [0, 1, 1, 1], [0, 0, 0, 0], 1, sources=x, block_size=2)[0]

    assert jax.jit(jax.grad(total))(jnp.ones(2), jax.random.key(0)).tolist() == [2, 6]
    jax.effects_barrier()
    assert capsys.readouterr().out == "block\n"


@pytest.mark.parametrize("name", ["attention", "mean in blocks", "map", "matmul"])
def test_edges_on_an_explicit_mesh(name):
    (function, arrays), ours = layer(name), LAYERS[name][0]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))):
        last, *ends = jax.device_put((arrays[-1], SENDERS, RECEIVERS), jax.P("x"))
        got = jax.jit(jax.grad(lambda *x: (ours(*x) ** 2).sum()))(*arrays[:-1], last, *ends)
    assert_close(got, jax.jit(jax.grad(lambda *x: (function(*x) ** 2).sum()))(*arrays))


def test_half_precision_rounds_once():
    ones, ids = jnp.ones((1, 1), jnp.bfloat16), np.zeros(1000, np.int32)

    def total(x):
        sums = edge_reduce(lambda s, t, e: s, ids, ids, 1, sources=x, block_size=3)
        dots = jsegment.gather_dot(x, ids, ones, ids)
        products = jsegment.segment_matmul(jnp.ones((1000, 1), x.dtype), x[None], ids)
        closed = edge_reduce(lambda s, t, e: s * x, ids, ids, 1, sources=ones, block_size=3)
        return jnp.stack([closed.sum(), sums.sum(), dots.sum(), products.sum()])

    assert (
        jax.jit(total)(ones).tolist()
        == jax.jit(jax.jacrev(total))(ones).ravel().tolist()
        == [1000] * 4
    )


def test_pytrees_ties_and_prepared_segments():
    def fn(source, target, edge):
        return {"x": source["x"] * edge[0], "n": source["n"]}

    def pooled(x, size):
        inputs = {"sources": {"x": x, "n": [4, 6]}, "edges": (jnp.ones(3),), "block_size": size}
        ends = Segments.from_ids([0, 1, 1]), Segments.from_ids([0, 0, 0], 2)
        return edge_reduce(fn, *ends, op="min", **inputs)

    for size in (None, 2):
        assert jax.jit(pooled, static_argnums=1)(jnp.ones(2), size)["n"].tolist() == [4, 0]
        slopes = jax.jit(jax.grad(lambda x, size=size: pooled(x, size)["x"].sum()))(jnp.ones(2))
        assert_close(slopes, [1 / 3, 2 / 3])


def test_a_gathered_variance_does_not_cancel(implementation):
    def var(x):
        options = {"op": "var", "ddof": 1, "implementation": implementation}
        return jsegment.gather_reduce(x, [[0, 1, 2]], **options)[0]

    value, slopes = jax.value_and_grad(var)(np.float32([1e7, 1e7 + 1, 1e7 + 2]))
    assert_close(value, 1)
    assert_close(slopes, [-1, 0, 1])


def test_no_edges():
    x, none = jnp.ones((2, 3)), np.zeros(0, int)
    assert not jsegment.segment_attention(x, x, x, none, none).any()
    assert not jsegment.gather_reduce(x, none, none, 2, op="std").any()
    assert edge_map(lambda s, t, e: s, none, none, sources=x).shape == (0, 3)
    assert not edge_reduce(lambda s, t, e: t, none, none, targets=x).any()
    assert jsegment.segment_matmul(x[:0], x[..., None], none).shape == (0, 1)


@KERNELS
@pytest.mark.parametrize("name", ["attention", "std", "mlp", "forces", "segments"])
def test_no_array_of_all_the_edges_is_held(name):
    def loss(x, matrix, *ends):
        if name == "segments":
            ends = [Segments.from_ids(end, 1000) for end in ends]
        if name == "attention":
            return jsegment.segment_attention(x, x, x, *ends).sum()
        if name == "std":
            return jsegment.gather_reduce(x, *ends, 1000, op="std").sum()
        return edge_reduce(
            lambda s, t, e: jnp.tanh((s + t) @ matrix), *ends, sources=x, targets=x
        ).sum()

    def forces(*arrays):
        return (jax.grad(lambda *x: loss(*x) ** 2)(*arrays) ** 2).sum()

    step = jax.grad(forces if name == "forces" else loss, (0, 1))
    ids = jax.ShapeDtypeStruct((2**20,), np.int32)
    with jax.default_device(jax.devices("cpu")[0]):
        held = temporary_bytes(step, normal(1000, 64), normal(64, 64), ids, ids)
    assert held < 2**20 * 64 * 4 / 6


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jsegment.gather_dot(X, [0], X[:, :2], [0]), r"sources has shape \(2, 3\)"),
        (lambda: jsegment.gather_dot(X, [2], X, [0]), r"senders\[0\] is 2, but sources.shape"),
        (lambda: jsegment.gather_dot(X, [0], X, [0, 1]), r"receivers has shape \(2,\)"),
        (lambda: jsegment.segment_attention(X, X, X[:1], [0], [0]), "value has shape"),
        (lambda: jsegment.segment_attention(X, X, X, [0], [0], bias=[1, 2]), "bias has shape"),
        (lambda: jsegment.segment_attention(X, X, X, [0], [0], scale=[1]), "scale must be"),
        (lambda: jsegment.segment_matmul(X, X, [0, 0]), r"\[S, D, C\]"),
        (lambda: jsegment.segment_matmul(X, X[..., None], [0, 2]), "weights.shape.0. is 2"),
        (lambda: edge_map(lambda s, t, e: s.sum(), [0], [0], sources=X), "a row for each edge"),
        (lambda: edge_map(max, [0], [0], edges=X), "edges has 2 rows"),
        (lambda: edge_map(max, [0], [0], sources=(X, X.T)), "arrays of sources have"),
        (lambda: edge_reduce(max, [0], [2], 9, targets=X), "targets.shape.0. is 2"),
        (lambda: edge_map(lambda s, t, e: s, [0], [0], sources=X, block_size=0), "block_size is 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
