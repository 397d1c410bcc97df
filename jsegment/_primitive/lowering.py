"""Carries out the choice of back end. That waits for lowering, where the platform is known."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import BACKENDS, decide, memory_of_device, xla
from jsegment._backends.choice import Platform, Route
from jsegment._backends.protocol import Lowered
from jsegment._backends.spec import Operands, Roles, Shapes, Spec
from jsegment._backends.xla import narrow
from jsegment._primitive import columns, masking, moments, partitioning
from jsegment._primitive.core import bind, primitive

# These routes are other calls of the primitive.
REWRITES = {
    Route.columns: columns.evaluate,
    Route.masking: masking.evaluate,
    Route.passes: moments.evaluate,
    Route.sharded: partitioning.evaluate,
}


def lower(
    name: str, ctx: mlir.LoweringRuleContext, *values: ir.Value, roles: Roles, spec: Spec
) -> Lowered:
    shapes, mesh = cast(Shapes, Operands.named(roles, ctx.avals_in)), partitioning.mesh_of(ctx)
    choice = decide(spec, shapes, platform_of(name, ctx))
    if choice.route is Route.refused:
        raise refusal(ctx, choice.reason)
    if choice.route is Route.xla:
        return xla.lower(ctx, values, spec, shapes, choice.tactics)
    if spec.clamped:
        return mlir.lower_fun(functools.partial(_clamped, roles, spec), False)(ctx, *values)
    if choice.route in BACKENDS:
        return BACKENDS[choice.route].lower(ctx, values, spec, shapes)

    def rewritten(*arrays: Array) -> Sequence[Array]:
        return [REWRITES[choice.route](spec, Operands.named(roles, arrays))]

    ctx = (
        partitioning.with_devices(ctx, mesh)
        if mesh is not None and choice.route is Route.sharded
        else ctx
    )
    return mlir.lower_fun(rewritten)(ctx, *values)


def platform_of(name: str, ctx: mlir.LoweringRuleContext) -> Platform:
    module, meshed = ctx.module_context, partitioning.mesh_of(ctx) is not None
    return Platform(name, _devices(module), module.lowering_parameters.for_export, meshed)


def memory_of(ctx: mlir.LoweringRuleContext) -> int | None:
    """The bytes of a device that the program is for, if one is at hand and says."""
    module = ctx.module_context
    if module.lowering_parameters.for_export or module.backend is None:
        return None
    return memory_of_device(next(iter(module.backend.local_devices()), None))


def refusal(ctx: mlir.LoweringRuleContext, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"implementation='native' has no kernel on {'/'.join(ctx.module_context.platforms)}: "
        f"{reason}. Use implementation=None to fall back to XLA."
    )


def _clamped(roles: Roles, spec: Spec, *arrays: Array) -> Array:
    """The kernels only drop."""
    operands = Operands.named(roles, arrays)
    for role, size in spec.clamps().items():
        operands = operands.having(role, jnp.clip(narrow(getattr(operands, role)), 0, size - 1))
    return bind(replace(spec, clamped=()), operands)


def _devices(module: mlir.ModuleContext) -> int:
    """How many devices XLA may split a call over. Inside `shard_map`, those of the other axes."""
    context = module.axis_context
    if hasattr(context, "manual_axes") and hasattr(context, "mesh"):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


mlir.register_lowering(primitive, functools.partial(lower, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(lower, _platform), _platform)
