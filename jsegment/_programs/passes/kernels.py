"""Gives the main primitive's kernels what they can take: a gather, a weight, and a sum or a max."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jsegment._backends.spec import Op
from jsegment._backends.xla_scatter import align, identity
from jsegment._dtypes import accumulator, is_inexact
from jsegment._ops.gather import Gathered
from jsegment._ops.verbatim import reduction
from jsegment._primitive.edges import Edges
from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import Classes, find_families, runs_along_ids
from jsegment._programs.analysis.waves import Waves
from jsegment._programs.ir.atoms import Atom, Shape, dtype_of, shape_of, size_of
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes import rows
from jsegment._programs.passes.context import Context, PassedOver
from jsegment._programs.primitives import indexing_of, is_plain, rule_of
from jsegment._programs.primitives.rule import COMBINED, Indexing, Kind, Layout
from jsegment._programs.tapes.support import ROWS_FOR_A_COPY

_TAKEN = tuple(map(np.dtype, (np.float32, np.float64, jnp.bfloat16, np.float16, np.int32)))
# XLA's fused gather and scatter keeps up on rows under this width, in segments under this length.
_FUSED_WIDTH, _FUSED_RUN = 4, 16
# A weight has up to so many bytes for an edge, or else is one for each head of so many columns.
_NARROW_ROW, _COLUMNS_PER_WEIGHT = 32, 8
# From this width a kernel is ahead of a tape, which must transpose the rows. It gains 10 to 40% of
# a step of attention, even though its weights are then written out.
_WIDEST_ON_TAPE = 16
_RESHAPES = (lax.reshape_p, lax.squeeze_p)


class Term(NamedTuple):
    """Rows as those of a gather or as given, times weights. Either may be missing."""

    layout: Layout
    gather: Indexing | None = None
    given: Atom | None = None
    weights: Atom | None = None
    aligned: Shape = ()  # The weights' shape, with the axes of the rows.


def match_fused_kernels(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """Before there are regions, it takes only what needs no computed rows."""
    if context.machine.no_kernels:
        return jaxpr
    return _Matcher(context, _rearranging(jaxpr, context.machine), is_last=False).run(jaxpr)


def match_kernels(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    return _Matcher(context, set(), is_last=True).run(jaxpr)


def _rearranging(jaxpr: Jaxpr, machine: cost.Machine) -> set[Atom]:
    """The results of what indexes by constants within the rows of a region."""
    constants = Constants(jaxpr.eqns)
    if not any(constants.has(x.ids) for x in filter(None, map(indexing_of, jaxpr.eqns))):
        return set()
    classes = Classes(jaxpr.eqns)
    families = find_families(jaxpr.eqns, classes, constants, machine)
    waves = Waves(jaxpr, classes, families, lambda _: True)
    return {
        equation.outvars[0]
        for equation, tiled in waves.tiled.items()
        if (indexing := indexing_of(equation))
        and constants.has(indexing.ids)
        and not runs_along_ids(equation, tiled.tiling)
    }


class _Matcher(Builder):
    def __init__(self, context: Context, left: set[Atom], is_last: bool) -> None:
        super().__init__(cse=False)
        self._machine, self._notes = context.machine, context.notes
        self._left, self._is_last = left, is_last

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        rule = rule_of(equation)
        if not self._left.isdisjoint(equation.outvars):
            return None
        if rule.kind is Kind.scatter and rule.indices:
            reason = self._why_not(equation)
            if reason is None:
                return self._scatter(equation)
            self._notes += [PassedOver(equation, reason)] if self._is_last else []
        if self._machine.no_kernels or not is_plain(equation):
            return None
        return self._dot(equation) if rule.kind in (Kind.reduction, Kind.product) else None

    def _why_not(self, equation: JaxprEqn) -> str | None:
        indexing = indexing_of(equation)
        if not is_plain(equation):
            return (
                "an array is empty, explicitly sharded or of a symbolic size. "
                "Use shard_map or fixed sizes"
            )
        if rule_of(equation).decode is None:
            is_product = equation.primitive is lax.scatter_mul_p
            return "it is not a sum, a max or a min" + (
                ". Call jsegment.ops.segment_prod" if is_product else ""
            )
        if indexing is None:
            return "its ids do not pick whole rows"
        term, dtype = self._term(indexing), dtype_of(indexing.rows)
        counts = term.gather is term.given is None
        if dtype not in _TAKEN and not (counts and dtype.kind in "iu"):
            return "the kernels do not take its dtype. Use a real float, or int32"
        edges, nodes = indexing.of_rows.length, indexing.of_table.length
        if cost.is_small(indexing):
            if math.prod(indexing.of_rows.shape) > cost.SMALL_CALL:
                if indexing.of_rows.examples > edges:
                    return "it picks a few elements from each row, which XLA does as fast"
                return f"it has only {edges} ids, and XLA moves their long rows as fast"
            return "it is so small that XLA's inline loop costs less than a call"
        if nodes * (1 if self._is_fresh(indexing) else ROWS_FOR_A_COPY) > edges:
            return "it touches few of its operand's rows, which XLA does in place"
        if (
            term.gather
            and math.prod(indexing.of_rows.columns) < _FUSED_WIDTH
            and edges < _FUSED_RUN * nodes
        ):
            return "XLA is as fast on a gather of narrow rows into short segments"
        return self._machine.no_kernels

    def _scatter(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        indexing = indexing_of(equation)
        assert indexing is not None
        term = self._term(indexing)
        if not self._is_last and not self._is_ready(term):
            return None
        gather = term.gather
        operands = {
            "ids": indexing.ids,
            "start": None if self._is_fresh(indexing) else indexing.table,
            "table": gather.table if gather else term.given,
            "indices": gather and gather.ids,
            "weights": term.weights,
        }
        present = {name: x for name, x in operands.items() if x is not None}
        return self.emit(
            equation,
            _on_kernel,
            *present.values(),
            names=tuple(present),
            form=indexing.form(),
            gather=gather and gather.form(),
            layout=term.layout,
            aligned=term.aligned,
            aval=equation.outvars[0].aval,
        )

    def _is_ready(self, term: Term) -> bool:
        """Whether a region could do no better, with all that it would compute on the way."""
        if term.given is not None and self.maker(self._source(term.given)):
            return False
        if term.gather and self._beats_tape(term.layout):
            return True
        weights = term.weights
        return weights is None or size_of(weights) == 1 or not self.maker(self._source(weights))

    def _beats_tape(self, layout: Layout) -> bool:
        return not self._machine.has_tapes or math.prod(layout.columns) >= _WIDEST_ON_TAPE

    def _source(self, atom: Atom, through: Sequence[Any] = _RESHAPES) -> Atom:
        while (maker := self.maker(atom)) and maker.primitive in through and is_plain(maker):
            if maker.params.get("dimensions") is not None and maker.primitive is lax.reshape_p:
                break
            atom = maker.invars[0]
        return atom

    def _is_fresh(self, indexing: Indexing) -> bool:
        start = self._source(indexing.table, (*_RESHAPES, lax.broadcast_in_dim_p))
        neutral = identity(indexing.op or Op.sum, dtype_of(start))
        return isinstance(start, Literal) and bool(np.all(np.asarray(start.val) == neutral))

    def _gather(self, atom: Atom, layout: Layout) -> Indexing | None:
        """What made the value, if that is a gather with the same rows."""
        source = self._source(atom)
        maker = self.maker(source)
        converts = maker is not None and maker.primitive is lax.convert_element_type_p
        if maker and converts and accumulator(dtype_of(maker.invars[0])) == dtype_of(source):
            maker = self.maker(self._source(maker.invars[0]))  # The kernels widen what they read.
        gathers = maker and maker.primitive is lax.gather_p and maker.outvars[0] not in self._left
        gather = indexing_of(maker) if gathers else None
        if (
            gather is None
            or dtype_of(gather.rows) not in _TAKEN
            or size_of(atom) != math.prod(layout.shape)
        ):
            return None
        is_alike = _is_in_order(gather.of_rows) and _is_in_order(layout)
        is_alike &= (gather.of_rows.examples, gather.of_rows.length) == (
            layout.examples,
            layout.length,
        )
        copies = not gather.clamps and gather.fill != 0
        if copies and gather.of_table.length > layout.length:
            return None
        return gather if is_alike or gather.of_rows == layout else None

    def _unbroadcast(self, atom: Atom, rank: int) -> tuple[Atom, Shape]:
        """What it repeats, and the shape of that with its axes."""
        maker = self.maker(atom)
        if maker is None or maker.primitive is not lax.broadcast_in_dim_p or not is_plain(maker):
            return atom, shape_of(atom) or (1,) * rank
        places = list(maker.params["broadcast_dimensions"])
        if places != sorted(places):
            return atom, shape_of(atom)
        source, inner = self._unbroadcast(maker.invars[0], len(places))
        sizes = dict(zip(places, inner, strict=True))
        return source, tuple(sizes.get(axis, 1) for axis in range(rank))

    def _term(self, indexing: Indexing) -> Term:
        atom, layout, rank = indexing.rows, indexing.of_rows, len(indexing.of_rows.shape)
        if gather := self._gather(atom, layout):
            drops = not gather.clamps and gather.fill == 0  # Only a sum can do without those rows.
            return (
                Term(layout, given=atom)
                if drops and indexing.op is not Op.sum
                else Term(layout, gather)
            )
        if indexing.op is not Op.sum:
            return Term(layout, given=atom)
        source, aligned = self._unbroadcast(atom, rank)
        if all(aligned[axis] == 1 for axis in layout.rows):
            return Term(layout, weights=source, aligned=aligned)
        maker = self.maker(self._source(atom))
        if (
            maker
            and maker.primitive is lax.mul_p
            and size_of(maker.outvars[0]) == size_of(atom)
            and is_inexact(dtype_of(atom))
        ):
            shape = shape_of(maker.outvars[0])
            own = _regrouped(layout, shape)
            for whole, factor in (maker.invars, maker.invars[::-1]):
                weights, aligned = self._unbroadcast(factor, len(shape))
                has_dtype = dtype_of(whole) == dtype_of(factor) == dtype_of(atom)
                if own is None or shape_of(whole) != shape or not has_dtype:
                    continue
                gather = self._gather(whole, own)
                # Weights that are in memory anyway may be as wide as the rows.
                is_held = aligned == shape and not self.maker(self._source(weights))
                if _is_weight(own._replace(shape=aligned), own, dtype_of(atom)) or (
                    gather and is_held and self._beats_tape(own)
                ):
                    return Term(own, gather, None if gather else whole, weights, aligned)
        return Term(layout, given=atom)

    def _dot(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        """The product of two gathers, summed over the last axes."""
        if equation.primitive is lax.reduce_sum_p:
            product, axes = self.maker(equation.invars[0]), tuple(equation.params["axes"])
            if product is None or product.primitive is not lax.mul_p:
                return None
        elif equation.primitive is lax.dot_general_p and rule_of(equation).takes(equation):
            product, ((axes, other), batch) = equation, equation.params["dimension_numbers"]
            if (
                tuple(axes) != tuple(other)
                or any(tuple(x) != tuple(range(len(x))) for x in batch)
                or len(batch[0]) != len(shape_of(equation.outvars[0]))
            ):
                return None
        else:
            return None
        shape, maker = shape_of(product.invars[0]), self.maker(self._source(product.invars[0]))
        first, kept = (
            indexing_of(maker) if maker else None,
            len(shape_of(product.invars[0])) - len(axes),
        )
        layout = first and _regrouped(first.of_rows, shape)
        if (
            not layout
            or not _is_in_order(layout)
            or not axes
            or sorted(axes) != list(range(kept, len(shape)))
            or max(layout.rows) >= kept
        ):
            return None
        if not (self._is_last or self._beats_tape(layout)):
            return None
        a, b = (self._gather(x, layout) if shape_of(x) == shape else None for x in product.invars)
        if (
            not (a and b)
            or cost.is_small(a)
            or {dtype_of(x) for x in (a.rows, b.rows, *equation.outvars)} != {dtype_of(a.rows)}
            or not is_inexact(dtype_of(a.rows))
        ):
            return None
        options: dict[str, Any] = {
            "forms": (a.form(), b.form()),
            "columns": (*layout.columns[: -len(axes)], math.prod(shape[kept:])),
        }
        return self.emit(
            equation,
            _dotted,
            a.table,
            a.ids,
            b.table,
            b.ids,
            aval=equation.outvars[0].aval,
            **options,
        )


def _is_in_order(layout: Layout) -> bool:
    long = [axis for axis in layout.order if layout.shape[axis] > 1]
    return long == sorted(long)


def _regrouped(layout: Layout, shape: Shape) -> Layout | None:
    """The same rows in a reshaped array."""
    if shape == layout.shape:
        return layout
    sizes = [1, *np.cumprod(shape).tolist()]
    bounds = layout.examples, layout.examples * layout.length
    if not _is_in_order(layout) or not {*bounds} <= {*sizes}:
        return None
    first, end = map(sizes.index, bounds)
    return Layout(shape, tuple(range(first)), tuple(range(first, end)))


def _is_weight(weights: Layout, of_rows: Layout, dtype: np.dtype) -> bool:
    """Whether a factor is small enough to be held for a kernel."""
    own, row = math.prod(weights.columns), math.prod(of_rows.columns)
    is_small = own * dtype.itemsize <= _NARROW_ROW or own * _COLUMNS_PER_WEIGHT <= row
    return is_small and (own == 1 or weights.length == of_rows.length)


def _readable(
    table: Array, indices: Array, gather: Indexing, columns: Shape
) -> tuple[Array, Array, bool]:
    """A table and indices that give the gather's rows, and whether to clamp the indices."""
    table = gather.of_table.flatten(table).reshape(gather.of_table.examples, -1, *columns)
    indices, size = rows.flat_ids(indices, form=gather), gather.of_table.length
    if gather.clamps or gather.fill == 0:
        return table, indices, gather.clamps
    widths = [(0, int(axis == 1), 0) for axis in range(table.ndim)]
    filled = lax.pad(table, np.array(gather.fill, table.dtype), widths)
    return filled, jnp.where((indices < 0) | (indices >= size), size, indices), True


def _on_kernel(
    *operands: Array,
    names: tuple[str, ...],
    form: Indexing,
    gather: Indexing | None,
    layout: Layout,
    aligned: Shape,
    aval: Any,
) -> Array:
    given, size, op = (
        dict(zip(names, operands, strict=True)),
        form.of_table.length,
        form.op or Op.sum,
    )
    ids = rows.flat_ids(given["ids"], form=form)
    ids = jnp.clip(ids, 0, size - 1) if form.clamps else ids
    table, indices, weights = given.get("table"), given.get("indices"), given.get("weights")
    dtype, clamps = accumulator(aval.dtype) if op is Op.sum else aval.dtype, False
    if gather and table is not None and indices is not None:
        table, indices, clamps = _readable(table, indices, gather, layout.columns)
    elif table is not None:
        table = layout.flatten(table)
    if weights is not None:
        leading = (*layout.batch, *(() if table is None else layout.rows))
        shape = tuple(layout.shape[x] if x in leading else own for x, own in enumerate(aligned))
        weights = layout._replace(shape=shape).flatten(
            jnp.broadcast_to(weights.reshape(aligned), shape)
        )

    def one(ids: Array, table: Array | None, indices: Array | None, weights: Array | None) -> Array:
        edges = Edges(ids, size, ids_sorted=form.ordered, verbatim=True)
        if table is None:  # Every edge has the same row.
            assert weights is not None
            counts = align(edges.counts(), weights)
            totals = jnp.where(counts > 0, counts.astype(dtype) * weights.astype(dtype), 0)
            return jnp.broadcast_to(totals, (size, *layout.columns))
        if indices is not None:
            edges = replace(
                edges,
                indices=indices,
                table_rows=len(table),
                clamped=("indices",) if clamps else (),
            )
        return Gathered(
            reduction(op), weights, 1, aval.dtype if weights is not None else table.dtype
        )(edges, table, None, dtype)

    totals = form.of_table.restore(rows.for_examples(one, ids, table, indices, weights))
    return rows.typed_like(
        COMBINED[op](given["start"].astype(dtype), totals) if "start" in given else totals, aval
    )


def _dotted(*operands: Array, forms: tuple[Indexing, Indexing], columns: Shape, aval: Any) -> Array:
    a, indices, clamps_a = _readable(*operands[:2], forms[0], columns)  # type: ignore[call-arg, arg-type]
    b, ids, clamps_b = _readable(*operands[2:], forms[1], columns)  # type: ignore[call-arg, arg-type]
    clamped = tuple(name for name, clamps in (("ids", clamps_b), ("indices", clamps_a)) if clamps)

    def one(a: Array, indices: Array, b: Array, ids: Array) -> Array:
        edges = Edges(
            ids, len(b), indices=indices, table_rows=len(a), clamped=clamped, verbatim=True
        )
        return edges.dot(a.dtype, a, b, None)

    return rows.typed_like(rows.for_examples(one, a, indices, b, ids), aval)
