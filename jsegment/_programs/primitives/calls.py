"""Primitives that hold other programs."""

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jsegment._programs.primitives.rule import Kind, Rule

PLAIN_CALL: Any = getattr(primitives, "eval_jaxpr_p", None) or primitives.closed_call_p

RULES: dict[Any, Rule] = {
    primitives.jit_p: Rule(kind=Kind.call, bodies=("jaxpr",)),
    PLAIN_CALL: Rule(kind=Kind.call, bodies=("call_jaxpr",)),
    primitives.custom_jvp_call_p: Rule(kind=Kind.custom, bodies=("call_jaxpr",)),
    primitives.custom_vjp_call_p: Rule(kind=Kind.custom, bodies=("call_jaxpr",)),
    primitives.remat_p: Rule(kind=Kind.custom, bodies=("jaxpr",)),
    lax.scan_p: Rule(kind=Kind.loop, bodies=("jaxpr",)),
    lax.while_p: Rule(kind=Kind.loop, bodies=("cond_jaxpr", "body_jaxpr")),
    lax.cond_p: Rule(kind=Kind.loop, bodies=("branches",)),
    lax.linear_solve_p: Rule(kind=Kind.loop, bodies=("jaxprs",)),
    "shard_map": Rule(kind=Kind.loop, bodies=("jaxpr",)),
}


def has_options(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` whose shardings, layouts or compiler options inlining would lose."""
    if equation.primitive is not primitives.jit_p:
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    return any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(options)


def scan_counts(scan: JaxprEqn) -> tuple[int, int]:
    """Those of its constants and of its carry."""
    if "num_consts" in scan.params:
        return scan.params["num_consts"], scan.params["num_carry"]
    constants, carry, _ = scan.params["ft_in"].unpack()
    return len(constants), len(carry)


def passed_on(equation: JaxprEqn, parameter: str) -> slice:
    """The operands that are the first inputs of a body, at every step."""
    params = equation.params
    if equation.primitive is lax.scan_p:
        return slice(scan_counts(equation)[0])
    if equation.primitive is lax.while_p:
        first = params["cond_nconsts"]
        return (
            slice(first)
            if parameter == "cond_jaxpr"
            else slice(first, first + params["body_nconsts"])
        )
    if equation.primitive is lax.cond_p:
        return slice(1, None)
    return slice(0 if equation.primitive is lax.linear_solve_p else None)
