"""That the kernels are what runs, in what memory, and with the same bits everywhere."""

import ctypes
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest

import jsegment
from jsegment._backends import cpu, native
from jsegment._backends.protocol import UnavailableError
from tests import oracle
from tests.support import (
    FLOATS,
    KERNELS,
    KINDS,
    ROOT,
    assert_close,
    lowered,
    normal,
    pull_back,
    random_ids,
    run_python,
    temporary_bytes,
    unsorted,
)

pytestmark = KERNELS
CXX = os.environ.get("CXX", "c++")
ROWS, SEGMENTS = 2**20, 2**10
IDS = jax.ShapeDtypeStruct((ROWS,), np.int32)


def rows(dtype=np.float32, width=16):
    return jax.ShapeDtypeStruct((ROWS, width), dtype)


def forward(kind, **options):
    return lambda x, ids: unsorted(kind)(x, ids, SEGMENTS, **options)


def backward(kind, **options):
    def gradient(x, ids):
        function = forward(kind, **options)
        return pull_back(lambda x: function(x, ids), x, x[:SEGMENTS])

    return gradient


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [*FLOATS, np.int32])
def test_the_default_is_the_kernel(kind, dtype):
    for direction in (forward, backward)[: 1 if dtype == np.int32 else 2]:
        program = lowered(direction(kind), rows(dtype), IDS)
        assert "custom_call @jsegment_" in program
        assert "stablehlo.scatter" not in program
        assert "stablehlo.gather" not in program
    assert "jsegment_" not in lowered(forward(kind, implementation="xla"), rows(dtype), IDS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
@pytest.mark.parametrize("width", [1, 16])
def test_no_row_sized_temporary(kind, dtype, width):
    limit = 8 * SEGMENTS * width * 4
    assert temporary_bytes(forward(kind), rows(dtype, width), IDS) <= limit
    for options in (
        [{"ties": rule} for rule in ("all", "split", "first")] if kind in ("max", "min") else [{}]
    ):
        if kind != "prod":
            assert temporary_bytes(backward(kind, **options), rows(dtype, width), IDS) <= limit


def test_native_never_falls_back():
    with pytest.raises(NotImplementedError, match="do not take int8"):
        jsegment.segment_sum(np.int8([1]), [0], implementation="native")
    traced = jax.jit(forward("sum", implementation="native")).trace(rows(), IDS)
    with pytest.raises(NotImplementedError, match="no kernel on tpu"):
        traced.lower(lowering_platforms=("tpu",))


def test_without_kernels_xla_serves_accurately(monkeypatch):
    def missing():
        raise UnavailableError("they were not built")

    monkeypatch.setattr(cpu, "load", missing)
    tenths, ids = np.full(100_001, 0.1, np.float32), np.arange(100_001) // 100_000
    with pytest.warns(RuntimeWarning, match="running on XLA.*they were not built"):
        assert jsegment.segment_sum(tenths, ids, 3)[0] == 10000
    assert jsegment.segment_sum(tenths, ids, 4)[0] == 10000  # A second warning would be an error.
    with pytest.raises(NotImplementedError, match="they were not built"):
        jsegment.segment_sum(tenths, ids, 3, implementation="native")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose the cores")
@pytest.mark.once
def test_bits_do_not_depend_on_the_threads():
    runs = [
        run_python("-m", "tests.backends.digest", n, JAX_DISABLE_MOST_OPTIMIZATIONS="1").split()
        for n in (1, 2, 7)
    ]
    assert [int(seen) for _, seen in runs] == [1, 2, 7]
    assert len({digest for digest, _ in runs}) == 1


@pytest.mark.once
@pytest.mark.skipif(not shutil.which(CXX), reason="needs a C++ compiler")
def test_the_parallel_loop_on_real_threads(tmp_path):
    source, program = ROOT / "tests/kernels/pool.cc", tmp_path / "pool"
    options = ["-std=c++17", "-pthread", f"-I{ROOT / 'kernels'}"]
    subprocess.run([CXX, *options, source, "-o", program], check=True)
    subprocess.run([program], check=True, timeout=60)


def test_a_library_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(native, "LAYOUT_VERSION", native.LAYOUT_VERSION + 1)
    with pytest.raises(UnavailableError, match="another version; install jsegment again"):
        native.load_library("cpu_baseline")


def test_a_library_without_a_version_is_refused(monkeypatch):
    python = ctypes.CDLL(None)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: python)
    with pytest.raises(UnavailableError, match="another version; install jsegment again"):
        native.load_library("cpu_baseline")


def sum_directly(*, ids=(6,), table=(6, 4), out=(3, 4), ids_dtype=np.int32, **changes):
    """Calls the handler, with some of its shapes or of the fields of its `Spec` changed."""
    fields = {"version": native.LAYOUT_VERSION, "roles": 0b10001, "slot": 2, "op": 0, "scale": 0}
    fields |= {"factor": 0, "reverse": 0, "exclusive": 0, "shrinks": 0}
    fields |= {"batch_rank": 0, "edges": 6}
    fields |= {"table_rows": 0, "num_segments": 3, "width": 4, "heads": 1, "depth": 0}
    call = jax.ffi.ffi_call(cpu.TARGET, jax.ShapeDtypeStruct(out, np.float32))
    spec = np.array(list((fields | changes).values()), np.int64)
    operands = np.zeros(ids, ids_dtype), np.ones(table, np.float32)
    return np.asarray(call(*operands, spec=spec, tolerance=np.float64(0), forced=np.int64(0)))


def test_a_direct_call():
    assert sum_directly().tolist() == [[6] * 4, [0] * 4, [0] * 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 0}, "another version"),
        ({"one_more": 0}, "another version"),
        ({"slot": 3}, "option out of range"),
        ({"op": -1}, "option out of range"),
        ({"scale": 4}, "option out of range"),
        ({"shrinks": 2}, "option out of range"),
        ({"factor": 2**32}, "option out of range"),
        ({"width": 0}, "size out of range"),
        ({"batch_rank": -1}, "size out of range"),
        ({"depth": -1}, "size out of range"),
        ({"heads": 0}, "heads"),
        ({"heads": 3}, "heads"),
        ({"roles": 0b110000}, "missing or unknown"),
        ({"roles": 1 << 13 | 1}, "missing or unknown"),
        ({"roles": 1 << 12 | 1}, "wrong dtype"),
        ({"factor": 1}, "missing or unknown"),
        ({"roles": 0b110001}, "number of operands"),
        ({"roles": 0b1}, "number of operands"),
        ({"roles": 0b100001, "heads": 4}, "no rows"),
        ({"batch_rank": 9}, "wrong rank"),
        ({"ids": ()}, "wrong rank"),
        ({"ids_dtype": np.float32}, "wrong dtype"),
        ({"edges": 7}, "wrong size"),
        ({"table": (5, 4)}, "wrong size"),
        ({"width": 8}, "wrong size"),
        ({"num_segments": 4}, "wrong size"),
        ({"batch_rank": 1, "ids": (2, 6), "table": (1, 6, 4), "out": (5, 3, 4)}, "wrong size"),
    ],
    ids=str,
)
def test_a_malformed_call_is_refused(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        sum_directly(**changes)


@pytest.mark.once
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    if cpu.load() in ("baseline", isa):
        pytest.skip(f"{isa} is not narrower than what the other tests run on")
    assert f"({isa})" in run_python("-m", "jsegment", JSEGMENT_CPU_ISA=isa)
    options = ["-qx", "-p", "no:cacheprovider", "--hypothesis-profile=short"]
    tests = [
        "tests/backends/routes",
        "tests/ops/test_properties.py",
        "tests/ops/test_reductions.py",
    ]
    chosen = "(routes or properties or exactly or Accuracy) and not xla"
    run_python("-m", "pytest", *options, *tests, "-k", chosen, JSEGMENT_CPU_ISA=isa)


def test_report():
    report = run_python("-m", "jsegment")
    assert f"jax {jax.__version__}" in report
    assert f"cpu: native ({cpu.load()})" in report


def test_import_starts_no_backend():
    # JAX refuses this setting once a backend has started.
    run_python("-c", "import jax, jsegment.nd4j; jax.config.update('jax_num_cpu_devices', 3)")


@pytest.mark.parametrize(("kind", "identity"), [("max", -np.inf), ("min", np.inf)])
@pytest.mark.parametrize("width", [1, 3])
def test_a_few_special_values_among_many_scattered_rows(kind, identity, width):
    x, ids = normal(9000, width), random_ids(9000, 5)
    x[[10, 4000, 8990]], ids[[10, 4000, 8990]] = [[np.nan], [identity], [np.nan]], [0, 5, 1]
    got = unsorted(kind)(x, ids, 7, fill_value=9, implementation="native")
    assert_close(got, oracle.reduce(kind, x, ids, 7, 9))
