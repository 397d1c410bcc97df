"""The equations that `accelerate` replaces, and what it replaces them with."""

import enum
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jsegment._backends.spec import Op
from jsegment._backends.xla_scatter import identity
from jsegment._programs import forms, pieces
from jsegment._programs.forms import Contraction, Indexed, Multiplicand
from jsegment._programs.jaxprs import SCATTER_PRIMITIVES, Atom, Shape, is_static, shape_of, size_of
from jsegment._programs.pieces import Node, Rows, call
from jsegment._programs.policy import (
    ROWS_FOR_A_COPY,
    fuses_gather,
    is_small,
    repeats_rows,
    saved_by_moving,
    worth_replacing,
)
from jsegment._programs.sums import Scope, Sums, are_weights, take_rows

SCATTERS = {"scatter-add": Op.sum, "scatter-max": Op.max, "scatter-min": Op.min}


class PassedOver(enum.Enum):
    """Why a scatter is left as it was, and what its author can do."""

    platform = "there is no kernel for it"
    kind = "it is not a sum, a max or a min. If it is a product, call jsegment.ops.segment_prod"
    types = (
        "an array is empty, explicitly sharded or of a symbolic size. Use shard_map or fixed sizes"
    )
    dtype = "the kernels do not take its dtype. Use a real float, or int32"
    layout = "its ids do not pick whole rows. Move the indexed axes to the front, and slice first"
    small = "it is so small that XLA's inline loop costs less than a call. Nothing needs to change"
    sparse = (
        "it touches few of its operand's rows, which XLA does in place. Nothing needs to change"
    )
    short = "XLA is as fast on a gather of narrow rows into short segments. Nothing needs to change"
    extreme = (
        "it is a max or a min with a start or a mode of its own. Take jax.ops.segment_max or "
        "segment_min, and then compare that with the start"
    )


class Replacement(NamedTuple):
    results: list[Node]  # In any float dtype, which is rounded to the equation's.
    moved: str | None = None  # How a product left the edges, if one did.


def replacement(scope: Scope, equation: JaxprEqn) -> Replacement | PassedOver | None:
    name = equation.primitive.name
    scatters = name in SCATTER_PRIMITIVES
    if not scatters and name not in _RULES:
        return None
    if not is_static([*equation.invars, *equation.outvars]):
        return PassedOver.types if scatters else None
    return _scatter(scope, equation) if scatters else _RULES[name](scope, equation)


def _scatter(scope: Scope, equation: JaxprEqn) -> Replacement | PassedOver:
    start: Atom = equation.invars[0]
    op, updates, dtype = SCATTERS.get(equation.primitive.name), equation.invars[2], start.aval.dtype
    if op is None:
        return PassedOver.kind
    found = forms.index_of(equation, updates)
    if found is None:
        return PassedOver.layout
    known, to, axis = scope.known, found.ids, found.axis
    factors = known.merging(known.factors(updates), shape_of(updates), axis, found.span)
    counts = op is Op.sum and all(each.shape[axis] == 1 for each in factors)
    if dtype not in forms.TAKEN and not (counts and dtype.kind in "iu"):
        return PassedOver.dtype
    if is_small(found.rows, axis):
        return PassedOver.small
    fresh = known.is_all(start, identity(op, dtype))
    if not worth_replacing(found.rows, axis, to.bound * (1 if fresh else ROWS_FOR_A_COPY)):
        return PassedOver.sparse
    edges = found.rows[axis]
    if take_rows(factors, found.rows, axis)[0] and not fuses_gather(
        math.prod(found.rows) // edges, edges, to.bound
    ):
        return PassedOver.short
    if op is Op.sum:
        return _sum(scope, found, updates, None if fresh else start)
    if scope.policy.no_kernels:
        return PassedOver.platform
    if not fresh or to.mode is not lax.GatherScatterMode.FILL_OR_DROP:
        return PassedOver.extreme
    rows = known.rows(updates, span=found.span)
    if rows and rows.axis == axis and rows.can_be_read():
        return Replacement([call(pieces.scattered, to, rows, None, axis=axis, op=op)])
    whole = call(lax.reshape, updates, new_sizes=found.rows)
    return Replacement([call(pieces.scattered, to, None, whole, axis=axis, op=op)])


def _sum(
    scope: Scope, scatter: Indexed, updates: Atom, start: Atom | None
) -> Replacement | PassedOver:
    to, axis = scatter.ids, scatter.axis
    found = Sums(scope, to, scatter.span).of(updates, axis)
    if not (found.kernel or found.moved):
        return PassedOver.platform
    if found.moved:  # The matrix's gradient needs the same totals, and those of ids out of range.
        to = pieces.with_ends(to)
        found = Sums(scope, to).of(updates, axis)
    total = call(pieces.where_reached, to, found.value, axis=axis) if found.scaled else found.value
    if found.moved:
        total = call(pieces.without_ends, total, axis=axis)
    if start is not None:
        total = call(pieces.added, call(lax.reshape, start, new_sizes=scatter.table), total)
    return Replacement([total], "after the sum" if found.moved else None)


def _reduced(
    scope: Scope, factors: list[Multiplicand], like: Atom, axes: Shape
) -> Replacement | None:
    """A product with a gather in it, summed over the edges, over bags of them, or within rows."""
    given, dtype = shape_of(like), like.aval.dtype
    edges = scope.known.edge_axes(factors)
    if edges is None or scope.policy.no_kernels or dtype not in forms.REARRANGED:
        return None
    axis, span = edges
    factors, shape = (
        scope.known.merging(factors, given, axis, span),
        forms.merged(given, axis, span),
    )
    if take_rows(factors, shape, axis)[0] is None:
        return None
    across = given[axis : axis + span]
    bags = tuple(1 if axis + place in axes else size for place, size in enumerate(across))
    within = tuple(x if x < axis else x - span + 1 for x in axes if not axis <= x < axis + span)
    if bags == across:
        return _dotted(factors, shape, dtype, axis, within)
    # XLA is as fast on scalars, and on the sum of all the rows of a bare gather.
    plain = math.prod(shape) == shape[axis] or len(factors) == math.prod(bags) == 1
    if plain or not are_weights(factors, shape, dtype, axis):
        return None
    totals = Sums(scope, pieces.repeating(bags, across)).of_product(factors, shape, dtype, axis)
    return Replacement([call(jnp.sum, totals.value, axis=within)])


def _dotted(
    factors: list[Multiplicand], shape: Shape, dtype: np.dtype, axis: int, axes: Shape
) -> Replacement | None:
    rows, others = take_rows(factors, shape, axis)
    if rows is None or not all(each.rows.can_be_read() for each in factors if each.rows):
        return None
    kept = len(shape) - len(axes)
    if not axes or sorted(axes) != list(range(kept, len(shape))):
        return None

    second, others = take_rows(others, shape, axis)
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
    return Replacement([call(jnp.broadcast_to, total, shape=shape[:kept])])


def _reduce_sum(scope: Scope, equation: JaxprEqn) -> Replacement | None:
    (operand,), axes = equation.invars, tuple(equation.params["axes"])
    narrows = size_of(equation.outvars[0]) < size_of(operand)
    return _reduced(scope, scope.known.factors(operand), operand, axes) if narrows else None


def _dot_general(scope: Scope, equation: JaxprEqn) -> Replacement | None:
    views = forms.contractions(equation)
    summed, batch = equation.params["dimension_numbers"]
    if not views or not len(summed[0]):
        return None
    # As `einsum` gives it, a product of arrays whose axes line up, and a sum over some of them.
    for view in views:
        own, other = shape_of(view.own), shape_of(view.other)
        leading = tuple(range(len(other)))
        if all((*batch[x], *summed[x]) == leading for x in (0, 1)) and (
            len(batch[0]) or own == other
        ):
            aligned = (*other, *[1] * (len(own) - len(other)))
            weights = [Multiplicand(call(lax.reshape, view.other, new_sizes=aligned), aligned)]
            factors = scope.known.factors(view.own)
            factors += scope.known.factors(view.other) if own == other else weights
            if reduced := _reduced(scope, factors, view.own, tuple(summed[0])):
                return reduced
    found = next(filter(None, (_by_parts(scope, view) for view in views)), None)
    return found and Replacement([found], "before the gather")


class _Part(NamedTuple):
    atom: Atom
    start: int
    end: int


def _by_parts(scope: Scope, view: Contraction) -> Node | None:
    """A product with gathers, perhaps joined to other arrays, is taken on their tables."""
    joined = scope.known.maker(view.own, "concatenate")
    along = joined.params["dimension"] if joined else 0
    atoms = joined.invars if joined else [view.own]
    ends = np.cumsum([shape_of(atom)[along] for atom in atoms]).tolist()
    parts = list(map(_Part, atoms, [0, *ends], ends))
    partner = view.partner(along) if joined else None
    if joined and partner is None and along not in view.free():
        return None

    options = view.options() | {"wide": partner is not None}  # Parts are added before rounding.

    def other(parts: list[_Part]) -> Node:
        if partner is None:
            return view.other
        cuts = (
            call(lax.slice_in_dim, view.other, start_index=x.start, limit_index=x.end, axis=partner)
            for x in parts
        )
        return call(pieces.joined, *cuts, axis=partner)

    def on_table(part: _Part) -> Node | None:
        rows = scope.known.rows(part.atom)
        if rows is None or rows.index.batch or (joined and rows.axis == along):
            return None
        paired = view.partner(rows.axis)
        # What then has a row for each edge, in the place of the gather.
        instead = view.equation.outvars[0] if paired is None else view.other
        if not _pays(scope, view, part.atom, instead, rows.index.bound, rows.axis):
            return None
        if paired is not None:
            to = pieces.with_ends(rows.index)
            totals = Sums(scope, to).of(view.other, paired).value
            if partner is not None:
                totals = call(
                    lax.slice_in_dim,
                    totals,
                    start_index=part.start,
                    limit_index=part.end,
                    axis=partner,
                )
            return call(pieces.correlated, rows, to, totals, **options)
        if rows.axis not in view.free():
            return None
        return call(pieces.projected, rows, other([part]), axis=view.free()[rows.axis], **options)

    def as_given(parts: list[_Part]) -> Node:
        own = call(pieces.joined, *(part.atom for part in parts), axis=along)
        return call(pieces.contracted, own, other(parts), **options)

    found = list(map(on_table, parts))
    if not joined or not any(found):
        return found[0]
    pairs = list(zip(parts, found, strict=True))
    if partner is None:
        results = (result or as_given([part]) for part, result in pairs)
        return call(pieces.joined, *results, axis=view.free()[along])
    rest = [part for part, result in pairs if result is None]
    return call(pieces.added, *filter(None, found), *([as_given(rest)] if rest else []))


def _pays(
    scope: Scope, view: Contraction, part: Atom, instead: Atom, nodes: int, axis: int
) -> bool:
    """Whether to move rows like `instead`, so that `part` of a product is taken on the nodes."""
    whole = max(size_of(view.own), size_of(part))
    saved = saved_by_moving(view.flops() * size_of(part) // whole, scope.policy)
    return repeats_rows(shape_of(part)[axis], nodes) and size_of(instead) - saved < size_of(part)


def _split(scope: Scope, equation: JaxprEqn) -> Replacement | None:
    """The gradient of a join splits a product. Its parts can move, each past its own scatter."""
    (whole,), along, known = equation.invars, equation.params["axis"], scope.known
    views = forms.contractions(known.maker(whole)) if known.has_one_reader(whole) else []
    view = next((x for x in views if along in x.free().values()), None)
    if view is None:
        return None

    def moves(part: Atom) -> bool:
        reader = known.readers[part][0] if len(known.readers[part]) == 1 else None
        if reader is None or reader.primitive.name != "scatter-add" or reader.invars[2] is not part:
            return False
        to = forms.index_of(reader, part)
        saved = saved_by_moving(view.flops() * size_of(part) // size_of(whole), scope.policy)
        pays = size_of(view.other) - saved < size_of(part)
        return bool(to and to.span == 1 and pays and repeats_rows(to.rows[to.axis], to.ids.bound))

    if not any(map(moves, equation.outvars)):
        return None
    axis = next(x for x, place in view.free().items() if place == along)
    ends = np.cumsum([0, *equation.params["sizes"]]).tolist()
    cuts = (
        call(pieces.copied, view.own, start=start, end=end, axis=axis)
        for start, end in itertools.pairwise(ends)
    )
    return Replacement([call(pieces.contracted, cut, view.other, **view.options()) for cut in cuts])


_RULES = {"reduce_sum": _reduce_sum, "dot_general": _dot_general, "split": _split}
