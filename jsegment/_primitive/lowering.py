"""Carries out the choice of back end. That waits for lowering, where the platform is known."""

import functools
import math
from collections.abc import Sequence
from typing import cast

from jax import Array
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jsegment._backends import BACKENDS, decide
from jsegment._backends.choice import Route
from jsegment._backends.protocol import Lowered
from jsegment._backends.spec import Operands, Roles, Shapes, Spec
from jsegment._primitive import columns
from jsegment._primitive.core import primitive


def lower(
    platform: str, ctx: mlir.LoweringRuleContext, *values: ir.Value, roles: Roles, spec: Spec
) -> Lowered:
    shapes, module = cast(Shapes, Operands.named(roles, ctx.avals_in)), ctx.module_context
    choice = decide(spec, shapes, platform, _devices(module), module.lowering_parameters.for_export)
    if choice.route is Route.refused:
        raise NotImplementedError(
            f"implementation='native' has no kernel on {'/'.join(module.platforms)}: "
            f"{choice.reason}. Use implementation=None to fall back to XLA."
        )
    if choice.route is not Route.columns:
        return BACKENDS[choice.route].lower(ctx, values, choice.spec, shapes)

    def rewritten(*arrays: Array) -> Sequence[Array]:
        return [columns.evaluate(spec, Operands.named(roles, arrays))]

    return mlir.lower_fun(rewritten)(ctx, *values)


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
