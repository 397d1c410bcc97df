"""Runs the installed CUDA library on the CPU, against the stand-ins in `emulator/`."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import pytest
from jax.interpreters import mlir

from jsegment._backends import cuda, native
from jsegment._backends.protocol import UnavailableError
from jsegment._primitive import core, lowering
from tests.support import ROOT

SOURCES = Path(__file__).parent / "emulator"
TARGET = "jsegment_emulated_cuda"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17"]

# What the kernels compute totals in, and what they compare probes in.
_TYPES = [("F32", "F32"), ("F64", "F64"), ("S32", "F32"), ("S32", "F64"), ("S32", "S32")]


def _why_not():
    try:
        native.load_library("gpu_cuda")
    except UnavailableError as error:
        return str(error)
    return ""


BUILT = pytest.mark.skipif(bool(_why_not()), reason=_why_not())


def _build(folder):
    """The emulator has ASan and UBSan if this process has ASan."""
    flags = ["-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    if hasattr(ctypes.CDLL(None), "__asan_init"):
        flags += ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    else:
        flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += [f"-I{path}" for path in (SOURCES, ROOT / "kernels", jax.ffi.include_dir())]
    objects = [folder / f"{total}_{probe}.o" for total, probe in _TYPES]
    for (total, probe), path in zip(_TYPES, objects, strict=True):
        names = [f"-DTOTAL=k{total}", f"-DPROBE=k{probe}", f"-Djsegment=jsegment_{path.stem}"]
        command = [*COMPILER, *flags, *names, "-c", SOURCES / "kernels.cc", "-o", path]
        subprocess.run(command, check=True)
    rest = [SOURCES / f"{name}.cc" for name in ("driver", "runtime", "warp")]
    library = folder / "libemulator.so"
    subprocess.run([*COMPILER, *flags, "-shared", *rest, *objects, "-o", library], check=True)
    return library


class Emulator:
    """Three GPUs: sm_90, sm_80 and sm_90."""

    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            self._library = ctypes.CDLL(str(_build(Path(folder))))
            # A copy, since the original may be connected to a real driver in this process.
            self._ours = ctypes.CDLL(shutil.copy(native.load_library("gpu_cuda")._name, folder))
        self._library.emulator_events.restype = ctypes.c_char_p
        self._library.emulator_attach(self._ours.jsegment_initialize, self._ours.jsegment_execute)
        jax.devices("cpu")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(self._library.emulator_handler))

    def restart(self, nvrtc=None):
        """Forgets every module. Given a real NVRTC's path, kernels are compiled and not run."""
        self.choose(0)
        self.events()
        cuda.connect(self._ours, self._library._name, nvrtc or self._library._name)

    def choose(self, gpu):
        self._library.emulator_choose(gpu)

    def events(self):
        """What has been compiled, loaded and launched since the last call."""
        return self._library.emulator_events().decode().split()


_emulator = functools.cache(Emulator)


def _lower_cpu_as(platform):
    rule = functools.partial(lowering.lower, platform)
    mlir.register_lowering(core.primitive, rule, "cpu")
    jax.clear_caches()


@contextlib.contextmanager
def emulating():
    """Makes the CPU platform take the CUDA back end."""
    emulator = _emulator()
    emulator.restart()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "TARGET", TARGET)
        patch.setattr(cuda, "load", lambda: "emulated")
        _lower_cpu_as("cuda")
        try:
            yield emulator
        finally:
            _lower_cpu_as("cpu")
