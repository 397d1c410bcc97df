"""The equations that `accelerate` replaces, and what it replaces them with."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jsegment._backends.choice import ROWS_FOR_A_COPY, is_small, worth_replacing
from jsegment._backends.spec import Op
from jsegment._backends.xla_scatter import identity
from jsegment._programs import forms, pieces
from jsegment._programs.forms import Atom, Contraction, Factor, Forms, RowOp, shape_of, size_of
from jsegment._programs.pieces import Index, Node, Rows, Shape, call

SCATTERS = {"scatter-add": Op.sum, "scatter-max": Op.max, "scatter-min": Op.min}
_DEEPEST = 12  # Equations that a sum is moved back through.


class PassedOver(enum.Enum):
    """Why a scatter is left as it was."""

    platform = "there is no kernel for the default device"
    nested = "it is inside a primitive that accelerate does not enter, such as shard_map"
    kind = "it is not a sum, a max or a min"
    types = "an array is empty, explicitly sharded or of a symbolic size"
    dtype = "the kernels do not take its dtype"
    layout = "it does not move whole rows by one vector of signed indices"
    small = "it is so small that XLA's inline loop costs less than a call"
    sparse = "it touches few of its operand's rows, which XLA does in place"
    extreme = "it is a max or a min with a start or a mode of its own"


def replacement(known: Forms, equation: JaxprEqn) -> Node | PassedOver | None:
    name = equation.primitive.name
    scatters = name.startswith("scatter")
    if not scatters and name not in _RULES:
        return None
    if not forms.is_static([*equation.invars, *equation.outvars]):
        return PassedOver.types if scatters else None
    return _scatter(known, equation) if scatters else _RULES[name](known, equation)


def _scatter(known: Forms, equation: JaxprEqn) -> Node | PassedOver:
    start: Atom = equation.invars[0]
    op, updates, dtype = SCATTERS.get(equation.primitive.name), equation.invars[2], start.aval.dtype
    if op is None:
        return PassedOver.kind
    if dtype not in forms.TAKEN:
        return PassedOver.dtype
    to, axis = forms.index_of(equation, updates) or (None, 0)
    if to is None:
        return PassedOver.layout
    if is_small(shape_of(updates), axis):
        return PassedOver.small
    fresh = known.is_all(start, identity(op, dtype))
    if not worth_replacing(shape_of(updates), axis, to.bound * (1 if fresh else ROWS_FOR_A_COPY)):
        return PassedOver.sparse
    if op is Op.sum:
        total = _sum(known, to, updates, axis)
        return total if fresh else call(pieces.added, start, total)
    if not fresh or to.mode is not lax.GatherScatterMode.FILL_OR_DROP:
        return PassedOver.extreme
    rows = known.rows(updates)
    given = (rows, None) if rows and rows.axis == axis else (None, updates)
    return call(pieces.scattered, to, *given, axis=axis, op=op)


def _sum(known: Forms, to: Index, updates: Atom, axis: int) -> Node:
    found = _Sums(known, to).of(updates, axis)
    if not found.scaled or to.mode is not lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return found.value
    # In this mode, rows out of range add nothing, and yet give what multiplies them a gradient.
    index = call(pieces.with_ends, to.array, size=to.bound)
    wider = Index(index, to.bound + 2, to.mode, to.batch)
    return call(pieces.without_ends, _Sums(known, wider).of(updates, axis).value, axis=axis)


class _Sum(NamedTuple):
    value: Node
    held: int  # How many elements it reads from arrays with a row for each edge.
    scaled: bool  # Whether a variable that multiplied the rows now multiplies their sum.


class _Sums:
    """Moves a sum by one index back through what is linear, while that leaves less to hold."""

    def __init__(self, known: Forms, to: Index) -> None:
        self._known, self._to = known, to
        self._found: dict[tuple[int, int], _Sum] = {}

    def of(self, atom: Atom, axis: int, depth: int = 0) -> _Sum:
        if (key := (id(atom), axis)) not in self._found:
            best = self.of_product(self._known.factors(atom), shape_of(atom), atom.aval.dtype, axis)
            earlier = self._earlier(atom, axis, depth + 1) if depth < _DEEPEST else None
            self._found[key] = earlier if earlier and earlier.held < best.held else best
        return self._found[key]

    def of_product(self, factors: list[Factor], shape: Shape, dtype: np.dtype, axis: int) -> _Sum:
        rows, others = _take_rows(factors, shape, axis)
        if rows is None and all(each.shape[axis] == 1 for each in others):
            ones = (1,) * axis + (shape[axis],) + (1,) * (len(shape) - axis - 1)
            others.append(Factor(call(jnp.ones, shape=ones, dtype=dtype), ones))
        own = [each for each in others if each.shape[axis] > 1]
        values = [each.value for each in own]
        factor = call(pieces.multiplied, *values) if len(own) > 1 else next(iter(values), None)
        total = call(pieces.scattered, self._to, rows, factor, axis=axis, op=Op.sum)
        if shared := [each.value for each in others if each.shape[axis] == 1]:
            total = call(pieces.multiplied, total, *shared)
        result = (*shape[:axis], self._to.bound, *shape[axis + 1 :])
        held = pieces.joint([each.shape for each in own]) + shape[axis]
        scaled = any(isinstance(x, Var) for x in jax.tree.leaves(shared))
        return _Sum(call(pieces.shaped, total, shape=result, dtype=dtype), held, scaled)

    def _earlier(self, atom: Atom, axis: int, depth: int) -> _Sum | None:
        equation = self._known.maker(atom)
        if equation is None or not equation.invars:
            return None
        # Only gradients are summed apart: the two sides of a user's `a - b` may nearly cancel.
        if equation.primitive.name == "add_any":
            a, b = (self.of(each, axis, depth) for each in equation.invars)
            return _Sum(call(pieces.added, a.value, b.value), a.held + b.held, a.scaled or b.scaled)
        for source, before, op in self._row_ops(equation, atom):
            if op and op.axis == axis:
                inner = self.of(source, before, depth)
                scaled = inner.scaled or equation.primitive.name == "dot_general"
                return _Sum(op.apply(inner.value), inner.held, scaled)
        return None

    def _row_ops(self, equation: JaxprEqn, atom: Atom) -> list[tuple[Atom, int, RowOp | None]]:
        """Each operand and axis that could hold the edges, with what is then done to its rows."""
        source, shared = equation.invars[0], not self._to.batch
        axes = range(len(shape_of(source)))
        if equation.primitive.name == "pad" and self._known.is_all(equation.invars[1], 0):
            widths = tuple(map(tuple, equation.params["padding_config"]))
            kept = [axis for axis in axes if not np.any(widths[: axis + 1])]
            return [
                (source, x, RowOp(lambda y: call(pieces.padded, y, widths=widths), x)) for x in kept
            ]
        if views := forms.contractions(equation) * shared:
            return [
                (view.own, before, RowOp(_times(view), after))
                for view in views
                for before, after in view.free().items()
            ]
        return [(source, axis, forms.row_op(equation, atom, axis, shared)) for axis in axes]


def _times(view: Contraction) -> Callable[[Node], Node]:
    return lambda x: call(pieces.contracted, x, view.other, **view.options())


def _take_rows(factors: list[Factor], shape: Shape, axis: int) -> tuple[Rows | None, list[Factor]]:
    """The first factor that is a gather of the product's whole shape, and the other factors."""
    for place, each in enumerate(factors):
        if each.rows and each.shape == shape and each.rows.axis == axis:
            return each.rows, factors[:place] + factors[place + 1 :]
    return None, list(factors)


def _reduced(known: Forms, factors: list[Factor], like: Atom, axes: Shape) -> Node | None:
    """A product with a gather in it, summed over the edges or over the last axes of each row."""
    shape, dtype = shape_of(like), like.aval.dtype
    axis = next((each.rows.axis for each in factors if each.rows), None)
    if axis is None or dtype not in forms.REARRANGED:
        return None
    rows, others = _take_rows(factors, shape, axis)
    if rows is None:
        return None
    if axis in axes:
        row, held, _ = _Sums(known, pieces.whole(rows)).of_product(factors, shape, dtype, axis)
        narrower = others and 2 * held < math.prod(shape)
        return call(jnp.sum, row, axis=axes) if narrower else None
    kept = len(shape) - len(axes)
    if not axes or sorted(axes) != list(range(kept, len(shape))):
        return None

    second, others = _take_rows(others, shape, axis)
    inside = [each for each in others if math.prod(each.shape[kept:]) > 1]
    if any(each.shape[axis] > 1 for each in inside) or (second and inside):
        return None
    if second is None:  # What all edges share is a table of one row.
        row = (*shape[:axis], 1, *shape[axis + 1 :])
        table = call(
            pieces.multiplied,
            call(jnp.ones, shape=row, dtype=dtype),
            *(each.value for each in inside),
        )
        second = Rows(table, pieces.whole(rows), axis, shape)
    outside = [
        call(pieces.reshaped, each.value, tail=(), keeps=kept)
        for each in others
        if math.prod(each.shape[kept:]) == 1
    ]
    total = call(pieces.multiplied, call(pieces.dotted, rows, second, axes=len(axes)), *outside)
    return call(pieces.shaped, total, shape=shape[:kept], dtype=dtype)


def _reduce_sum(known: Forms, equation: JaxprEqn) -> Node | None:
    (operand,), axes = equation.invars, tuple(equation.params["axes"])
    narrows = size_of(equation.outvars[0]) < size_of(operand)
    return _reduced(known, known.factors(operand), operand, axes) if narrows else None


def _dot_general(known: Forms, equation: JaxprEqn) -> Node | None:
    views = forms.contractions(equation)
    (left, right), (summed, batch) = equation.invars, equation.params["dimension_numbers"]
    if not views or not len(summed[0]):
        return None
    axes = tuple(range(len(shape_of(left))))
    if shape_of(left) == shape_of(right) and all((*batch[x], *summed[x]) == axes for x in (0, 1)):
        return _reduced(known, known.factors(left) + known.factors(right), left, tuple(summed[0]))
    return next(filter(None, (_by_parts(known, view) for view in views)), None)


class _Part(NamedTuple):
    atom: Atom
    start: int
    end: int


def _by_parts(known: Forms, view: Contraction) -> Node | None:
    """A product with gathers, perhaps joined to other arrays, is taken on their tables."""
    joined = known.maker(view.own, "concatenate")
    along = joined.params["dimension"] if joined else 0
    atoms = joined.invars if joined else [view.own]
    ends = np.cumsum([shape_of(atom)[along] for atom in atoms]).tolist()
    parts = list(map(_Part, atoms, [0, *ends], ends))
    partner = view.partner(along) if joined else None
    if joined and partner is None and along not in view.free():
        return None

    def other(parts: list[_Part]) -> Node:
        if partner is None:
            return view.other
        cuts = (
            call(lax.slice_in_dim, view.other, start_index=x.start, limit_index=x.end, axis=partner)
            for x in parts
        )
        return call(pieces.joined, *cuts, axis=partner)

    def on_table(part: _Part) -> Node | None:
        rows = known.rows(part.atom)
        if rows is None or rows.index.batch or (joined and rows.axis == along):
            return None
        function: Callable[..., Node]
        # The gradient scatters whatever then has a row for each edge, so that must be no wider.
        if rows.axis in view.free():
            function, axis, wide = (
                pieces.projected,
                view.free()[rows.axis],
                view.equation.outvars[0],
            )
        elif (paired := view.partner(rows.axis)) is not None:
            function, axis, wide = pieces.correlated, paired, view.other
        else:
            return None
        if size_of(wide) > size_of(part.atom):
            return None
        return call(function, rows, other([part]), axis=axis, **view.options())

    def as_given(parts: list[_Part]) -> Node:
        own = call(pieces.joined, *(part.atom for part in parts), axis=along)
        return call(pieces.contracted, own, other(parts), **view.options())

    found = list(map(on_table, parts))
    if not joined or not any(found):
        return found[0]
    pairs = list(zip(parts, found, strict=True))
    if partner is None:
        results = (result or as_given([part]) for part, result in pairs)
        return call(pieces.joined, *results, axis=view.free()[along])
    rest = [part for part, result in pairs if result is None]
    return call(pieces.added, *filter(None, found), *([as_given(rest)] if rest else []))


def _slice(known: Forms, equation: JaxprEqn) -> Node | None:
    """A slice of a gather is a gather of the slice, whose gradient is a narrow scatter."""
    rows = known.rows(equation.outvars[0])
    narrows = 2 * size_of(equation.outvars[0]) < size_of(equation.invars[0])
    return call(pieces.gathered, rows) if rows and narrows else None


_RULES = {"reduce_sum": _reduce_sum, "dot_general": _dot_general, "slice": _slice}
