"""That the kernels are what runs, in what memory, and with the same bits everywhere."""

import os

import jax
import numpy as np
import pytest

import jsegment
from jsegment._backends import cpu, native
from tests import oracle
from tests.support import (
    FLOATS,
    KERNELS,
    KINDS,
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
        raise native.UnavailableError("they were not built")

    monkeypatch.setattr(cpu, "load", missing)
    tenths, ids = np.full(100_001, 0.1, np.float32), np.arange(100_001) // 100_000
    with pytest.warns(RuntimeWarning, match="running on XLA.*they were not built"):
        assert jsegment.segment_sum(tenths, ids, 3)[0] == 10000
    assert jsegment.segment_sum(tenths, ids, 4)[0] == 10000  # A second warning would be an error.
    with pytest.raises(NotImplementedError, match="they were not built"):
        jsegment.segment_sum(tenths, ids, 3, implementation="native")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose the cores")
def test_bits_do_not_depend_on_the_threads():
    digests = {run_python("-m", "tests.digest", threads) for threads in (1, 2, 7)}
    assert len(digests) == 1


@pytest.mark.once
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    if cpu.load() in ("baseline", isa):
        pytest.skip(f"{isa} is not narrower than what the other tests run on")
    assert f"({isa})" in run_python("-m", "jsegment", JSEGMENT_CPU_ISA=isa)
    options = ["-qx", "-p", "no:cacheprovider", "--hypothesis-profile=short"]
    tests = ["tests/test_properties.py", "tests/test_reductions.py"]
    chosen = "(properties or exactly or Accuracy) and not xla"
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
