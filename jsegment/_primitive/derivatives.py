"""The primitive's JVP and transpose.

Only sums and cumulative sums are differentiable, and only in the table, the weights and the
segments, and in the deviation of a gathered row. Any other use belongs under a `custom_jvp`.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jsegment._backends.choice import pairs_gradients
from jsegment._backends.spec import SMOOTH_FACTORS, Factor, Op, Operands, Roles, Scale, Slot, Spec
from jsegment._backends.xla_scatter import scaled
from jsegment._dtypes import INT32, accumulator, is_inexact
from jsegment._primitive import pairs
from jsegment._primitive.core import bind, primitive
from jsegment._primitive.folding import fold_examples

_NO_RULE = "jsegment's primitive has no derivative of {}. Use it under a custom_jvp."


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, roles: Roles, spec: Spec
) -> tuple[Array, Array | ad.Zero]:
    operands = Operands.named(roles, primals)
    result = bind(spec, operands)
    moved = {r: t for r, t in zip(roles, tangents, strict=True) if not isinstance(t, ad.Zero)}
    linear = {role: tangent for role, tangent in moved.items() if role in Slot.__members__}
    terms = []
    if not is_inexact(spec.dtype):
        linear = {}
    elif spec.factor is Factor.deviation and operands.indices is not None:
        terms = _of_deviation(spec, operands, moved)
    elif linear and (spec.op not in (Op.sum, Op.cumsum) or spec.scale is Scale.rms):
        raise NotImplementedError(_NO_RULE.format(f"{spec.op.name} with scale {spec.scale.name}"))
    # A tie mask is flat wherever it has a slope, and the fill gets no gradient by contract.
    elif (spec.factor in SMOOTH_FACTORS or spec.op is Op.moments) and (
        probed := moved.keys() - linear.keys() - {"fill"}
    ):
        raise NotImplementedError(_NO_RULE.format(f"{spec.factor.name} in its {min(probed)}"))
    calls = [(spec, operands._replace(fill=None).having(r, t)) for r, t in linear.items()]
    paired = linear.keys() == {"table", "weights"} and pairs_gradients(spec, operands)
    terms += pairs.bind(*calls) if paired else [bind(*call) for call in calls]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(operator.add, terms)


def _of_deviation(spec: Spec, operands: Operands[Array], moved: dict[str, Array]) -> list[Array]:
    """A deviation's tangent is a sum of products, whose factors each join the operand like them."""
    wide = accumulator(spec.dtype)
    plain = operands.graph()._replace(
        table=operands.table, weights=operands.weights, segments=operands.segments
    )

    def times(sign: int, factors: dict[Slot, Array | None]) -> Array:
        joined, outside = plain, jnp.asarray(sign, wide)
        for slot, factor in factors.items():
            held = getattr(plain, slot.name)
            if factor is not None and slot is spec.slot:
                outside *= factor.astype(wide)
            elif factor is not None:
                factor = factor.astype(wide)
                joined = joined.having(
                    slot.name, factor if held is None else held.astype(wide) * factor
                )
        return (outside * bind(replace(spec, factor=Factor.none, dtype=wide), joined)).astype(
            spec.dtype
        )

    products = {
        "probe": lambda t: times(1, {Slot.table: t, Slot.weights: operands.probe_weights}),
        "probe_weights": lambda t: times(1, {Slot.table: operands.probe, Slot.weights: t}),
        "center": lambda t: times(-1, {Slot.segments: t}),
        "offset": lambda t: times(-1, {Slot.segments: t}),
    }
    return [products[role](tangent) for role, tangent in moved.items() if role in products]


def _transpose(cotangent: Any, *values: Array, roles: Roles, spec: Spec) -> list[Array | None]:
    if not _has_gradient(cotangent, values):
        return [None] * len(roles)
    (shape,) = (value.aval.shape for value in values if ad.is_undefined_primal(value))
    return _placed(_sum_over_batch(*_transposed(cotangent, values, roles, spec), shape), values)


def _has_gradient(cotangent: Array | ad.Zero, values: Sequence[Array]) -> bool:
    return not isinstance(cotangent, ad.Zero) and any(map(ad.is_undefined_primal, values))


def _placed(gradient: Array, values: Sequence[Array]) -> list[Array | None]:
    return [gradient if ad.is_undefined_primal(value) else None for value in values]


def _transposed(
    cotangent: Array, values: Sequence[Array], roles: Roles, spec: Spec
) -> tuple[Spec, Operands[Array]]:
    """The call that gives the gradient of the one operand that is undefined, for each example."""
    ((linear, aval),) = (
        (role, value.aval)
        for role, value in zip(roles, values, strict=True)
        if isinstance(value, ad.UndefinedPrimal)
    )
    operands = Operands.named(roles, values)._replace(fill=None).having(linear, None)
    if spec.scale is not Scale.none:
        counting = replace(spec, dtype=INT32, scale=Scale.none, factor=Factor.none)
        counts = bind(counting, operands.graph())
        cotangent = scaled(cotangent.astype(accumulator(spec.dtype)), counts, spec.scale)
    if (held := getattr(operands, spec.slot.name)) is not None:
        # A table was mapped to a table, so the cotangent joins it, and does not replace it.
        product = replace(spec, dtype=accumulator(spec.dtype), factor=Factor.none)
        cotangent = bind(product, Operands(operands.ids, table=cotangent, weights=held))
    operands = operands.having(spec.slot.name, cotangent)
    spec = replace(
        spec,
        slot=Slot[linear],
        dtype=aval.dtype,
        scale=Scale.none,
        reverse=spec.op is Op.cumsum and not spec.reverse,
        head_rank=aval.ndim - spec.batch_rank - 1 if linear == "weights" else 0,
    )
    return spec, operands


def _sum_over_batch(spec: Spec, operands: Operands[Array], shape: tuple[int, ...]) -> Array:
    """Runs a sum whose result, of `shape`, may be shared by several examples."""
    full = spec.shape(operands)
    shared = [axis for axis in range(spec.batch_rank) if shape[axis] != full[axis]]
    if not shared:
        return bind(spec, operands)
    if (folded := fold_examples(spec, operands, shared[-1])) is not None:
        return _sum_over_batch(*folded, shape)
    partial = bind(replace(spec, dtype=accumulator(spec.dtype)), operands)
    return partial.sum(shared, keepdims=True).astype(spec.dtype)


def _jvp_of_pair(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, calls: pairs.Calls
) -> tuple[Sequence[Array], Sequence[Array | ad.Zero]]:
    halves = zip(pairs.split(primals, calls), pairs.split(tangents, calls), strict=True)
    each = (_jvp(own, moved, **call._asdict()) for (own, call), (moved, _) in halves)
    results, slopes = zip(*each, strict=True)
    return results, slopes


def _transpose_pair(
    cotangents: Sequence[Any], *values: Array, calls: pairs.Calls
) -> list[Array | None]:
    halves = [(x, *half) for x, half in zip(cotangents, pairs.split(values, calls), strict=True)]
    if not all(_has_gradient(x, own) for x, own, _ in halves):
        return [each for x, own, call in halves for each in _transpose(x, *own, **call._asdict())]
    gradients = pairs.bind(*(_transposed(x, own, *call) for x, own, call in halves))
    return [*_placed(gradients[0], halves[0][1]), *_placed(gradients[1], halves[1][1])]


ad.primitive_jvps.update({primitive: _jvp, pairs.primitive: _jvp_of_pair})
ad.primitive_transposes.update({primitive: _transpose, pairs.primitive: _transpose_pair})
