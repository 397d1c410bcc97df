"""The CUDA kernels: what they need, what they take, and when XLA serves instead."""

import ctypes
import functools
import importlib.metadata
import math
from collections.abc import Sequence

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import native
from jsegment._backends.spec import Op, Operands, Spec

TARGET = "jsegment_cuda"

# Until this is set, only `implementation="native"` runs the kernels. Set it when `make gpu` passes.
PASSED_ON_A_GPU = False

# These have no kernel, but are only a step in the gradient of an op that has one. They run on XLA
# even under `implementation="native"`.
XLA_STEPS = frozenset({Op.others})

_KERNEL_OPS = (Op.sum, Op.prod, Op.max, Op.min)
_DRIVER = "libcuda.so.1"
_MOST_BATCH_AXES = 8  # As in kernels/cuda/arguments.h.


@functools.cache
def load() -> str:
    """Registers the kernels, and says which NVRTC will compile them."""
    capabilities = _capabilities()
    nvrtc, version = load_nvrtc()
    _check_support(nvrtc, capabilities)
    library = native.load_library("gpu_cuda")
    connect(library, _DRIVER, nvrtc._name)
    handlers = {
        "initialize": jax.ffi.pycapsule(library.jsegment_initialize),
        "execute": jax.ffi.pycapsule(library.jsegment_execute),
    }
    try:
        jax.ffi.register_ffi_target(TARGET, handlers, platform="CUDA")
    except RuntimeError as error:
        raise native.UnavailableError(f"JAX refused the kernels: {error}") from error
    return f"NVRTC {version}"


def load_nvrtc() -> tuple[ctypes.CDLL, str]:
    """The library of the nvidia-cuda-nvrtc package, and its version."""
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        raise native.UnavailableError(
            "NVRTC is missing; pip install 'jax[cuda13]' brings it"
        ) from None
    paths = {file.name.partition(".so")[0]: str(file.locate()) for file in package.files or ()}
    try:
        # NVRTC asks for its builtins by name, which finds them only if they are already loaded.
        ctypes.CDLL(paths["libnvrtc-builtins"])
        return ctypes.CDLL(paths["libnvrtc"]), package.version
    except (KeyError, OSError) as error:
        raise native.UnavailableError(f"NVRTC did not load: {error}") from error


def connect(library: ctypes.CDLL, driver: str, nvrtc: str) -> None:
    """Makes our library use the driver and the NVRTC at these paths."""
    library.jsegment_open.restype = ctypes.c_char_p
    if error := library.jsegment_open(driver.encode(), nvrtc.encode()):
        raise native.UnavailableError(f"CUDA did not load: {error.decode()}")


def _capabilities() -> set[int]:
    """The compute capabilities of this process's GPUs, as in 90 for 9.0."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise native.UnavailableError("JAX finds no CUDA GPU") from None
    return {int(device.compute_capability.replace(".", "")) for device in devices}


def _check_support(nvrtc: ctypes.CDLL, capabilities: set[int]) -> None:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(known)
    for capability in capabilities:
        if capability < 80:
            raise native.UnavailableError(f"the kernels need sm_80 or later, not sm_{capability}")
        if capability not in known:
            raise native.UnavailableError(f"NVRTC is too old for sm_{capability}; upgrade it")

    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    if version.value < 13000:
        raise native.UnavailableError("the kernels need a driver for CUDA 13 or later")


def unsupported(spec: Spec, operands: Operands) -> str | None:
    """Why there is no kernel for a call, whatever its dtypes."""
    if spec.op not in _KERNEL_OPS and spec.op not in XLA_STEPS:
        return "cumsum, median and quantile run only on XLA there"
    if spec.batch_rank > _MOST_BATCH_AXES:
        return f"the kernels take at most {_MOST_BATCH_AXES} batch axes"
    if math.prod(spec.features(operands)) >= 2**31:
        return "the kernels take rows of fewer than 2**31 elements"
    return None


def custom_call(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, operands: Operands
) -> Sequence[ir.Value | Sequence[ir.Value]]:
    return jax.ffi.ffi_lowering(TARGET)(ctx, *values, **native.attributes(spec, operands))


def prefers_xla(spec: Spec, operands: Operands) -> bool:
    """Whether `implementation=None` leaves a call to XLA."""
    return not PASSED_ON_A_GPU or spec.op not in _KERNEL_OPS
