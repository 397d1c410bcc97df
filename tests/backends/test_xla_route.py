"""What a GPU or a TPU runs. `make gpu-programs` weighs it; these read it, and run it on the CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.primitive.test_devices import crossing, put
from tests.support import assert_close, normal, random_ids, unsorted

HINT = "indices_are_sorted = true"
SORTED = np.arange(600) // 6


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("segments", [2, 200])
def test_float32_stays_float32(platform, segments):
    def loss(x, ids):
        attention = jsegment.segment_softmax(x[:, 0], ids, segments)
        inbox = jsegment.gather_reduce(x, ids, ids, segments, weights=attention)
        return jnp.sum(inbox * jsegment.segment_max(x, ids, segments))

    assert "f64" not in lowered_for(platform, jax.value_and_grad(loss), normal(600, 8), SORTED)


@pytest.mark.parametrize(
    ("ids", "options", "hinted"),
    [
        (SORTED, {}, True),
        (np.where(SORTED < 90, SORTED, -1), {}, True),
        (np.where(SORTED == 50, -1, SORTED), {}, False),
        (np.where(SORTED < 5, -1, SORTED), {}, False),
        (np.where(SORTED == 90, 3, SORTED), {}, False),
        (SORTED, {"validate": False}, False),
    ],
)
def test_only_ids_that_were_seen_in_order_get_the_hint(ids, options, hinted):
    total = functools.partial(unsorted("sum"), segment_ids=ids, num_segments=100, **options)
    for platform in ("cuda", "tpu"):
        assert (HINT in lowered_for(platform, total, normal(600, 16))) == hinted


def test_traced_ids_and_a_gpus_narrow_rows_get_no_hint():
    total = functools.partial(jsegment.segment_sum, num_segments=100)
    assert HINT not in lowered_for("tpu", total, normal(600, 16), SORTED)
    assert HINT not in lowered_for("cuda", lambda x: total(x, SORTED), normal(600, 15))
    assert HINT in lowered_for("tpu", lambda x: total(x, SORTED), normal(600, 15))


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min"])
def test_bags_get_the_hint_whatever_their_padding(op):
    table, bags = normal(9, 16), random_ids(60, 9, padding=0.6).reshape(20, 3)
    table[0] = np.nan
    bags[bags == 0] = -1
    gather = functools.partial(jsegment.gather_reduce, op=op, fill_value=7, implementation="xla")
    assert HINT in lowered_for("cuda", gather, table, bags)
    ids = np.where(bags < 0, -1, np.arange(20)[:, None]).ravel()
    assert_close(gather(table, bags), oracle.reduce(op, table[bags.ravel()], ids, 20, 7))


@pytest.mark.parametrize("order", ["sorted", "periodic", "shuffled"])
@pytest.mark.parametrize("length", [255, 256, 700, 100_000])
def test_long_segments_are_summed_accurately(order, length):
    ids = np.arange(4 * length) % 4
    ids = {"sorted": np.sort(ids), "periodic": ids, "shuffled": random_ids(4 * length, 4)}[order]
    tenths = np.full(4 * length, 0.1, np.float32)
    got = unsorted("sum")(tenths, ids, 4, implementation="xla")
    np.testing.assert_allclose(got, np.bincount(ids) * np.float64(tenths[0]), rtol=3e-6)


@pytest.mark.parametrize(("rows", "slots"), [(1023, 4), (1024, 16), (2048, 32)])
def test_the_shapes_decide_the_number_of_partial_sums(rows, slots):
    total = functools.partial(unsorted("sum"), num_segments=4)
    program = lowered_for("cuda", total, normal(rows, 3), random_ids(rows, 4))
    assert re.findall(r"\}\) : \(tensor<(\d+)x3xf32>", program) == [str(slots)]


def test_partial_sums_do_not_cross_between_devices():
    data, ids = normal(8000, 3), random_ids(8000, 5, padding=0.1)
    total = jax.jit(functools.partial(unsorted("sum"), num_segments=5, implementation="xla"))
    arguments = put((data, ids), jax.P("x"))
    compiled = total.lower(*arguments).compile()
    assert crossing(compiled) == [("all-reduce", 4 * 5 * 3)]
    assert_close(compiled(*arguments), oracle.reduce("sum", data, ids, 5))


@pytest.mark.parametrize(("kind", "identity"), [("max", -np.inf), ("min", np.inf)])
@pytest.mark.parametrize(("width", "fill", "scatters"), [(1, 7, 1), (9, 7, 2), (9, None, 1)])
def test_each_way_to_fill_an_extreme(kind, identity, width, fill, scatters):
    fill = identity if fill is None else fill
    ids = np.array([0, 1, 1, 1, 3, 3, -1])
    data = np.float32([identity, 1, np.nan, 2, -5, 9, np.nan])[:, None].repeat(width, 1)
    function = functools.partial(
        unsorted(kind), num_segments=5, fill_value=fill, implementation="xla"
    )
    assert lowered_for("cuda", function, data, ids).count('"stablehlo.scatter"') == scatters
    assert_close(function(data, ids), oracle.reduce(kind, data, ids, 5, fill))
