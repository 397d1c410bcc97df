"""Picks a back end for a call. This happens at lowering, where the platform is known."""

import dataclasses
import functools
import math
import warnings
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jsegment import _columns
from jsegment._backends import cpu, cuda, native, xla
from jsegment._backends.spec import Operands, Spec
from jsegment._dtypes import x64_enabled

BACKENDS: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda}


def lower(
    backend: ModuleType | None,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    roles: tuple[str, ...],
    spec: Spec,
) -> Any:
    operands = Operands.named(roles, ctx.avals_in)
    module = ctx.module_context
    spec = dataclasses.replace(spec, devices=_devices(module.axis_context))
    total_dtype = None
    if spec.implementation == "native":
        if reason := _missing_kernel(backend, spec, operands):
            raise NotImplementedError(
                f"implementation='native' has no kernel on {'/'.join(module.platforms)}: {reason}. "
                "Use implementation=None to fall back to XLA."
            )
        use_kernel = not (backend is cuda and spec.op in cuda.XLA_STEPS)
    elif spec.implementation == "xla" or backend is None or module.lowering_parameters.for_export:
        use_kernel = False
    elif backend is cpu and _suits_columns(spec, operands):
        return _lower_as_columns(ctx, values, roles, spec)
    else:
        # XLA would gather the rows from every device to run a custom call that it cannot split.
        use_kernel = not (
            spec.devices > 1
            or backend.prefers_xla(spec, operands)
            or _missing_kernel(backend, spec, operands)
        )
        total_dtype = cpu.total_dtype(spec, operands) if backend is cpu else None

    shapes = [spec.shape(operands), *(aval.shape for aval in operands.present().values())]
    if backend is not None and use_kernel and all(math.prod(shape) != 0 for shape in shapes):
        return backend.custom_call(ctx, values, spec, operands)

    if backend is cuda and xla.is_narrow(spec.features(operands)):
        # Given the hint, XLA gives each run of rows a warp, with a thread for each column.
        spec = dataclasses.replace(spec, ids_sorted=False)

    def evaluate(*arrays: jax.Array) -> jax.Array:
        return xla.evaluate(spec, Operands.named(roles, arrays), total_dtype=total_dtype)

    with jax.enable_x64(total_dtype == np.float64 or x64_enabled()):
        return mlir.lower_fun(evaluate, multiple_results=False)(ctx, *values)


def _devices(context: Any) -> int:
    """How many devices XLA may split a call over. Inside `shard_map`, those of the other axes."""
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jsegment is running on XLA, and not on its faster kernels: {reason}.",
        RuntimeWarning,
        stacklevel=1,
    )


def _suits_columns(spec: Spec, operands: Operands) -> bool:
    return (
        spec.devices == 1
        and _columns.applies(spec, operands)
        and cpu.prefers_columns(spec, operands)
        and not _missing_kernel(cpu, spec, operands)
    )


def _lower_as_columns(ctx: Any, values: Any, roles: tuple[str, ...], spec: Spec) -> Any:
    def bind(spec: Spec, operands: Operands) -> jax.Array:
        return ctx.primitive.bind(*operands.present().values(), roles=roles, spec=spec)

    def evaluate(*arrays: jax.Array) -> jax.Array:
        return _columns.evaluate(spec, Operands.named(roles, arrays), bind)

    return mlir.lower_fun(evaluate, multiple_results=False)(ctx, *values)


def _missing_kernel(backend: ModuleType | None, spec: Spec, operands: Operands) -> str | None:
    if backend is None:
        return f"there are kernels only for {' and '.join(BACKENDS)}"
    if (dtype := native.unsupported_dtype(spec, operands)) is not None:
        return f"the kernels do not take {dtype}"
    if backend is cuda and (reason := cuda.unsupported(spec, operands)):
        return reason
    try:
        backend.load()
    except native.UnavailableError as error:
        if spec.implementation is None:
            _warn_once(str(error))
        return str(error)
    return None
