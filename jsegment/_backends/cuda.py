"""The CUDA kernels: what they need, what they take, and when XLA serves instead."""

import ctypes
import functools
import importlib.metadata
import math
import os
from collections.abc import Sequence

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import native
from jsegment._backends.spec import Op, Operands, Spec

TARGET = "jsegment_cuda"

# These have no kernel, but are only a step in the gradient of an op that has one. They run on XLA
# even under `implementation="native"`.
XLA_STEPS = frozenset({Op.others})

_KERNEL_OPS = (Op.sum, Op.prod, Op.max, Op.min)
_DRIVER = "libcuda.so.1"
_MOST_BATCH_AXES = 8  # As in kernels/cuda/arguments.h.

# These three come from reasoning, and not from measurement.
# A reduction is seven or more launches, some 30 µs, and about a second of compilation. At 100 terms
# a nanosecond, XLA's one scatter of this many has only just taken longer.
_FEWEST_TERMS = 2**22
# Below this, only very wide rows reach _FEWEST_TERMS. XLA's atomics on those hardly contend.
_FEWEST_EDGES = 2**14
# A custom call stops fusion, so whatever it reads or writes for each edge is held in memory. Up to
# this many elements, that is a small multiple of the ids, which are held anyway.
_WIDEST_EDGE_ROW = 4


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


def enabled() -> bool:
    """Whether the environment lets `implementation=None` choose the kernels."""
    value = os.environ.get("JSEGMENT_CUDA", "0")
    if value not in ("0", "1"):
        raise ValueError(
            f"The environment variable JSEGMENT_CUDA is {value!r}. Set it to 1 to let "
            "implementation=None choose the CUDA kernels, or to 0, the default, to keep it on XLA."
        )
    return value == "1"


def prefers_xla(spec: Spec, operands: Operands) -> bool:
    """Whether `implementation=None` leaves a call to XLA."""
    if not enabled() or spec.op not in _KERNEL_OPS:
        return True
    edges = math.prod(spec.shape(operands)[: spec.batch_rank]) * spec.edges(operands)
    return (
        edges < _FEWEST_EDGES
        or edges * math.prod(spec.features(operands)) < _FEWEST_TERMS
        or _edge_row_width(spec, operands) > _WIDEST_EDGE_ROW
    )


def _edge_row_width(spec: Spec, operands: Operands) -> int:
    """The most elements that an operand, or the result, has for each edge."""
    arrays = [operands.weights, operands.probe_weights]
    if operands.indices is None:
        arrays += [operands.table, operands.probe]
    shapes = [array.shape for array in arrays if array is not None]
    if not spec.reduces(operands):
        shapes.append(spec.shape(operands))
    return max((math.prod(shape[spec.batch_rank + 1 :]) for shape in shapes), default=0)
