"""`explain` names each op, and its account agrees with the program that is lowered."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsegment
from benchmarks import published
from jsegment import accelerate, explain
from jsegment._backends.choice import Platform, Route, choose
from jsegment._backends.spec import Operands, Slot, Spec
from tests.programs.test_regions import MODELS, ROWS_BYTES, message, shapes, steps
from tests.support import KERNELS, lowered, temporary_bytes, told

pytestmark = [KERNELS, pytest.mark.lenient, pytest.mark.usefixtures("on_cpu")]


def arguments(rows, *features, dtype=np.float32):
    return jax.ShapeDtypeStruct((rows, *features), dtype), jax.ShapeDtypeStruct((rows,), np.int32)


@pytest.mark.parametrize(
    ("given", "options", "native", "reason"),
    [
        (arguments(160, 2, dtype=np.float16), {}, False, "so small"),
        (arguments(161, 2, dtype=np.float16), {}, True, "faster"),
        (arguments(64, 64, dtype=np.float16), {}, False, "so small"),
        (arguments(64, 65, dtype=np.float16), {}, True, "faster"),
        (arguments(2048), {}, False, "so small"),
        (arguments(2049), {}, True, "faster"),
        (arguments(512, 32), {}, False, "so small"),
        (arguments(512, 33), {}, True, "faster"),
        (arguments(999, 0), {}, False, "empty"),
        (arguments(999, dtype=np.int8), {}, False, "do not take int8"),
        (arguments(999), {"implementation": "xla"}, False, "asks for it"),
        (arguments(9), {"implementation": "native"}, True, "asks for it"),
    ],
)
def test_the_report_is_what_gets_lowered(given, options, native, reason):
    (step,) = jsegment.explain(jsegment.segment_sum, *given, 7, **options)
    assert (step.function, step.runs_on.startswith("native")) == ("segment_sum", native)
    assert reason in step.reason
    program = lowered(lambda x, ids: jsegment.segment_sum(x, ids, 7, **options), *given)
    assert ("@jsegment_" in program) == native


def test_it_looks_into_transformations_and_control_flow():
    def loss(x, ids):
        return jax.lax.map(jax.checkpoint(lambda x: jsegment.segment_max(x, ids, 7)), x.T).sum()

    report = jsegment.explain(jax.jit(jax.grad(loss)), *arguments(500, 2))
    assert len(report) >= 2
    assert all("segment_max" in step.function for step in report)
    assert "float32[500]" in report[0].work
    assert str(jsegment.explain(lambda x, fn: x, 1, fn="any")) == "There are no segment ops."
    assert len(jsegment.explain(jsegment.Segments.from_ids, arguments(500)[1], 7)) == 2


def test_it_sees_the_devices():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x, ids = jax.device_put(
        (np.ones((4000, 2)), np.zeros(4000, int)), jax.NamedSharding(mesh, jax.P("x"))
    )
    assert "splits it over devices" in str(jsegment.explain(jsegment.segment_prod, x, ids, 7))
    spanning = jax.shard_map(
        lambda x, ids: jsegment.segment_sum(x, ids, 7, axis_name="x"),
        mesh=mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P(),
    )
    assert "runs on native" in told(jsegment.explain(spanning, x, ids))


@pytest.mark.parametrize(
    ("platform", "route"),
    [
        (Platform("cpu"), Route.cpu),
        (Platform("cpu", exporting=True), Route.xla),
        (Platform("cpu", load_error="missing"), Route.xla),
        (Platform("cuda"), Route.cuda),
        (Platform("cuda", enabled=False), Route.xla),
        (Platform("cuda", repeatable=True), Route.xla),
        (Platform("tpu"), Route.xla),
    ],
)
def test_the_choice_depends_on_its_arguments_alone(platform, route):
    table, ids = arguments(2**22)
    spec = Spec(slot=Slot.segments, dtype=table.dtype, num_segments=7)
    assert choose(spec, Operands(ids, table=table), platform).route is route


def test_it_names_regions_products_and_lines():
    def model(w, x, senders, receivers):
        rows = x[senders] @ w + x[receivers]
        rows = jnp.fft.fft(message(w, rows)).real
        return jax.ops.segment_sum(jnp.sin(rows), receivers, len(x))

    first, report = model.__code__.co_firstlineno, explain(accelerate(model), *shapes())
    moved, region, last = (x for x in report if "nodes," not in x.work)
    assert (moved.source, moved.runs_on) == (f"test_explain.py:{first + 1}", "the nodes")
    assert "131,072 edges, ended by fft" in region.work
    after, before = map(float, re.findall(r"([\d.]+) MB", region.reason))
    assert before > after > ROWS_BYTES / 1e6
    assert last.source == f"test_explain.py:{first + 3}"
    assert "ended by scatter-add" in last.work
    left = str(report).split("Left to XLA")[1]
    assert f"test_explain.py:{first + 2}: fft" in left
    assert "The region ends at fft, since it mixes neighbouring elements" in left


def test_it_says_why_a_region_got_no_tape():
    def model(w, x, senders, receivers):
        spectra = jnp.fft.rfft(jnp.tanh(x[senders] - x[receivers]))
        return jax.ops.segment_sum(spectra.real, receivers, len(x))

    left = str(explain(accelerate(model), *shapes())).split("Left to XLA")[1]
    assert re.search(r"tanh on .*\n  A tape would gain too little", left)
    assert "The region ends at fft" in left


def test_a_kernel_under_its_custom_rule_is_no_obstacle():
    def model(w, x, senders, receivers):
        rows = jnp.where(senders[:, None] > 0, jnp.tanh(x[senders] - x[receivers]), 0)
        return rows, jax.ops.segment_max(x[senders - 1], receivers - 1, len(x))

    report = explain(accelerate(model), *shapes())
    assert any(x.work.startswith("max(") for x in report)
    assert "no rule for it" not in str(report)


def test_the_summary_of_a_deep_model_fits_a_screen():
    loss, arrays = published.simulator(500, 2**14, steps=4)
    report = explain(accelerate(jax.grad(loss)), *arrays)
    lines = str(report).splitlines()
    assert len(lines) <= 40 < 2 * len(report)
    assert max(map(len, lines)) <= 120
    assert re.fullmatch(r"Estimated time: 9\d% on native tapes, .*", lines[1])
    rows = [line.split() for line in lines[4:] if re.match(r" *\d+% +\d", line)]
    shares = [int(row[0][:-1]) for row in rows]
    assert shares == sorted(shares, reverse=True)
    assert max(int(row[1]) for row in rows) > 1, "Equal layers share a row."
    assert any(row[4].startswith("jraph/") for row in rows)


@pytest.mark.parametrize("name", ["plain", "scan"])
def test_its_memory_is_about_that_of_the_compiled_program(name):
    plain, ours, _ = steps(MODELS[name])
    before, after = explain(ours, *shapes()).memory
    assert 0.4 < before / temporary_bytes(plain, *shapes()) < 2.5
    assert after < before / 20


@pytest.mark.parametrize("name", ["scan", "shard_map"])
def test_it_says_when_the_gradient_was_taken_too_soon(name):
    _, inside, outside = (str(explain(step, *shapes())) for step in steps(MODELS[name]))
    assert f"JAX differentiated this {name} before" in outside
    assert "JAX differentiated" not in inside


def test_it_gives_no_advice_that_does_not_apply():
    def loss(logits, labels):
        chosen = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return chosen.at[labels].set(0).sum()

    report = explain(accelerate(jax.grad(loss)), *arguments(9999, 40))
    assert "passed over" in told(report)
    assert not re.search("segment_prod|Move|so small", told(report) + str(report))
