"""Several devices give the values and gradients of one, and the rows stay where they are."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import checkify
from jax.sharding import AxisType

import jsegment
from tests.support import (
    KERNELS,
    KINDS,
    assert_close,
    lowered,
    member,
    normal,
    random_ids,
    unsorted,
)

DEVICES, ROWS, SEGMENTS, WIDTH, TABLE = 4, 800, 7, 4, 5
RESULT = SEGMENTS * WIDTH
# The last segment is empty, the one before it is on one device, and extremes tie across devices.
IDS = random_ids(ROWS, SEGMENTS - 2, padding=0.1)
IDS[-3:] = SEGMENTS - 2
INDICES = random_ids(ROWS, TABLE, seed=1, padding=0.1)
DATA = np.random.default_rng(0).choice(np.float32([-1, 1, 0.5, 2]), (ROWS, WIDTH))
DATA[IDS < 0] = np.nan
ROW_SHAPED = ["normalize", "softmax", "log_softmax", "cumsum"]

FUNCTIONS = {
    **{kind: unsorted(kind) for kind in KINDS},
    "sum with a fill": functools.partial(unsorted("sum"), fill_value=3),
    "max split": functools.partial(unsorted("max"), ties="split"),
    "min first": functools.partial(unsorted("min"), ties="first"),
    "std": functools.partial(jsegment.segment_std, ddof=1),
    **{name: member(name) for name in ("var", "logsumexp", *ROW_SHAPED)},
}
SPANNING = [name for name in FUNCTIONS if name != "cumsum"]


def mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((DEVICES,), ("x",), (axis_type,), devices=jax.devices("cpu"))


def put(array, spec, axis_type=AxisType.Auto):
    return jax.device_put(array, jax.NamedSharding(mesh(axis_type), spec))


def with_gradient(function):
    def both(x, *rest):
        value, backward = jax.vjp(lambda x: function(x, *rest), x)
        return value, backward(jnp.cos(jnp.nan_to_num(value, neginf=0).clip(-2, 2)))[0]

    return jax.jit(both)


def plain(name):
    return lambda x, ids, **options: FUNCTIONS[name](x, ids, SEGMENTS, **options)


@functools.cache
def on_one_device(name):
    return with_gradient(plain(name))(DATA, IDS)


def assert_all_close(got, expected):
    for ours, right in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == right.dtype
        assert_close(ours, right)


def crossing(compiled):
    """The kind and the number of bytes of each collective in a program."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, int(bits) // 8 * math.prod(int(size) for size in shape.split(",") if size))
        for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
        for bits, shape in re.findall(r"[a-z](\d+)\[([\d,]*)\]", types)
    ]


def spanning(function, in_specs, out_specs):
    named = functools.partial(function, axis_name="x")
    return jax.shard_map(named, mesh=mesh(), in_specs=in_specs, out_specs=out_specs)


@pytest.mark.parametrize("name", SPANNING)
def test_shard_map(name):
    function = spanning(plain(name), P("x"), P("x") if name in ROW_SHAPED else P())
    assert_all_close(with_gradient(function)(DATA, IDS), on_one_device(name))


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
@pytest.mark.parametrize("name", ["mean", "prod", "min first", "softmax"])
def test_pmap_and_named_vmap(transform, name):
    def function(x, ids):
        mapped = transform(functools.partial(plain(name), axis_name="x"), axis_name="x")
        result = mapped(x.reshape(DEVICES, -1, WIDTH), ids.reshape(DEVICES, -1))
        return result.reshape(x.shape) if name in ROW_SHAPED else result[1]

    both = with_gradient(function)
    run = both.__wrapped__ if transform is jax.pmap else both
    assert_all_close(run(DATA, IDS), on_one_device(name))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("op", "ties"), [("mean", "split"), ("max", "split"), ("max", "first")])
def test_gather_reduce_in_shard_map(dtype, op, ties):
    def function(operands, indices, ids, **options):
        table, weights = operands
        return jsegment.gather_reduce(
            table, indices, ids, SEGMENTS, weights=weights, op=op, ties=ties, **options
        )

    arguments = ((normal(TABLE, WIDTH, dtype=dtype), DATA[:, 0].astype(dtype)), INDICES, IDS)
    mapped = spanning(function, ((P(), P("x")), P("x"), P("x")), P())
    assert_all_close(with_gradient(mapped)(*arguments), with_gradient(function)(*arguments))


def test_half_precision_rounds_once_across_devices():
    # Each device's part, 257 or -256, needs one more bit than bfloat16 has.
    x = jnp.bfloat16(np.array([256, 1, -256, 0] * 2))
    ids = np.zeros(8, np.int32)
    assert (
        spanning(functools.partial(jsegment.segment_sum, num_segments=1), P("x"), P())(x, ids) == 2
    )
    gather = functools.partial(jsegment.gather_reduce, num_segments=1)
    weighted = spanning(
        lambda t, i, w, **o: gather(t, i, i, weights=w, **o), (P(), P("x"), P("x")), P()
    )
    assert jax.grad(lambda table: weighted(table, ids, x)[0])(jnp.ones(1, jnp.bfloat16)) == 2


def test_special_values_and_dtypes_across_devices():
    ids = np.array([0, 1, 0, -1, 0, -1, -1, 3])

    def run(function, *data):
        bound = functools.partial(function, num_segments=4)
        return jax.jit(spanning(bound, P("x"), P()))(*data, ids)

    x = np.float32([1, -np.inf, np.nan, 9, 2, 9, 9, -5])
    np.testing.assert_array_equal(run(jsegment.segment_max, x), [np.nan, -np.inf, 0, -5])
    np.testing.assert_array_equal(run(jsegment.segment_min, x), [np.nan, -np.inf, 0, -5])
    assert run(jsegment.segment_count).tolist() == [3, 1, 0, 1]
    assert run(jsegment.segment_mean, np.full(8, 100, np.int8)).tolist() == [100, 100, 0, 100]
    assert run(jsegment.segment_prod, np.full(8, 7, np.int8)).tolist() == [87, 7, 1, 7]
    assert run(jsegment.segment_min, x > 0).tolist() == [False] * 4
    assert run(jsegment.segment_max, x > 0).tolist() == [True, False, False, False]


def test_segments_prepared_inside_shard_map():
    def function(x, ids, **options):
        return plain("mean")(x, jsegment.Segments.from_ids(ids, SEGMENTS), **options)

    got = with_gradient(spanning(function, P("x"), P()))(DATA, IDS)
    assert_all_close(got, on_one_device("mean"))


def test_second_derivative_in_shard_map():
    def curvature(function):
        gradient = jax.grad(lambda x: (function(x, IDS) ** 2).sum())
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (x,))[1])(np.nan_to_num(DATA))

    got = curvature(spanning(plain("softmax"), P("x"), P("x")))
    assert_close(got, curvature(plain("softmax")))


@KERNELS
def test_the_kernels_run_inside_shard_map():
    function = with_gradient(spanning(plain("max"), P("x"), P()))
    program = lowered(function, normal(4000, WIDTH), random_ids(4000, SEGMENTS))
    assert "custom_call @jsegment_" in program
    assert "stablehlo.scatter" not in program


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sharded_rows_stay_on_their_devices(name):
    arguments = put(DATA, P("x")), put(IDS, P("x"))
    compiled = with_gradient(plain(name)).lower(*arguments).compile()
    assert_all_close(compiled(*arguments), on_one_device(name))
    # The largest is a scan over each device's totals, which XLA lays out twice to shift them.
    assert 0 < max(size for _, size in crossing(compiled)) <= 2 * DEVICES * RESULT * 4


def test_sharded_edges_of_a_gather_stay_on_their_devices():
    def function(operands, indices, ids):
        return jsegment.gather_reduce(operands[0], indices, ids, SEGMENTS, weights=operands[1])

    table, edges = normal(TABLE, WIDTH), (DATA[:, 0], INDICES, IDS)
    weights, *graph = put(edges, P("x"))
    compiled = with_gradient(function).lower((table, weights), *graph).compile()
    expected = with_gradient(function)((table, edges[0]), *edges[1:])
    assert_all_close(compiled((table, weights), *graph), expected)
    assert {kind for kind, _ in crossing(compiled)} == {"all-reduce"}
    assert max(size for _, size in crossing(compiled)) <= RESULT * 8


@KERNELS
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", [P("x"), P(None, "x"), P()], ids=["rows", "width", "nothing"])
def test_the_kernels_run_under_plain_jit(split, axis_type):
    ids, indices = (random_ids(2400, 9, seed=seed, padding=0.1) for seed in (0, 1))
    x, table = normal(2400, 8), normal(9, 8, seed=1)

    def function(operands, indices, ids):
        x, table, weights = operands
        gathered = jsegment.gather_reduce(table, indices, ids, 10, weights=weights)
        masked = jsegment.unsorted_segment_sum(x, ids, 10, fill_value=3, where=x > 2.5)
        return jsegment.unsorted_segment_mean(x, ids, 10, fill_value=3) + gathered + masked

    graph = put((x[:, 0], indices, ids), P(*split[:1]), axis_type)
    operands = put(x, split, axis_type), put(table, P(None, *split[1:]), axis_type), graph[0]
    with jax.set_mesh(mesh(axis_type)):
        compiled = with_gradient(function).lower(operands, *graph[1:]).compile()
        got = compiled(operands, *graph[1:])
    assert "jsegment_cpu" in compiled.as_text()
    assert not re.search(r" (scatter|while)\(", compiled.as_text())
    assert {kind for kind, _ in crossing(compiled)} <= {"all-reduce"}
    expected = with_gradient(function)((x, table, x[:, 0]), indices, ids)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), atol=2e-3)


@pytest.mark.parametrize("name", ["mean", "prod", "min first", "var", "softmax"])
@pytest.mark.parametrize("split", ["width", "batch", "batch with its ids"])
def test_a_sharded_width_or_batch_needs_no_communication(name, split):
    function, arguments = plain(name), (put(DATA, P(None, "x")), IDS)
    if split == "batch":
        function, arguments = jax.vmap(function, (1, None), 1), arguments
    elif split == "batch with its ids":
        function = jax.vmap(function, (1, 0), 1)
        arguments = (arguments[0], put(np.tile(IDS, (WIDTH, 1)), P("x")))
    compiled = with_gradient(function).lower(*arguments).compile()
    assert crossing(compiled) == []
    assert_all_close(compiled(*arguments), on_one_device(name))


def all_reduced(function, *arguments):
    collectives = crossing(jax.jit(function).lower(*arguments).compile())
    assert {kind for kind, _ in collectives} == {"all-reduce"}
    return sum(size for _, size in collectives)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("sum", 4 * RESULT, 0),
        *((name, 4 * RESULT + 4 * SEGMENTS, 0) for name in ("mean", "sqrt_n", "max", "min")),
        *((name, 4 * RESULT + 4 * SEGMENTS, 4 * RESULT) for name in ("max split", "min first")),
        ("prod", 4 * DEVICES * RESULT, 0),
        ("logsumexp", 8 * RESULT, 0),
        ("softmax", 8 * RESULT, 4 * RESULT),
        *((name, 12 * RESULT + 8 * SEGMENTS, 0) for name in ("var", "std")),
    ],
)
def test_the_bytes_that_cross_are_those_in_the_manual(name, forward, backward):
    function = spanning(plain(name), P("x"), P("x") if name in ROW_SHAPED else P())
    assert all_reduced(function, DATA, IDS) == forward
    assert all_reduced(with_gradient(function), DATA, IDS) == forward + backward


def test_the_bytes_that_cross_for_a_gather():
    gather = functools.partial(jsegment.gather_reduce, num_segments=SEGMENTS)
    function = spanning(gather, (P(), P("x"), P("x")), P())
    arguments = normal(TABLE, WIDTH), INDICES, IDS
    assert all_reduced(function, *arguments) == 4 * RESULT
    assert all_reduced(with_gradient(function), *arguments) == 4 * RESULT + 4 * TABLE * WIDTH


class TestExplicitSharding:
    @pytest.fixture(autouse=True)
    def _explicit_mesh(self):
        for name in ("mean", "softmax", "cumsum"):
            on_one_device(name)
        with jax.set_mesh(mesh(AxisType.Explicit)):
            yield

    @pytest.mark.parametrize(
        ("name", "spec", "options", "expected"),
        [
            ("mean", P("x"), {}, P(None, None)),
            ("mean", P(None, "x"), {}, P(None, "x")),
            ("mean", P("x"), {"out_sharding": P(None, "x")}, P(None, "x")),
            ("softmax", P("x"), {}, P("x", None)),
            ("softmax", P("x"), {"out_sharding": P()}, P(None, None)),
            ("cumsum", P("x"), {}, P("x", None)),
        ],
    )
    def test_values_and_types(self, name, spec, options, expected):
        x, ids = jax.device_put(DATA, spec), jax.device_put(IDS, P(spec[0]))
        value, gradient = with_gradient(functools.partial(plain(name), **options))(x, ids)
        assert_all_close((value, gradient), on_one_device(name))
        assert jax.typeof(value).sharding.spec == expected
        assert jax.typeof(gradient).sharding == jax.typeof(x).sharding

    def test_prepared_segments_gathers_and_bags(self):
        segments = jsegment.Segments.from_ids(jax.device_put(IDS, P("x")), SEGMENTS)
        counts = jsegment.segment_count(segments)
        assert counts.tolist() == np.bincount(IDS[IDS >= 0], minlength=SEGMENTS).tolist()
        assert jax.typeof(jsegment.segment_gather(counts, segments)).sharding.spec == P("x")
        assert jsegment.Segments.from_lengths(counts).counts.tolist() == counts.tolist()
        bags = jax.device_put(np.arange(8).reshape(4, 2) % 3, P("x"))
        sums = jsegment.gather_reduce(np.float32([1, 2, 4]), bags)
        assert sums.tolist() == [3, 5, 6, 3]
        assert jax.typeof(sums).sharding.spec == P("x")

    def test_vmap_over_a_sharded_batch(self):
        result = jax.vmap(plain("mean"), (0, None))(jax.device_put(DATA.T, P("x")), IDS)
        assert_close(result, np.asarray(on_one_device("mean")[0]).T)
        assert jax.typeof(result).sharding.spec == P("x", None)

    def test_shard_map(self):
        named = functools.partial(plain("mean"), axis_name="x")
        function = jax.shard_map(named, in_specs=P("x"), out_specs=P())
        got = with_gradient(function)(*jax.device_put((DATA, IDS), P("x")))
        assert_all_close(got, on_one_device("mean"))

    @pytest.mark.parametrize(
        ("function", "message"),
        [
            (lambda ids, **o: jsegment.segment_count(ids, 3, **o), r"segment_ids\[1\] is 3"),
            (lambda ids, **o: jsegment.segment_sum(ids, ids, 4, **o), r"\[2\] is 1, after 3"),
            (lambda x, **o: jsegment.Segments.from_lengths(x, 5, **o), "covers 6 rows"),
            (lambda x, **o: jsegment.Segments.from_offsets(x, 5, **o), r"offsets\[2\] is 1"),
        ],
    )
    def test_checkify(self, function, message):
        checked = jax.jit(checkify.checkify(functools.partial(function, validate="checkify")))
        error, _ = checked(jax.device_put(np.int32([0, 3, 1, 2]), P("x")))
        assert re.search(message, error.get())


@pytest.mark.parametrize("name", ["mean", "min first"])
def test_manual_rows_beside_an_explicit_width(name):
    expected = on_one_device(name)
    named = functools.partial(plain(name), axis_name="x")
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))):
        function = jax.shard_map(named, in_specs=P("x"), out_specs=P(), axis_names={"x"})
        got = with_gradient(function)(*jax.device_put((DATA, IDS), (P("x", "y"), P("x"))))
    assert_all_close(got, expected)


def test_explicit_sharding_outside_a_mesh_context():
    x, ids = (put(array, P("x"), AxisType.Explicit) for array in (DATA, IDS))
    assert_all_close(with_gradient(plain("max"))(x, ids), on_one_device("max"))
    result = plain("max")(x, ids, out_sharding=jax.NamedSharding(x.sharding.mesh, P(None, "x")))
    assert result.sharding.spec == P(None, "x")


def test_refusals():
    with pytest.raises(ValueError, match="no mesh with explicit axes"):
        plain("sum")(DATA, IDS, out_sharding=P("x"))
    with pytest.raises(TypeError, match="out_sharding must be a PartitionSpec"):
        plain("sum")(DATA, IDS, out_sharding="x")
    with pytest.raises(NameError, match="unbound axis name: y"):
        plain("sum")(DATA, IDS, axis_name="y")
