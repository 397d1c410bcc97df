"""`accelerate`, against the function that it was given."""

import re

import chex
import equinox
import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from jax.experimental import sparse
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import set_xla_metadata

import jsegment
from jsegment import accelerate, explain
from tests.programs.random_programs import EDGES, HEADS_OF_MODELS, NODES, WRAPPERS, arguments
from tests.support import (
    KERNELS,
    accelerate_for,
    assert_close,
    integers,
    lowered,
    normal,
    random_ids,
    told,
)

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
X, W = normal(NODES, 16), normal(EDGES, seed=1)
_, SENDERS, RECEIVERS = arguments(0)


def gcn(x, w=W, senders=SENDERS, receivers=RECEIVERS):
    return jnp.zeros(x.shape, x.dtype).at[receivers].add(jnp.asarray(x)[senders] * w[:, None])


def agree(function, *arrays):
    got, expected = (jax.jit(f)(*arrays) for f in (accelerate(function), function))
    chex.assert_trees_all_equal_dtypes(got, expected)
    jax.tree.map(assert_close, got, expected)
    return explain(accelerate(function), *arrays)


def test_forward_mode_and_second_order():
    def slopes(function):
        gradient = jax.grad(lambda x, w: (function(x, w) ** 2).sum(), (0, 1))
        twice = jax.grad(lambda x, w: sum((g**2).sum() for g in gradient(x, w)), (0, 1))
        return jax.jit(lambda *x: (jax.jvp(function, x, x), twice(*x)))(X, W)

    jax.tree.map(assert_close, slopes(accelerate(gcn)), slopes(gcn))


def test_under_vmap_and_shard_map():
    senders = np.stack([SENDERS, RECEIVERS])

    def batched(function):
        each = jax.vmap(function, (None, None, 0))
        return jax.jit(jax.grad(lambda x: (each(x, W, senders) ** 2).sum()))(X)

    def split(function):
        mesh = jax.make_mesh(
            (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
        )
        specs = {"in_specs": (jax.P(), *[jax.P("x")] * 3), "out_specs": jax.P("x")}
        return jax.shard_map(function, mesh=mesh, **specs)

    assert_close(batched(accelerate(gcn)), batched(gcn))
    arrays = X, np.tile(W, 2), senders.ravel(), senders[::-1].ravel()
    assert_close(*(jax.jit(split(f))(*arrays) for f in (accelerate(gcn), gcn)))
    assert "native" in told(explain(split(accelerate(gcn)), *arrays))
    assert "native" in told(agree(split(gcn), *arrays))


def _attention(x, m, senders, receivers):
    def logits(sent, received, edges):
        return jnp.concatenate([sent, received], 1) @ m

    graph = jraph.GraphsTuple(x, None, receivers, senders, None, jnp.array([len(x)]), None)
    return jraph.GAT(lambda x: x, logits)(graph).nodes


def _dot_product(x, m, senders, receivers):
    x = x.reshape(len(x), 2, -1)
    scores = jnp.einsum("ehd,ehd->eh", x[senders], x[receivers]) / 4
    shares = jraph.segment_softmax(scores, receivers, len(x))
    return jax.ops.segment_sum(shares[..., None] * x[senders], receivers, len(x))


def _convolution(x, m, senders, receivers):
    graph = jraph.GraphsTuple(x, None, receivers, senders, None, jnp.array([len(x)]), None)
    return jraph.GraphConvolution(lambda x: x)(graph).nodes


@pytest.mark.parametrize("model", [_convolution, _attention, _dot_product])
def test_no_array_of_all_the_edges_is_left(model):
    def loss(*arrays):
        return (model(*arrays) ** 2).sum()

    arrays = normal(50, 48), normal(96, 1), random_ids(777, 50), random_ids(777, 50, seed=1)
    for form in (jax.grad(accelerate(loss), (0, 1)), accelerate(jax.grad(loss, (0, 1)))):
        text = lowered(form, *arrays)
        assert "jsegment_cpu" in text
        assert not any(f"777x{row}x" in text for row in ("48", "96", "2x24"))


@pytest.mark.parametrize("wrap", WRAPPERS[2:])
def test_it_looks_inside(wrap):
    function = wrap(lambda p, *ends: gcn(p["x"].reshape(NODES, -1), W, *ends))
    report = explain(accelerate(function), *arguments(0))
    assert report
    assert all("native" in step.runs_on and "indices" in step.work for step in report)


def test_keys_and_strict_settings():
    def noisy(x):
        keys = jnp.take(jax.random.split(jax.random.key(0), (NODES, 16)), SENDERS % NODES, 0)
        return gcn(x, jax.vmap(jax.random.normal)(keys[:, 0]))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.disable_jit():
        assert_close(accelerate(noisy)(X), noisy(X))


def test_a_while_loop_and_effects(capsys):
    def looped(x):
        jax.debug.print("ran")
        step = lambda state: (state[0] + 1, gcn(state[1]) / 9)  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, x))

    assert "native" in told(agree(looped, X))
    jax.effects_barrier()
    assert capsys.readouterr().out == "ran\nran\n"


def test_custom_rules_stay_in_force():
    forward, backward = jax.custom_jvp(lambda x: gcn(x)), jax.custom_vjp(lambda x: gcn(x))
    forward.defjvp(lambda x, t: (forward(*x), 3 * t[0]))
    backward.defvjp(lambda x: (backward(x), None), lambda _, g: (5 * g,))
    both = accelerate(lambda x: (forward(x) + backward(x)).sum())
    assert (jax.grad(both)(X) == 8).all()
    assert told(explain(both, X)).count("runs on native") == 1


def test_fills_ties_and_special_values():
    x = X.round()
    x[:, 0], x[2, 1], x[4] = -np.inf, np.nan, np.nan

    def pooled(x):
        taken = jnp.take(x, SENDERS, 0) * W[:, None]
        return jax.ops.segment_max(x[SENDERS], RECEIVERS, NODES), x.at[RECEIVERS].add(taken)

    def projected(m, x):
        return (x[SENDERS] @ m).sum()

    agree(pooled, x)
    slopes = jax.grad(lambda x, f: f(x)[0].sum())
    assert_close(slopes(x, accelerate(pooled)), slopes(x, pooled))
    # No edge reads the row of NaN.
    arrays = normal(14, 2), jnp.asarray(x[:, 2:])
    assert_close(*(jax.grad(f)(*arrays) for f in (accelerate(projected), projected)))


def test_a_difference_is_not_taken_apart():
    def laplacian(x):
        return jax.ops.segment_sum(x[SENDERS] - x[RECEIVERS], RECEIVERS, NODES)

    agree(laplacian, X + 1e6)


@pytest.mark.parametrize("dtype", [np.int32, np.float16, jnp.bfloat16])
def test_other_dtypes(dtype):
    x = np.tile(X, 3).round().astype(dtype)
    assert "native" in told(agree(gcn, x, np.sign(W).astype(dtype)))


def test_what_is_not_an_array_passes_through():
    def model(x, size, *, name, layer):
        rows = jax.ops.segment_sum(jnp.asarray(x)[SENDERS], RECEIVERS, size)
        weak = jnp.full(X.shape, 0.0).at[RECEIVERS].add(jnp.full((EDGES, 16), 1.0))
        return {"rows": jax.vmap(layer)(rows), "name": name, "size": size, "weak": weak}

    options = {"name": "gcn", "layer": equinox.nn.MLP(16, 2, 4, 1, key=jax.random.key(0))}
    got, expected = (
        accelerate(model)(X.astype(">f4"), np.int64(NODES), **options),
        model(X, NODES, **options),
    )
    assert (got["name"], got["size"]) == ("gcn", NODES)
    assert jax.typeof(got["weak"]) == jax.typeof(expected["weak"])
    assert_close(got["rows"], expected["rows"])
    with pytest.raises(TypeError, match="fn must be a function"):
        accelerate(X)


@pytest.mark.parametrize(
    "wrap", [jax.jit, lambda f: f, lambda f: jax.grad(lambda x: jax.nn.relu(f(x)).sum())]
)
def test_eager_calls_are_compiled_once(caplog, wrap):
    function = accelerate(wrap(gcn))
    function(X)
    with jax.log_compiles():
        function(X)
    assert "Compiling" not in caplog.text


ROWS = normal(EDGES, 16)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.at[RECEIVERS].set(ROWS * 0), "not a sum"),
        (lambda x: x.astype(np.int8).at[RECEIVERS].add(np.int8(ROWS)), "dtype"),
        (lambda x: x.at[RECEIVERS, :9].add(ROWS[:, :9]), "whole rows"),
        (lambda x: x.at[RECEIVERS[:256]].add(ROWS[:256]), "over, since it is so small"),
        (lambda x: x.at[RECEIVERS[:257]].add(ROWS[:257]), "accelerate: sum"),
        (lambda x: x.at[np.tile(RECEIVERS, 2)].add(np.tile(ROWS, (2, 1))), "they are faster"),
        (lambda x: jax.ops.segment_sum(ROWS * x[0], RECEIVERS, EDGES + 1), "in place"),
        (lambda x: jax.ops.segment_sum(ROWS * x[0], RECEIVERS, EDGES), "they are faster"),
        (lambda x: x.repeat(10, 0).at[RECEIVERS].add(ROWS), "in place"),
        (lambda x: x.at[RECEIVERS].max(ROWS), "accelerate: max"),
        (lambda x: x.at[RECEIVERS].mul(ROWS), "Call jsegment.ops.segment_prod"),
        (lambda x: x.repeat(9, 1).at[RECEIVERS[:99]].add(ROWS[:99].repeat(9, 1)), "only 99 ids"),
    ],
)
def test_explain_says_why(function, reason):
    assert reason in told(agree(function, X))


@pytest.mark.parametrize(
    ("function", "shapes", "taken"),
    [
        (jax.lax.ragged_dot, [(257, 16), (2, 16, 4), 2], True),
        (jax.lax.ragged_dot, [(256, 16), (2, 16, 4), 2], False),
        (jax.lax.ragged_dot, [(257, 16), (1, 16, 4), 1], False),
        *(
            (lambda x, i: jax.ops.segment_sum(x[i], i, len(x)), [(n, w), 6400], taken)
            for n, w, taken in [(400, 3, True), (401, 3, False), (401, 4, True)]
        ),
        *((lambda x, i: x[i.reshape(-1, 8)].sum(1), [(9, w), 6400], w > 8) for w in (8, 9)),
        *(
            (
                lambda x, i: sparse.BCOO((1.0 * i, jnp.stack([i, i], 1)), shape=(9, 9)) @ x,
                [(9, w), 6400],
                w > 1,
            )
            for w in (1, 2)
        ),
        *(
            (
                lambda x, i: sparse.BCSR((1.0 * i, i, i[:10]), shape=(9, 9)) @ x,
                [(9, w), 6400],
                w > 39,
            )
            for w in (39, 40)
        ),
    ],
)
def test_a_spelling_is_left_where_xla_is_as_fast(function, shapes, taken):
    arrays = [normal(*x) if isinstance(x, tuple) else random_ids(x, 9) for x in shapes]
    ours = accelerate_for(function, has_tapes=False)
    traced = jax.jit(ours).trace(*arrays)
    assert (
        "jsegment" in "".join(re.findall(r"custom_call @\w+", traced.lower().as_text()))
    ) == taken
    traced = jax.jit(accelerate(function)).trace(*arrays)
    assert "@jsegment" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert taken or all(step.runs_on == "xla" for step in explain(ours, *arrays))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_ragged_products_in_half_precision_and_with_a_wider_result(dtype):
    def product(x, w):
        return jax.lax.ragged_dot(x, w, jnp.int32([100, 0, 150]), preferred_element_type=dtype)

    arrays = (integers(*shape, dtype=jnp.bfloat16) for shape in ((300, 16), (3, 16, 4)))
    assert "multiply the rows" in told(agree(product, *arrays))


def test_explain_says_what_hides_a_scatter():
    hidden = jax.custom_batching.sequential_vmap(lambda x: gcn(x))
    assert "inside custom_vmap_call, which accelerate" in told(agree(hidden, X))
    assert "not inside jsegment.accelerate" in told(explain(gcn, X))
    placed = jax.jit(gcn, out_shardings=jnp.zeros(1).sharding)
    assert "native" in told(agree(placed, X))


@pytest.mark.newest
def test_primitives_that_jax_spells_out_itself():
    def layer(x):
        named = jax.ad_checkpoint.checkpoint_name(jnp.ldexp(*jnp.frexp(x[SENDERS])), "rows")
        return jax.ops.segment_sum(named, jnp.searchsorted(jnp.arange(NODES), RECEIVERS), NODES)

    agree(layer, X)
    assert_close(
        *(jax.grad(lambda x, f=f: (f(x) ** 2).sum())(X) for f in (accelerate(layer), layer))
    )


def test_with_no_kernel_a_plain_sum_is_left_to_xla():
    function = accelerate_for(gcn, no_kernels="they are missing")
    assert "custom_call" not in lowered(function, X)
    assert "passed over, since they are missing" in told(explain(function, X))


def _projected(x, w):
    """Node 4 has no edge."""
    rows = x[SENDERS]
    return jax.ops.segment_sum(rows @ w if jnp.ndim(w) == 2 else rows * w, RECEIVERS, NODES)


@pytest.mark.parametrize("w", [normal(16, 16), normal(16), np.float32(2)], ids=np.ndim)
@pytest.mark.parametrize("head", HEADS_OF_MODELS[1:])
def test_a_head_that_is_singular_where_a_segment_is_empty(head, w):
    counts = jax.ops.segment_sum(jnp.ones((EDGES, 1)), RECEIVERS, NODES)

    def loss(w, x):
        return head(_projected(x, w), counts).sum()

    expected = jax.jit(jax.grad(loss))(w, X)
    assert np.isfinite(expected).all()
    assert_close(jax.jit(jax.grad(accelerate(loss)))(w, X), expected, scale=X.size / 10)


@pytest.mark.parametrize("shape", [(), (16,), (16, 16)])
def test_an_infinite_factor_leaves_empty_segments_zero(shape):
    arrays = abs(X), np.full(shape, np.inf, np.float32)
    assert "native" in told(agree(_projected, *arrays))
    assert not jax.jit(accelerate(_projected))(*arrays)[4].any()


@pytest.mark.parametrize("joined", [False, True])
def test_half_precision_is_rounded_once_where_a_product_moves(joined):
    def layer(x, w):
        if joined:
            return jnp.concatenate([x[SENDERS], -x[RECEIVERS]], 1) @ jnp.tile(w, (2, 1))
        return jax.ops.segment_sum((x[SENDERS] + 0) @ w, RECEIVERS, NODES)

    w = normal(16, 16, seed=2)
    arrays = [x.astype(jnp.bfloat16) for x in (X + 30, w - w.mean(0))]
    assert "on the nodes" in told(explain(accelerate(layer), *arrays))
    exact = jax.jit(layer)(*(x.astype(np.float32) for x in arrays))
    assert_close(jax.jit(accelerate(layer))(*arrays), exact, scale=30 * EDGES)


def test_64_bits_inside_the_function():
    def precise(x):
        with jax.enable_x64(True):
            return gcn(jnp.float64(x) + 1e9, jnp.ones(EDGES)) - gcn(
                jnp.full(x.shape, 1e9), jnp.ones(EDGES)
            )

    got, expected = (jax.jit(f)(X) for f in (accelerate(precise), precise))
    assert got.dtype == accelerate(precise)(X).dtype == np.float64
    np.testing.assert_allclose(got, expected, atol=1e-3)


def test_an_equations_context_is_kept():
    def marked(x):
        with set_xla_metadata(ours="kept"):
            return gcn(x)

    def on_host(x):
        if jax.__version_info__ < (0, 12):
            return gcn(compute_on("device_host")(jax.jit(jnp.sin))(x))
        where = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
        return gcn(compute_on(jnp.sin, **where)(x))

    assert any(
        "jsegment_cpu" in line and 'ours = "kept"' in line
        for line in lowered(accelerate(marked), X).splitlines()
    )
    assert '_xla_compute_type = "host"' in lowered(accelerate(on_host), X)


def test_effects_happen_once_and_in_order(capsys):
    def noisy(x, ref):
        jax.debug.print("first", ordered=True)
        ref[...] += gcn(x).sum()
        jax.debug.print("second", ordered=True)
        return (gcn(x) ** 2).sum()

    def loss(x, function):
        return function(x, jax.new_ref(jnp.zeros(())))

    ref = jax.new_ref(jnp.zeros(()))
    jax.jit(accelerate(noisy))(X, ref)
    assert_close(ref[...], gcn(X).sum(), scale=EDGES)
    gradient = jax.jit(jax.grad(loss), static_argnums=1)(X, accelerate(noisy))
    jax.effects_barrier()
    assert capsys.readouterr().out == "first\nsecond\n" * 2
    assert_close(gradient, jax.grad(lambda x: (gcn(x) ** 2).sum())(X))


def test_what_a_batch_shares_stays_unbatched():
    both = accelerate(lambda x, w: (gcn(x, w), gcn(X, w)))
    own, shared = jax.vmap(both, (0, None), (0, None))(np.stack([X, 2 * X]), W)
    assert_close(own[1], 2 * shared)


def test_under_a_sharded_jit():
    mesh = jax.make_mesh((3,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    edges = jax.device_put((W, SENDERS, RECEIVERS), jax.NamedSharding(mesh, jax.P("x")))

    def loss(x, w, *ends):
        x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
        return (gcn(x, w, *ends) ** 2).sum()

    assert_close(*(jax.jit(jax.grad(f))(X, *edges) for f in (accelerate(loss), loss)))


@pytest.mark.parametrize("limit", [-1, "1 GB", True, np.nan])
def test_a_bad_limit(limit):
    with pytest.raises(ValueError, match="max_edge_bytes is"):
        accelerate(gcn, max_edge_bytes=limit)


def test_an_export_has_no_more_gathers_or_scatters():
    def loss(x, w):
        return (gcn(x, w) ** 2).sum()

    ours, given = (
        jax.export.export(jax.jit(jax.grad(f)), platforms=["tpu"])(X, W).mlir_module()
        for f in (jsegment.accelerate(loss), loss)
    )
    assert "custom_call" not in ours
    for op in ('"stablehlo.scatter"', '"stablehlo.gather"'):
        assert 0 < ours.count(op) <= given.count(op)
