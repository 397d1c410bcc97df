"""What the handler asks of the driver and of NVRTC, seen from the emulator."""

import functools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsegment
from jsegment._backends import cuda, native, nvrtc
from jsegment._backends.protocol import UnavailableError
from tests import oracle
from tests.backends.cuda.emulation import BUILT, COMPILER
from tests.support import ROOT, assert_close, normal, pull_back, random_ids

pytestmark = [BUILT, pytest.mark.once]
AFTER_SORTED = ["clear_totals", "scatter_edges", "finish_groups"]


def total(data, ids, size=50):
    return np.asarray(jsegment.unsorted_segment_sum(data, ids, size, implementation="native"))


@pytest.fixture
def real_nvrtc():
    try:
        return nvrtc.find(capabilities={80, 90}).path
    except UnavailableError as error:
        pytest.skip(str(error))


def test_a_small_call_is_one_launch(emulator):
    emulator.restart()
    total(normal(100, 16), random_ids(100, 50))
    assert emulator.events() == ["compile", "load", "reduce_small"]


def test_partials_are_reduced_until_one_chunk_is_left(emulator):
    emulator.restart()
    data, ids = normal(4200, 17), random_ids(4200, 50, ordered=True)
    assert_close(total(data, ids), oracle.reduce("sum", data, ids, 50))
    assert emulator.events()[2:] == ["reduce_edges", *["reduce_partials"] * 2, *AFTER_SORTED]


def test_each_gpu_loads_once_and_each_architecture_compiles_once(emulator):
    emulator.restart()
    # Only sm_90 has atomics on vectors.
    data, ids = normal(300, 64), random_ids(300, 17_000)
    expected = oracle.reduce("sum", data, ids, 17_000)
    both = ["compile", "load"]
    for gpu, preparations in ((0, both), (0, []), (1, both), (2, ["load"]), (1, [])):
        emulator.choose(gpu)
        assert_close(total(data, ids, 17_000), expected)
        assert [event for event in emulator.events() if event in both] == preparations


def test_threads_share_one_module(emulator):
    emulator.restart()
    problems = [(normal(2500, seed=i), random_ids(2500, 50, seed=i)) for i in range(4)]
    placed = map(jax.device_put, problems, jax.devices("cpu"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: total(*problem), placed))
    for got, problem in zip(results, problems, strict=True):
        assert_close(got, oracle.reduce("sum", *problem, 50))
    assert emulator.events().count("load") == 1


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("gpu", [0, 1], ids=["sm_90", "sm_80"])
def test_nvrtc_compiles_every_kernel(emulator, real_nvrtc, gpu):
    emulator.restart(real_nvrtc)
    emulator.choose(gpu)
    native_call = functools.partial(
        jsegment.gather_reduce, num_segments=17_000, implementation="native"
    )

    @jax.jit
    def calls(ids):
        table, weights = jnp.ones((9, 64), jnp.bfloat16), jnp.ones(ids.shape, jnp.bfloat16)
        total = native_call(table, ids, ids)
        dot = pull_back(lambda w: native_call(table, ids, ids, weights=w), weights, total)
        softmax = functools.partial(jsegment.segment_softmax, implementation="native")
        halves = jax.vmap(lambda x: softmax(x, ids[:99], 5))(jnp.ones((2, 99), np.float16))
        position = jsegment.segment_argmax(np.ones(3000), ids, 9, implementation="native")
        return total, dot, halves, position

    jax.block_until_ready(calls(np.zeros(3000, np.int32)))
    events = set(emulator.events())
    emulator.restart()
    kernels = {"reduce_small", "reduce_edges", "reduce_partials", "map_edges", "dot_edges"}
    assert events == {"load_elf", *kernels, *AFTER_SORTED}


@pytest.mark.usefixtures("emulator")
def test_xla_counts_the_scratch_memory():
    def held(data):
        function = functools.partial(jsegment.segment_sum, implementation="native")
        lowered = jax.jit(function, static_argnums=2).lower(data, np.zeros(5000, np.int32), 10**6)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # A flag for each segment, and for scalars a float64 total too.
    assert 1e6 < held(normal(5000, 2)) < 1.01e6
    assert 9e6 < held(normal(5000)) < 9.01e6


def test_scratch_memory_of_another_size_is_refused(emulator, monkeypatch):
    emulator.restart()
    right = cuda.scratch_bytes
    monkeypatch.setattr(cuda, "scratch_bytes", lambda *call: right(*call) - 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="bytes of scratch memory, and were given"):
        total(normal(3001), random_ids(3001, 50))
    assert emulator.events() == ["compile", "load"]
    jax.clear_caches()


# An NVRTC of version MAJOR.4, which knows only sm_80 and sm_NEWEST.
STAND_IN = """extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = 4, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
int nvrtcGetSupportedArchs(int* known) { return known[0] = 80, known[1] = NEWEST, 0; }
}"""


def install_nvrtc(folder, major, newest=90):
    folder.mkdir(parents=True)
    library = folder / f"libnvrtc.so.{major}"
    flags = ["-shared", "-fPIC", f"-DMAJOR={major}", f"-DNEWEST={newest}", "-xc++", "-"]
    subprocess.run([*COMPILER, *flags, "-o", library], input=STAND_IN, text=True, check=True)
    shutil.copy(library, folder / f"libnvrtc-builtins.so.{major}.4")
    return nvrtc.Nvrtc(str(library), f"{major}.4")


def install_package(site, name, folder, major):
    installed = install_nvrtc(site / folder, major)
    (record := site / f"{name}-{major}.4.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {major}.4\n")
    (record / "RECORD").write_text(f"{folder}/libnvrtc.so.{major},,\n")
    return installed


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A folder that stands for site-packages, with the usual toolkit under `cuda`."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(nvrtc, "_USUAL_TOOLKIT", str(tmp_path / "cuda"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_the_driver_chooses_between_the_packages(machine):
    install_nvrtc(machine / "cuda/lib64", 13)
    old = install_package(machine, "nvidia_cuda_nvrtc_cu12", "nvidia/cuda_nvrtc/lib", 12)
    assert nvrtc.find(13, {90}) == old
    new = install_package(machine, "nvidia_cuda_nvrtc", "nvidia/cu13/lib", 13)
    assert [nvrtc.find(driver, {90}) for driver in (12, 13, 14)] == [old, new, new]
    with pytest.raises(UnavailableError, match="a driver for CUDA 12 or later"):
        nvrtc.find(11, {90})


def test_toolkits_are_tried_until_one_suits(machine, monkeypatch):
    usual = install_nvrtc(machine / "cuda/lib64", 12, newest=100)
    assert nvrtc.find(13, {80}) == usual
    for name, folder in (("CUDA_PATH", "lib"), ("CUDA_HOME", "lib64")):
        named = install_nvrtc(machine / name / folder, 13)
        monkeypatch.setenv(name, str(machine / name))
        assert nvrtc.find(13, {80}) == named
    assert nvrtc.find(12, {80}) == nvrtc.find(13, {80, 100}) == usual

    (broken := machine / "broken/lib").mkdir(parents=True)
    (broken / "libnvrtc.so.12").write_text("not a library")
    monkeypatch.setenv("CUDA_PATH", str(broken.parent))
    reasons = r"too new for a driver for CUDA 12.*did not load.*too old for sm_990.*jax\[cuda12\]"
    with pytest.raises(UnavailableError, match=reasons):
        nvrtc.find(12, {990})


def test_nvrtc_is_found_on_the_loaders_path(tmp_path):
    install_nvrtc(folder := tmp_path / "lib", 12, newest=990)
    script = (
        "from jsegment._backends import nvrtc\nnvrtc._folders = list\nprint(*nvrtc.find(12, {990}))"
    )
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder)}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert found.split() == ["libnvrtc.so.12", "12.4"]


def test_a_missing_driver_is_reported(tmp_path):
    missing = str(tmp_path / "libcuda.so.1")
    with pytest.raises(UnavailableError, match=r"CUDA did not load.*libcuda\.so\.1"):
        cuda.connect(native.load_library("gpu_cuda"), missing, missing)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit's headers")
def test_declarations_match_the_toolkit(tmp_path, real_nvrtc):
    includes = [f"-I{ROOT / 'kernels'}", f"-I{Path(real_nvrtc).parents[1] / 'include'}"]
    source = Path(__file__).with_name("declarations.cc")
    subprocess.run(["nvcc", *includes, "-c", source, "-o", tmp_path / "out.o"], check=True)
