"""Reads what a program's values are made of: gathers, products, and operations on each row."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.lax import GatherScatterMode

from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32_MAX
from jsegment._programs import pieces
from jsegment._programs.jaxprs import Atom, Shape, is_static, shape_of, size_of, variables
from jsegment._programs.pieces import Index, Node, Rows, call
from jsegment._programs.policy import is_small

# Products of these may be taken in another order. float16 would overflow in other places.
REARRANGED = tuple(map(np.dtype, (np.float32, np.float64, jnp.bfloat16)))
TAKEN = (*REARRANGED, np.dtype(np.float16), np.dtype(np.int32))  # By the kernels.
_DEEPEST = 8  # Equations to look back through, which bounds the work on any program.
_MODES = (
    GatherScatterMode.CLIP,
    GatherScatterMode.FILL_OR_DROP,
    GatherScatterMode.PROMISE_IN_BOUNDS,
)


class Multiplicand(NamedTuple):
    """It has as many axes as its product, and broadcasts to it."""

    value: Node
    shape: Shape
    rows: Rows | None = None  # The same value, if it is a gather.


class RowOp(NamedTuple):
    """An equation that treats each row on its own, for any number of rows."""

    apply: Callable[[Node], Node]
    axis: int  # Of the rows in its result.


class Indexed(NamedTuple):
    """A gather or a scatter, as one of whole rows by one vector of ids."""

    ids: Index
    axis: int
    span: int  # How many axes of its rows run over the edges.
    table: Shape  # These two have one axis in the place of several.
    rows: Shape


def merged(shape: Shape, axis: int, span: int) -> Shape:
    return (*shape[:axis], math.prod(shape[axis : axis + span]), *shape[axis + span :])


def index_of(equation: JaxprEqn, rows: Atom) -> Indexed | None:
    """The ids may have any rank, and may point into several neighbouring axes."""
    operands: list[Atom] = list(equation.invars)
    (table, array, *_), mode = operands, equation.params["mode"]
    windows, collapsed, mapped, batched, index_batched = map(
        tuple, equation.params["dimension_numbers"]
    )
    whole, moved = shape_of(table), shape_of(rows)
    axis, depth, span = min(mapped, default=0), len(mapped), len(shape_of(array)) - 1 - len(batched)
    flat_table, flat_rows = merged(whole, axis, depth), merged(moved, axis, span)
    if (
        min(depth, span) < 1
        or not collapsed == tuple(sorted(mapped)) == tuple(range(axis, axis + depth))
        or windows
        != tuple(x for x in range(len(moved)) if x not in (*batched, *range(axis, axis + span)))
        or flat_rows[:axis] + flat_rows[axis + 1 :] != flat_table[:axis] + flat_table[axis + 1 :]
        or (*batched, axis) != tuple(sorted((*batched, axis)))
        or index_batched != tuple(range(len(batched)))
        or mode not in _MODES
        or max(flat_table[axis], flat_rows[axis]) > INT32_MAX - 2
    ):
        return None
    if depth > 1:
        gathers = equation.primitive.name == "gather"
        clips = mode is GatherScatterMode.CLIP or (
            gathers and mode is GatherScatterMode.PROMISE_IN_BOUNDS
        )
        places = tuple(x - axis for x in mapped)
        array = call(
            pieces.raveled, array, sizes=whole[axis : axis + depth], places=places, clips=clips
        )
    elif array.aval.dtype not in (np.int32, np.int64):
        array = call(narrow, array)
    batch = tuple(whole[each] if each in batched else 1 for each in range(axis)) if batched else ()
    ordered = equation.params["indices_are_sorted"] and depth == span == 1
    return Indexed(
        Index(array, flat_table[axis], mode, batch, ordered), axis, span, flat_table, flat_rows
    )


def row_op(equation: JaxprEqn, result: Atom, axis: int, shared: bool) -> RowOp | None:
    """For rows on `axis` of its first operand. Leading axes may move if the index is `shared`."""
    name, params = equation.primitive.name, equation.params
    before, after = shape_of(equation.invars[0]), shape_of(result)
    if name == "transpose" and shared:
        order = tuple(params["permutation"])
        return RowOp(lambda x: call(lax.transpose, x, permutation=order), order.index(axis))
    if before[: axis + 1] != after[: axis + 1]:
        return None
    if name == "broadcast_in_dim":
        in_order = list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"])
        name = "squeeze" if in_order and math.prod(before) == math.prod(after) else name
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        tail = after[axis + 1 :]
        return RowOp(lambda x: call(pieces.reshaped, x, tail=tail, keeps=axis + 1), axis)
    if name == "slice":
        steps = params["strides"] or (1,) * len(before)
        bounds = list(zip(params["start_indices"], params["limit_indices"], steps, strict=True))
    elif name == "split":
        start = sum(params["sizes"][: equation.outvars.index(result)])
        bounds = [(0, size, 1) for size in before]
        bounds[params["axis"]] = start, start + after[params["axis"]], 1
    else:
        return None
    return RowOp(lambda x: call(pieces.sliced, x, tail=tuple(bounds[axis + 1 :])), axis)


class Contraction(NamedTuple):
    """A `dot_general`, seen from its operand number `side`."""

    equation: JaxprEqn
    side: int

    @property
    def own(self) -> Atom:
        return self.equation.invars[self.side]

    @property
    def other(self) -> Atom:
        return self.equation.invars[1 - self.side]

    def options(self) -> dict[str, Any]:
        params = self.equation.params
        dimensions = tuple(tuple(map(tuple, pair)) for pair in params["dimension_numbers"])
        return {"side": self.side, "dimensions": dimensions, "precision": params["precision"]}

    def flops(self) -> int:
        summed = self.equation.params["dimension_numbers"][0][self.side]
        terms = math.prod(shape_of(self.own)[axis] for axis in summed)
        return 2 * terms * size_of(self.equation.outvars[0])

    def partner(self, axis: int) -> int | None:
        """The axis of the other operand that this one is summed with."""
        summed = self.equation.params["dimension_numbers"][0]
        return dict(zip(summed[self.side], summed[1 - self.side], strict=True)).get(axis)

    def free(self) -> dict[int, int]:
        """Where each axis that only this operand has stands in the result."""
        summed, batch = self.equation.params["dimension_numbers"]
        left, right = (
            [axis for axis in range(len(shape_of(x))) if axis not in (*summed[side], *batch[side])]
            for side, x in enumerate(self.equation.invars)
        )
        first = len(batch[0]) + self.side * len(left)
        return {axis: first + place for place, axis in enumerate((left, right)[self.side])}

    def places(self) -> dict[int, int]:
        """Where each axis that is not summed stands in the result."""
        batch = self.equation.params["dimension_numbers"][1][self.side]
        return {axis: place for place, axis in enumerate(batch)} | self.free()


def contractions(equation: JaxprEqn | None) -> list[Contraction]:
    """Both views of a `dot_general` whose sums may be taken in another order."""
    if equation is None or equation.primitive.name != "dot_general":
        return []
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    dtypes = {x.aval.dtype for x in atoms}
    plain = len(dtypes) == 1 and dtypes <= set(REARRANGED)
    return [Contraction(equation, side) for side in (0, 1)] if plain else []


class Forms:
    """Knows the equation that made each variable so far, and who reads those of the program."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._makers: dict[Var, JaxprEqn] = {}
        self.context: object = None  # Of the equation at hand. Nothing moves out of another.
        self.readers: dict[Var, list[JaxprEqn | None]] = defaultdict(list)
        for equation in (*jaxpr.eqns, None):
            for x in variables(jaxpr.outvars if equation is None else equation.invars):
                self.readers[x].append(equation)

    def learn(self, equation: JaxprEqn) -> None:
        self._makers.update(dict.fromkeys(equation.outvars, equation))

    def is_input(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom not in self._makers

    def has_one_reader(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or len(self.readers[atom]) <= 1

    def maker(self, atom: Atom, *names: str) -> JaxprEqn | None:
        equation = None if isinstance(atom, Literal) else self._makers.get(atom)
        if equation is None or (names and equation.primitive.name not in names):
            return None
        plain = equation.ctx == self.context and is_static([*equation.invars, *equation.outvars])
        return equation if plain else None

    def is_all(self, atom: Atom, value: object) -> bool:
        while equation := self.maker(atom, "broadcast_in_dim", "pvary", "reshape"):
            atom = equation.invars[0]
        return isinstance(atom, Literal) and bool(np.all(np.asarray(atom.val) == value))

    def rows(self, atom: Atom, depth: int = 0, span: int = 1) -> Rows | None:
        """The value as a gather worth taking apart, with `span` axes of edges merged into one."""
        equation = self.maker(atom)
        if equation is None or not equation.invars or depth > _DEEPEST:
            return None
        source: Atom = equation.invars[0]
        if equation.primitive.name == "gather" and atom.aval.dtype in TAKEN:
            found = index_of(equation, atom)
            if found is None or found.span != span or is_small(found.rows, found.axis):
                return None
            table = (
                source
                if shape_of(source) == found.table
                else call(lax.reshape, source, new_sizes=found.table)
            )
            fill = equation.params["fill_value"]
            fill = None if fill is None else np.asarray(fill).item()
            # One NaN, since no two others are equal.
            return Rows(table, found.ids, found.axis, found.rows, fill if fill == fill else np.nan)
        if equation.primitive.name not in _ROW_OPS or not (
            rows := self.rows(source, depth + 1, span)
        ):
            return None
        if equation.primitive.name == "convert_element_type":
            widens = (
                source.aval.dtype in (np.float16, jnp.bfloat16) and atom.aval.dtype == np.float32
            )
            table = call(lax.convert_element_type, rows.table, new_dtype=np.float32)
            return replace(rows, table=table) if widens else None
        op = row_op(equation, atom, rows.axis, shared=not rows.index.batch) if span == 1 else None
        return op and replace(rows, table=op.apply(rows.table), axis=op.axis, shape=shape_of(atom))

    def factors(self, atom: Atom, depth: int = 0) -> list[Multiplicand]:
        """The value as a product. Its shape may be larger than that of all the factors."""
        equation, shape = self.maker(atom), shape_of(atom)
        whole = [Multiplicand(atom, shape, self.rows(atom))]
        if whole[0].rows or not equation or depth > _DEEPEST:
            return whole
        name = equation.primitive.name
        if atom.aval.dtype not in REARRANGED and name != "broadcast_in_dim":
            return whole

        def inner(x: Atom, places: dict[int, int] | None = None) -> list[Multiplicand]:
            if places is None:
                places = {axis: axis for axis in range(len(shape_of(x)))}
            if shape_of(x) == shape and all(axis == place for axis, place in places.items()):
                return self.factors(x, depth + 1)
            order = tuple(sorted(places, key=places.__getitem__))
            sizes = {place: shape_of(x)[axis] for axis, place in places.items()}
            aligned = tuple(sizes.get(place, 1) for place in range(len(shape)))
            moved = call(lax.transpose, x, permutation=order)
            return [Multiplicand(call(pieces.reshaped, moved, tail=aligned, keeps=0), aligned)]

        operands: list[Atom] = list(equation.invars)
        if any(x.aval.dtype != atom.aval.dtype for x in operands):
            return whole
        if name == "broadcast_in_dim":
            return inner(operands[0], dict(enumerate(equation.params["broadcast_dimensions"])))
        if name == "mul":
            return inner(operands[0]) + inner(operands[1])
        if name == "neg":
            ones = (1,) * len(shape)
            minus = call(jnp.full, shape=ones, fill_value=-1, dtype=atom.aval.dtype)
            return [*inner(operands[0]), Multiplicand(minus, ones)]
        if name == "div" and not any(each.rows for each in inner(operands[1])):
            below = inner(operands[1])
            divisor = call(pieces.multiplied, *(each.value for each in below))
            shapes = np.broadcast_shapes(*(each.shape for each in below))
            return [*inner(operands[0]), Multiplicand(call(lax.reciprocal, divisor), shapes)]
        views = contractions(equation)
        if views and not len(equation.params["dimension_numbers"][0][0]):
            return [factor for view in views for factor in inner(view.own, view.places())]
        return whole

    def edge_axes(self, factors: list[Multiplicand]) -> tuple[int, int] | None:
        """The first axis of edges of a gather among these, and how many it has."""
        for each in factors:
            if each.rows:
                return each.rows.axis, 1
            for span in range(2, len(each.shape) + 1) if isinstance(each.value, Var) else ():
                if rows := self.rows(each.value, span=span):
                    return rows.axis, span
        return None

    def merging(
        self, factors: list[Multiplicand], shape: Shape, axis: int, span: int
    ) -> list[Multiplicand]:
        """The factors of a product of `shape`, once its axes of edges are one."""
        if span == 1:
            return factors
        edges, flat = shape[axis : axis + span], merged(shape, axis, span)

        def one(factor: Multiplicand) -> Multiplicand:
            own, short = factor.shape[axis : axis + span], merged(factor.shape, axis, span)
            table = call(lax.reshape, factor.value, new_sizes=short)
            if own == edges or short[axis] == 1:
                rows = self.rows(factor.value, span=span) if isinstance(factor.value, Var) else None
                return Multiplicand(table, short, rows)
            # To repeat rows along an axis of edges is to gather them.
            spread = (*factor.shape[:axis], *edges, *factor.shape[axis + span :])
            long = merged(spread, axis, span)
            value = call(
                lax.reshape, call(jnp.broadcast_to, factor.value, shape=spread), new_sizes=long
            )
            wide = long == flat and math.prod(long) > long[axis]
            return Multiplicand(
                value, long, Rows(table, pieces.repeating(own, edges), axis, long) if wide else None
            )

        return list(map(one, factors))


_ROW_OPS = (
    "broadcast_in_dim",
    "convert_element_type",
    "reshape",
    "slice",
    "split",
    "squeeze",
    "transpose",
)
