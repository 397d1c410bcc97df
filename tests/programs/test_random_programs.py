"""Random programs under each transformation, against the plain function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsegment import accelerate
from jsegment._programs import policy, rewriting
from tests.programs.random_programs import MODES, SPELLINGS, arguments, program
from tests.support import KERNELS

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


# Each takes a function, and what to wrap with.
FORMS = {
    "grad inside": lambda f, wrap: wrap(jax.value_and_grad(_loss(f))),
    "grad outside": lambda f, wrap: jax.value_and_grad(_loss(wrap(f))),
    "jvp": lambda f, wrap: _tangent(wrap(f)),
    "vmap": lambda f, wrap: _batched(jax.value_and_grad(_loss(wrap(f)))),
    "second order": lambda f, wrap: _twice(_loss(wrap(f))),
}
_SHARES = [
    "grad inside",
    "grad outside",
    "jvp",
    "grad outside",
    "grad inside",
    "vmap",
    "second order",
]


# CI runs each program on one version of JAX.
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(x, marks=pytest.mark.newest if x % 11 < 2 else pytest.mark.once)
        for x in range(210)
    ],
)
def test_a_random_program(seed, monkeypatch):
    monkeypatch.setattr(policy, "_BLOCK_ELEMENTS", 1100)
    monkeypatch.setattr(policy, "_PRICE", [1, 8, 128][seed % 3])
    monkeypatch.setattr(policy, "_NARROWEST_COPIED_ROW", 8 if seed % 9 < 5 else 32)
    if as_on_a_gpu := seed % 5 == 0:
        monkeypatch.setattr(rewriting, "why_no_kernels", lambda platform: "it is a test")
    if on_a_tape := seed % 4 == 3 and not as_on_a_gpu:
        monkeypatch.setattr(policy, "_NARROWEST_TAPE_ROW", 8)
        monkeypatch.setattr(policy, "takes_tape", lambda effort: True)
    function, arrays, form = program(seed), arguments(seed), FORMS[_SHARES[seed % 7]]
    ours = form(function, lambda f: accelerate(f, max_edge_bytes=9999 if as_on_a_gpu else None))
    got, expected = (jax.jit(f).lower(*arrays) for f in (ours, form(function, lambda f: f)))

    text = got.as_text()
    has_loops = text.count("stablehlo.while") > expected.as_text().count("stablehlo.while")
    assert has_loops if seed % 2 else as_on_a_gpu or has_loops or "jsegment_cpu" in text
    assert "jsegment_cpu_tape" in text or not on_a_tape
    _compare(got, expected, arrays)


@pytest.mark.parametrize("mode", range(len(MODES)))
@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling(name, mode):
    turn = list(SPELLINGS).index(name) + mode

    def function(*arrays):
        return jnp.sin(SPELLINGS[name](*arrays, MODES[mode]))

    # A batch of sparse or ragged matrices is left to XLA, and a lookup's value has no scatter.
    shares = {"lookup": 2, "experts": 5, "BCOO": 5, "BCSR": 5}.get(name, len(_SHARES))
    form = FORMS[_SHARES[turn % shares]]
    arrays = arguments(turn)
    got, expected = (jax.jit(form(function, x)).lower(*arrays) for x in (accelerate, lambda f: f))
    assert "jsegment_cpu" in got.as_text()
    _compare(got, expected, arrays)


def _compare(got, expected, arrays):
    results = (map(np.asarray, jax.tree.leaves(x.compile()(*arrays))) for x in (got, expected))
    for a, b in zip(*results, strict=True):
        finite = np.isfinite(b)
        scale = np.abs(b).max(initial=1, where=finite)
        np.testing.assert_allclose(a[finite], b[finite], rtol=0, atol=1e-9 * scale)
