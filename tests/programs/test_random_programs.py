"""Random programs under each transformation, against the plain function."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment import accelerate
from tests.programs.random_programs import (
    EDGES,
    HEADS,
    MODES,
    NODES,
    RESPELLINGS,
    SPELLINGS,
    WIDTH,
    arguments,
    linear_program,
    program,
    respelled,
)
from tests.support import KERNELS, accelerate_for, temporary_bytes

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu", "x64")]


def _loss(function):
    def loss(*arrays):
        result = function(*arrays)
        return (result * jnp.cos(jnp.arange(result.size)).reshape(result.shape)).sum()

    return loss


def _twice(loss):
    def of_gradient(*arrays):
        return (jnp.nan_to_num(jax.grad(loss)(*arrays)["x"]) ** 2).sum()

    return jax.grad(of_gradient)


def _tangent(function):
    return lambda p, *ends: jax.jvp(lambda p: function(p, *ends), (p,), (p,))


def _batched(step):
    return lambda p, s, r: jax.vmap(step, (None, 0, None))(p, jnp.stack([s, r]), r)


def _split(step):
    """Each device has edges of its own. The first sender, which picks a branch, is the same."""
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    def on_each(p, s, r):
        return jax.tree.map(lambda x: x[None], step(p, s, r))

    specs = {"in_specs": (jax.P(), jax.P("x"), jax.P("x")), "out_specs": jax.P("x")}
    return lambda p, s, r: jax.shard_map(on_each, mesh=mesh, **specs)(
        p, jnp.concatenate([s, s[:1], r[1:]]), jnp.concatenate([r, s[::-1]])
    )


# Each takes a function, and what to wrap with.
FORMS = {
    "grad inside": lambda f, wrap: wrap(jax.value_and_grad(_loss(f))),
    "grad outside": lambda f, wrap: jax.value_and_grad(_loss(wrap(f))),
    "jvp": lambda f, wrap: _tangent(wrap(f)),
    "vmap": lambda f, wrap: _batched(jax.value_and_grad(_loss(wrap(f)))),
    "second order": lambda f, wrap: _twice(_loss(wrap(f))),
    "shard_map": lambda f, wrap: _split(jax.value_and_grad(_loss(wrap(f)))),
    "shard_map inside": lambda f, wrap: wrap(_split(f)),
    "checkpoint inside": lambda f, wrap: jax.value_and_grad(_loss(wrap(jax.checkpoint(f)))),
    "checkpoint outside": lambda f, wrap: jax.value_and_grad(_loss(jax.checkpoint(wrap(f)))),
    "jvp inside": lambda f, wrap: wrap(_tangent(f)),
}
_SHARES = [
    "grad inside",
    "grad outside",
    "jvp",
    "grad outside",
    "grad inside",
    "vmap",
    "second order",
    "shard_map",
    "checkpoint inside",
    "jvp inside",
    "grad inside",
    "checkpoint outside",
    "shard_map inside",
]


# CI runs each program on one version of JAX.
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(x, marks=pytest.mark.newest if x % 11 < 2 else pytest.mark.once)
        for x in range(210)
    ],
)
def test_a_random_program(seed):
    machine = {"block_elements": 1100, "call_flops": 0, "flops_per_byte": [1, 4, 16][seed % 3]}
    if as_on_a_gpu := seed % 5 == 0:
        machine |= {"on_cpu": False, "no_kernels": "it is a test", "max_edge_bytes": 9999}
    machine["has_tapes"] = on_a_tape = seed % 5 > 1
    function, arrays, form = program(seed), arguments(seed), FORMS[_SHARES[seed % len(_SHARES)]]
    ours = form(function, functools.partial(accelerate_for, **machine))
    got, expected = (jax.jit(f).lower(*arrays) for f in (ours, form(function, lambda f: f)))

    text = got.as_text()
    has_loops = text.count("stablehlo.while") > expected.as_text().count("stablehlo.while")
    has_region = has_loops or (on_a_tape and "jsegment_cpu_tape" in text)
    scatters_rows = re.search(rf"{EDGES}x{HEADS}x{WIDTH}xf64>\) -> tensor<(\d+x)?{NODES}x", text)
    has_kernel = "jsegment_cpu" in text or not scatters_rows
    assert has_region if seed % 2 else as_on_a_gpu or has_region or has_kernel
    _compare(got, expected, arrays)


@pytest.mark.once
@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_near_the_ends_of_the_range(seed):
    """Where plain JAX is finite, so is ours."""
    (p, *ends), size = arguments(seed), [1e307, 1e-290][seed % 2]
    p = p | {"x": p["x"] * size} | {name: p[name] * (1e-4 if size > 1 else 1e200) for name in "wam"}
    function = linear_program(seed)
    step = lambda p, *ends: jax.vjp(lambda x: function(p | {"x": x}, *ends), p["x"])  # noqa: E731

    def both(*arrays):
        value, backward = step(*arrays)
        return value, backward(jnp.cos(jnp.arange(value.size)).reshape(value.shape) * size)

    ours = accelerate_for(both, call_flops=0, has_tapes=seed % 3 > 0)
    got, expected = (jax.jit(f).lower(p, *ends) for f in (ours, both))
    assert "jsegment_cpu" in got.as_text()
    _compare(got, expected, (p, *ends), least=0)


@pytest.mark.parametrize("seed", range(2 * len(RESPELLINGS)))
def test_the_same_program_in_another_spelling(seed):
    name = list(RESPELLINGS)[seed % len(RESPELLINGS)]
    plain, other = (jax.grad(_loss(respelled(seed, x))) for x in (None, name))
    p, senders, receivers = arguments(seed)
    arrays = p, senders % NODES, receivers
    got = jax.jit(accelerate_for(other, call_flops=0)).lower(*arrays)
    assert "jsegment_cpu_tape" in got.as_text()
    _compare(got, jax.jit(plain).lower(*arrays), arrays)

    def longer(x):
        return jax.ShapeDtypeStruct(
            (x.shape[0] * 200 if len(x) == EDGES else len(x), *x.shape[1:]), x.dtype
        )

    large = jax.tree.map(longer, arrays)
    held, usual = (temporary_bytes(accelerate(f), *large) for f in (other, plain))
    assert held < 1.2 * usual + large[0]["e"].size * 8 / 4


@pytest.mark.parametrize("mode", range(len(MODES)))
@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling(name, mode):
    turn = list(SPELLINGS).index(name) + mode

    def function(*arrays):
        return jnp.sin(SPELLINGS[name](*arrays, MODES[mode]))

    # A batch of sparse or ragged matrices is left to XLA, and a lookup's value has no scatter.
    shares = {"lookup": 2, "experts": 5, "BCOO": 5, "BCSR": 5}.get(name, 7)
    form = FORMS[_SHARES[turn % shares]]
    arrays = arguments(turn)
    got, expected = (jax.jit(form(function, x)).lower(*arrays) for x in (accelerate, lambda f: f))
    assert "jsegment_cpu" in got.as_text()
    _compare(got, expected, arrays)


def _compare(got, expected, arrays, least=1):
    results = (map(np.asarray, jax.tree.leaves(x.compile()(*arrays))) for x in (got, expected))
    for a, b in zip(*results, strict=True):
        finite = np.isfinite(b)
        scale = np.abs(b).max(initial=least, where=finite)
        np.testing.assert_allclose(a[finite], b[finite], rtol=0, atol=1e-9 * scale)
