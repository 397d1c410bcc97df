"""The interpreter of tapes: its functions, its sums, and what it refuses."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jsegment._backends import cpu, tape
from jsegment._backends.tape import Access, Code, Port, Tape
from jsegment._programs.primitives import TABLE
from jsegment._programs.primitives.rule import Kind
from tests import oracle
from tests.backends.routes.forcing import MARKS
from tests.support import accelerate_for, assert_close, integers, normal, random_ids

pytestmark = [*MARKS, pytest.mark.lenient, pytest.mark.usefixtures("x64")]
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])
FLOAT, INT = np.dtype(np.float32), np.dtype(np.int32)
# What may stand around a tape, to feed it and to take its results.
AROUND = {"constant", "custom_call", "reshape", "transpose", "slice", "concatenate", "pad"}
AROUND |= {"broadcast_in_dim", "convert", "bitcast_convert"}


def on_a_tape(function, *arrays, around=AROUND):
    """A call costs nothing here, so that a few rows are enough."""
    program = jax.jit(accelerate_for(function, call_flops=-(2**40))).lower(*arrays)
    text = program.as_text()
    assert cpu.TAPE_TARGET in text
    assert not set(re.findall(r"(?:stable|c)hlo\.(\w+) ", text)) - around
    return jax.tree.map(np.asarray, program.compile()(*arrays))


def by_row(function, *columns):
    """Its results on a tape, and on XLA."""

    def gathered(ids, *columns):
        return function(*(x.at[ids].get(mode="clip", wrap_negative_indices=False) for x in columns))

    arrays = np.arange(len(columns[0]), dtype=np.int32), *columns
    return on_a_tape(gathered, *arrays), jax.jit(gathered)(*arrays)


def _functions(arity):
    """Those of the table that this JAX has, and that take so many floats and nothing else."""
    functions = {}
    for primitive, rule in TABLE.items():
        function = getattr(lax, getattr(primitive, "name", ""), None)
        if function and rule.kind is Kind.elementwise and rule.scalar:
            try:
                jax.eval_shape(function, *[np.ones(1)] * arity)
            except (TypeError, ValueError, IndexError):
                continue
            functions[primitive.name] = function
    return functions


# XLA's own are off by tens of ulps or more somewhere.
EXACT = {name: getattr(np, name) for name in ("log1p", "expm1", "exp2", "sinh", "cosh", "tanh")}
EXACT |= {f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh", "sin", "cos")}
UNARY = {f"x**{y}": lambda x, y=y: x**y for y in (7, -2, 0, 2.0, 2.5, 15.0, 16.0, 17.0)}
UNARY |= {"by column": lambda x: x[:, None] ** np.float32([0, 1, 16, 2.5, 4, -1, 4])}
UNARY |= {"third": lambda x: x / 3, "large": lambda x: 1e30 * x, "even": jnp.round}
UNARY |= {
    f"as {x.__name__}": lambda y, x=x: y.astype(x).astype(y.dtype)
    for x in (np.int32, bool, np.float16, jnp.bfloat16)
}
BINARY = {
    "where": lambda a, b: jnp.where(a < 1, a, b),
    "and": lambda a, b: (a < 1) & (b > 0),
    "or": lambda a, b: (a < 1) | ~(b > 0),
    "xor": lambda a, b: (a < 1) ^ (b > 0),
    "clamp": lambda a, b: lax.clamp(-b, a, b),
}


def _assert_alike(got, expected, ulps):
    for name in expected:
        eps = np.finfo(got[name].dtype).eps if got[name].dtype.kind == "f" else 0
        # XLA flushes what is subnormal, and its functions flush a little more.
        tiny = 1e3 * np.finfo(got[name].dtype).tiny if eps else 0
        # It is near a root that these lose their relative accuracy.
        slack = ulps * eps if name in ("lgamma", "digamma", "sinpi", "cospi", "tanpi") else tiny
        a, b = (np.asarray(x[name]).astype(float) for x in (got, expected))
        np.testing.assert_allclose(a, b, rtol=ulps * eps, atol=slack, err_msg=name)


@each_float
def test_each_function_of_one_float_is_within_a_few_ulps(dtype):
    functions = _functions(1) | UNARY
    assert len(functions) > 40
    sizes = np.float64(
        [0, 0.5, 1, 1.5, 2, 2.5, 1e-4, 1e-30, 30, 88.5, 127.8, 709.5, 3e9, 1e30, np.inf, np.nan]
    )
    spread = normal(600) * 10 ** np.linspace(-3, 1.5, 600)
    x = dtype([*sizes, *-sizes, *spread])
    got, expected = by_row(lambda x: {name: f(x) for name, f in functions.items()}, x)
    with np.errstate(all="ignore"):
        expected |= {name: f(x.astype(np.longdouble)).astype(dtype) for name, f in EXACT.items()}
    expected["digamma"] = np.where(x == 0, -np.copysign(np.inf, x), expected["digamma"])
    # The error of an exponential grows with its argument, in XLA's as in ours.
    loose = {
        name: expected.pop(name)
        for name in ("erfc", "lgamma", "digamma", "exp2m1")
        if name in expected
    }
    _assert_alike(got, expected, ulps=8)
    _assert_alike(got, loose, ulps=256)


@each_float
def test_each_function_of_two_floats_is_within_a_few_ulps(dtype):
    functions = _functions(2) | BINARY
    assert {"pow", "atan2", "rem", "max", "ne"} <= functions.keys()
    values = dtype([0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan, 1e-4, -1e-4, 30, -30, 1e20])
    values = np.concatenate([values, normal(14, dtype=dtype) * 3])
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    _assert_alike(*by_row(lambda *x: {name: f(*x) for name, f in functions.items()}, a, b), ulps=8)


@each_float
def test_each_function_of_integers_is_exact(dtype):
    names = "add sub mul div rem max min lt le gt ge eq ne bitwise_and bitwise_or bitwise_xor"
    names += " shift_left shift_right_arithmetic shift_right_logical"

    def functions(a, b, x):
        results = {name: getattr(lax, name)(a, b) for name in names.split()}
        results |= {f.__name__: f(a) for f in (lax.neg, lax.abs, lax.sign, lax.bitwise_not)}
        results |= {"cases": lax.select_n(b & 3, a, b, -a, a + b), "floor": a // 7, "mod": a % 7}
        as_float = lax.bitcast_convert_type(a & 0x3FFF_FFFF | 0x0080_0000, np.float32)
        results["bits"] = lax.bitcast_convert_type(as_float * 2, np.int32)
        # The float gives the lanes their dtype.
        return {name: jnp.where(x > 0, y, ~y) for name, y in results.items()} | {"x": a + x}

    values = np.int32([0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 2**24 + 1, 2**31 - 1, -(2**31)])
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    _assert_alike(*by_row(functions, a, b, np.ones(len(a), dtype)), ulps=0)


@each_float
def test_reductions_along_a_row(dtype):
    def functions(x):
        reductions = (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.cumsum, jnp.cumprod)
        results = {f.__name__: f(x, 1) for f in reductions}
        results |= {f.__name__: f(x, 1, np.int32) for f in (lax.argmax, lax.argmin)}
        results |= {f.__name__: f(x, 1, reverse=True) for f in (lax.cummax, lax.cummin)}
        return results | {"any": (x > 2).any(1), "all": (x > -3).all(1)}

    x = integers(300, 7, dtype=dtype)
    x[::9, 3], x[::18, 1] = np.nan, np.nan
    _assert_alike(*by_row(functions, x), ulps=0)


def _outer(rows, weights):
    return (rows[:, :, None] * weights[:, None]).reshape(len(rows), -1)


def _reduced(kind, x, w, senders, ids):
    return getattr(jax.ops, f"segment_{kind}")(_outer(jnp.abs(x[senders] - w[:, :1]), w), ids, 9)


@each_float
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    ("kind", "edges", "width"),
    [("sum", 131, 1), ("sum", 256, 16), ("sum", 333, 37), ("max", 333, 1), ("min", 131, 7)],
)
def test_reductions_with_padding(kind, edges, width, ordered, dtype):
    x, w = normal(9, width, dtype=dtype), normal(edges, 3, dtype=dtype)
    senders, ids = random_ids(edges, 9, seed=1), random_ids(edges, 4, ordered=ordered, padding=0.02)
    w[ids < 0] = np.nan
    empty = {"sum": 0, "max": -np.inf, "min": np.inf}[kind]
    expected = oracle.reduce(
        kind, _outer(np.abs(x[senders] - w[:, :1]), w.astype(float)), ids, 9, 0
    )
    expected[4:] = empty
    step, around = functools.partial(_reduced, kind), AROUND | {"add", "maximum", "minimum"}
    assert_close(on_a_tape(step, x, w, senders, ids, around=around), expected)


@pytest.mark.parametrize("others", [0, 0.5])
def test_a_hub_of_100_000_edges(others):
    x, w = np.float32([[1.1, 4 / 3]]), np.ones((100_000, 2), np.float32)
    ids = np.int32(np.random.default_rng(0).random(len(w)) < others)
    step = functools.partial(_reduced, "sum")
    got = on_a_tape(step, x, w, 0 * ids, ids, around=AROUND | {"add"})
    expected = (x[0] - 1).repeat(2).astype(float) * (ids == 0).sum()
    np.testing.assert_allclose(got[0], expected, rtol=1e-6)


@each_float
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 4), (7, 33), (70, 17), (130, 40)])
def test_a_matrix_and_its_gradient(inputs, outputs, dtype):
    def layer(x, w, ids):
        rows = jnp.abs(x.at[ids].get(mode="clip", wrap_negative_indices=False))
        return (results := rows @ w), rows.T @ results

    x, w = integers(333, inputs, dtype=dtype), integers(inputs, outputs, dtype=dtype)
    ids = random_ids(333, 333)
    got = on_a_tape(layer, x, w, ids)
    jax.tree.map(np.testing.assert_array_equal, got, layer(jnp.asarray(x), w, ids))


@pytest.mark.parametrize(
    "formula", ["eab,cab->ec", "eab,bac->ec", "eab,acb->ec", "eab,acb->eac", "eab,cab->eac"]
)
def test_a_matrix_in_each_order_of_its_axes(formula):
    def layer(x, w, ids):
        rows = jnp.abs(x.at[ids].get(mode="clip", wrap_negative_indices=False))
        return jnp.einsum(formula, rows, w)

    sizes = {"a": 5, "b": 19, "c": 27}
    x, w = integers(70, 5, 19), integers(*map(sizes.get, formula[4:7]))
    ids = random_ids(70, 70)
    np.testing.assert_array_equal(on_a_tape(layer, x, w, ids), layer(jnp.asarray(x), w, ids))


def test_a_difference_of_near_inputs_stays_exact():
    def gaps(a, b):
        return (a - b) * 0.3 + b * b * 1e-15

    a = 1e6 + np.abs(normal(300, 4))
    assert_close(by_row(gaps, a, a[::-1])[0], gaps(a.astype(float), a[::-1].astype(float)))


PORTS = Port(Access.rows, INT, 3, 1), Port(Access.table, FLOAT, 2, 2), Port(Access.sum, FLOAT, 2, 1)
# The opcode, items, terms, result, port and place of each, and its operands.
LOAD, GATHER = ("load", 1, 0, 2, 0, 0, []), ("gather", 2, 0, 3, 1, 0, [2])
TIMES = "products", 1, 1, 5, 0, 0, [1, 3, 4]
BEGIN, SCATTER = ("begin", 1, 0, 0, 2, 0, [2]), ("scatter", 1, 0, 0, 2, 0, [5])


def _tape(steps=(LOAD, GATHER, TIMES, BEGIN, SCATTER), factors=(1, 0.5), slots=6, **changes):
    headers = np.array([(tape.opcodes().get(x[0], 999), *x[1:-1]) for x in steps])
    code = Code(headers, np.array([y for x in steps for y in x[-1]]), np.array(factors), slots)
    return Tape(**{"dtype": FLOAT, "rows": 3, "task_rows": 32, "ports": PORTS} | changes, code=code)


def _run(table=np.float32([[2, 3], [4, 5]]), **changes):  # noqa: B008
    def call(*arrays):
        return tape.run(_tape(**changes), arrays, [jax.typeof(arrays[1])])[0]

    return np.asarray(jax.jit(call)(np.int32([[1], [0], [1]]), table))


def _with_matrix(opcode, items, terms):
    """It starts one element into a matrix of two rows and two columns."""
    ports = PORTS[0], PORTS[1]._replace(access=Access.shared), PORTS[2]
    product = opcode, items, terms, 3, 1, 1, [1] + [2] * terms
    return {"ports": ports, "steps": (LOAD, product), "factors": ()}


def test_a_tape_by_hand():
    assert _run().tolist() == [[3], [10 + 10]]
    assert list(_tape().listing())[2:4] == [
        "port 2: sum float32[2,1]",
        "s2 = load items=1 terms=0 port=0+0",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": 5}, "number out of range"),
        ({"slots": 2**40}, "number out of range"),
        ({"rows": 4}, "wrong size"),
        ({"ports": (PORTS[0]._replace(part=1), *PORTS[1:])}, "number out of range"),
        ({"ports": (PORTS[0]._replace(part=1, parts=2), *PORTS[1:])}, "wrong size"),
        ({"task_rows": 33}, "not whole chunks"),
        ({"dtype": np.dtype(float)}, "wrong dtype"),
        ({"factors": (1,)}, "wrong number of factors"),
        ({"steps": (GATHER, LOAD)}, "read too soon"),
        ({"steps": (LOAD, GATHER, TIMES, BEGIN)}, "not stored"),
        ({"steps": (LOAD, GATHER, TIMES, SCATTER)}, "number out of range"),
        ({"steps": (LOAD, GATHER, TIMES, BEGIN, SCATTER, SCATTER)}, "no tile of its own"),
        ({"steps": (LOAD, GATHER, (*TIMES[:-1], [1, 3]))}, "wrong number of operands"),
        ({"steps": (LOAD, ("gather", 2, 0, 3, 1, 1, [2]))}, "number out of range"),
        ({"steps": (LOAD, ("gather", 1, 0, 3, 0, 0, [2]))}, "the wrong way"),
        (_with_matrix("matmul", items=2, terms=2), "number out of range"),
        (_with_matrix("matmul_transposed", items=3, terms=1), "number out of range"),
        ({"steps": (("load", 1, 0, 1, 0, 0, []),)}, "number out of range"),
        ({"steps": (("unknown", 1, 0, 2, 0, 0, []),)}, "number out of range"),
        ({"table": np.ones((2, 1), np.float32)}, "wrong size"),
        ({"table": np.ones((2, 2), np.float16)}, "wrong dtype"),
    ],
)
def test_a_malformed_tape_is_refused(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _run(**changes)
