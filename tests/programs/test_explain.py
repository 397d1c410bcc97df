"""`explain` names each op, and its account agrees with the program that is lowered."""

import jax
import numpy as np
import pytest

import jsegment
from jsegment._backends.choice import Platform, Route, choose
from jsegment._backends.spec import Operands, Slot, Spec
from tests.support import KERNELS, lowered

pytestmark = [KERNELS, pytest.mark.usefixtures("on_cpu")]


def arguments(rows, *features, dtype=np.float32):
    return jax.ShapeDtypeStruct((rows, *features), dtype), jax.ShapeDtypeStruct((rows,), np.int32)


@pytest.mark.parametrize(
    ("shapes", "options", "native", "reason"),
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
def test_the_report_is_what_gets_lowered(shapes, options, native, reason):
    (step,) = jsegment.explain(jsegment.segment_sum, *shapes, 7, **options)
    assert (step.function, step.runs_on.startswith("native")) == ("segment_sum", native)
    assert reason in step.reason
    program = lowered(lambda x, ids: jsegment.segment_sum(x, ids, 7, **options), *shapes)
    assert ("@jsegment_" in program) == native


def test_it_looks_into_transformations_and_control_flow():
    def loss(x, ids):
        return jax.lax.map(jax.checkpoint(lambda x: jsegment.segment_max(x, ids, 7)), x.T).sum()

    report = jsegment.explain(jax.jit(jax.grad(loss)), *arguments(500, 2))
    assert len(str(report).splitlines()) == len(report) >= 2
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
    assert "runs on native" in str(jsegment.explain(spanning, x, ids))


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
