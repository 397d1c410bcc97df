"""The variables and literals of a jaxpr."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Any  # A `Var` or a `Literal`, whose abstract value is an array's.
Shape = tuple[int, ...]


def shape_of(atom: Atom) -> Shape:
    return atom.aval.shape


def size_of(atom: Atom) -> int:
    return math.prod(atom.aval.shape)


def dtype_of(atom: Atom) -> np.dtype:
    return atom.aval.dtype


def bytes_of(atom: Atom) -> int:
    return size_of(atom) * atom.aval.dtype.itemsize


def atoms_of(equation: JaxprEqn) -> list[Atom]:
    return [*equation.invars, *equation.outvars]


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def like(atom: Atom, shape: Shape | None = None, dtype: np.dtype | None = None) -> Var:
    """A new variable of the same rank, which varies over the same devices."""
    aval = atom.aval
    return Var(aval.update(shape=shape or aval.shape, dtype=aval.dtype if dtype is None else dtype))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_static(atoms: Iterable[Atom]) -> bool:
    """Whether these are arrays with sizes that are known and not 0, and no explicit sharding."""
    return all(
        isinstance(aval, jax.core.ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and not any(aval.sharding.spec.partitions)
        for aval in (x.aval for x in atoms)
    )
