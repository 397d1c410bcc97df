"""The interpreter of tapes: its functions, its sums, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jsegment import edge_map, edge_reduce
from jsegment._backends import cpu, tape
from jsegment._backends.tape import Access, Code, Instruction, Port, Tape
from jsegment._programs import policy
from tests import oracle
from tests.backends.routes.forcing import MARKS
from tests.support import assert_close, normal, random_ids

pytestmark = [*MARKS, pytest.mark.lenient, pytest.mark.usefixtures("x64")]
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def on_a_tape(monkeypatch):
    monkeypatch.setattr(policy, "_NARROWEST_TAPE_ROW", 1)
    monkeypatch.setattr(policy, "takes_tape", lambda effort: True)

    def run(function, *arrays, without=()):
        program = jax.jit(function).lower(*arrays)
        assert cpu.TAPE_TARGET in program.as_text()
        assert not [x for x in without if f"hlo.{x} " in program.as_text()]
        return np.asarray(program.compile()(*arrays))

    return run


def _by_row(function):
    def mapped(*rows):
        ends = np.zeros((2, len(rows[0])), np.int32)
        return edge_map(lambda _, __, rows: function(*rows), *ends, edges=rows, block_size=128)

    return mapped


UNARY = [lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.sin, lax.cos, lax.erf, lax.logistic]
UNARY += [lax.sqrt, lax.rsqrt, lax.abs, lax.floor, lax.ceil, lax.neg, lax.square]
UNARY += [lambda x: x**7, lambda x: x**-2, lambda x: x**0, lambda x: x / 3, lambda x: 1e30 * x]
BINARY = [lax.add, lax.sub, lax.mul, lax.div, lax.pow, lax.max, lax.min]
BINARY += [lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne, lambda a, b: jnp.where(a < 1, a, b)]
BINARY += [lambda a, b: (a < 1) & (b > 0), lambda a, b: (a < 1) | ~(b > 0)]


@each_float
def test_each_function_is_within_a_few_ulps_of_xla(dtype, on_a_tape):
    def functions(a, b):
        rows = [*(f(a) for f in UNARY), *(f(a, b).astype(dtype) for f in BINARY)]
        return jnp.stack(rows, -1)[..., None].sum(-1)

    values = dtype([0, 1, -1, 2, np.inf, -np.inf, np.nan, 1e-4, -1e-4, 30, -30, *normal(14) * 3])
    a, b = (x.reshape(-1, 1) for x in np.meshgrid(values, values))
    got = on_a_tape(
        _by_row(functions),
        a,
        b,
        without=("tanh", "power", "sqrt", "floor", "sine"),
    )
    expected = np.array(jax.jit(functions)(a, b))
    with np.errstate(all="ignore"):  # XLA's own is off by 40 ulps in float64.
        expected[..., UNARY.index(lax.log1p)] = np.log1p(a)
    np.testing.assert_allclose(got, expected, rtol=8 * np.finfo(dtype).eps)


def _outer(rows, weights):
    return (rows[:, :, None] * weights[:, None]).reshape(len(rows), -1)


def _summed(x, w, senders, ids, block_size=128):
    options = {"sources": x, "edges": w, "block_size": block_size}
    return edge_reduce(lambda x, _, w: _outer(x, w), senders, ids, 9, **options)


@each_float
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(("edges", "width"), [(131, 1), (256, 16), (333, 37)])
def test_sums_with_padding(edges, width, ordered, dtype, on_a_tape):
    x, w = normal(9, width, dtype=dtype), normal(edges, 3, dtype=dtype)
    senders, ids = random_ids(edges, 9, seed=1), random_ids(edges, 4, ordered=ordered, padding=0.02)
    w[ids < 0] = np.nan
    expected = oracle.reduce("sum", _outer(x[senders].astype(float), w), ids, 9, 0)
    assert_close(on_a_tape(_summed, x, w, senders, ids), expected)


@pytest.mark.parametrize("others", [0, 0.5])
def test_a_hub_of_100_000_edges(others, on_a_tape):
    x, w = np.float32([[0.1, 1 / 3]]), np.ones((100_000, 2), np.float32)
    ids = np.int32(np.random.default_rng(0).random(len(w)) < others)
    got = on_a_tape(lambda *x: _summed(*x, 4096), x, w, 0 * ids, ids)
    np.testing.assert_allclose(got[0], x[0].repeat(2).astype(float) * (ids == 0).sum(), rtol=1e-6)


def test_a_difference_of_near_inputs_stays_exact(on_a_tape):
    def gaps(a, b):
        return ((a - b) * 0.3 + b * b * 1e-15)[..., None].sum(-1)

    a = 1e6 + np.abs(normal(300, 4))
    got = on_a_tape(_by_row(gaps), a, a[::-1])
    assert_close(got, gaps(a.astype(float), a[::-1].astype(float)))


def _instruction(code, results, operands, **others):
    return Instruction(code, np.array(results, int), np.array(operands, int), **others)


PORTS = Port(Access.clamped, 2), Port(Access.summed, 1)
LOAD = _instruction(Code.load, [2, 3], [[], []], place=(0, 0))
TIMES = _instruction(Code.products, [4], [[1, 2, 3]], factors=(0.5,))
STORE = _instruction(Code.store, [], [[4]], place=(1, 0))


def _run(steps=(LOAD, TIMES, STORE), ports=PORTS, slots=5, edges=3, **changes):
    ids = np.int32([[-5], [0], [99]])
    operands = {"senders": ids, "table": np.float32([[2, 3], [4, 5]]), "ids": 0 * ids}
    operands |= {"totals": np.ones((2, 1))} | changes
    given = Tape(ports, steps, slots), edges, np.dtype(np.float32)
    return np.asarray(jax.jit(lambda *x: tape.run(*given, x))(*operands.values())[0])


def test_a_tape_by_hand():
    assert _run().tolist() == [[1 + 3 + 3 + 10], [1]]
    assert str(Tape(PORTS, (LOAD, TIMES, STORE), 5)).splitlines() == [
        "port 0: clamped × 2",
        "port 1: summed × 1",
        "load port 0 from column 0: s2 s3",
        "products 0.5: s4 <- s1 s2 s3",
        "store port 1 from column 0: s4",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": 4}, "number out of range"),
        ({"slots": 2**40}, "too many slots"),
        ({"edges": 4}, "wrong size"),
        ({"steps": (TIMES, LOAD, STORE)}, "read too soon"),
        ({"steps": (LOAD, TIMES)}, "not stored"),
        ({"steps": (LOAD, TIMES._replace(factors=(1, 1)))}, "cut short"),
        ({"steps": (LOAD._replace(place=(0, 1)), TIMES, STORE)}, "number out of range"),
        ({"steps": (LOAD, TIMES, STORE._replace(place=(0, 0)))}, "the wrong way"),
        ({"steps": (LOAD, TIMES._replace(results=np.array([0])), STORE)}, "number out of range"),
        ({"table": np.ones((2, 1), np.float32)}, "wrong size"),
        ({"table": np.ones((0, 2), np.float32)}, "wrong size"),
        ({"table": np.ones((2, 2), np.float16)}, "wrong dtype"),
        ({"ids": np.zeros((2, 1), np.int32)}, "wrong size"),
    ],
)
def test_a_malformed_tape_is_refused(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _run(**changes)
