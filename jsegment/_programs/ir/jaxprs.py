"""Reads, prunes, traces and runs jaxprs."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jsegment._programs.ir.atoms import Atom, atoms_of, variables

_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))


def walk(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and all those inside them."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from walk(inner.eqns)


def program(
    like: Jaxpr, inputs: Iterable[Atom], equations: Iterable[JaxprEqn], outputs: Iterable[Atom]
) -> Jaxpr:
    """A pure jaxpr with no constants, and the debug information of `like`."""
    return like.replace(
        constvars=[], invars=[*inputs], eqns=[*equations], outvars=[*outputs], effects=frozenset()
    )


def open_jaxpr(body: Any) -> Jaxpr:
    return getattr(body, "jaxpr", body)


def map_bodies(function: Callable[[Jaxpr], Jaxpr], bodies: Any) -> Any:
    """For a parameter that is a jaxpr, open or closed, or any nest of tuples of them."""
    if not isinstance(bodies, Jaxpr | ClosedJaxpr):
        parts = (map_bodies(function, body) for body in bodies or ())
        return bodies and getattr(bodies, "_make", tuple)(parts)
    old = open_jaxpr(bodies)
    new = function(old)
    return bodies if new is old else new if old is bodies else bodies.replace(jaxpr=new)


def free(equations: Sequence[JaxprEqn], outputs: Iterable[Atom] = ()) -> list[Atom]:
    """The variables that are read but not made, in the order of their first use."""
    made = {x for equation in equations for x in equation.outvars}
    read = variables([*(x for equation in equations for x in equation.invars), *outputs])
    return [x for x in dict.fromkeys(read) if x not in made]


def dce(equations: Sequence[JaxprEqn], outputs: Iterable[Atom]) -> list[JaxprEqn]:
    """Those that have effects, or that the outputs need."""
    live, kept = set(variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def readers_of(jaxpr: Jaxpr) -> dict[Var, list[JaxprEqn | None]]:
    """`None` stands for the jaxpr's caller."""
    readers = defaultdict(list)
    for equation in (*jaxpr.eqns, None):
        for x in dict.fromkeys(variables(jaxpr.outvars if equation is None else equation.invars)):
            readers[x].append(equation)
    return readers


def evaluate(jaxpr: Jaxpr, *inputs: object) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)


def bits_of(jaxpr: Jaxpr) -> contextlib.AbstractContextManager[object]:
    """64-bit mode if the program was traced in it, which its equations do not record."""
    atoms = (x for equation in walk(jaxpr.eqns) for x in atoms_of(equation))
    if not jax.enable_x64.value and any(getattr(x.aval, "dtype", None) in _WIDE for x in atoms):
        return jax.enable_x64()
    return contextlib.nullcontext()


def traced(function: Callable[..., object], avals: Iterable[object]) -> ClosedJaxpr:
    with jax.disable_jit(False):
        return jax.make_jaxpr(function)(*avals)
