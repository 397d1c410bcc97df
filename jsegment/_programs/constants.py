"""The small values of a program that depend on none of its inputs."""

from collections.abc import Iterable

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jsegment._programs.jaxprs import Atom, is_static, shape_of, size_of, variables
from jsegment._programs.policy import LARGEST_CONSTANT
from jsegment._programs.tapes import rules, symbols


class Constants:
    def __init__(self, equations: Iterable[JaxprEqn]) -> None:
        self.makers: dict[Var, JaxprEqn] = {}
        self._values: dict[Var, np.ndarray] = {}
        for equation in equations:
            known = all(x in self.makers for x in variables(equation.invars))
            if known and _can_fold(equation):
                self.makers.update(dict.fromkeys(equation.outvars, equation))

    def of(self, atom: Atom) -> np.ndarray | None:
        """In float64."""
        if isinstance(atom, Literal):
            return np.asarray(atom.val, np.float64) if size_of(atom) <= LARGEST_CONSTANT else None
        if atom in self.makers and atom not in self._values:
            equation = self.makers[atom]
            operands = [symbols.constants(self.of(x)) for x in equation.invars]
            graph = symbols.Graph(_float_of(equation))
            results = rules.evaluate(graph, equation, shape_of(equation.outvars[0]), operands)
            pairs = zip(equation.outvars, results, strict=True)
            self._values |= {x: y["scale"].astype(atom.aval.dtype).astype(float) for x, y in pairs}
        return self._values.get(atom)


def _float_of(equation: JaxprEqn) -> np.dtype:
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    return np.dtype(np.float64 if any(x.aval.dtype == np.float64 for x in atoms) else np.float32)


def _can_fold(equation: JaxprEqn) -> bool:
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    if not is_static(atoms) or not all(0 < size_of(x) <= LARGEST_CONSTANT for x in atoms):
        return False
    if equation.primitive.name == "convert_element_type":
        return bool(atoms[0].aval.dtype.kind in "bif" and atoms[1].aval.dtype.char in "fd")
    return rules.has_rule(equation, _float_of(equation))
