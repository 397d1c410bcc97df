"""Moves work from the edges to the nodes: before a gather, or after a sum.

Whatever is computed from gathered rows alone can be computed on their table. Whatever is linear in
the rows that a scatter adds can be applied to its totals.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from jsegment._backends.spec import Op
from jsegment._backends.xla_scatter import align
from jsegment._dtypes import accumulator, is_float
from jsegment._primitive.core import varying_alike
from jsegment._programs import cost
from jsegment._programs.analysis.families import runs_along_ids
from jsegment._programs.analysis.remat import compares_floats
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import (
    Atom,
    Shape,
    atoms_of,
    dtype_of,
    like,
    shape_of,
    size_of,
    variables,
)
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes import rows
from jsegment._programs.passes.context import Context, Moved
from jsegment._programs.passes.distribute import over_parts, over_pieces
from jsegment._programs.primitives import indexing_of, params_for, rule_of, shapes_for, tilings_of
from jsegment._programs.primitives.rule import Indexing, Kind, Layout, Tiling

_DEEPEST = 12  # Equations that a sum is moved back through.
_NARROWER = 4  # A table of its own pays for rows that are so many times narrower.
_FUSED = 3  # A kernel adds gathered rows so many times faster than rows that are computed.


class Index(NamedTuple):
    ids: Atom  # `[examples, edges]`
    nodes: int
    is_padded: bool  # Whether the table has a row more at each end, for the ids that are beyond it.
    ordered: bool = False


class Axes(NamedTuple):
    """Those of a value that has a row for each edge."""

    batch: Shape
    rows: int

    def layout(self, shape: Shape) -> Layout:
        return Layout(shape, self.batch, (self.rows,))


class Gathered(NamedTuple):
    """A value as the gather of a table that has the same axes."""

    table: Atom
    by: Index
    axes: Axes
    flops: float = 0  # To compute it on the edges, from values that are gathered.
    sources: int = 0  # The elements of those.
    is_alone: bool = True  # Whether nothing else reads them on the way.
    product: JaxprEqn | None = None  # The latest on the way.


class Summed(NamedTuple):
    """How to get a value's totals: by a scatter, or from those of some of its maker's operands."""

    value: Atom
    axes: Axes
    flops: float
    parts: tuple[tuple[int, "Summed"], ...] = ()
    tiling: Tiling | None = None
    product: JaxprEqn | None = None


def hoist(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    if not any(_has_many_edges(indexing_of(x)) for x in jaxpr.eqns):
        return jaxpr
    return _Hoister(jaxpr, context).run(jaxpr)


def _has_many_edges(indexing: Indexing | None) -> bool:
    if indexing is None or cost.is_small(indexing) or not cost.repeats_rows(indexing):
        return False
    return sum(indexing.of_rows.shape[axis] > 1 for axis in indexing.of_rows.rows) == 1


def _axes_of(indexing: Indexing) -> Axes:
    shape, batch, own = indexing.of_rows
    return Axes(tuple(x for x in batch if shape[x] > 1), next(x for x in own if shape[x] > 1))


class _Hoister(Builder):
    def __init__(self, jaxpr: Jaxpr, context: Context) -> None:
        super().__init__()
        self._machine, self._notes = context.machine, context.notes
        self._readers = jaxprs.readers_of(jaxpr)
        self._compared = _compared(jaxpr)
        self._gathered: dict[Var, Gathered] = {}
        # A GPU counts only bytes.
        self._per_flop = 1 if self._machine.on_cpu else 1e-9

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        indexing = indexing_of(equation)
        results = self._in_parts(equation) or self._before_gather(equation)
        if results is None and indexing and _has_many_edges(indexing):
            if indexing.op is None:
                results = self._note_gather(equation, indexing)
            elif indexing.op is Op.sum and indexing.table is not None:
                results = self._after_sum(equation, indexing)
        results = results or self._contraction(equation) or self.append(equation)
        for old, new in zip(equation.outvars, results, strict=True):
            if new is not old and isinstance(new, Var):
                self._readers[new] += self._readers[old]
        return results

    def _is_alone(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or len(self._readers[atom]) <= 1

    def _view(self, atom: Atom) -> Gathered | None:
        return None if isinstance(atom, Literal) else self._gathered.get(atom)

    def _index(self, place: JaxprEqn, indexing: Indexing, is_padded: bool) -> Index:
        (ids,) = self.emit(place, rows.flat_ids, indexing.ids, form=indexing.form())
        index = Index(ids, indexing.of_table.length, False, indexing.ordered)
        return self._padded(place, index) if is_padded else index

    def _padded(self, place: JaxprEqn, index: Index) -> Index:
        (ids,) = self.emit(place, _shifted, index.ids, size=index.nodes)
        return Index(ids, index.nodes + 2, True, index.ordered)

    # ---- Before a gather

    def _note_gather(self, equation: JaxprEqn, indexing: Indexing) -> Sequence[Atom]:
        axes, index = _axes_of(indexing), self._index(equation, indexing, not indexing.clamps)
        (table,) = self.emit(equation, _as_rows, indexing.table, form=indexing.form(), axes=axes)
        if index.is_padded:
            (table,) = self.emit(equation, _with_ends, table, axes=axes, fill=indexing.fill)
        (result,) = self.append(equation)
        self._gathered[result] = Gathered(table, index, axes, sources=size_of(result))
        return [result]

    def _before_gather(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        views = list(map(self._view, equation.invars))
        place = next((i for i, x in enumerate(views) if x), None)
        along = place is not None and _tilings_along(equation, place, views[place].axes)  # type: ignore[union-attr]
        if not along or any(x.result is None for x in along):
            return None
        tiling, index = along[-1], views[place].by  # type: ignore[index, union-attr]
        tables, used = list(equation.invars), []
        for place, (axis, view) in enumerate(zip(tiling.operands, views, strict=True)):
            if axis is None:
                continue
            maker = self.maker(equation.invars[place])
            if not view or view.by != index or _tilings_along(equation, place, view.axes) != along:
                return None
            if maker and maker.ctx != equation.ctx:
                return None
            tables[place] = view.table
            used.append(
                view._replace(is_alone=view.is_alone and self._is_alone(equation.invars[place]))
            )

        shapes = shapes_for(equation, tiling, index.nodes)
        made = [like(x, shape) for x, shape in zip(equation.outvars, shapes, strict=True)]
        params = params_for(equation, tiling, index.nodes)
        if "indices_are_sorted" in params and runs_along_ids(equation, tiling):
            params = params | {"indices_are_sorted": False, "unique_indices": False}
        made = self.append(equation.replace(tables, made, params=params))
        is_product = rule_of(equation).kind is Kind.product
        view = Gathered(
            table=made[0],
            by=index,
            axes=Axes(tuple(x.result for x in along[:-1]), tiling.result),  # type: ignore[arg-type, misc]
            flops=cost.flops_of(equation) + max(x.flops for x in used),
            sources=max(x.sources for x in used),
            is_alone=all(x.is_alone for x in used),
            product=equation if is_product else next(filter(None, (x.product for x in used)), None),
        )
        if len(made) == 1 and self._pays(view, equation):
            self._notes += [Moved(view.product, "before the gather")] if view.product else []
            results = self.emit(
                equation, _taken, view.table, index.ids, axes=view.axes, ordered=index.ordered
            )
            view = view._replace(flops=0, sources=size_of(results[0]), is_alone=True, product=None)
        else:
            results = self.append(equation)
        self._gathered |= {x: view._replace(table=y) for x, y in zip(results, made, strict=True)}
        return results

    def _pays(self, view: Gathered, equation: JaxprEqn) -> bool:
        size, element = size_of(equation.outvars[0]), self._machine.element_flops
        if size * _NARROWER <= view.sources or (
            view.flops and equation.outvars[0] in self._compared
        ):
            return True
        if view.product is equation:
            return size * element < view.flops * self._per_flop + view.sources * element
        saved = view.flops + view.sources * element * view.is_alone
        return self._machine.on_cpu and size * element <= saved

    def _in_parts(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        """A product is taken part by part, where one of them can then move."""
        if rule_of(equation).kind is Kind.product:
            return over_parts(self, equation, self._part_moves)
        whole = equation.invars[0] if equation.primitive is lax.split_p else None
        return (
            over_pieces(self, equation, self._piece_moves)
            if whole and self._is_alone(whole)
            else None
        )

    def _part_moves(self, product: JaxprEqn, side: int, part: Atom, share: float) -> bool:
        view = self._view(part)
        along = view and _tilings_along(product, side, view.axes)
        if not along:
            return False
        instead = product.invars[1 - side] if along[-1].result is None else product.outvars[0]
        return self._is_cheaper(size_of(instead), size_of(part), cost.flops_of(product) * share)

    def _piece_moves(self, product: JaxprEqn, rows_side: int, piece: Atom, share: float) -> bool:
        readers = self._readers[piece]
        while len(readers) == 1 and readers[0] and readers[0].primitive in _SEEN_THROUGH:
            piece = readers[0].outvars[0]
            readers = self._readers[piece]
        indexings = (indexing_of(x) for x in readers if x)
        is_summed = any(
            x and x.op is Op.sum and x.rows is piece and _has_many_edges(x) for x in indexings
        )
        flops = cost.flops_of(product) * share
        return is_summed and self._is_cheaper(
            size_of(product.invars[rows_side]), size_of(piece), flops
        )

    def _is_cheaper(self, indexed: int, instead: int, flops: float) -> bool:
        return (indexed - instead) * self._machine.element_flops < flops * self._per_flop

    # ---- After a sum

    def _after_sum(self, equation: JaxprEqn, indexing: Indexing) -> Sequence[Atom] | None:
        if not is_float(dtype_of(indexing.rows)):
            return None
        plan = self._plan(indexing.rows, _axes_of(indexing), equation, {})
        if not plan.parts:
            return None
        self._notes += [Moved(plan.product, "after the sum")] if plan.product else []
        # The gradient of a matrix needs the same totals, and those of ids out of range.
        index = self._index(equation, indexing, is_padded=True)
        totals, aval = self._totals(equation, plan, index, 1), equation.outvars[0].aval
        options: dict[str, Any] = {"form": indexing.form(), "axes": plan.axes, "aval": aval}
        return self.emit(equation, _added_to, totals, indexing.table, **options)

    def _plan(
        self, value: Atom, axes: Axes, sink: JaxprEqn, plans: dict[Any, Summed], depth: int = 0
    ) -> Summed:
        key = id(value), axes
        if key not in plans:
            flops = size_of(value) * self._machine.element_flops
            plans[key] = direct = Summed(
                value, axes, flops / (_FUSED if self._is_fused(value) else 1)
            )
            maker = self.maker(value)
            if maker and depth < _DEEPEST and maker.ctx == sink.ctx:
                earlier = self._plan_through(maker, direct, sink, plans, depth + 1)
                plans[key] = earlier if earlier and earlier.flops < direct.flops else direct
        return plans[key]

    def _is_fused(self, value: Atom) -> bool:
        """Whether it is a gather, perhaps with narrow weights, which a kernel adds in place."""
        maker = self.maker(value)
        factors = maker.invars if maker and maker.primitive is lax.mul_p else [value]
        wide = [x for x in factors if size_of(x) * _NARROWER > size_of(value)]
        return not self._machine.no_kernels and len(wide) == 1 and bool(self._view(wide[0]))

    def _plan_through(
        self, maker: JaxprEqn, direct: Summed, sink: JaxprEqn, plans: dict[Any, Summed], depth: int
    ) -> Summed | None:
        rule, by_result = rule_of(maker), {x.result: x for x in tilings_of(maker)}
        along = [by_result.get(axis) for axis in (*direct.axes.batch, direct.axes.rows)]
        tiling, is_alone = along[-1], self._is_alone(direct.value)
        if tiling is None or None in along or not (is_alone or self._machine.on_cpu):
            return None
        places = [place for place, axis in enumerate(tiling.operands) if axis is not None]
        # Only gradients are summed apart: the two sides of a user's `a - b` may nearly cancel.
        is_linear = len(places) == 1 and places[0] in rule.linear(maker)
        if not (is_linear or maker.primitive is primitives.add_jaxvals_p) or not _keeps_length(
            maker, tiling
        ):
            return None
        parts = []
        for place in places:
            own = [x.operands[place] for x in along]  # type: ignore[union-attr]
            if None in own or not is_float(dtype_of(maker.invars[place])):
                return None
            axes = Axes(tuple(own[:-1]), own[-1])  # type: ignore[arg-type]
            parts.append((place, self._plan(maker.invars[place], axes, sink, plans, depth)))
        is_product = rule.kind is Kind.product
        saved = cost.flops_of(maker) * self._per_flop if is_product and is_alone else 0
        return direct._replace(
            flops=sum(x.flops for _, x in parts) - saved,
            parts=tuple(parts),
            tiling=tiling,
            product=maker
            if is_product
            else next(filter(None, (x.product for _, x in parts)), None),
        )

    def _totals(self, place: JaxprEqn, plan: Summed, index: Index, scale: float) -> Atom:
        """In the dtype that sums are kept in, and times `scale`."""
        maker = self.maker(plan.value)
        if maker is None or plan.tiling is None:
            options: dict[str, Any] = {
                "axes": plan.axes,
                "size": index.nodes,
                "scale": scale,
                "ordered": index.ordered,
            }
            return self.emit(place, _scattered, plan.value, index.ids, **options)[0]
        weighs = rule_of(maker).kind is not Kind.move and maker.primitive not in _ONLY_ADD
        operands, own = list(maker.invars), _scale(index) if weighs else scale
        for number, part in plan.parts:
            operands[number] = self._totals(place, part, index, own)
        params = params_for(maker, plan.tiling, index.nodes)
        totals = self._widely(maker, operands, params)[maker.outvars.index(plan.value)]
        if not weighs:
            return totals
        return self.emit(
            place, _where_reached, totals, index.ids, axes=plan.axes, scale=scale / own
        )[0]

    def _widely(
        self, equation: JaxprEqn, operands: list[Atom], params: dict[str, Any]
    ) -> list[Atom]:
        """The equation on totals, which are not rounded to half precision before it."""
        dtype = max(
            (accumulator(dtype_of(x)) for x in (*operands, *equation.outvars)),
            key=lambda x: x.itemsize,
        )
        params = params | {x: dtype for x in ("new_dtype", "preferred_element_type") if x in params}
        if "precision" in params and any(dtype_of(x) != dtype for x in equation.invars):
            params["precision"] = (lax.Precision.HIGHEST,) * 2
        if params.get("out_dtype") is not None:
            params["out_dtype"] = None
        return self.emit(
            equation,
            _bound,
            *operands,
            primitive=equation.primitive,
            params=tuple(params.items()),
            dtype=dtype,
        )

    def _contraction(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        """Gathered rows times others, summed over the edges, as in the gradient of a matrix."""
        product = equation
        if equation.primitive is lax.reduce_sum_p:
            product = self.maker(equation.invars[0]) or equation
            if product.primitive is not lax.mul_p or not self._is_alone(equation.invars[0]):
                return None
        if tuple(rule_of(product).linear(product)) != (0, 1) or not all(
            is_float(dtype_of(x)) for x in atoms_of(product)
        ):
            return None
        for side, view in enumerate(map(self._view, product.invars)):
            along = view and _tilings_along(product, side, view.axes)
            if not view or not along or any(x.operands[1 - side] is None for x in along):
                continue
            edges = along[-1].result
            if (
                (edges is not None)
                if product is equation
                else (edges not in equation.params["axes"])
            ):
                continue
            theirs = [x.operands[1 - side] for x in along]
            axes = Axes(tuple(theirs[:-1]), theirs[-1])  # type: ignore[arg-type]
            plan = self._plan(product.invars[1 - side], axes, equation, {})
            own = size_of(product.invars[side])
            flops = cost.flops_of(product) if product is equation else -1
            if self._is_cheaper(plan.flops // self._machine.element_flops, own, flops):  # type: ignore[arg-type]
                return self._on_nodes(equation, product, side, view, plan)
        return None

    def _on_nodes(
        self, equation: JaxprEqn, product: JaxprEqn, side: int, view: Gathered, plan: Summed
    ) -> Sequence[Atom]:
        self._notes += [Moved(equation, "before the gather")] if product is equation else []
        table, index = view.table, view.by
        if not index.is_padded:
            index = self._padded(equation, index)
            (table,) = self.emit(equation, _with_ends, table, axes=view.axes, fill=None)
        (table,) = self.emit(equation, _where_reached, table, index.ids, axes=view.axes)
        totals = self._totals(equation, plan, index, _scale(index))
        results = self._widely(
            product, [totals, table] if side else [table, totals], product.params
        )
        if product is not equation:
            results = self._widely(equation, results, equation.params)
        return self.emit(
            equation, _unscaled, *results, scale=_scale(index), aval=equation.outvars[0].aval
        )


_ONLY_ADD = (primitives.add_jaxvals_p, lax.convert_element_type_p)
_SEEN_THROUGH = (lax.convert_element_type_p, lax.reshape_p, lax.transpose_p)


def _compared(jaxpr: Jaxpr) -> set[Var]:
    """The floats that are tested for ties. Each must be computed on the nodes if any of its uses
    is, since it might be rounded another way on the edges."""
    values = set[Var]()
    for equation in reversed(jaxpr.eqns):
        copies = rule_of(equation).kind is Kind.move and not values.isdisjoint(equation.outvars)
        if copies or compares_floats(equation):
            values.update(variables(equation.invars))
    return values


def _keeps_length(equation: JaxprEqn, tiling: Tiling) -> bool:
    return len({shape_of(x)[axis] for x, axis in tiling.axes(equation)}) == 1


def _tilings_along(equation: JaxprEqn, place: int, axes: Axes) -> list[Tiling]:
    """For each of these axes of an operand, the rows last. It is empty unless there are all."""
    by_axis = {x.operands[place]: x for x in tilings_of(equation) if _keeps_length(equation, x)}
    wanted = (*axes.batch, axes.rows)
    return [by_axis[axis] for axis in wanted] if by_axis.keys() >= {*wanted} else []


def _scale(index: Index) -> float:
    """A power of two by which no sum of finite rows overflows, though a later factor be tiny."""
    return 2.0 ** -math.ceil(math.log2(shape_of(index.ids)[1]))


def _shifted(ids: Array, *, size: int) -> Array:
    return jnp.clip(ids, -1, size) + 1


def _as_rows(table: Array, *, form: Indexing, axes: Axes) -> Array:
    layout = axes.layout(form.of_rows.shape).with_length(form.of_table.length)
    return layout.restore(form.of_table.flatten(table))


def _with_ends(table: Array, *, axes: Axes, fill: float | None) -> Array:
    """With the rows that a gather finds before it and after it."""
    size = table.shape[axes.rows]
    places = lax.iota(np.int32, size + 2) - 1
    return jnp.moveaxis(
        rows.take(jnp.moveaxis(table, axes.rows, 0), places, fill, True), 0, axes.rows
    )


def _taken(table: Array, ids: Array, *, axes: Axes, ordered: bool) -> Array:
    layout = axes.layout(table.shape)
    taken = rows.for_examples(
        lambda x, i: rows.take(x, i, ordered=ordered), layout.flatten(table), ids
    )
    return layout.with_length(ids.shape[1]).restore(taken)


def _scattered(
    values: Array, ids: Array, *, axes: Axes, size: int, scale: float, ordered: bool
) -> Array:
    layout, wide = axes.layout(values.shape), values.astype(accumulator(values.dtype))
    flat = layout.flatten(wide if scale == 1 else wide * np.array(scale, wide.dtype))
    totals = rows.for_examples(lambda x, i: rows.reduce(x, i, size, Op.sum, ordered), flat, ids)
    return layout.with_length(size).restore(totals)


def _where_reached(values: Array, ids: Array, *, axes: Axes, scale: float = 1) -> Array:
    """Zeros in the rows that no edge has, since 0 × inf is not 0."""
    layout = axes.layout(values.shape)
    counts = rows.for_examples(
        lambda i: rows.reduce(jnp.ones_like(i), i, layout.length, Op.sum), ids
    )
    flat = layout.flatten(values if scale == 1 else values * np.array(scale, values.dtype))
    return layout.restore(jnp.where(align(counts > 0, flat), flat, 0))


def _unscaled(values: Array, *, scale: float, aval: Any) -> Array:
    return rows.typed_like(values * np.array(1 / scale, values.dtype), aval)


def _added_to(totals: Array, start: Array, *, form: Indexing, axes: Axes, aval: Any) -> Array:
    before, totals, after = jnp.split(totals, [1, totals.shape[axes.rows] - 1], axes.rows)
    if form.clamps:
        places = lax.broadcasted_iota(np.int32, totals.shape, axes.rows)
        is_last = places == form.of_table.length - 1
        totals += jnp.where(places == 0, before, 0) + jnp.where(is_last, after, 0)
    totals = form.of_table.restore(axes.layout(totals.shape).flatten(totals))
    return rows.typed_like(start.astype(totals.dtype) + totals, aval)


def _bound(*operands: Array, primitive: Any, params: tuple[Any, ...], dtype: np.dtype) -> Any:
    return primitive.bind(*varying_alike([jnp.asarray(x, dtype) for x in operands]), **dict(params))
