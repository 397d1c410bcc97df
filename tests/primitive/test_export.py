"""Programs that outlive their process: `jax.export` and the persistent compilation cache."""

import json
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental.serialize_executable import serialize

import jsegment
from jsegment import Segments
from jsegment._backends import cpu
from tests.support import (
    FAMILY,
    KERNELS,
    NAMES,
    assert_close,
    coupled,
    lowered,
    normal,
    random_ids,
    run_python,
)

PLATFORMS = ["cpu", "cuda", "tpu"]
# Enough rows that `jit` takes the kernels, which it does not for tiny calls.
ROWS, SEGMENTS = 200, 9
REDUCERS = [*NAMES, *(f"segment_{name}" for name in FAMILY)]


def inputs(rows):
    """Values near 1, which keep products in range, with padding and an empty last segment."""
    return 1 + normal(rows, 2) / 8, random_ids(rows, SEGMENTS - 1, ordered=True, padding=0.1)


def everything(x, ids):
    """Every public function. Each takes its own copy of the data, and so has its own gradient."""
    rows, counts = ids.shape[0], jsegment.segment_count(ids, SEGMENTS)
    results = {name: getattr(jsegment, name)(x[name], ids, SEGMENTS) for name in REDUCERS}
    prepared = Segments.from_ids(ids[::-1], SEGMENTS)
    return results | {
        "segment_count": counts,
        "segment_gather": jsegment.segment_gather(x["segment_gather"], ids),
        "segment_quantile": jsegment.segment_quantile(x["segment_quantile"], ids, SEGMENTS, q=0.3),
        "gather_reduce": jsegment.gather_reduce(x["table"], ids, prepared, weights=x["weights"]),
        "bags": jsegment.gather_reduce(x["bags"], jnp.stack([ids, ids[::-1]], 1), op="max"),
        "gather_dot": jsegment.gather_dot(x["dot"], ids, x["dot"], ids[::-1]),
        "segment_attention": jsegment.segment_attention(*[x["attention"]] * 3, ids, ids[::-1]),
        "segment_matmul": jsegment.segment_matmul(x["matmul"], normal(SEGMENTS, 2, 3), ids),
        "edge_map": jsegment.edge_map(
            lambda s, t, e: s * e, ids, ids, sources=x["map"], edges=x["map"]
        ),
        "edge_reduce": jsegment.edge_reduce(
            lambda s, t, e: s, ids, ids, SEGMENTS, sources=x["reduce"], block_size=64
        ),
        "segment_top_k": jsegment.segment_top_k(x["top"], ids, SEGMENTS, k=2, fill_value=0)[0],
        "segment_to_dense": jsegment.segment_to_dense(x["to"], ids, SEGMENTS, max_length=5)[0],
        "segment_from_dense": jsegment.segment_from_dense(x["from"], ids),
        "where": jsegment.segment_var(x["where"], ids, SEGMENTS, where=x["where"] > 1),
        "ops": jsegment.ops.segment_max(x["ops"], ids, SEGMENTS - 1),
        "accelerate": jsegment.accelerate(lambda x: x.at[ids].add(x))(x["accelerate"]),
        "Segments": [
            prepared.order,
            Segments.from_lengths(counts, rows).ids,
            Segments.from_offsets(prepared.offsets, rows).ids,
        ],
    }


def copies(x):
    others = "segment_gather segment_quantile table weights bags dot attention matmul map reduce"
    others += " top to from where ops accelerate"
    return dict.fromkeys([*REDUCERS, *others.split()], x)


def exported(function, rows, wrap=lambda x: x, platforms=PLATFORMS):
    x, ids = jax.ShapeDtypeStruct((rows, 2), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    return export.export(jax.jit(function), platforms=platforms)(wrap(x), ids)


def total(x, ids, **options):
    return jsegment.segment_sum(x, ids, SEGMENTS, **options)


def custom_calls(text):
    return set(re.findall(r"custom_call @([\w.]+)", text))


def test_every_function_exports_with_no_custom_call():
    module = exported(everything, ROWS, copies)
    names = jax.tree.unflatten(module.out_tree, module.out_avals).keys()
    assert {*jsegment.__all__} - {"explain", "load_kernels"} <= names
    assert module.platforms == tuple(PLATFORMS)
    assert not custom_calls(module.mlir_module())


RELOAD = """
import pathlib, pickle, sys
import jax

folder = pathlib.Path(sys.argv[1])
module = jax.export.deserialize(bytearray((folder / "module").read_bytes()))
x, ids, cotangents = pickle.loads((folder / "inputs").read_bytes())

@jax.jit
def run(x, ids, cotangents):
    results, pull_back = jax.vjp(lambda x: module.call(x, ids), x)
    return results, pull_back(cotangents)

(folder / "outputs").write_bytes(pickle.dumps(jax.device_get(run(x, ids, cotangents))))
assert "jsegment" not in sys.modules
"""


def test_a_module_with_symbolic_rows_runs_with_its_gradient_without_jsegment(tmp_path):
    x, ids = inputs(ROWS)
    x = copies(x)

    def cotangent(result):
        if result.dtype.kind == "f":
            return normal(*result.shape, seed=1)
        return np.zeros(result.shape, jax.dtypes.float0)

    cotangents = jax.tree.map(cotangent, jax.eval_shape(everything, x, ids))
    module = exported(everything, *export.symbolic_shape("rows"), copies)
    (tmp_path / "module").write_bytes(module.serialize(vjp_order=1))
    (tmp_path / "inputs").write_bytes(pickle.dumps((x, ids, cotangents)))
    # Optimising thirty functions and their gradients takes far longer than running them.
    run_python("-W", "error", "-c", RELOAD, tmp_path, JAX_DISABLE_MOST_OPTIMIZATIONS="1")

    @jax.jit
    def direct(x, ids):
        results, pull_back = jax.vjp(lambda x: everything(x, ids), x)
        return results, pull_back(cotangents)

    jax.tree.map(assert_close, pickle.loads((tmp_path / "outputs").read_bytes()), direct(x, ids))


def test_one_module_serves_any_number_of_rows_and_segments():
    def centred(x, ids, like):
        segments = Segments.from_ids(ids, like.shape[0])
        return x - jsegment.segment_gather(jsegment.segment_mean(x, segments), segments)

    shapes = export.symbolic_args_specs((*inputs(1), np.zeros(1, bool)), ("n, _", "n", "k"))
    module = export.export(jax.jit(centred), platforms=PLATFORMS)(*shapes)
    for rows, segments in [(1, 1), (30, 50)]:
        x, ids = normal(rows, 2), random_ids(rows, segments)
        expected = [row - x[ids == own].mean(0) for row, own in zip(x, ids, strict=True)]
        assert_close(module.call(x, ids, np.zeros(segments, bool)), np.array(expected), scale=1)


def test_the_number_of_offsets_may_be_symbolic():
    def pooled(x, offsets):
        return jsegment.segment_sum(x, Segments.from_offsets(offsets, x.shape[0]))

    x, offsets = np.float32([1, 2, 4, 8]), np.int32([0, 2, 2, 3])
    shapes = export.symbolic_args_specs((x, offsets), ("n", "k + 1"))
    module = export.export(jax.jit(pooled))(*shapes)
    result, pull_back = jax.vjp(lambda x: module.call(x, offsets), x)
    assert result.tolist() == [3, 0, 4]
    assert pull_back(np.float32([5, 6, 7]))[0].tolist() == [5, 5, 7, 0]


def test_a_module_holds_the_segments_that_its_function_closes_over():
    segments, x = Segments.from_ids([2, 0, -1, 2]), np.float32([1, 2, 4, 8])
    module = export.export(jax.jit(lambda x: jsegment.segment_sum(x, segments)))(x)
    assert export.deserialize(module.serialize()).call(x).tolist() == [2, 0, 9]


@KERNELS
def test_exporting_a_function_and_running_it_do_not_share_a_lowering():
    function, arguments = jax.jit(total), inputs(3 * ROWS)
    for _ in range(2):
        with jax.default_device(jax.devices("cpu")[0]):
            assert "jsegment_cpu" in lowered(function, *arguments)
            module = export.export(function, platforms=["cpu"])(*arguments)
        assert not custom_calls(module.mlir_module())


@KERNELS
def test_a_kernel_that_is_asked_for_by_name_is_refused():
    with pytest.raises(ValueError, match="jsegment_cpu"):
        exported(lambda x, ids: total(x, ids, implementation="native"), ROWS, platforms=["cpu"])


CACHED = """
import json
import jax, jsegment, numpy

def loss(x, ids):
    weights = jsegment.segment_softmax(x[:, 0], ids, 9)
    return (jsegment.gather_reduce(x, ids, ids, 9, weights=weights) ** 2).sum()

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
rng = numpy.random.default_rng(0)
arguments = rng.random((200, 2), "float32"), rng.integers(9, size=200)
program = jax.jit(jax.grad(loss)).lower(*arguments).compile()
assert "jsegment_cpu" in program.as_text()
counts = [events.count("cache_hits"), events.count("cache_misses")]
print(json.dumps([counts, program(*arguments).tolist()]))
"""


@KERNELS
def test_a_second_process_finds_the_kernels_program_in_the_persistent_cache(tmp_path):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    printed = [run_python("-W", "error", "-c", CACHED, **settings) for _ in range(2)]
    first, second = map(json.loads, printed)
    assert (first[0], second[0]) == ([0, 1], [1, 0])
    assert first[1] == second[1]
    assert np.any(first[1])


_LOAD_AN_EXECUTABLE = """
import pickle, sys, jax, jsegment, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
jsegment.load_kernels()
jsegment.load_kernels()
with open(sys.argv[1], "rb") as file:
    saved, arrays = pickle.load(file)
step = deserialize_and_load(*saved, backend="cpu", execution_devices=jax.devices("cpu")[:1])
print(*np.asarray(step(*arrays)))
"""


@KERNELS
@pytest.mark.usefixtures("on_cpu")
def test_a_serialized_executable_runs_in_a_new_process(tmp_path):
    def step(x, directions, senders, receivers):
        rows = jsegment.accelerate(coupled)(x, directions, senders, receivers)
        return jsegment.unsorted_segment_max(rows.ravel(), jnp.arange(rows.size) % 3, 3)

    arrays = normal(50, 32, 3), normal(1500, 3), *random_ids((2, 1500), 50)
    compiled = jax.jit(step).lower(*arrays).compile()
    assert {cpu.TARGET, cpu.TAPE_TARGET} <= {*re.findall(r"jsegment_cpu\w*", compiled.as_text())}
    (tmp_path / "step").write_bytes(pickle.dumps((serialize(compiled), arrays)))
    printed = run_python("-c", _LOAD_AN_EXECUTABLE, tmp_path / "step")
    np.testing.assert_array_equal(np.float32(printed.split()), compiled(*arrays))
