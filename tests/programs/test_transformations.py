"""A transformation around `accelerate` has its full effect, or raises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import checkify

from jsegment import accelerate, edge_reduce, explain
from tests.support import KERNELS, assert_close, couple, lowered, normal, random_ids, told

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]
NODES, EDGES = 200, 3200
SENDERS, RECEIVERS = random_ids((2, EDGES), NODES)
X, W = normal(NODES, 16), normal(16, 24) / 4
FUTURE_DEFAULTS = "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"


def total(rows, receivers=RECEIVERS):
    return jax.ops.segment_sum(rows, receivers, NODES)


def _checked(x, senders):
    checkify.check((x < 99).all(), "too large")
    return total(jnp.tanh(x[senders] @ W))


def test_checkify_with_the_users_checks():
    for checked in checkify.checkify(accelerate(_checked)), accelerate(checkify.checkify(_checked)):
        checked = jax.jit(checked)
        assert checked(X, SENDERS)[0].get() is None
        assert "too large" in checked(X + 999, SENDERS)[0].get()


@pytest.mark.parametrize("errors", ["index_checks", "nan_checks", "div_checks"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad])
def test_automatic_checks_around_it_are_refused(errors, wrap):
    step = wrap(accelerate(lambda x, senders: total(x[senders]).sum()))
    with pytest.raises(TypeError, match=r"Write accelerate\(checkify"):
        checkify.checkify(step, getattr(checkify, errors))(X, SENDERS)


def test_automatic_checks_inside_it_work():
    checked = jax.jit(accelerate(checkify.checkify(_checked, checkify.all_checks)))
    wild = np.where(np.arange(EDGES) == 3, 999, SENDERS)
    assert "index 999 is out of bounds" in checked(X, wild)[0].get()


@pytest.mark.parametrize(
    ("policy", "saved"),
    [
        (None, []),
        (jax.checkpoint_policies.save_only_these_names("h"), ["f32[200,24]"]),
        (jax.checkpoint_policies.save_only_these_names("rows"), ["f32[3200,24]"]),
        (jax.checkpoint_policies.dots_saveable, ["f32[3200,24]"]),
    ],
)
def test_a_checkpoint_saves_what_its_policy_says(policy, saved, capsys):
    def loss(x, w):
        rows = checkpoint_name(jnp.sin(x[SENDERS]) @ w, "rows")
        return jnp.sin(checkpoint_name(total(jnp.sin(rows)), "h")).sum()

    ours = jax.checkpoint(accelerate(loss), policy=policy)
    print_saved_residuals(ours, X, W)
    shapes = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {*shapes} & {"f32[200,24]", "f32[3200,24]"} == {*saved}
    assert "jsegment_cpu" in lowered(jax.grad(ours), X, W)
    assert_close(*(jax.jit(jax.grad(f))(X, W) for f in (ours, loss)))


def _equivariant(x, positions, senders, receivers):
    return total(couple(x[senders], positions[senders] - positions[receivers]), receivers)


def _by_edge_reduce(x, positions, senders, receivers):
    def message(source, target, _):
        return couple(source[0], source[1] - target)

    return edge_reduce(message, senders, receivers, sources=(x, positions), targets=positions)


@pytest.mark.parametrize("nodes", [jax.P(), jax.P("x")], ids=["shared nodes", "a graph each"])
@pytest.mark.parametrize("way", ["inside", "outside", "edge_reduce"])
def test_a_tape_on_each_device(way, nodes):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (nodes, nodes, jax.P("x"), jax.P("x")), "out_specs": jax.P("x")}
    split = functools.partial(jax.shard_map, mesh=mesh, **specs)
    ours = {
        "inside": split(accelerate(_equivariant)),
        "outside": accelerate(split(_equivariant)),
        "edge_reduce": split(_by_edge_reduce),
    }[way]

    def step(model):
        return jax.value_and_grad(lambda *x: jnp.sin(model(*x) / 9).sum(), (0, 1))

    rows = NODES * (2 if nodes else 1)
    arrays = normal(rows, 32, 3), normal(rows, 3, seed=1), SENDERS, RECEIVERS
    assert "jsegment_cpu_tape" in lowered(step(ours), *arrays)
    got, expected = (jax.jit(step(f))(*arrays) for f in (ours, split(_equivariant)))
    jax.tree.map(lambda a, b: assert_close(a, b, scale=max(abs(b).max(), 10)), got, expected)


@pytest.mark.newest
@pytest.mark.parametrize("flag", [x for x in FUTURE_DEFAULTS if x in jax.config.values])
def test_under_the_defaults_of_a_later_jax(flag):
    def model():
        forward, backward = jax.custom_jvp(layer), jax.custom_vjp(layer)
        forward.defjvp(lambda x, t: jax.jvp(layer, x, t))
        backward.defvjp(lambda x: jax.vjp(layer, x), lambda pull, g: pull(g))
        own = {"jax_remat3": jax.checkpoint(layer), "jax_custom_jvp3": forward}.get(flag, backward)
        return lambda x: (own(x) ** 2).sum()

    def layer(x):
        return total(jnp.tanh(jnp.sin(x[SENDERS] - x[RECEIVERS]) @ W))

    expected, before = jax.jit(jax.value_and_grad(model()))(X), jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        steps = [accelerate(jax.value_and_grad(model())), jax.value_and_grad(accelerate(model()))]
        cannot_linearize = flag == "jax_custom_vjp3" and jax.__version_info__ < (0, 11)
        for step in steps[:1] if cannot_linearize else steps:
            assert "stablehlo.dot_general" not in lowered(step, X)
            assert "native tape" in told(explain(step, X))
            jax.tree.map(assert_close, jax.jit(step)(X), expected)
    finally:
        jax.config.update(flag, before)
