"""The CUDA kernels: what they need, what they take, and when XLA serves instead."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import native, nvrtc, xla_flags
from jsegment._backends.spec import Op, Operands, Slot, Spec
from jsegment._dtypes import INT32, is_inexact

TARGET = "jsegment_cuda"

# These have no kernel, but are only a step in the gradient of an op that has one. They run on XLA
# even under `implementation="native"`.
XLA_STEPS = frozenset({Op.others})

_KERNEL_OPS = (Op.sum, Op.prod, Op.max, Op.min)
_DRIVER = "libcuda.so.1"
_MOST_BATCH_AXES = 8  # As in kernels/cuda/arguments.h.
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

# These three come from reasoning, and not from measurement.
# A reduction is seven or more launches, some 30 µs, and about a second of compilation. At 100 terms
# a nanosecond, XLA's one scatter of this many has only just taken longer.
_FEWEST_TERMS = 2**22
# Below this, only very wide rows reach _FEWEST_TERMS. XLA's atomics on those hardly contend.
_FEWEST_EDGES = 2**14
# A custom call stops fusion, so whatever it reads or writes for each edge is held in memory. Up to
# this many elements, that is a small multiple of the ids, which are held anyway.
_WIDEST_EDGE_ROW = 4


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
        raise native.UnavailableError(
            f"the kernels need sm_{_OLDEST_GPU} or later, not sm_{oldest}"
        )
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
        raise native.UnavailableError(f"JAX refused the kernels: {error}") from error
    return f"NVRTC {compiler.version}"


@functools.cache
def _library() -> ctypes.CDLL:
    library = native.load_library("gpu_cuda")
    if not hasattr(library, "jsegment_scratch_bytes"):
        raise native.UnavailableError("the kernels are from another version: install it again")
    library.jsegment_scratch_bytes.restype = ctypes.c_char_p
    return library


def connect(library: ctypes.CDLL, driver: str, compiler: str) -> None:
    """Makes our library use the driver and the NVRTC at these paths."""
    library.jsegment_open.restype = ctypes.c_char_p
    if error := library.jsegment_open(os.fsencode(driver), os.fsencode(compiler)):
        raise native.UnavailableError(f"CUDA did not load: {error.decode()}")


def _capabilities() -> set[int]:
    """The compute capabilities of this process's GPUs, as in 90 for 9.0."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise native.UnavailableError("JAX finds no CUDA GPU") from None
    return {int(device.compute_capability.replace(".", "")) for device in devices}


def _driver_major() -> int:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise native.UnavailableError(f"CUDA did not load: {error}") from error
    return version.value // 1000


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
    if _needs_sort(spec, operands):
        values, operands = _with_order(ctx, values, spec, operands)
    (result,) = ctx.avals_out
    # As a result, scratch memory is XLA's to plan, and is ours until the stream is done with it.
    scratch = jax.core.ShapedArray((scratch_bytes(spec, operands),), np.dtype(np.uint8))
    ctx = ctx.replace(avals_in=tuple(operands.present().values()), avals_out=(result, scratch))
    return jax.ffi.ffi_lowering(TARGET)(ctx, *values, **native.attributes(spec, operands))[:1]


def scratch_bytes(spec: Spec, operands: Operands) -> int:
    """How much memory a call needs beside its operands and its result, on any GPU."""
    result = jax.ShapeDtypeStruct(spec.shape(operands), spec.dtype)
    types = [
        _ArrayType(
            _XLA_TYPES.get(array.dtype.name, 0),
            array.ndim,
            (ctypes.c_int64 * array.ndim)(*array.shape),
        )
        for array in (*operands.present().values(), result)
    ]
    fields, size = native.attributes(spec, operands)["spec"], ctypes.c_int64()
    if error := _library().jsegment_scratch_bytes(
        np.ctypeslib.as_ctypes(fields),
        len(fields),
        (_ArrayType * len(types))(*types),
        len(types),
        ctypes.byref(size),
    ):
        raise NotImplementedError(error.decode())
    return size.value


def _needs_sort(spec: Spec, operands: Operands) -> bool:
    """Whether the user wants repeatable bits, and the call could reach atomics that round."""
    if spec.slot is Slot.segments:
        ordered = spec.ids_sorted or operands.ids_order is not None
    else:
        ordered = operands.indices_order is not None
    rounds = spec.op in (Op.sum, Op.prod) and is_inexact(spec.dtype)
    return rounds and spec.reduces(operands) and not ordered and xla_flags.deterministic()


def _with_order(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, operands: Operands
) -> tuple[Sequence[ir.Value], Operands]:
    """Adds the stable sort of what the call groups by. The kernels skip padding wherever it is."""
    given = Operands.named(tuple(operands.present()), values)
    by_ids = spec.slot is Slot.segments
    keys, keys_type = (given.ids, operands.ids) if by_ids else (given.indices, operands.indices)
    order_type = keys_type.update(dtype=INT32, weak_type=False)

    def argsort(keys: jax.Array) -> jax.Array:
        positions = lax.broadcasted_iota(INT32, keys.shape, spec.batch_rank)
        return lax.sort_key_val(keys, positions, is_stable=True)[1]

    sorting = ctx.replace(avals_in=(keys_type,), avals_out=(order_type,))
    (order,) = mlir.lower_fun(argsort, multiple_results=False)(sorting, keys)
    if by_ids:
        given, operands = given._replace(ids_order=order), operands._replace(ids_order=order_type)
    else:
        given = given._replace(indices_order=order)
        operands = operands._replace(indices_order=order_type)
    return list(given.present().values()), operands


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
    if not enabled() or spec.op not in _KERNEL_OPS or _needs_sort(spec, operands):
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
