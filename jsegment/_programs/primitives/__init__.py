"""One table, with a record for each primitive that the passes know. Any other ends a region."""

import functools
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from jsegment._programs.ir.atoms import Shape, atoms_of, is_static, resized, shape_of
from jsegment._programs.ir.jaxprs import walk
from jsegment._programs.primitives import (
    calls,
    elementwise,
    indexing,
    moves,
    products,
    reductions,
    regions,
    sparse,
    special,
)
from jsegment._programs.primitives.rule import Indexing, Kind, Rule, Tiling

_MODULES = (calls, elementwise, indexing, moves, products, reductions, regions, sparse, special)
# The few primitives that JAX does not export are keyed by name.
TABLE: dict[Any, Rule] = {key: rule for module in _MODULES for key, rule in module.RULES.items()}
# Why each of the other primitives of `lax` has none.
LEFT_OUT = {
    name: reason
    for reason, words in {
        "it mixes neighbouring elements": "conv_general_dilated fft reduce_window "
        "reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add "
        "select_and_scatter select_and_scatter_add",
        "it works between devices": "all_gather all_to_all axis_index device_put pmax pmin "
        "ppermute psum ragged_all_to_all sharding_constraint",
        "it only orders other work": "after_all create_token dce_sink optimization_barrier",
        "its result depends on the size of its array": "approx_top_k rng_bit_generator rng_uniform",
        "it reduces by a function of the caller's": "reduce",
    }.items()
    for name in words.split()
}
_MOST_UNROLLED = 256  # Equations.
_UNKNOWN = Rule(kind=Kind.other)


def rule_of(equation: JaxprEqn) -> Rule:
    """A record declines an equation with a parameter that it does not know."""
    rule = TABLE.get(equation.primitive) or TABLE.get(equation.primitive.name, _UNKNOWN)
    return rule if rule.params is None or equation.params.keys() <= rule.params else _UNKNOWN


@functools.lru_cache(2**15)
def is_plain(equation: JaxprEqn) -> bool:
    """Whether its arrays have fixed sizes, and nothing says where it must run."""
    return not getattr(equation.ctx, "compute_type", None) and is_static(atoms_of(equation))


@functools.lru_cache(2**15)
def tilings_of(equation: JaxprEqn) -> tuple[Tiling, ...]:
    """Along its axes that are longer than 1."""
    tilings = rule_of(equation).tilings
    if tilings is None or not is_plain(equation):
        return ()
    return tuple(x for x in tilings(equation) if x.length(equation) > 1)


@functools.lru_cache(2**15)
def indexing_of(equation: JaxprEqn) -> Indexing | None:
    decode = rule_of(equation).decode
    return decode(equation) if decode and is_plain(equation) else None


def is_short_scan(equation: JaxprEqn) -> bool:
    """Whether it is a few steps of arithmetic, as in a polynomial, which can be unrolled."""
    if equation.primitive is not lax.scan_p or not is_plain(equation) or equation.effects:
        return False
    body, length = equation.params["jaxpr"], equation.params["length"]
    kinds = [rule_of(x).kind for x in walk(body.eqns)]
    has_all = (len(body.in_avals), len(body.out_avals)) == (
        len(equation.invars),
        len(equation.outvars),
    )
    is_arithmetic = {*kinds} <= {Kind.move, Kind.elementwise, Kind.call, Kind.custom}
    return has_all and is_arithmetic and 0 < length * max(len(kinds), 1) <= _MOST_UNROLLED


def params_for(equation: JaxprEqn, tiling: Tiling, size: int) -> dict[str, Any]:
    """The parameters that give the result this size along the tiling."""
    resize = rule_of(equation).resize
    if resize is None or tiling.result is None:
        return equation.params
    return equation.params | resize(equation, tiling, size)


def shapes_for(equation: JaxprEqn, tiling: Tiling, size: int) -> list[Shape]:
    axis = tiling.result
    return [x if axis is None else resized(x, axis, size) for x in map(shape_of, equation.outvars)]


def clear_caches() -> None:
    """They hold on to equations, and so to whole programs."""
    for cached in (is_plain, tilings_of, indexing_of):
        cached.cache_clear()
