"""What a function does to its arguments, and to the state of Flax, Equinox and Haiku."""

import dataclasses
import types

import chex
import equinox
import flax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from flax import linen

from jsegment import accelerate, edge_reduce
from tests.support import normal, random_ids

pytestmark = pytest.mark.lenient
X, SENDERS, RECEIVERS = normal(20, 16), random_ids(400, 20), random_ids(400, 20, seed=1)


def pooled(rows):
    return jax.ops.segment_sum(rows, RECEIVERS, len(X))


def alike(run):
    """`run` takes what it should wrap its function with."""
    chex.assert_trees_all_close(run(accelerate), run(lambda f: f), rtol=1e-4, atol=1e-5)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


@pytest.fixture
def network(nnx):
    class Network(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.linear, self.norm = (
                nnx.Linear(16, 16, use_bias=False, rngs=rngs),
                nnx.BatchNorm(16, rngs=rngs),
            )
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            h = self.dropout(self.norm(pooled(self.linear(x[SENDERS]))))
            self.h = nnx.Intermediate(h)
            return ((h - 1) ** 2).mean()

    return Network


def test_an_nnx_step_trains(nnx, network):
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: model(x))(model)
        optimizer.update(model, gradients)
        return loss

    def run(wrap):
        model, jitted = network(), nnx.jit(wrap(step))
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        losses = [jitted(model, optimizer, X) for _ in range(5)]
        assert losses[-1] < losses[0]
        return losses, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    alike(run)


@pytest.mark.parametrize("of_module", [False, True])
def test_nnx_masks_and_statistics_move_inside_a_gradient(nnx, network, of_module):
    def run(wrap):
        def loss(model):
            return (
                wrap(model)(jnp.asarray(X))
                if of_module
                else wrap(lambda m, x: m(x))(model, jnp.asarray(X))
            )

        model, step = network(), nnx.jit(nnx.value_and_grad(loss))
        first, second = step(model), step(model)
        assert first[0] != second[0]
        return second, model.norm.mean[...], model.h[...]

    alike(run)


def test_nnx_objects_of_an_outer_trace(nnx, network):
    model = network()
    alike(
        lambda wrap: jax.jit(lambda x: wrap(lambda m, x: pooled(m(x[SENDERS])))(model.linear, x))(X)
    )
    with pytest.raises(Exception, match="Pass each NNX object that fn changes"):
        accelerate(lambda x: model(x))(X)


def test_nnx_dropout_in_a_message(nnx):
    def run(ours):
        dropout, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.asarray(X)
        if not ours:
            return [pooled(dropout(x[SENDERS])) for _ in range(2)]
        inputs = {"sources": x, "targets": x, "block_size": 64}
        return [
            edge_reduce(lambda s, t, e: dropout(s), SENDERS, RECEIVERS, **inputs) for _ in range(2)
        ]

    chex.assert_trees_all_close(run(True), run(False), atol=1e-5)


class Layer(linen.Module):
    way: str

    @linen.compact
    def __call__(self, x):
        def message(rows, *_):
            rows = linen.BatchNorm(use_running_average=False)(linen.Dense(16, use_bias=False)(rows))
            return linen.Dropout(0.5, deterministic=False)(rows)

        def layer(x):
            return jax.ops.segment_max(message(x[SENDERS]), RECEIVERS, len(x))

        if self.way == "edge_reduce":
            return edge_reduce(
                message, SENDERS, RECEIVERS, len(x), sources=x, op="max", block_size=64
            )
        return (accelerate(layer) if self.way == "accelerate" else layer)(x)


@pytest.mark.parametrize(
    ("way", "frozen"), [("accelerate", False), ("accelerate", True), ("edge_reduce", False)]
)
def test_inside_a_linen_module(way, frozen):
    def run(layer):
        key = jax.random.key(0)
        variables = layer.init(key, jnp.asarray(X))

        def loss(variables):
            h, state = layer.apply(variables, jnp.asarray(X), rngs=key, mutable="batch_stats")
            return (h**2).mean(), state

        return variables, jax.value_and_grad(loss, has_aux=True)(variables)

    with flax.config.temp_flip_flag("return_frozendict", frozen):
        results = [jax.jit(run, static_argnums=0)(Layer(each)) for each in (way, "plain")]
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-5)


def test_inside_a_haiku_module():
    def layer(x):
        return hk.dropout(hk.next_rng_key(), 0.5, pooled(hk.Linear(16)(x[SENDERS])))

    def run(wrap, layer=layer):
        model = hk.transform_with_state(
            lambda x: (
                hk.dropout(hk.next_rng_key(), 0.1, wrap(layer)(x))
                + hk.dropout(hk.next_rng_key(), 0.5, x)
            )
        )
        key = jax.random.key(0)
        return jax.jit(lambda x: model.apply(*model.init(key, x), key, x))(X)

    alike(run)
    with pytest.raises(TypeError, match=r"accelerate\(model.apply\)"):
        run(accelerate, lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True))


def test_an_equinox_module_gets_its_gradient():
    class Convolution(equinox.Module):
        linear: equinox.nn.Linear

        def __call__(self, x):
            return pooled(jax.vmap(self.linear)(x[SENDERS]))

    model = Convolution(equinox.nn.Linear(16, 2, key=jax.random.key(0)))
    gradient = equinox.filter_jit(equinox.filter_grad(lambda model: model(jnp.asarray(X)).mean()))
    alike(lambda wrap: jax.tree.leaves(gradient(wrap(model))))


def test_an_attribute_of_the_result_says_what_to_wrap(network):
    class Model:
        def calculate(self, x):
            """Its own."""
            return pooled(x[SENDERS])

        __call__, fast = calculate, accelerate(calculate)

    for model, name in (Model(), "calculate"), (network(), "eval"):
        with pytest.raises(AttributeError, match=f"no attribute '{name}'. Wrap the method"):
            getattr(accelerate(model), name)
    assert (Model.fast.__name__, Model.fast.__doc__) == ("calculate", "Its own.")
    chex.assert_trees_all_close(jax.jit(Model().fast)(X), Model()(X), atol=1e-5)


def test_changes_to_dicts_and_lists_are_kept():
    def layer(x, record):
        record["total"] = pooled(x[SENDERS])
        record["inner"]["log"].append({"name": "layer", "mean": x.mean()})
        del record["old"]

    log, untouched = [1], np.ones(2)
    record = {"z": untouched, "old": 0, "inner": {"log": log}}
    assert accelerate(layer)(X, record) is None
    assert list(record) == ["inner", "z", "total"]
    assert record["z"] is untouched
    assert record["inner"]["log"] is log
    assert log == [1, {"name": "layer", "mean": pytest.approx(X.mean(), abs=1e-6)}]
    chex.assert_trees_all_close(record["total"], pooled(X[SENDERS]), atol=1e-5)


@pytest.mark.parametrize("is_pytree", [True, False])
def test_a_change_to_another_object_is_refused(is_pytree):
    @dataclasses.dataclass
    class Record:
        total: object

    def layer(x, record):
        record.total = pooled(x[SENDERS])

    if is_pytree:
        jax.tree_util.register_dataclass(Record)
    record = Record(0)
    with pytest.raises(TypeError, match="fn changed the Record that it was given"):
        accelerate(layer)(X, record)
    assert record.total == 0


def test_a_linen_layer_from_setup_is_used_inside_and_after():
    class Tied(linen.Module):
        wrap: object

        def setup(self):
            self.embed = linen.Embed(len(X), 16)

        def hidden(self, ids):
            return pooled(self.embed(ids))

        def __call__(self, ids):
            return self.embed.attend(self.wrap(self.hidden)(ids))

    def run(wrap):
        variables = Tied(wrap).init(jax.random.key(0), SENDERS)
        return variables, jax.jit(Tied(wrap).apply)(variables, SENDERS)

    alike(run)


def test_a_bound_linen_module_may_be_read_and_not_changed():
    layer, x = Layer("plain"), jnp.asarray(X)
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    bound = layer.bind(variables, rngs={"dropout": jax.random.key(1)}, mutable="batch_stats")
    with pytest.raises(TypeError, match=r"fn changed the Layer .* wrap its apply"):
        accelerate(bound)(x)
    chex.assert_trees_all_equal(bound.variables, variables)
    dense = linen.Dense(16, use_bias=False).bind({"params": variables["params"]["Dense_0"]})
    alike(lambda wrap: wrap(lambda dense, x: pooled(dense(x[SENDERS])))(dense, x))


def test_a_tracer_deep_inside_an_argument_is_refused():
    def layer(x, log):
        log.calls += 1
        log.parts[0]["values"].append(pooled(x[SENDERS]) if log.calls > 1 else "first")

    log = types.SimpleNamespace(calls=0, parts=({"values": []},))
    accelerate(layer)(X, log)
    with pytest.raises(TypeError, match="fn changed the SimpleNamespace"):
        accelerate(layer)(X, log)
    assert (log.calls, log.parts) == (1, ({"values": ["first"]},))


def test_a_dict_that_is_given_twice():
    def layer(a, b):
        a["x"] += 1
        b["x"] *= 2

    record = {"x": jnp.ones(2)}
    with pytest.raises(TypeError, match="given twice"):
        accelerate(layer)(record, record)
    assert accelerate(lambda a, b: a["x"] + b["x"])(record, record).tolist() == [2, 2]


def test_a_numpyro_model_is_refused_and_its_parts_are_not():
    def model(wrap):
        scale = numpyro.sample("scale", numpyro.distributions.HalfNormal(1.0))
        mean = wrap(lambda scale: pooled(scale * X[SENDERS]))(scale)
        numpyro.sample("y", numpyro.distributions.Normal(mean, scale), obs=X)

    sampler = numpyro.infer.NUTS(accelerate(model))
    with pytest.raises(TypeError, match=r"NumPyro model.* Wrap the function"):
        sampler.init(jax.random.key(0), 1, model_args=(lambda f: f,), model_kwargs={})
    alike(lambda wrap: numpyro.infer.util.log_density(model, (wrap,), {}, {"scale": 2.0})[0])
