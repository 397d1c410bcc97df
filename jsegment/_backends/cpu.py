"""The CPU kernels: which build to load, and when XLA is the better choice."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import native
from jsegment._backends.spec import Op, Operands, Scale, Spec

TARGET = "jsegment_cpu"
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

# A plain float32 sum of this many terms is within 1e-5 × Σ|x| in any order.
_SHORT = 160
# Up to this many elements, an example of a batch costs the kernels more to set up than to reduce.
_SMALL_EXAMPLE = 400
_LARGE_BATCH = 2**14  # Elements in all the examples.


@functools.cache
def load() -> str:
    """Registers the kernels, and says which instruction set they use."""
    limit = os.environ.get("JSEGMENT_CPU_ISA", _INSTRUCTION_SETS[-1])
    if limit not in _INSTRUCTION_SETS:
        raise ValueError(f"JSEGMENT_CPU_ISA is {limit!r}; set it to one of {_INSTRUCTION_SETS}.")
    best_isa = native.load_library("cpu_baseline").jsegment_best_isa
    best_isa.restype = ctypes.c_char_p
    isa = min(best_isa().decode(), limit, key=_INSTRUCTION_SETS.index)
    handler = native.load_library(f"cpu_{isa}").jsegment_handler
    try:
        # A handler that is refused before the backend starts takes the whole backend with it.
        jax.devices("cpu")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    except RuntimeError as error:
        raise native.UnavailableError(f"JAX refused the kernels: {error}") from error
    return isa


def custom_call(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, operands: Operands
) -> Sequence[ir.Value | Sequence[ir.Value]]:
    return jax.ffi.ffi_lowering(TARGET)(ctx, *values, **native.attributes(spec, operands))


def prefers_xla(spec: Spec, operands: Operands) -> bool:
    """Whether XLA is faster here, and as accurate."""
    if spec.op in (Op.cumsum, Op.others, Op.rank):
        return False
    # XLA compiles so little work into the loop around it, which costs less than any call.
    examples, elements = _sizes(spec, operands)
    limit = 4096 if examples * elements < _LARGE_BATCH else _SMALL_EXAMPLE
    return spec.edges(operands) <= _SHORT and elements <= limit


def prefers_columns(spec: Spec, operands: Operands) -> bool:
    """Whether it pays to transpose a batch into one wide example."""
    examples, elements = _sizes(spec, operands)
    return elements <= _SMALL_EXAMPLE and examples * elements >= _LARGE_BATCH


def _sizes(spec: Spec, operands: Operands) -> tuple[int, int]:
    """The number of examples, and of elements in the largest array of one."""
    rows = max(spec.edges(operands), spec.num_segments, spec.table_rows)
    examples = math.prod(spec.shape(operands)[: spec.batch_rank])
    return examples, rows * math.prod(spec.features(operands))


def total_dtype(spec: Spec, operands: Operands) -> np.dtype | None:
    """What XLA must sum in, to be as accurate as the kernel that it stands in for."""
    if spec.op is not Op.sum or not spec.reduces(operands):
        return None
    # A mean may be in range where its sum is not.
    scaled = spec.scale is not Scale.none and spec.dtype in (np.float32, jax.dtypes.bfloat16)
    long = spec.dtype == np.float32 and spec.edges(operands) > _SHORT
    return np.dtype(np.float64) if scaled or long else None
