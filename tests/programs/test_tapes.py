"""Which regions go on tapes under the default settings, and what they then give."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import published
from jsegment import Segments, accelerate, edge_map, edge_reduce, explain
from jsegment._backends.cpu import TAPE_TARGET
from jsegment._programs import blocks, policy
from tests.support import KERNELS, assert_close, couple, coupled, lowered, normal, random_ids

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]


def arrays(edges=1500, channels=32, dtype=np.float32):
    floats = normal(20, channels, 3, dtype=dtype), normal(edges, 3, dtype=dtype)
    return *floats, *random_ids((2, edges), 20, padding=0.02)


def gradient(model):
    return jax.grad(lambda *x: jnp.sin(model(*x) / 9).sum(), (0, 1))


def assert_on_a_tape(ours, plain, *arguments):
    program = jax.jit(ours).lower(*arguments)
    assert TAPE_TARGET in program.as_text()
    jax.tree.map(assert_close, program.compile()(*arguments), jax.jit(plain)(*arguments))


@pytest.mark.newest
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_coupling_to_its_second_derivative(dtype):
    def twice(model):
        return jax.grad(lambda *x: (gradient(model)(*x)[1] ** 2).sum())

    with jax.enable_x64(dtype == np.float64):
        for form in (lambda f: f, gradient, twice):
            assert_on_a_tape(form(accelerate(coupled)), form(coupled), *arrays(dtype=dtype))


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Creating NamedTuple classes")  # e3nn-jax, on Python 3.13.
def test_the_forces_of_a_potential():
    energy, arguments = published.potential(3, layers=2)
    assert_on_a_tape(accelerate(jax.grad(energy)), jax.grad(energy), *arguments)


def test_edge_map_and_edge_reduce():
    def message(source, _, directions):
        return couple(source, directions)

    def mapped(x, directions, *ends):
        return edge_map(message, *ends, sources=x, edges=directions)

    def reduced(x, directions, *ends):
        return edge_reduce(message, *ends, len(x), sources=x, edges=directions)

    x, directions, senders, receivers = arrays()
    given = x, directions, np.abs(senders), np.abs(receivers)
    assert_on_a_tape(mapped, lambda x, y, senders, _: couple(x[senders], y), *given)
    assert_on_a_tape(gradient(reduced), gradient(coupled), *given)
    ends = (Segments.from_ids(each, len(x)) for each in given[2:])
    assert_on_a_tape(
        gradient(reduced),
        lambda x, y, *_: gradient(coupled)(x, y, *given[2:]),
        x,
        directions,
        *ends,
    )


def test_ids_and_rows_that_are_constants():
    x, *others = arrays(600)
    others[0][:, 1:] = 0
    assert_on_a_tape(accelerate(lambda x: coupled(x, *others)), lambda x: coupled(x, *others), x)


def test_the_gradient_of_a_max_finds_its_ties():
    def model(x, directions, senders, receivers):
        bent = directions * directions[:, ::-1] * 0.3535 + directions * 0.7
        return coupled(x, bent - bent.max(1, keepdims=True) / 3, senders, receivers)

    assert_on_a_tape(accelerate(gradient(model)), gradient(model), *arrays())


def test_a_folded_zero_hides_a_nan_and_makes_none():
    x, *others = arrays()
    x[3, 0, 0] = np.inf
    got, plain = (np.asarray(jax.jit(f)(x, *others)) for f in (accelerate(coupled), coupled))
    assert np.isfinite(got[..., 1]).all()
    assert np.isnan(plain[..., 1]).any()
    assert_close(got[np.isfinite(plain)], plain[np.isfinite(plain)])


def test_explain_shows_a_tape():
    assert "runs on a native tape" in str(explain(accelerate(coupled), *arrays()))


def test_other_platforms_and_exports_get_blocks():
    step = jax.jit(accelerate(coupled, max_edge_bytes=0))
    texts = [
        step.trace(*arrays()).lower(lowering_platforms=(x,)).as_text() for x in ("cuda", "tpu")
    ]
    for text in (*texts, jax.export.export(step)(*arrays()).mlir_module()):
        assert "stablehlo.while" in text
        assert "custom_call" not in text


def _dense(x, directions, senders, receivers):
    rows = jnp.tanh(x[senders].reshape(len(senders), -1) @ jnp.ones((96, 96)) + directions[:, :1])
    return jax.ops.segment_sum(rows, receivers, len(x))


@pytest.mark.parametrize(
    ("model", "channels", "taped"),
    [
        (coupled, 16, False),
        (coupled, 32, True),
        (coupled, 1024, True),
        (coupled, 2048, False),
        (_dense, 32, False),
    ],
)
def test_where_tapes_start_and_end(model, channels, taped):
    with mock.patch.object(policy, "_LONGEST_TAPE", policy._LONGEST_TAPE // 2**6):
        text = lowered(accelerate(model, max_edge_bytes=0), *arrays(channels=channels))
    assert "stablehlo.while" in text
    assert (TAPE_TARGET in text) == taped


def test_equal_layers_are_compiled_once():
    def model(x, *others):
        for _ in range(3):
            x = jnp.tanh(coupled(x, *others)[..., 1:])
        return x

    with mock.patch.object(blocks, "compiled", wraps=blocks.compiled) as compiled:
        text = lowered(accelerate(model), *arrays(1501))
    assert text.count("stablehlo.while") == 3 > compiled.call_count
