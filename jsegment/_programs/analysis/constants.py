"""What is known before the run: constants of any dtype, and the zeros of what is learned."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jsegment._dtypes import is_inexact
from jsegment._programs.ir import jaxprs, symbols
from jsegment._programs.ir.atoms import Atom, atoms_of, dtype_of, is_static, shape_of, size_of
from jsegment._programs.ir.keys import LARGEST_CONSTANT
from jsegment._programs.primitives import is_plain, products, rule_of
from jsegment._programs.primitives.regions import if_held_p
from jsegment._programs.primitives.rule import Kind, Site

_DEEPEST = 16  # Equations that zeros are followed through.
_EXACT_INTEGERS = 2**26  # A float64 holds the product of two.
_ADDITIVE = (lax.add_p, lax.sub_p, lax.lt_p, lax.select_n_p, lax.convert_element_type_p)


class Constants:
    def __init__(self, equations: Iterable[JaxprEqn]) -> None:
        self._makers: dict[Var, JaxprEqn] = {}
        self._folded: list[JaxprEqn] = []
        self.variables: set[Var] = set()
        self._values: dict[Var, np.ndarray] = {}
        self._masks: dict[Var, np.ndarray | None] = {}
        for equation in equations:
            self._makers.update(dict.fromkeys(equation.outvars, equation))
            if all(map(self.has, equation.invars)) and _can_fold(equation):
                self._folded.append(equation)
                self.variables.update(equation.outvars)

    def has(self, atom: Atom) -> bool:
        if not isinstance(atom, Literal):
            return atom in self.variables
        return is_static([atom]) and _fits(atom)

    def of(self, atom: Atom) -> np.ndarray:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, dtype_of(atom))
        for equation in () if atom in self._values else jaxprs.dce(self._folded, [atom]):
            if equation.outvars[0] not in self._values:
                results = _fold(equation, list(map(self.of, equation.invars)))
                self._values.update(zip(equation.outvars, results, strict=True))
        return self._values[atom]

    def literal(self, atom: Atom) -> Atom:
        """The atom itself, unless it is a constant."""
        is_folded = isinstance(atom, Var) and atom in self.variables
        return Literal(self.of(atom), atom.aval) if is_folded else atom

    def mask(self, atom: Atom, depth: int = 0) -> np.ndarray | None:
        """False where it is 0 whatever the inputs are, or `None` if that is nowhere."""
        if self.has(atom):
            return _unless_full(self.of(atom) != 0)
        equation = None if isinstance(atom, Literal) else self._makers.get(atom)
        if equation is None or depth > _DEEPEST:
            return None
        if atom not in self._masks:
            self._masks.update(dict.fromkeys(equation.outvars))
            self._follow_zeros(equation, depth + 1)
        return self._masks[atom]

    def with_zeros(self) -> set[Var]:
        """The values in which `mask` has found some so far."""
        return {x for x, mask in self._masks.items() if mask is not None}

    def _follow_zeros(self, equation: JaxprEqn, depth: int) -> None:
        floats = (
            [x for x in equation.invars if is_inexact(dtype_of(x))] if is_plain(equation) else []
        )
        if not (floats and rule_of(equation).keeps_zeros and _can_fold(equation)):
            return
        masks = {id(x): self.mask(x, depth) for x in floats}
        others = (x for x in equation.invars if id(x) not in masks)
        if all(x is None for x in masks.values()) or not all(map(self.has, others)):
            return

        def stand_in(x: Atom) -> Any:
            if id(x) not in masks:
                return self.of(x)
            return np.ones(shape_of(x)) if masks[id(x)] is None else masks[id(x)]

        results = _fold(equation, list(map(stand_in, equation.invars)))
        self._masks.update(
            zip(equation.outvars, (_unless_full(x != 0) for x in results), strict=True)
        )


def _unless_full(mask: np.ndarray) -> np.ndarray | None:
    return None if mask.all() else mask


def _fits(atom: Atom) -> bool:
    return size_of(atom) <= LARGEST_CONSTANT and dtype_of(atom).kind != "c"


def _can_fold(equation: JaxprEqn) -> bool:
    rule = rule_of(equation)
    is_jaxs = rule.kind is not Kind.other and (rule.kind is not Kind.scatter or rule.indices)
    is_pure = (
        is_jaxs
        and rule.kind not in (Kind.call, Kind.custom, Kind.loop)
        and not equation.effects
        and equation.primitive is not if_held_p
    )
    return bool(is_pure and is_plain(equation) and all(map(_fits, atoms_of(equation))))


def _has_quick_form(equation: JaxprEqn, operands: Sequence[np.ndarray]) -> bool:
    rule = rule_of(equation)
    if rule.scalar is None or not rule.takes(equation):
        return False
    if rule.kind is Kind.product:
        return math.prod(products.sizes_of(equation)) <= 4 * LARGEST_CONSTANT
    if all(dtype_of(x) not in (np.int64, np.uint64) for x in atoms_of(equation)):
        return True
    is_small = all(np.all(abs(x.astype(float)) < _EXACT_INTEGERS) for x in operands)
    return is_small and (rule.kind in (Kind.move, Kind.gather) or equation.primitive in _ADDITIVE)


@np.errstate(all="ignore")
def _fold(equation: JaxprEqn, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """By the equation's scalar form where it has one, since JAX would compile it first."""
    result, scalar = equation.outvars[0], rule_of(equation).scalar
    if scalar is None or not _has_quick_form(equation, operands):
        typed = (np.asarray(x, dtype_of(y)) for x, y in zip(operands, equation.invars, strict=True))
        bind = equation.primitive.bind
        with (
            jax.core.eval_context(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            return list(
                map(np.asarray, jax.tree.leaves(bind(*typed, **_unsharded(equation.params))))
            )
    is_wide = any(dtype_of(x).itemsize == 8 for x in atoms_of(equation))
    site = Site(
        scalars=symbols.Scalars(np.dtype(np.float64 if is_wide else np.float32)),
        params=equation.params,
        shape=shape_of(result),
        dtype=dtype_of(result),
        operand_dtypes=tuple(map(dtype_of, equation.invars)),
    )
    values = []
    for x, made in zip(
        equation.outvars, site.run(scalar, map(symbols.constants, operands)), strict=True
    ):
        exact = made["scale"].astype(np.int64) if dtype_of(x).kind in "iu" else made["scale"]
        values.append(exact.astype(dtype_of(x)))
    return values


def _unsharded(params: dict[str, Any]) -> dict[str, Any]:
    return params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
