"""The CUDA kernels against the oracle, at sizes that reach each of their paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from tests import oracle
from tests.strategies import Problem
from tests.support import assert_close, member, normal, pull_back, random_ids, unsorted

pytestmark = [pytest.mark.usefixtures("device", "x64"), pytest.mark.once]
NATIVE = {"implementation": "native", "validate": False}
F32, F64, BF16, F16 = np.float32, np.float64, jnp.bfloat16, np.float16


def cases(*rows):
    """Each row ends with the fields of a Problem, less its seed."""
    return [
        pytest.param(
            *row[:-5],
            Problem(*row[-5:], seed),
            id="-".join(getattr(part, "__name__", str(part)) for part in row).replace(" ", ""),
        )
        for seed, row in enumerate(rows)
    ]


def spoiled(data, ids, segments):
    if data.dtype != np.int32:
        data[(ids < 0) | (ids >= segments)] = np.nan
    return data


@pytest.mark.parametrize(
    ("kind", "dtype", "problem"),
    cases(
        ("sum", F32, 100, (), 7, "shuffled", "hostile"),
        ("mean", F16, 60, (3, 4), 100, "sorted", "some"),
        ("min", F64, 9, (515,), 3, "shuffled", "tail"),
        ("sum", F32, 5001, (), 100, "sorted", "hostile"),
        ("sum", F32, 5000, (), 5000, "distinct", "none"),
        ("sqrt_n", F32, 9000, (), 3000, "sorted", "most"),
        ("max", BF16, 9000, (), 2, "sorted", "tail"),
        ("mean", F32, 3000, (3,), 100, "sorted", "some"),
        ("sum", F32, 2100, (8,), 100, "sorted", "hostile"),
        ("sum", BF16, 1500, (64,), 100, "sorted", "hostile"),
        ("min", F16, 700, (100,), 300, "sorted", "tail"),
        ("max", F64, 300, (130,), 7, "sorted", "some"),
        ("mean", F32, 5000, (33,), 3, "sorted", "some"),
        ("prod", F32, 3000, (2,), 100, "sorted", "hostile"),
        ("sum", np.int32, 3000, (4,), 100, "sorted", "some"),
        ("sum", F32, 5000, (), 100, "shuffled", "hostile"),
        ("sum", F32, 9000, (), 100, "one swap", "none"),
        ("mean", F32, 4096, (), 3000, "two halves", "none"),
        ("sum", F32, 500, (64,), 17_000, "shuffled", "hostile"),
        ("mean", BF16, 500, (72,), 15_000, "shuffled", "some"),
        ("sqrt_n", F64, 1200, (6,), 500, "shuffled", "hostile"),
        ("max", F32, 2100, (8,), 1000, "shuffled", "hostile"),
        ("min", BF16, 2100, (16,), 1000, "shuffled", "most"),
        ("min", F64, 3000, (), 1000, "two halves", "some"),
        ("prod", F16, 3000, (5,), 1000, "shuffled", "hostile"),
        ("prod", np.int32, 3000, (), 1000, "shuffled", "some"),
        ("max", np.int32, 3000, (2,), 3000, "shuffled", "hostile"),
        ("min", np.int32, 3000, (), 3000, "shuffled", "none"),
    ),
)
def test_reductions(kind, dtype, problem):
    ids, size = problem.ids(), problem.segments
    data = problem.values(dtype, specials=True)
    if kind == "prod" and dtype != np.int32:
        data = np.where(data > 2, 2, np.sign(data)).astype(dtype)
    data = spoiled(data, ids, size)
    fill = 7 if kind in ("max", "min") or problem.seed % 2 else None
    got = unsorted(kind)(data, ids, size, fill_value=fill, **NATIVE)
    expected = oracle.reduce(kind, data, ids, size, fill)
    assert_close(got, expected, scale=oracle.magnitude(kind, data, ids, size))


@pytest.mark.parametrize(
    ("kind", "ties", "dtype", "problem"),
    cases(
        ("mean", None, BF16, 3003, (), 100, "sorted", "hostile"),
        ("prod", None, F32, 300, (3,), 100, "shuffled", "some"),
        ("max", "all", F32, 1025, (64,), 100, "sorted", "hostile"),
        ("min", "split", F64, 2500, (), 100, "shuffled", "some"),
        ("max", "first", F16, 1100, (8,), 100, "sorted", "some"),
    ),
)
def test_gradients(kind, ties, dtype, problem):
    ids, size, options = problem.ids(), problem.segments, {"ties": ties} if ties else {}
    data = spoiled(problem.values(dtype, coarse=True, specials=bool(ties)), ids, size)
    cotangent = problem.values(dtype, size, salt=1)

    def function(x):
        return unsorted(kind)(x, ids, size, **NATIVE, **options)

    got = jax.jit(functools.partial(pull_back, function))(data, cotangent)
    expected = oracle.gradient(kind, data, ids, cotangent, **options)
    assert_close(got, expected, scale=np.abs(expected))


@pytest.mark.parametrize(("tie_atol", "expected"), [(None, [1, 1, 1]), (1e-5, [1, 3, 2])])
def test_only_the_default_tolerance_shrinks(tie_atol, expected):
    results = F32([-100, 1e-8, 0.5])
    data = results - F32([[0, 0, 0], [3e-5, 1e-8, 7e-6], [1, 2e-13, 1], [7.7e-6, 0, 3e-6]])

    def function(x):
        return unsorted("max")(x, [0] * 4, 1, tie_atol=tie_atol, **NATIVE)

    got = jax.jit(functools.partial(pull_back, function))(data, np.ones((1, 3), F32))
    assert got[:3].sum(0).tolist() == expected
    assert got[3].all()


@pytest.mark.parametrize(
    ("op", "head_rank", "prepared", "dtype", "problem"),
    cases(
        ("sum", 0, False, F32, 1025, (64,), 100, "sorted", "hostile"),
        ("mean", 1, True, BF16, 1025, (4, 16), 100, "shuffled", "some"),
        ("sum", 0, True, F32, 2500, (), 100, "shuffled", "hostile"),
        ("max", 1, False, F32, 1200, (3, 6), 100, "shuffled", "some"),
        ("min", 1, True, F64, 1200, (4,), 100, "skewed", "none"),
        ("sqrt_n", 0, False, F32, 130, (300,), 7, "sorted", "tail"),
    ),
)
def test_gather_reduce(op, head_rank, prepared, dtype, problem):
    ids, size = problem.ids(), problem.segments
    indices = np.random.default_rng(0).permutation(problem.ids(50, salt=1))
    table = problem.values(dtype, 50, coarse=True)
    weights = problem.values(dtype, salt=2, coarse=True, features=problem.features[:head_rank])
    weights = spoiled(weights, ids, size)
    cotangent = problem.values(dtype, size, salt=1, coarse=True)
    graph = [indices, ids]
    if prepared:
        prepare = functools.partial(jsegment.Segments.from_ids, validate=False)
        graph = [prepare(indices, 50), prepare(ids, size)]

    @jax.jit
    def everything(table, weights, graph):
        def function(table, weights):
            return jsegment.gather_reduce(table, *graph, size, op=op, weights=weights, **NATIVE)

        value, backward = jax.vjp(function, table, weights)
        return value, *backward(cotangent)

    expected = oracle.gather_reduce(op, table, indices, ids, size, weights, cotangent)
    for got, right in zip(everything(table, weights, graph), expected, strict=True):
        assert_close(got, right)


@pytest.mark.parametrize(
    ("name", "dtype", "problem"),
    cases(
        ("softmax", F32, 3001, (), 100, "sorted", "hostile"),
        ("log_softmax", BF16, 1100, (12,), 100, "shuffled", "some"),
        ("normalize", F64, 1100, (4,), 100, "sorted", "some"),
        ("argmax", F32, 3000, (), 1000, "sorted", "hostile"),
        ("argmin", np.int32, 1100, (5,), 1000, "shuffled", "some"),
    ),
)
def test_family(name, dtype, problem):
    ids, size = problem.ids(), problem.segments
    data = spoiled(problem.values(dtype, specials=True, coarse="arg" in name), ids, size)
    got = member(name)(data, ids, size, **NATIVE)
    expected = oracle.family(name, data, ids, size)
    assert_close(got, expected, scale=np.abs(expected) + (name != "softmax"))


@pytest.mark.parametrize("function", [unsorted("max"), member("softmax")], ids=["max", "softmax"])
def test_a_mask(function):
    x, ids, kept = normal(2, 300, 3), random_ids(300, 90, padding=0.1), normal(300, 3, seed=1) > 0

    def run(**options):
        masked = jax.vmap(lambda x: function(x, ids, 90, where=kept, fill_value=7, **options))
        value, backward = jax.vjp(masked, np.where(kept, x, np.nan))
        return value, *backward(value)

    jax.tree.map(
        assert_close,
        *(jax.jit(functools.partial(run, **way))() for way in (NATIVE, {"implementation": "xla"})),
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.int64])
def test_ids_of_any_dtype(dtype):
    limits = np.iinfo(dtype)
    ids = random_ids(2500, 120, ordered=True).astype(dtype)
    ids[5::7], ids[3::11] = limits.max, limits.min or limits.max - 1
    if dtype == np.int64:
        ids[::13] += 2**32
    data = normal(2500)
    got = jax.jit(lambda ids: jsegment.segment_sum(data, ids, 120, **NATIVE))(jnp.asarray(ids))
    assert_close(got, oracle.reduce("sum", data, ids, 120))


def test_long_sums_are_accurate():
    tenths = jsegment.segment_sum(np.full(100_000, 0.1, F32), np.zeros(100_000, int), 1, **NATIVE)
    assert tenths[0] == 10000
    ones = jsegment.segment_sum(np.ones((1000, 64), BF16), np.zeros(1000, int), 1, **NATIVE)
    np.testing.assert_array_equal(ones.astype(F32), 1000)


@pytest.mark.parametrize("segments", [2, 2**20 + 1])
def test_unsorted_scalars_are_accurate_among_any_number_of_segments(segments):
    ids = np.arange(40_000) % 2
    sums = jsegment.unsorted_segment_sum(np.full(40_000, 0.1, F32), ids, segments, **NATIVE)
    np.testing.assert_array_equal(sums[:2], 2000)


def test_a_small_call_totals_scalars_in_float64():
    # Neighbours are first added in float32, so these rows of segment 0 are eight apart.
    data, ids = np.ones(2000, F32), np.where(np.arange(2000) % 8, 1, 0)
    data[0], data[8] = 2**30, -(2**30)
    got = jsegment.unsorted_segment_sum(data, ids, 2, **NATIVE)
    np.testing.assert_array_equal(got, oracle.reduce("sum", data, ids, 2).astype(F32))


@pytest.mark.parametrize("segments", [2, 2**19 + 1])
def test_unsorted_rows_are_totalled_in_float32_among_any_number_of_segments(segments):
    # Equal terms give one float32 total in any order, and no two of a segment are neighbours.
    data, ids = np.full((8000, 2), 0.1, F32), np.arange(8000) % 2
    sums = jsegment.unsorted_segment_sum(data, ids, segments, **NATIVE)
    np.testing.assert_array_equal(sums[:2], np.cumsum(data[:4000, 0], dtype=F32)[-1])


@pytest.mark.parametrize("shape", [(50, 2), (2049,), (600, 16)])
def test_nested_vmap_with_one_example_out_of_order(shape):
    data = normal(2, *shape)
    ids = np.stack([random_ids(shape[0], 9, seed=i, ordered=i != 1, padding=0.1) for i in range(3)])
    fills, cotangent = F32([5, 6, 7]), normal(10, *shape[1:])

    def both(x, ids, fill):
        mean = functools.partial(unsorted("mean"), fill_value=fill, **NATIVE)
        value, backward = jax.vjp(lambda x: mean(x, ids, 10), x)
        return value, *backward(cotangent)

    batched = jax.vmap(jax.vmap(both, (None, 0, 0)), (0, None, None))
    values, gradients = jax.jit(batched)(data, ids, fills)
    for i, j in np.ndindex(2, 3):
        assert_close(values[i, j], oracle.reduce("mean", data[i], ids[j], 10, fills[j]))
        assert_close(gradients[i, j], oracle.gradient("mean", data[i], ids[j], cotangent))


def test_scan():
    data = normal(3, 2500)
    ids = np.stack([random_ids(2500, 40, seed=i, ordered=i != 1) for i in range(3)])
    got = jax.lax.map(lambda step: jsegment.segment_sum(*step, 40, **NATIVE), (data, ids))
    assert_close(got, [oracle.reduce("sum", *step, 40) for step in zip(data, ids, strict=True)])


@pytest.mark.parametrize("prepared", [False, True])
def test_the_bits_repeat(device, prepared):
    # The emulator runs the warps of each launch in a new order.
    rows = 6000 if device.platform == "cpu" else 1_000_000
    data, ids = normal(rows, 4), random_ids(rows, 5, ordered=not prepared, padding=0.1)
    ids = jsegment.Segments.from_ids(ids, 5) if prepared else ids
    # Float64 totals, since rounding to float32 would hide the order of the last additions.
    runs = [jsegment.segment_sum(np.exp(data, dtype=F64), ids, 5, **NATIVE) for _ in range(4)]
    assert len({np.asarray(run).tobytes() for run in runs}) == 1


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("kind", "dtype"), [("sum", np.int64), ("prod", np.uint8)])
def test_the_bits_of_unsorted_ids_repeat_when_xla_is_asked_for_that(kind, dtype):
    data = np.exp(normal(2, 3000, 2) / 100, dtype=F64)
    ids = np.stack([random_ids(3000, 7, seed=i, padding=0.1) for i in range(2)]).astype(dtype)
    function = jax.jit(jax.vmap(lambda x, ids: unsorted(kind)(x, ids, 5, **NATIVE)))
    runs = [np.asarray(function(data, ids)) for _ in range(3)]
    assert len({run.tobytes() for run in runs}) == 1
    assert_close(runs[0], [oracle.reduce(kind, *each, 5) for each in zip(data, ids, strict=True)])


@pytest.mark.usefixtures("deterministic")
def test_the_bits_of_a_tables_gradient_repeat_when_xla_is_asked_for_that(device):
    table, cotangent = (np.exp(normal(rows, 4), dtype=F64) for rows in (5, 9))
    indices, ids = random_ids(3000, 5, seed=1, padding=0.1), random_ids(3000, 9, padding=0.1)
    weights = np.exp(normal(3000), dtype=F64)

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh([device], ("x",)), in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    def both(table, indices, ids, weights, cotangent):
        value, backward = jax.vjp(
            lambda x: jsegment.gather_reduce(x, indices, ids, 9, weights=weights, **NATIVE), table
        )
        return value, *backward(cotangent)

    runs = [both(table, indices, ids, weights, cotangent) for _ in range(3)]
    assert len({np.concatenate(run).tobytes() for run in runs}) == 1
    expected = oracle.gather_reduce("sum", table, indices, ids, 9, weights, cotangent)
    for got, right in zip(runs[0], expected[:2], strict=True):
        assert_close(got, right)
