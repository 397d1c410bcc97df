"""What runs in blocks, what is held, and what `explain` says of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import published
from jsegment import accelerate, explain
from jsegment._backends.choice import Platform
from jsegment._programs.cost import Limits, machine_for
from tests.support import (
    KERNELS,
    accelerate_for,
    assert_close,
    lowered,
    normal,
    random_ids,
    temporary_bytes,
    told,
)

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
NODES, EDGES, WIDTH = 500, 2**17, 64
ROWS_BYTES = EDGES * WIDTH * 4


def shapes(edges=EDGES, nodes=NODES, width=WIDTH):
    floats = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((width, width), (nodes, width)))
    return *floats, *[jax.ShapeDtypeStruct((edges,), np.int32)] * 2


def message(w, rows):
    return jnp.tanh(jnp.tanh(rows) @ w)


def layer(w, x, senders, receivers, message=message):
    return jax.ops.segment_sum(message(w, x[senders] - x[receivers]), receivers, len(x))


def _with_own_gradient():
    function = jax.custom_vjp(message)
    function.defvjp(lambda *x: (message(*x), x), lambda x, g: jax.vjp(message, *x)[1](g))
    return function


def _printing(w, x, senders, receivers):
    rows = message(w, x[senders])
    scale = jax.ops.segment_sum(rows, senders, len(x)).std()
    scale = jax.lax.fori_loop(0, 2, lambda _, x: x + 1, scale)
    jax.debug.print("{}", scale)
    return jax.ops.segment_sum(jnp.sin(rows * scale), receivers, len(x))


def _split(w, x, senders, receivers):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("x"), jax.P("x")), "out_specs": jax.P()}
    return jax.shard_map(lambda *x: jax.lax.psum(layer(*x), "x"), mesh=mesh, **specs)(
        w, x, senders, receivers
    )


MODELS = {
    "plain": layer,
    "jit": lambda *x: layer(*x, jax.jit(message)),
    "checkpoint of the message": lambda *x: layer(*x, jax.checkpoint(message)),
    "checkpoint of the layer": jax.checkpoint(layer),
    "custom_vjp": lambda *x: layer(*x, _with_own_gradient()),
    "vmap": lambda w, x, *ends: jax.vmap(lambda x: layer(w, x, *ends))(jnp.stack([x, -x])),
    "vmap of graphs": lambda w, x, *ends: jax.vmap(layer, (None, None, 0, 0))(
        w, x, *(i.reshape(4, -1) for i in ends)
    ),
    "two graphs": lambda w, x, s, r: layer(w, layer(w, x, s, r), r[::2], s[::2]),
    "scan of checkpoints": lambda w, x, *ends: jax.lax.scan(
        jax.checkpoint(lambda x, _: (layer(w, x, *ends), None)), x, length=3
    )[0],
    "an effect and a loop in the middle": _printing,
    "shard_map": _split,
    "scan": lambda w, x, *ends: jax.lax.scan(lambda x, _: (layer(w, x, *ends), None), x, length=3)[
        0
    ],
}


# A machine with no tapes has the loop that a GPU gets.
each_runner = pytest.mark.parametrize("has_tapes", [True, False], ids=["tape", "loop"])


def assert_runs(has_tapes, step, *arrays):
    assert f"{'a native tape' if has_tapes else 'blocks'}: it holds" in told(explain(step, *arrays))


def steps(model, **options):
    def loss(*arrays):
        return (model(*arrays) ** 2).mean()

    gradient = jax.grad(loss, (0, 1))
    return (
        gradient,
        jax.grad(accelerate_for(loss, **options), (0, 1)),
        accelerate_for(gradient, **options),
    )


@pytest.mark.newest
@each_runner
@pytest.mark.parametrize("name", MODELS)
def test_no_rows_of_all_the_edges_are_held(name, has_tapes):
    # JAX has stacked the rows of a scan or a `shard_map` before `accelerate` sees its gradient.
    for step in steps(MODELS[name], max_edge_bytes=ROWS_BYTES // 8, has_tapes=has_tapes)[
        1 : 2 if name in ("scan", "shard_map") else 3
    ]:
        assert temporary_bytes(step, *shapes()) < ROWS_BYTES / 2


@each_runner
@pytest.mark.parametrize("name", MODELS)
def test_the_gradients_in_blocks(name, has_tapes):
    arrays = normal(8, 8) / 8, normal(9, 8), random_ids(700, 9), random_ids(700, 9, seed=1)
    plain, *ours = steps(MODELS[name], max_edge_bytes=0, has_tapes=has_tapes)
    expected = jax.jit(plain)(*arrays)
    for step in ours:
        assert_runs(has_tapes, step, *arrays)
        jax.tree.map(assert_close, jax.jit(step)(*arrays), expected)


def _listed(combine):
    """Two layers on a dense neighbour list, whose rows belong to the nodes."""

    def model(w, x, neighbours):
        for _ in range(2):
            x = x + combine(message(w, x[neighbours] - x[:, None]))
        return x

    return model


@pytest.mark.parametrize(
    "combine",
    [
        lambda rows: rows.mean(1),
        lambda rows: rows.max(1),
        lambda rows: (jax.nn.softmax(rows.sum(2), 1)[..., None] * rows).sum(1) - rows.mean((0, 1)),
    ],
    ids=["mean", "max", "attention"],
)
@each_runner
def test_dense_neighbour_lists(combine, has_tapes):
    w, x, *_ = shapes(nodes=EDGES // 32)
    large = w, x, jax.ShapeDtypeStruct((EDGES // 32, 32), np.int32)
    for step in steps(_listed(combine), has_tapes=has_tapes)[1:]:
        assert temporary_bytes(step, *large) < ROWS_BYTES

    arrays = normal(8, 8) / 8, normal(201, 8), (np.arange(201)[:, None] + [1, 7, 30, 99]) % 201
    plain, _, ours = steps(_listed(combine), max_edge_bytes=0, has_tapes=has_tapes)
    assert_runs(has_tapes, ours, *arrays)
    jax.tree.map(assert_close, jax.jit(ours)(*arrays), jax.jit(plain)(*arrays))


def test_rows_that_are_only_reshaped_get_no_loop():
    def assembled(cells, forces):
        return jnp.zeros((NODES, WIDTH)).at[cells].add(forces)

    cells = jax.ShapeDtypeStruct((EDGES // 8, 8), np.int32)
    forces = jax.ShapeDtypeStruct((*cells.shape, WIDTH), np.float32)
    text = lowered(accelerate(assembled), cells, forces)
    assert "jsegment_cpu" in text
    assert "stablehlo.while" not in text


@each_runner
def test_the_gradient_of_a_max_finds_its_row_in_a_block(has_tapes):
    """XLA would fuse the product into the sum for the comparison, and not for the max."""
    neighbours = (np.arange(201)[:, None] + [1, 7, 30]) % 201

    def loss(x, edges):
        return jnp.sin((jnp.sin(x[:, neighbours]) + edges * 0.3535).max(2)).sum()

    gradient, arrays = jax.grad(loss, (0, 1)), (normal(2, 201, 8), normal(201, 3, 8))
    ours = accelerate_for(gradient, 0, has_tapes=has_tapes)
    assert_runs(has_tapes, ours, *arrays)
    jax.tree.map(assert_close, jax.jit(ours)(*arrays), gradient(*arrays))


@pytest.mark.parametrize(
    ("edges", "nodes", "width"), [(200, 200, 8), (200, 9, 200), (200, 200, 200)]
)
@each_runner
def test_edges_as_many_as_the_nodes_or_the_columns(edges, nodes, width, has_tapes):
    def model(w, x, senders, receivers):
        return layer(
            w, jnp.cumsum(x, 0) / 9, senders, receivers, lambda w, x: message(w, x).cumsum(1)
        )

    arrays = (
        normal(width, width) / width,
        normal(nodes, width),
        random_ids(edges, nodes),
        random_ids(edges, nodes, seed=1),
    )
    plain, ours, _ = steps(model, max_edge_bytes=0, has_tapes=has_tapes)
    assert_runs(has_tapes, ours, *arrays)
    jax.tree.map(assert_close, *(jax.jit(step)(*arrays) for step in (ours, plain)))


@pytest.mark.parametrize(
    ("edges", "limit", "platform", "loops"),
    [
        (2**15, None, "cpu", False),
        (2**15 + 1, None, "cpu", True),
        (2**17, 2 * ROWS_BYTES, "cpu", False),
        (2**17, 2 * ROWS_BYTES - 1, "cpu", True),
        *((2**23, None, platform, False) for platform in ("cuda", "tpu")),
        *((2**23 + 1, None, platform, True) for platform in ("cuda", "tpu")),
    ],
)
def test_where_blocks_start(edges, limit, platform, loops):
    wrap = functools.partial(accelerate_for, has_tapes=False) if platform == "cpu" else accelerate
    traced = jax.jit(wrap(layer, max_edge_bytes=limit)).trace(*shapes(edges))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.while" in text) == loops
    assert platform == "cpu" or "custom_call" not in text


def test_the_default_limit_is_a_quarter_of_the_device():
    assert machine_for(Limits(), Platform("cuda"), 80 * 10**9, None).limit == 20 * 10**9


@pytest.mark.parametrize("name", ["gatv2", "edge_mlp", "simulator"])
def test_published_models_lower_for_a_tpu(name):
    options = {"steps": 2} if name == "simulator" else {}
    loss, arrays = getattr(published, name)(50, 999, **options)
    for limit in None, 0:
        step = jax.jit(jax.grad(accelerate(loss, max_edge_bytes=limit)))
        text = jax.export.export(step, platforms=["tpu"])(*arrays).mlir_module()
        assert ("stablehlo.while" in text) == (limit == 0)
        assert "custom_call" not in text


def test_edges_that_keep_their_state_hold_little_else():
    loss, arrays = published.simulator(NODES, 2**15, steps=3)
    plain, *ours = (
        temporary_bytes(step, *arrays)
        for step in (jax.grad(loss), jax.grad(accelerate(loss)), accelerate(jax.grad(loss)))
    )
    assert max(ours) < 0.35 * plain


def test_a_second_derivative_holds_no_rows():
    def loss(*arrays):
        return (steps(layer)[1](*arrays)[1] ** 2).sum()

    assert temporary_bytes(jax.grad(loss), *shapes(4 * EDGES)) < ROWS_BYTES


@pytest.mark.optimized
@each_runner
def test_ties_are_found_where_rows_are_computed_twice(has_tapes):
    def model(w, x, senders, receivers):
        return jax.ops.segment_max(x[senders] * 0.3535 + x[receivers] * w[0], receivers, len(x))

    arrays = normal(64, 64), normal(9, 64), random_ids(700, 9), random_ids(700, 9, seed=1)
    plain, *ours = steps(model, max_edge_bytes=0, has_tapes=has_tapes)
    for step in ours:
        jax.tree.map(assert_close, *(jax.jit(f)(*arrays) for f in (step, plain)))


@pytest.mark.parametrize(("layers", "holds"), [(3, True), (300, False)])
def test_scanned_layers_that_fit_a_gpu_repeat_no_product(layers, holds):
    def loss(w, x, *ends):
        step = lambda x, _: (layer(w, x, *ends, lambda w, x: message(w, message(w, x))), None)  # noqa: E731
        return (jax.lax.scan(step, x, length=layers)[0] ** 2).mean()

    def products(f, platform):
        traced = jax.jit(jax.grad(f, (0, 1))).trace(*shapes())
        return traced.lower(lowering_platforms=(platform,)).as_text().count("dot_general")

    assert (products(accelerate(loss), "cuda") <= products(loss, "cuda")) == holds
    assert temporary_bytes(jax.grad(accelerate(loss), (0, 1)), *shapes()) < ROWS_BYTES * layers / 6


@pytest.mark.parametrize("on_cpu", [True, False], ids=["repeated", "held"])
def test_scanned_layers_to_their_second_derivative(on_cpu):
    def twice(loss):
        return jax.jit(jax.grad(lambda *x: (jax.grad(loss, 1)(*x) ** 2).sum()))

    def loss(*arrays):
        return (MODELS["scan"](*arrays) ** 2).mean()

    arrays = normal(8, 8) / 8, normal(9, 8), random_ids(700, 9), random_ids(700, 9, seed=1)
    ours = accelerate_for(loss, 2**20, on_cpu=on_cpu, has_tapes=on_cpu, cache_bytes=0)
    assert "jsegment_if_held" in str(jax.make_jaxpr(jax.grad(ours, 1))(*arrays))
    assert_close(twice(ours)(*arrays), twice(loss)(*arrays))
