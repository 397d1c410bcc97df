"""The CPU kernels: which build to load, and how to call it."""

import ctypes
import enum
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import native
from jsegment._backends.products import Product
from jsegment._backends.protocol import Lowered, UnavailableError
from jsegment._backends.spec import Shapes, Spec
from jsegment._dtypes import accumulator

TARGET, PAIR_TARGET, PRODUCT_TARGET = "jsegment_cpu", "jsegment_cpu_pair", "jsegment_cpu_matmul"
TAPE_TARGET = "jsegment_cpu_tape"
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
# In the order of `Type` in kernels/call.h.
_TYPES: tuple[str, ...] = ("float32", "float64", "bfloat16", "float16", "int32", "int64")
_TYPES += ("int8", "int16", "uint8", "uint16", "uint32", "uint64")


class Routes(enum.IntFlag):
    """The ways that the kernels have, as in kernels/cpu/calls/plan.h."""

    sweep = enum.auto()
    sort_and_sweep = enum.auto()
    scatter = enum.auto()
    scatter_in_double = enum.auto()
    paired_sweep = enum.auto()
    sort_and_paired_sweep = enum.auto()
    map = enum.auto()
    dot = enum.auto()
    scan = enum.auto()
    moments = enum.auto()
    stream_top = enum.auto()
    sort_and_select = enum.auto()
    packed = enum.auto()


# A test sets this. The calls that are then lowered take these routes wherever they can.
forced = Routes(0)


@functools.cache
def load() -> str:
    """Registers the kernels, and says which instruction set they use."""
    limit = os.environ.get("JSEGMENT_CPU_ISA", _INSTRUCTION_SETS[-1])
    if limit not in _INSTRUCTION_SETS:
        raise ValueError(f"JSEGMENT_CPU_ISA is {limit!r}; set it to one of {_INSTRUCTION_SETS}.")
    best_isa = native.load_library("cpu_baseline").jsegment_best_isa
    best_isa.restype = ctypes.c_char_p
    isa = min(best_isa().decode(), limit, key=_INSTRUCTION_SETS.index)
    library = native.load_library(f"cpu_{isa}")
    handlers = {
        TARGET: library.jsegment_handler,
        PAIR_TARGET: library.jsegment_pair_handler,
        PRODUCT_TARGET: library.jsegment_product_handler,
    }
    try:
        # A handler that is refused before the backend starts takes the whole backend with it.
        jax.devices("cpu")
        for target, handler in handlers.items():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
        _register_tapes(library)
    except RuntimeError as error:
        raise UnavailableError(f"JAX refused the kernels: {error}") from error
    return isa


def _register_tapes(library: ctypes.CDLL) -> None:
    """XLA has a tape checked when it loads a program, and keeps the result for each call."""
    state: Any = {}
    for name in ("type_id", "type_info"):
        address = getattr(library, f"jsegment_tape_{name}")
        address.restype = ctypes.c_void_p
        state[name] = jax.ffi.pycapsule(ctypes.c_void_p(address()))
    jax.ffi.register_ffi_type(TAPE_TARGET, state, platform="cpu")
    stages = {
        "instantiate": jax.ffi.pycapsule(library.jsegment_tape_checker),
        "execute": jax.ffi.pycapsule(library.jsegment_tape_handler),
    }
    jax.ffi.register_ffi_target(TAPE_TARGET, stages, platform="cpu")


def type_number(dtype: np.dtype) -> int:
    return _TYPES.index("uint8" if dtype == np.bool_ else str(dtype))


def lower(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], spec: Spec, shapes: Shapes
) -> Lowered:
    attributes = native.attributes(spec, shapes)
    return jax.ffi.ffi_lowering(TARGET)(ctx, *values, **attributes, forced=np.int64(forced))


def lower_pair(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[ir.Value],
    table: tuple[Spec, Shapes],
    weights: tuple[Spec, Shapes],
) -> Lowered:
    """The calls that give a weighted gather's two gradients."""
    sums, dots = native.attributes(*table)["spec"], native.attributes(*weights)["spec"]
    return jax.ffi.ffi_lowering(PAIR_TARGET)(
        ctx, *values, table=sums, weights=dots, forced=np.int64(forced)
    )


def plan(call: tuple[Spec, Shapes], second: tuple[Spec, Shapes] | None = None) -> str:
    """The routes that a call will try. For a pair, those that are tried before each call's own."""

    def outline(spec: Spec, shapes: Shapes) -> ctypes.Array[ctypes.c_int64]:
        types = [type_number(spec.dtype if x is None else x.dtype) for x in (*shapes, None)]
        fields = [*np.ravel(native.attributes(spec, shapes)["spec"]), *types]
        return (ctypes.c_int64 * len(fields))(*fields)

    describe = native.load_library(f"cpu_{load()}").jsegment_plan
    describe.restype = ctypes.c_char_p
    return describe(outline(*call), second and outline(*second)).decode()


def routes_that_ran() -> Routes:
    """In this process, since it was last asked."""
    return Routes(native.load_library(f"cpu_{load()}").jsegment_routes_that_ran())


def multiply(product: Product, order: Array, counts: Array, a: Array, b: Array) -> Array:
    wide = accumulator(product.dtype)
    call = jax.ffi.ffi_call(PRODUCT_TARGET, jax.ShapeDtypeStruct(product.shape(counts, a, b), wide))
    result = call(order, counts, a.astype(wide), b.astype(wide), gives=np.int64(product.gives))
    return result.astype(product.dtype)
