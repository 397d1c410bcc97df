"""The record of one primitive."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jsegment._backends.spec import Op
from jsegment._programs.ir.atoms import Atom, Shape, resized, shape_of
from jsegment._programs.ir.symbols import Scalars, Symbols

COMBINED = {Op.sum: jnp.add, Op.max: jnp.maximum, Op.min: jnp.minimum}


class Kind(enum.Enum):
    move = enum.auto()  # It only copies elements.
    elementwise = enum.auto()
    reduction = enum.auto()
    product = enum.auto()
    gather = enum.auto()
    scatter = enum.auto()
    call = enum.auto()  # It only groups the equations of its body.
    custom = enum.auto()  # The same, once no derivative will be taken.
    loop = enum.auto()
    other = enum.auto()


class Tiling(NamedTuple):
    """A way to run an equation in blocks: an axis of each operand, or `None` for all of it.

    The blocks' results are joined along `result`. Where that is `None`, they are combined into
    totals, and the equation is a *sink*.
    """

    operands: tuple[int | None, ...]
    result: int | None

    def axes(self, equation: JaxprEqn) -> Iterator[tuple[Atom, int]]:
        """The operands and results that it tiles, each with its axis."""
        for atom, axis in zip(equation.invars, self.operands, strict=True):
            if axis is not None:
                yield atom, axis
        if self.result is not None:
            yield from ((atom, self.result) for atom in equation.outvars)

    def length(self, equation: JaxprEqn) -> int:
        atom, axis = next(self.axes(equation))
        return shape_of(atom)[axis]

    def numbers_rows(self, equation: JaxprEqn) -> bool:
        """Then a block's result depends on where it starts."""
        return equation.primitive is lax.iota_p and equation.params["dimension"] == self.result


class Layout(NamedTuple):
    """Where an array has its batch axes, and those of its rows. The others are its columns."""

    shape: Shape
    batch: Shape
    rows: Shape

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.rows)

    @property
    def examples(self) -> int:
        return math.prod(self.shape[axis] for axis in self.batch)

    @property
    def columns(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.column_axes)

    @property
    def column_axes(self) -> Shape:
        leading = (*self.batch, *self.rows)
        return tuple(axis for axis in range(len(self.shape)) if axis not in leading)

    @property
    def order(self) -> Shape:
        return (*self.batch, *self.rows, *self.column_axes)

    def flatten(self, array: Any) -> Any:
        """To `[examples, length, *columns]`, for an array of JAX's or of NumPy's."""
        return array.transpose(self.order).reshape(self.examples, self.length, *self.columns)

    def restore(self, flat: Any) -> Any:
        shape = [self.shape[axis] for axis in self.order]
        return flat.reshape(shape).transpose(np.argsort(self.order).tolist())

    def with_length(self, length: int) -> "Layout":
        shape = tuple(1 if axis in self.rows else size for axis, size in enumerate(self.shape))
        return self._replace(shape=resized(shape, self.rows[0], length))


class Indexing(NamedTuple):
    """A gather or a scatter of whole rows. Flattened, its three arrays have the same batch."""

    table: Atom | None  # What it reads, or what a scatter starts from.
    ids: Atom  # Its columns are the indices into each of the table's axes of rows.
    rows: Atom  # What it makes, or what a scatter is given.
    of_table: Layout
    of_ids: Layout
    of_rows: Layout
    op: Op | None  # What a scatter combines rows by.
    clamps: bool  # Otherwise an id out of range reads `fill`, or is dropped.
    fill: float = 0.0
    ordered: bool = False

    def form(self) -> "Indexing":
        """Without its atoms, so that it is equal in equal layers."""
        return self._replace(table=None, ids=None, rows=None)


class Site(NamedTuple):
    """An equation as one row meets it."""

    scalars: Scalars
    params: dict[str, Any]
    shape: Shape  # Of its first result.
    dtype: np.dtype
    operand_dtypes: tuple[np.dtype, ...]

    def run(self, scalar: "ScalarForm", operands: Iterable[Symbols]) -> list[Symbols]:
        results = scalar(self, *operands)
        return results if isinstance(results, list) else [np.broadcast_to(results, self.shape)]


ScalarForm = Callable[..., Symbols | list[Symbols]]  # Takes a `Site`, and the operands' symbols.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    kind: Kind
    params: frozenset[str] | None = None  # Those that it understands, or `None` for any.
    tilings: Callable[[JaxprEqn], Iterable[Tiling]] | None = None
    resize: Callable[[JaxprEqn, Tiling, int], dict[str, Any]] | None = None
    op: Callable[[JaxprEqn], Op] | None = None  # What joins the blocks of a sink.

    scalar: ScalarForm | None = None
    takes: Callable[[JaxprEqn], bool] = lambda _: True  # Whether `scalar` does.
    indices: slice | None = None  # The operands that `scalar` needs as constants.
    cost: float = 1  # In multiply-adds of a tape, for each element of its largest array.

    # The operands in each of which it is linear, with the others fixed.
    linear: Callable[[JaxprEqn], Iterable[int]] = lambda _: ()
    keeps_zeros: bool = False  # Whether it only moves, adds and multiplies its floats.
    decode: Callable[[JaxprEqn], Indexing | None] | None = None
    decompose: Callable[[JaxprEqn], Callable[..., Any] | None] | None = None  # For the kernels.
    bodies: tuple[str, ...] = ()  # The parameters that hold jaxprs which are entered.


def names(words: str = "") -> frozenset[str]:
    return frozenset(words.split())


def first(_: JaxprEqn) -> Shape:
    return (0,)


def aligned(equation: JaxprEqn, *without: int) -> Iterator[Tiling]:
    """Each axis keeps its place and its size. An operand that lacks it is broadcast."""
    shapes = list(map(shape_of, equation.invars))
    for axis, size in enumerate(shape_of(equation.outvars[0])):
        has = [shape[axis : axis + 1] == (size,) for shape in shapes]
        if axis not in without and any(has):
            yield Tiling(tuple(axis if each else None for each in has), axis)


def aligned_except(parameter: str) -> Callable[[JaxprEqn], Iterator[Tiling]]:
    return lambda equation: aligned(equation, *np.ravel(equation.params[parameter]).tolist())


def sized_by(parameter: str) -> Callable[[JaxprEqn, Tiling, int], dict[str, Any]]:
    """For a parameter that has a size for each axis of the result."""
    return lambda equation, tiling, size: {
        parameter: resized(equation.params[parameter], tiling.result or 0, size)
    }
