"""Two primitives of the rewriter's own. Each is gone before the program is lowered."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jsegment._programs.ir import jaxprs
from jsegment._programs.primitives.rule import Kind, Rule, Tiling, aligned


class Runner(enum.Enum):
    tape = enum.auto()
    loop = enum.auto()
    xla = enum.auto()  # All the rows at once.


class Region(NamedTuple):
    """Work that treats each row on its own, apart from its sinks. These are its parameters."""

    body: Jaxpr
    tilings: tuple[Tiling, ...]  # For each equation.
    length: int
    runner: Runner
    block: int | None  # The rows in a block of the loop.
    flops: float
    # The places of the equations whose results must have the same bits in every region, and of
    # those in which 0 times an infinity must stay NaN.
    pinned: frozenset[int]
    watched: frozenset[int]
    masks: tuple[np.ndarray | None, ...]  # For each operand, false where it is known to be 0.

    @staticmethod
    def of(equation: JaxprEqn) -> "Region":
        return Region(**equation.params)


region_p = Primitive("jsegment_region")
region_p.multiple_results = True
region_p.def_abstract_eval(lambda *_, body, **__: [x.aval for x in body.outvars])
region_p.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
# So that a test can run the program between two passes.
mlir.register_lowering(region_p, mlir.lower_fun(lambda *x, body, **_: jaxprs.evaluate(body, *x)))

# Of two equal values, the first if the platform can hold `size` bytes, and otherwise the second.
# A derivative follows the second, which is computed again from the function's inputs.
if_held_p = Primitive("jsegment_if_held")
if_held_p.def_abstract_eval(lambda _, again, size: again)
if_held_p.def_impl(lambda _, again, size: again)
ad.defjvp(if_held_p, None, lambda tangent, *_, size: tangent)
batching.defbroadcasting(if_held_p)
mlir.register_lowering(if_held_p, lambda _, held, again, size: [again])

RULES: dict[Any, Rule] = {if_held_p: Rule(kind=Kind.elementwise, tilings=aligned, cost=0)}
