"""The JAX primitive for the operation in `_backends/spec.py`, and its transformation rules."""

import functools
import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jsegment import _lowering
from jsegment._backends import validity, xla_scatter
from jsegment._backends.spec import SMOOTH_FACTORS, Factor, Op, Operands, Scale, Slot, Spec
from jsegment._dtypes import INT32, accumulator, is_inexact
from jsegment._folding import fold_examples

_primitive = Primitive("jsegment")
Roles = tuple[str, ...]
_NO_RULE = "jsegment's primitive has no derivative of {}. Use it under a custom_jvp."


def bind(spec: Spec, operands: Operands) -> Array:
    """Runs the operation.

    Only sums and cumulative sums are differentiable, and only in the table, the weights and the
    segments. Any other use belongs under a `custom_jvp`.
    """
    present = operands.present()
    varying = {role: jax.typeof(value).manual_axis_type.varying for role, value in present.items()}
    everywhere = frozenset().union(*varying.values())
    for role, axes in varying.items():
        if axes != everywhere:
            present[role] = lax.pcast(present[role], tuple(everywhere - axes), to="varying")
    return _primitive.bind(*present.values(), roles=tuple(present), spec=spec)


_compiled = jax.jit(_primitive.bind, static_argnames=("roles", "spec"))


@_primitive.def_impl
def _run(*values: Array, roles: Roles, spec: Spec) -> Array:
    with jax.disable_jit(False):
        return _compiled(*values, roles=roles, spec=spec)


@_primitive.def_abstract_eval
def _result_type(*avals: Any, roles: Roles, spec: Spec) -> Any:
    operands = Operands.named(roles, avals)
    validity.check(spec, operands)
    shape = spec.shape(operands)
    sharding = avals[0].sharding.update(spec=jax.P(*[None] * len(shape)))
    return avals[0].update(shape=shape, dtype=spec.dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Any, tangents: Any, *, roles: Roles, spec: Spec) -> tuple[Array, Any]:
    operands = Operands.named(roles, primals)
    result = bind(spec, operands)
    moved = {r: t for r, t in zip(roles, tangents, strict=True) if not isinstance(t, ad.Zero)}
    linear = {role: tangent for role, tangent in moved.items() if role in Slot.__members__}
    if not is_inexact(spec.dtype):
        linear = {}
    elif linear and (spec.op not in (Op.sum, Op.cumsum) or spec.scale is Scale.rms):
        raise NotImplementedError(_NO_RULE.format(f"{spec.op.name} with scale {spec.scale.name}"))
    # A tie mask is flat wherever it has a slope, and the fill gets no gradient by contract.
    elif spec.factor in SMOOTH_FACTORS and (probed := moved.keys() - linear.keys() - {"fill"}):
        raise NotImplementedError(_NO_RULE.format(f"{spec.factor.name} in its {min(probed)}"))
    terms = [bind(spec, operands._replace(fill=None, **{r: t})) for r, t in linear.items()]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(operator.add, terms)


def _transpose(cotangent: Any, *values: Any, roles: Roles, spec: Spec) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(roles)
    ((linear, aval),) = (
        (role, value.aval)
        for role, value in zip(roles, values, strict=True)
        if ad.is_undefined_primal(value)
    )
    operands = Operands.named(roles, values)._replace(fill=None, **{linear: None})
    if spec.scale is not Scale.none:
        counting = replace(spec, dtype=INT32, scale=Scale.none, factor=Factor.none)
        counts = bind(counting, Operands(*operands[:4]))
        cotangent = xla_scatter.scaled(
            cotangent.astype(accumulator(spec.dtype)), counts, spec.scale
        )
    if (held := getattr(operands, spec.slot.name)) is not None:
        # A table was mapped to a table, so the cotangent joins it, and does not replace it.
        product = replace(spec, dtype=accumulator(spec.dtype), factor=Factor.none)
        cotangent = bind(product, Operands(operands.ids, table=cotangent, weights=held))
    operands = operands._replace(**{spec.slot.name: cotangent})
    spec = replace(
        spec,
        slot=Slot[linear],
        dtype=aval.dtype,
        scale=Scale.none,
        reverse=spec.op is Op.cumsum and not spec.reverse,
        head_rank=aval.ndim - spec.batch_rank - 1 if linear == "weights" else 0,
    )
    result = _sum_over_batch(spec, operands, aval.shape)
    return [result if role == linear else None for role in roles]


def _sum_over_batch(spec: Spec, operands: Operands, shape: tuple[int, ...]) -> Array:
    """Runs a sum whose result, of `shape`, may be shared by several examples."""
    full = spec.shape(operands)
    shared = [axis for axis in range(spec.batch_rank) if shape[axis] != full[axis]]
    if not shared:
        return bind(spec, operands)
    if (folded := fold_examples(spec, operands, shared[-1])) is not None:
        return _sum_over_batch(*folded, shape)
    partial = bind(replace(spec, dtype=accumulator(spec.dtype)), operands)
    return partial.sum(shared, keepdims=True).astype(spec.dtype)


def _batch(values: Any, axes: Any, *, roles: Roles, spec: Spec) -> tuple[Array, int]:
    values = [
        value[None] if axis is None else jnp.moveaxis(value, axis, 0)
        for value, axis in zip(map(jnp.asarray, values), axes, strict=True)
    ]
    return bind(replace(spec, batch_rank=spec.batch_rank + 1), Operands.named(roles, values)), 0


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lowering.lower, None))
for _platform, _backend in _lowering.BACKENDS.items():
    mlir.register_lowering(_primitive, functools.partial(_lowering.lower, _backend), _platform)
