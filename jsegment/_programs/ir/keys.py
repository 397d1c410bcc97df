"""Keys that are equal for programs, or equations, that compute the same."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jsegment._programs.ir.atoms import Atom, size_of
from jsegment._programs.ir.jaxprs import open_jaxpr

LARGEST_CONSTANT = 2**18  # The elements of an array whose values are looked at.
_program_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def key_of(value: Any) -> Hashable:
    """For a program or a parameter. Arrays count by their identity."""
    if value is None or type(value) in (int, str, bool):
        return value
    if isinstance(value, tuple | list):
        return type(value), *map(key_of, value)
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _program_keys.get(value) or _program_keys.setdefault(value, _program_key(value))
    if isinstance(value, float | np.floating):  # NaN is itself, and -0 is not 0.
        return repr(value)
    return value if isinstance(value, Hashable) else id(value)


def equation_key(equation: JaxprEqn, name: Callable[[Var], Hashable] = lambda x: x) -> Hashable:
    operands = tuple(atom_key(x, name) for x in equation.invars)
    params = (*equation.params, *map(key_of, equation.params.values()))
    return equation.primitive, operands, params, equation.ctx


def atom_key(atom: Atom, name: Callable[[Var], Hashable] = lambda x: x) -> Hashable:
    if not isinstance(atom, Literal):
        return name(atom)
    aval: Any = atom.aval
    by_value = size_of(atom) <= LARGEST_CONSTANT and isinstance(aval.dtype, np.dtype)
    return aval, np.asarray(atom.val).tobytes() if by_value else id(atom.val)


def _program_key(program: Any) -> Hashable:
    inner = open_jaxpr(program)
    inputs = [*inner.constvars, *inner.invars]
    made = (x for equation in inner.eqns for x in equation.outvars)
    number = {x: place for place, x in enumerate([*inputs, *made])}.__getitem__
    return (
        tuple(x.aval for x in inputs),
        tuple(map(id, getattr(program, "consts", ()))),
        tuple(equation_key(equation, number) for equation in inner.eqns),
        tuple(atom_key(x, number) for x in inner.outvars),
    )
