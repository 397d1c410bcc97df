"""Which regions go on tapes under the default settings, and what they then give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import published
from jsegment import Segments, accelerate, edge_map, edge_reduce, explain
from jsegment._backends import tape
from jsegment._backends.cpu import TAPE_TARGET
from jsegment._programs import pipeline
from jsegment._programs.cost import Machine
from jsegment._programs.ir.jaxprs import walk
from tests.support import (
    KERNELS,
    accelerate_for,
    assert_close,
    couple,
    coupled,
    lowered,
    normal,
    random_ids,
    told,
)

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
    assert "runs on a native tape" in told(explain(accelerate(coupled), *arrays()))


def test_other_platforms_and_exports_get_blocks():
    step = jax.jit(accelerate(coupled, max_edge_bytes=0))
    texts = [
        step.trace(*arrays()).lower(lowering_platforms=(x,)).as_text() for x in ("cuda", "tpu")
    ]
    for text in (*texts, jax.export.export(step)(*arrays()).mlir_module()):
        assert "stablehlo.while" in text
        assert "custom_call" not in text


@pytest.mark.parametrize(
    ("edges", "channels", "runs_on"),
    [(7, 32, ""), (40, 2, ""), (1500, 1, "tape"), (1500, 512, "tape"), (1500, 4096, "blocks")],
)
def test_where_tapes_start_and_end(edges, channels, runs_on):
    report = explain(accelerate_for(coupled, longest_tape=2**15), *arrays(edges, channels))
    found = {x for x in ("tape", "blocks") for step in report if x in step.runs_on}
    assert found == {runs_on} - {""}
    assert ("a tape has at most 32,768" in str(report)) == (runs_on == "blocks")


@pytest.mark.parametrize(
    ("inputs", "outputs", "is_on_tape"),
    [
        (1024, 1024, True),
        (1025, 1025, False),
        (512, 8192, True),
        (8192, 512, True),
        (513, 4096, False),
        (8193, 512, False),
    ],
)
def test_xla_keeps_a_matrix_far_beyond_the_cache(inputs, outputs, is_on_tape):
    def layer(x, w, ids):
        return jax.ops.segment_sum(jnp.tanh(jnp.tanh(x[ids] - x[ids[::-1]]) @ w), ids, len(x))

    shapes = (jax.ShapeDtypeStruct(x, np.float32) for x in ((99, inputs), (inputs, outputs)))
    report = explain(accelerate(layer), *shapes, jax.ShapeDtypeStruct((9999,), np.int32))
    assert ("native tape" in told(report)) == is_on_tape
    assert ("XLA is faster with a matrix" in str(report)) != is_on_tape


@pytest.mark.parametrize(("nodes", "is_on_tape"), [(32, False), (40, True)])
def test_a_long_tape_needs_enough_rows_to_repay_its_compiling(nodes, is_on_tape):
    def attention(x, w, ids):
        messages = jnp.tanh(x[:, 0][ids] - x[:, 0][ids[::-1]])
        x = x + jax.ops.segment_sum(messages, ids[::-1], nodes)[:, None] * jnp.ones(x.shape)
        return jnp.tanh(jax.nn.softmax((x @ w) @ x.mT) @ x @ w).sum(1)

    shapes = (jax.ShapeDtypeStruct(x, np.float32) for x in ((nodes, 32, 128), (128, 128)))
    ids = jax.ShapeDtypeStruct((20 * nodes,), np.int32)
    report = explain(accelerate(attention), *shapes, ids)
    assert any("nodes," in x.work and "tape" in x.runs_on for x in report) == is_on_tape


@pytest.mark.parametrize(
    ("columns", "run", "function", "is_on_tape"),
    [
        ((), 30, jnp.negative, False),
        ((), 30, jnp.sin, True),
        ((2,), 3, jnp.positive, False),
        ((2,), 4, jnp.positive, True),
        ((4,), 3, jnp.positive, True),
    ],
)
def test_light_work_on_narrow_rows_stays_with_xla(columns, run, function, is_on_tape):
    def flows(x, senders, receivers):
        return jax.ops.segment_sum(function(x[senders] - x[receivers]), receivers, len(x))

    x, ends = normal(100_000, *columns), random_ids((2, 100_000 * run), 100_000)
    text = lowered(accelerate(flows), x, *ends)
    assert (TAPE_TARGET in text) == is_on_tape
    assert "stablehlo.while" not in text


def test_rows_that_need_no_computing_go_to_a_kernel():
    def assembled(cells, forces):
        return jnp.zeros((5000, 3)).at[cells].add(forces)

    def bags(table, words):
        return jnp.take(table, words, 0).sum(1)

    def filtered(x, filters, senders, receivers):
        return jax.ops.segment_sum(x[senders] * filters, receivers, len(x))

    for function, *given in (
        (filtered, normal(99, 16), normal(999, 16), *random_ids((2, 999), 99)),
        (assembled, random_ids((4000, 8), 5000), normal(4000, 8, 3)),
        (bags, normal(5000, 64), random_ids((400, 50), 5000)),
    ):
        (step,) = explain(accelerate(function), *given)
        assert "kernels" in step.runs_on
        assert_close(jax.jit(accelerate(function))(*given), function(*given))


def tapes_of(function, *arguments):
    (call,) = (
        x for x in jax.make_jaxpr(accelerate(function))(*arguments).eqns if "program" in x.params
    )
    jaxpr, _ = pipeline.rewrite(call.params["program"], Machine())
    return [x.params["tape"] for x in walk(jaxpr.eqns) if x.primitive is tape.primitive]


def test_equal_layers_are_compiled_once():
    def model(x, *others):
        for _ in range(4):
            x = coupled(x, *others)[..., 1:] + x
        return x

    tapes = [x for x in tapes_of(model, *arrays(1501)) if x.rows == 1501]
    assert len(tapes) == 4 > len(set(tapes))


def _terms(tapes, *names):
    numbers = [tape.opcodes()[name] for name in names]
    return sum(
        items * terms
        for x in tapes
        for opcode, items, terms, *_ in x.code.headers.tolist()
        if opcode in numbers
    )


def test_zeros_are_followed_through_learned_weights():
    table = np.float32(np.cross(np.eye(3)[:, None], np.eye(3)))

    def model(weights, x, directions, senders, receivers):
        learned = table[..., None] * weights
        rows = jnp.einsum("eui,ej,ijku->euk", x[senders], directions, learned)
        return jax.ops.segment_sum(rows, receivers, len(x))

    given = normal(3, 3, 3, 32), *arrays()
    # Of 27 paths for each channel, 6 are not zero.
    assert 0 < _terms(tapes_of(model, *given), "products", "weighted", "combine") < 32 * 15
    assert_on_a_tape(accelerate(gradient(model)), gradient(model), *given)


@pytest.mark.parametrize(("leading", "dtype"), [(16, jnp.bfloat16), (17, np.float32)])
def test_short_axes_before_the_edges_are_read_in_place(leading, dtype):
    def model(x, features, ends):
        rows = jnp.sin(x[ends[0]] * features.astype(x.dtype).swapaxes(0, 1) - x[ends[1]])
        return jax.ops.segment_sum(rows, ends[1], len(x))

    given = (
        normal(20, leading, 3),
        normal(leading, 1501, 3).astype(dtype),
        random_ids((2, 1501), 20),
    )
    (own,) = (x for x in tapes_of(model, *given) if x.rows == 1501)
    parts = {x.dtype: x.parts for x in own.ports if x.access is tape.Access.rows}
    assert parts == {np.dtype(np.int32): 2, np.dtype(dtype): 16 if leading == 16 else 1}
    assert_on_a_tape(accelerate(model), model, *given)


@pytest.mark.parametrize("sides", [(4096, 256), (256, 4096)])
def test_a_tape_streams_along_the_long_side_of_a_matrix(sides):
    def layer(x, w, ids):
        return jax.ops.segment_sum(jnp.tanh(jnp.tanh(x[ids] - x[ids[::-1]]) @ w), ids, len(x))

    given = normal(20, sides[0]), normal(*sides) / 64, random_ids(600, 20)
    (own,) = tapes_of(layer, *given)
    assert own.code.slots < 600
    assert_on_a_tape(accelerate(layer), layer, *given)


def _pairs_of_neighbours(gaps):
    return jnp.tanh(gaps[:, :, None] * gaps[:, None]).mean((1, 2))


def _each_neighbour(gaps):
    return jnp.tanh(gaps).mean(1)


def _with_a_matrix(gaps):
    return jnp.abs(jnp.abs(gaps) @ normal(gaps.shape[-1], 8)).mean(1)


@pytest.mark.parametrize(
    ("work", "nodes", "neighbours", "width", "is_one_row"),
    [
        (_each_neighbour, 1024, 256, 3, True),
        (_each_neighbour, 1024, 257, 3, False),
        (_each_neighbour, 1023, 30, 3, False),
        (_each_neighbour, 1024, 32, 128, True),
        (_each_neighbour, 1024, 33, 128, False),
        (_with_a_matrix, 1024, 30, 8, True),
        (_pairs_of_neighbours, 161, 22, 3, True),
        (_pairs_of_neighbours, 160, 22, 3, False),
        (_pairs_of_neighbours, 161, 104, 3, True),
        (_pairs_of_neighbours, 161, 105, 3, False),
    ],
)
def test_a_node_and_its_neighbours_are_one_row(work, nodes, neighbours, width, is_one_row):
    def energy(x, lists):
        return jnp.sin(work(x[lists] - x[:, None])).sum()

    given = normal(nodes, width), random_ids((nodes, neighbours), nodes, padding=0.02)
    rows = {x.rows for x in tapes_of(jax.grad(energy), *given)}
    assert max(rows) == (nodes if is_one_row else nodes * neighbours)
    if is_one_row:
        assert_on_a_tape(accelerate(jax.grad(energy)), jax.grad(energy), *given)


def test_a_batch_of_lists_is_one_tape():
    def energy(x, lists):
        gaps, is_real = x[lists] - x[:, None], lists >= 0
        pairs = jnp.tanh(gaps[:, :, None] * gaps[:, None]).sum(-1)
        return jnp.sin(jnp.where(is_real[:, None] & is_real[..., None], pairs, 0)).sum()

    step = jax.vmap(jax.grad(energy))
    given = normal(3, 200, 3), random_ids((3, 200, 22), 200, padding=0.02)
    tapes = tapes_of(step, *given)
    assert {x.rows for x in tapes} == {600}
    assert max(port.width for x in tapes for port in x.ports if port.rows == 600) == 22
    assert not any(port.rows == 200 for x in tapes for port in x.ports)
    assert_on_a_tape(accelerate(step), step, *given)


def test_a_value_of_each_graph_on_its_nodes_and_on_its_edges():
    def model(x, condition, senders, receivers):
        x = jnp.tanh(x + condition)
        messages = jnp.tanh((x[senders] - x[receivers]) * condition)
        return jax.ops.segment_sum(messages, receivers, len(x))

    given = normal(3, 200, 8), normal(3, 8), *random_ids((2, 3, 2000), 200)
    assert_on_a_tape(accelerate(jax.vmap(model)), jax.vmap(model), *given)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_iota_on_a_list_of_neighbours(axis):
    def energy(x, lists):
        gaps = x[lists] - x[:, None]
        return jnp.sin(gaps + jax.lax.broadcasted_iota(x.dtype, gaps.shape, axis) % 7).sum()

    given = normal(300, 8), random_ids((300, 12), 300)
    assert_on_a_tape(accelerate(jax.grad(energy)), jax.grad(energy), *given)


def test_a_weighted_sum_over_a_list_goes_to_a_kernel():
    def layer(x, weights, lists):
        return x + (x[lists] * weights[..., None]).sum(1)

    given = normal(1024, 64), normal(1024, 20), random_ids((1024, 20), 1024)
    assert any(
        "weights" in x.work and "kernels" in x.runs_on for x in explain(accelerate(layer), *given)
    )


@pytest.mark.parametrize(("edges", "rows"), [(256, 32), (257, 64)])
def test_the_gradient_of_a_matrix_has_several_tasks_on_few_rows(edges, rows):
    def loss(w, x, ids):
        return jnp.tanh(jnp.tanh(x[ids] - x[ids[::-1]]) @ w).sum()

    (own,) = tapes_of(jax.grad(loss), normal(512, 512), normal(20, 512), random_ids(edges, 20))
    assert own.task_rows == rows


def test_constant_whole_powers_are_multiplied_out():
    def model(x, ids):
        rows = (x[ids] - x[ids[::-1]]) ** np.float32([1, 2, 16, 17, 0.5])
        return jax.ops.segment_sum(rows, ids, len(x))

    (own,) = tapes_of(model, normal(20, 5), random_ids(9000, 20))
    assert [x[1] for x in own.code.headers if x[0] == tape.opcodes()["pow"]] == [2]


def test_a_wide_tape_streams_through_its_columns():
    (wide,) = tapes_of(coupled, *arrays(channels=1024))
    assert wide.code.slots < 400


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision_is_read_and_written_with_float32_between(dtype):
    def model(x, w, senders, receivers):
        rows = jnp.tanh(x[senders] - x[receivers]) @ w
        return rows, jax.ops.segment_sum(jnp.sin(rows), receivers, len(x))

    x, w, ends = normal(20, 19).astype(dtype), normal(19, 21).astype(dtype), arrays()[2:]
    got = jax.jit(accelerate(model))(x, w, *ends)
    assert {x.dtype for x in got} == {np.dtype(dtype)}
    assert TAPE_TARGET in lowered(accelerate(model), x, w, *ends)
    jax.tree.map(assert_close, got, jax.jit(model)(np.float32(x), np.float32(w), *ends))
