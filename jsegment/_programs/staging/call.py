"""A call of a pure program, which is rewritten once it is differentiated and has a platform.

A rewrite that is right for values need not be right for their derivatives, so it comes last.
"""

import functools
import sys
from types import FrameType
from typing import Any

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import mlir

from jsegment._backends import why_no_kernels
from jsegment._backends.choice import Platform
from jsegment._primitive.lowering import memory_of, platform_of
from jsegment._programs import cost, pipeline
from jsegment._programs.cost import Limits
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.keys import key_of
from jsegment._programs.passes.inline import Inliner
from jsegment._programs.primitives.rule import Kind


class _Call(Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        if not params["limits"].wants_blocks and _has_automatic_checks(sys._getframe(1)):
            raise TypeError(
                "checkify's automatic checks cannot see into accelerate, and would pass whatever "
                "happened there. Write accelerate(checkify(fn, errors)), or use only user_checks."
            )
        return super().bind(*operands, **params)


def _has_automatic_checks(caller: FrameType) -> bool:
    """checkify binds a primitive that it does not know, and has no public way to add a rule."""
    if caller.f_code.co_name != "default_checkify_rule" or caller.f_back is None:
        return False
    return not caller.f_back.f_locals["enabled_errors"] <= checkify.user_checks


primitive = _Call("jsegment_call")
primitive.multiple_results = True


def machine_for(limits: Limits, platform: Platform, memory: int | None) -> cost.Machine:
    asked = "implementation='xla' asks for XLA" if limits.implementation == "xla" else None
    return cost.machine_for(limits, platform, memory, asked or why_no_kernels(platform))


class _Keyed:
    """Eager code traces its function at each call, and must not compile it each time."""

    def __init__(self, program: Jaxpr) -> None:
        self.program = Inliner([Kind.call, Kind.custom]).run(program)
        self._key = key_of(self.program)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self._key == other._key


@functools.partial(jax.jit, static_argnums=(0, 1))
def _accelerated(keyed: _Keyed, limits: Limits, *operands: Array) -> list[Array]:
    return primitive.bind(*operands, program=keyed.program, limits=limits)


@primitive.def_impl
def _run(*operands: Array, program: Jaxpr, limits: Limits) -> list[Array]:
    with jax.disable_jit(False), jaxprs.bits_of(program):
        return _accelerated(_Keyed(program), limits, *operands)


@primitive.def_abstract_eval
def _result_types(*_: object, program: Jaxpr, limits: Limits) -> list[Any]:
    return [x.aval for x in program.outvars]


def _lower(
    name: str, ctx: mlir.LoweringRuleContext, *values: Any, program: Jaxpr, limits: Limits
) -> Any:
    jaxpr, _ = pipeline.rewrite(
        program, machine_for(limits, platform_of(name, ctx), memory_of(ctx))
    )
    with jaxprs.bits_of(program):
        return mlir.lower_fun(functools.partial(jaxprs.evaluate, jaxpr))(ctx, *values)


# The rewrite opens any composite primitive in the program, so JAX need not.
primitive.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
mlir.register_lowering(primitive, functools.partial(_lower, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform), _platform)
