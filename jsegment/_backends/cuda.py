"""The CUDA kernels: what they need, and how to call them."""

import ctypes
import functools
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import native, nvrtc, xla_flags
from jsegment._backends.protocol import Lowered, UnavailableError
from jsegment._backends.spec import Operands, Shapes, Slot, Spec
from jsegment._dtypes import INT32

TARGET = "jsegment_cuda"
_DRIVER = "libcuda.so.1"
_OLDEST_GPU = 80
# XLA_FFI_DataType, which is part of XLA's stable C interface.
_XLA_TYPES = {
    "int8": 2,
    "int16": 3,
    "int32": 4,
    "int64": 5,
    "uint8": 6,
    "uint16": 7,
    "uint32": 8,
    "uint64": 9,
    "float16": 10,
    "float32": 11,
    "float64": 12,
    "bfloat16": 16,
}


class _ArrayType(ctypes.Structure):
    """As in kernels/cuda/handlers.cc."""

    _fields_ = (
        ("dtype", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("dimensions", ctypes.POINTER(ctypes.c_int64)),
    )


@functools.cache
def load() -> str:
    """Registers the kernels, and says which NVRTC will compile them."""
    capabilities = _capabilities()
    if (oldest := min(capabilities)) < _OLDEST_GPU:
        raise UnavailableError(f"the kernels need sm_{_OLDEST_GPU} or later, not sm_{oldest}")
    compiler = nvrtc.find(_driver_major(), capabilities)
    library = _library()
    connect(library, _DRIVER, compiler.path)
    handlers = {
        "initialize": jax.ffi.pycapsule(library.jsegment_initialize),
        "execute": jax.ffi.pycapsule(library.jsegment_execute),
    }
    try:
        jax.ffi.register_ffi_target(TARGET, handlers, platform="CUDA")
    except RuntimeError as error:
        raise UnavailableError(f"JAX refused the kernels: {error}") from error
    return f"NVRTC {compiler.version}"


@functools.cache
def _library() -> ctypes.CDLL:
    library = native.load_library("gpu_cuda")
    library.jsegment_scratch_bytes.restype = ctypes.c_char_p
    return library


def connect(library: ctypes.CDLL, driver: str, compiler: str) -> None:
    """Makes our library use the driver and the NVRTC at these paths."""
    library.jsegment_open.restype = ctypes.c_char_p
    if error := library.jsegment_open(os.fsencode(driver), os.fsencode(compiler)):
        raise UnavailableError(f"CUDA did not load: {error.decode()}")


def _capabilities() -> set[int]:
    """The compute capabilities of this process's GPUs, as in 90 for 9.0."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise UnavailableError("JAX finds no CUDA GPU") from None
    return {int(device.compute_capability.replace(".", "")) for device in devices}


def _driver_major() -> int:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise UnavailableError(f"CUDA did not load: {error}") from error
    return version.value // 1000


def lower(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, shapes: Shapes
) -> Lowered:
    if spec.races(shapes) and (spec.repeatable or xla_flags.deterministic()):
        values, shapes = _with_order(ctx, values, spec, shapes)
    (result,) = ctx.avals_out
    # As a result, scratch memory is XLA's to plan, and is ours until the stream is done with it.
    scratch = jax.core.ShapedArray((scratch_bytes(spec, shapes),), np.dtype(np.uint8))
    ctx = ctx.replace(avals_in=tuple(shapes.present().values()), avals_out=(result, scratch))
    return jax.ffi.ffi_lowering(TARGET)(ctx, *values, **native.attributes(spec, shapes))[:1]


def scratch_bytes(spec: Spec, shapes: Shapes) -> int:
    """How much memory a call needs beside its operands and its result, on any GPU."""
    result = jax.ShapeDtypeStruct(spec.shape(shapes), spec.dtype)
    types = [
        _ArrayType(
            _XLA_TYPES.get(array.dtype.name, 0),
            len(array.shape),
            (ctypes.c_int64 * len(array.shape))(*array.shape),
        )
        for array in (*shapes.present().values(), result)
    ]
    fields, size = np.asarray(native.attributes(spec, shapes)["spec"]), ctypes.c_int64()
    if error := _library().jsegment_scratch_bytes(
        np.ctypeslib.as_ctypes(fields),
        len(fields),
        (_ArrayType * len(types))(*types),
        len(types),
        ctypes.byref(size),
    ):
        raise NotImplementedError(error.decode())
    return size.value


def _with_order(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, shapes: Shapes
) -> tuple[Sequence[ir.Value], Shapes]:
    """Adds the stable sort of what the call groups by. The kernels skip padding wherever it is."""
    role, sort = (
        ("ids", "ids_order") if spec.slot is Slot.segments else ("indices", "indices_order")
    )
    given, keys_type = Operands.named(shapes.present(), values), getattr(shapes, role)
    order_type = keys_type.update(dtype=INT32, weak_type=False)

    def argsort(keys: jax.Array) -> jax.Array:
        positions = lax.broadcasted_iota(INT32, keys.shape, spec.batch_rank)
        return lax.sort_key_val(keys, positions, is_stable=True)[1]

    sorting = ctx.replace(avals_in=(keys_type,), avals_out=(order_type,))
    (order,) = mlir.lower_fun(argsort, multiple_results=False)(sorting, getattr(given, role))
    return list(given.having(sort, order).present().values()), shapes.having(sort, order_type)


def enabled() -> bool:
    """Whether the environment lets `implementation=None` choose the kernels."""
    value = os.environ.get("JSEGMENT_CUDA", "0")
    if value not in ("0", "1"):
        raise ValueError(
            f"The environment variable JSEGMENT_CUDA is {value!r}. Set it to 1 to let "
            "implementation=None choose the CUDA kernels, or to 0, the default, to keep it on XLA."
        )
    return value == "1"
