"""When a program for CUDA gets the kernels, and what it is told when it cannot."""

import warnings

import jax
import numpy as np
import pytest

import jsegment
from jsegment import __main__ as report
from jsegment import _backends
from jsegment._backends import choice, cuda, nvrtc, xla_flags
from jsegment._backends.protocol import UnavailableError
from tests.backends.cuda.emulation import BUILT

pytestmark = BUILT
EDGES, NODES = 2**22, 1000
CALL = "custom_call @jsegment_cuda"
LOAD, ON_CUDA = cuda.load, choice._on_cuda  # Before a plugin replaces them.


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def bound(function, implementation):
    return lambda x, ids: function(x, ids, NODES, implementation=implementation)


def for_cuda(function, *arguments):
    traced = jax.jit(function).trace(*arguments or (floats(EDGES), integers(EDGES)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture(autouse=True)
def _as_shipped(monkeypatch):
    """The choice is made at lowering, which JAX caches."""
    monkeypatch.setenv("JSEGMENT_CUDA", "1")
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setattr(choice, "_on_cuda", ON_CUDA)
    jax.clear_caches()


@pytest.fixture
def loaded(monkeypatch):
    monkeypatch.setattr(cuda, "load", lambda: "NVRTC 13")


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize("value", [None, "0", "1"])
def test_the_default_waits_for_the_switch(monkeypatch, value):
    monkeypatch.delenv("JSEGMENT_CUDA")
    if value is not None:
        monkeypatch.setenv("JSEGMENT_CUDA", value)
    assert cuda.enabled() == (value == "1")
    assert (CALL in for_cuda(bound(jsegment.segment_sum, None))) == (value == "1")
    assert CALL in for_cuda(bound(jsegment.segment_sum, "native"))
    assert CALL not in for_cuda(bound(jsegment.segment_sum, "xla"))
    assert CALL not in for_cuda(bound(jsegment.segment_cumsum, None))
    export = jax.export.export(jax.jit(bound(jsegment.segment_sum, None)), platforms=["cuda"])
    assert "@jsegment_" not in export(floats(EDGES), integers(EDGES)).mlir_module()


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize("value", ["", "true", "2"])
def test_the_switch_refuses_other_values(monkeypatch, value):
    monkeypatch.setenv("JSEGMENT_CUDA", value)
    with pytest.raises(ValueError, match=f"JSEGMENT_CUDA is '{value}'. Set it to 1"):
        for_cuda(bound(jsegment.segment_sum, None))


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize(
    ("shape", "taken"),
    [((EDGES - 1,), False), ((EDGES // 4, 4), True), ((EDGES, 5), False), ((EDGES, 64), False)],
)
def test_the_default_takes_only_many_narrow_rows(shape, taken):
    text = for_cuda(bound(jsegment.segment_sum, None), floats(*shape), integers(shape[0]))
    assert (CALL in text) == taken


@pytest.mark.usefixtures("loaded")
def test_the_examples_of_a_batch_count_towards_the_size():
    batched = jax.vmap(bound(jsegment.segment_sum, None))
    assert CALL in for_cuda(batched, floats(2**12, 2**10), integers(2**12, 2**10))


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize(
    ("edges", "width", "weights", "calls"),
    [(2**16, 64, (), 3), (2**16, 64, (64,), 0), (2**15, 64, (), 0), (2**13, 1024, (), 0)],
)
def test_the_default_gathers_from_wide_tables(edges, width, weights, calls):
    def loss(table, weights, indices, ids):
        return jsegment.gather_reduce(table, indices, ids, NODES, weights=weights).sum()

    arrays = floats(NODES, width), floats(edges, *weights), integers(edges), integers(edges)
    assert for_cuda(jax.value_and_grad(loss, (0, 1)), *arrays).count(CALL) == calls


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize("reduce", [jsegment.segment_sum, jsegment.segment_max])
def test_no_kernel_stands_between_wide_rows_and_their_producer(reduce):
    def loss(table, weights, indices, ids):
        return reduce(jax.nn.relu(table[indices]) * weights, ids, NODES).sum()

    arrays = floats(NODES, 64), floats(EDGES, 1), integers(EDGES), integers(EDGES)
    assert CALL not in for_cuda(jax.value_and_grad(loss, (0, 1)), *arrays)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops", True),
        ("--xla_gpu_deterministic_ops=false", False),
        ("--xla_gpu_deterministic_ops='TRUE'", True),
        (" --xla_dump_to=here\n--xla_gpu_exclude_nondeterministic_ops=1", True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=0", False),
        ("--xla_gpu_deterministic_ops=0 --xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops --xla_gpu_exclude_nondeterministic_ops=false", True),
        ('--xla_dump_to="a --xla_gpu_deterministic_ops b"', False),
    ],
)
def test_flags_are_read_as_xla_reads_them(monkeypatch, tmp_path, flags, expected):
    (file := tmp_path / "flags").write_text(flags)
    for value in (flags, str(file)):
        monkeypatch.setenv("XLA_FLAGS", value)
        assert xla_flags.deterministic() == expected


@pytest.mark.usefixtures("loaded")
def test_under_determinism_the_default_keeps_clear_of_float_atomics(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    total = bound(jsegment.segment_sum, None)
    assert CALL not in for_cuda(total)
    assert CALL not in for_cuda(bound(jsegment.unsorted_segment_prod, None))
    prepared = jax.eval_shape(lambda ids: jsegment.Segments.from_ids(ids, NODES), integers(EDGES))
    for text in (
        for_cuda(total, floats(EDGES), prepared),
        for_cuda(total, integers(EDGES), integers(EDGES)),
        for_cuda(jsegment.gather_reduce, floats(NODES, 64), integers(2**12, 16)),
        for_cuda(bound(jsegment.unsorted_segment_max, None)),
    ):
        assert CALL in text
        assert "stablehlo.sort" not in text


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize("function", [jsegment.segment_cumsum, jsegment.segment_median])
def test_native_refuses_ops_with_no_kernel(function):
    with pytest.raises(NotImplementedError, match="no kernel on cuda: scans and selections"):
        for_cuda(bound(function, "native"))


@pytest.mark.usefixtures("loaded")
def test_native_refuses_too_many_batch_axes():
    function = bound(jsegment.segment_sum, "native")
    for _ in range(9):
        function = jax.vmap(function, (0, None))
    with pytest.raises(NotImplementedError, match="at most 8 batch axes"):
        for_cuda(lambda x, ids: function(x[(None,) * 9], ids))


def test_without_nvrtc_it_warns_once_and_xla_serves(monkeypatch):
    monkeypatch.setattr(cuda, "load", LOAD.__wrapped__)
    monkeypatch.setattr(cuda, "_capabilities", lambda: {90})
    monkeypatch.setattr(cuda, "_driver_major", lambda: 13)
    monkeypatch.setattr(nvrtc, "_candidates", list)
    _backends._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert CALL not in for_cuda(bound(jsegment.segment_sum, None), floats(9), integers(9))
        with pytest.raises(NotImplementedError, match="NVRTC is missing"):
            for_cuda(bound(jsegment.segment_sum, "native"))
        assert not caught
        for function in (jsegment.segment_sum, jsegment.segment_max):
            assert CALL not in for_cuda(bound(function, None))
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert "NVRTC is missing" in str(warning.message)


def test_a_gpu_that_is_too_old(monkeypatch):
    monkeypatch.setattr(cuda, "_capabilities", lambda: {75, 90})
    with pytest.raises(UnavailableError, match="sm_80 or later, not sm_75"):
        LOAD.__wrapped__()


def test_the_report_says_that_there_is_no_gpu(capsys):
    if jax.default_backend() == "gpu":
        pytest.skip("there is a GPU")
    report.main()
    assert "cuda: xla (JAX finds no CUDA GPU)" in capsys.readouterr().out
