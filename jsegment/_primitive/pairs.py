"""Two calls of the main primitive as one equation, so that a kernel can run both in one pass.

The two terms of a weighted gather's tangent are such a pair, and its transpose is the pair of the
gradients. Any other rule or back end treats the calls one at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval
from jaxlib.mlir import ir

from jsegment._backends import cpu, decide
from jsegment._backends.choice import Route
from jsegment._backends.protocol import Lowered
from jsegment._backends.spec import Operands, Roles, Shapes, Slot, Spec
from jsegment._primitive import core
from jsegment._primitive.lowering import platform_of

T = TypeVar("T")


class Call(NamedTuple):
    """The parameters of the main primitive."""

    roles: Roles
    spec: Spec


Calls = tuple[Call, Call]
primitive = Primitive("jsegment_pair")
primitive.multiple_results = True


def bind(first: tuple[Spec, Operands[Array]], second: tuple[Spec, Operands[Array]]) -> list[Array]:
    values, calls = [], []
    for spec, operands in first, second:
        present = operands.present()
        values += core.varying_alike([*present.values()])
        calls.append(Call(tuple(present), spec))
    return primitive.bind(*values, calls=tuple(calls))


def split(values: Sequence[T], calls: Calls) -> list[tuple[Sequence[T], Call]]:
    """Gives each call its own operands."""
    middle = len(calls[0].roles)
    return [(values[:middle], calls[0]), (values[middle:], calls[1])]


@primitive.def_impl
def _apart(*values: Array, calls: Calls) -> list[Array]:
    return [core.primitive.bind(*own, **call._asdict()) for own, call in split(values, calls)]


@primitive.def_abstract_eval
def _result_types(*avals: ShapedArray, calls: Calls) -> list[ShapedArray]:
    return [core.result_type(*own, **call._asdict()) for own, call in split(avals, calls)]


def _batch(
    values: Sequence[Array], axes: Sequence[int | None], *, calls: Calls
) -> tuple[Sequence[Array], Sequence[int | None]]:
    batched = (
        core.batch(own, mapped, **call._asdict())
        if any(axis is not None for axis in mapped)
        else (core.primitive.bind(*own, **call._asdict()), None)
        for (own, call), (mapped, _) in zip(split(values, calls), split(axes, calls), strict=True)
    )
    results, result_axes = zip(*batched, strict=True)
    return results, result_axes


def _prune(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    """A gradient that nothing reads, such as a frozen table's, must cost nothing."""
    equation = others[-1]  # What comes before it depends on the version of JAX.
    calls = equation.params["calls"]
    needed = [each for each, call in zip(used, calls, strict=True) for _ in call.roles]
    if all(used) or not any(used):
        return needed, equation if any(used) else None
    kept = used.index(True)
    own, call = split(equation.invars, calls)[kept]
    return needed, equation.replace(own, [equation.outvars[kept]], core.primitive, call._asdict())


def _lower_on_cpu(ctx: mlir.LoweringRuleContext, *values: ir.Value, calls: Calls) -> Lowered:
    table, weights = (
        (call.spec, cast(Shapes, Operands.named(call.roles, own)))
        for own, call in split(ctx.avals_in, calls)
    )
    if (table[0].slot, weights[0].slot) == (Slot.table, Slot.weights) and all(
        decide(*call, platform_of("cpu", ctx)).route is Route.cpu for call in (table, weights)
    ):
        return cpu.lower_pair(ctx, values, table, weights)
    return mlir.lower_fun(_apart)(ctx, *values, calls=calls)


batching.primitive_batchers[primitive] = _batch
partial_eval.dce_rules[primitive] = _prune
mlir.register_lowering(primitive, mlir.lower_fun(_apart))
mlir.register_lowering(primitive, _lower_on_cpu, "cpu")
