"""Makes one axis of the several that edges may have: graphs and edges, or nodes and neighbours.

To repeat a value along one of them is then a gather, and to reduce over one is a scatter.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jsegment._backends.choice import SHORT
from jsegment._backends.spec import Op
from jsegment._dtypes import accumulator
from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import Axis, Classes, id_axes, runs_along_ids, table_axes
from jsegment._programs.ir import jaxprs
from jsegment._programs.ir.atoms import Atom, Shape, atoms_of, like, shape_of, size_of
from jsegment._programs.ir.builder import Builder
from jsegment._programs.ir.keys import key_of
from jsegment._programs.passes import rows
from jsegment._programs.passes.context import Context
from jsegment._programs.primitives import indexing_of, params_for, rule_of, tilings_of
from jsegment._programs.primitives.rule import Kind, Layout, Tiling

# With at most so many elements for the ids of one row, as in a cell's corners, a tape takes them
# all in that row.
_WIDEST_UNMERGED = 64
# So it does with a list of neighbours, if there are nodes for many threads. Pairs of neighbours
# would be transposed between merged regions, and so may be wider. More is slow to compile.
_FEWEST_LISTS, _WIDEST_LIST, _WIDEST_PAIRS = 1024, 2**12, 2**15
# A product stays as it is if a row would have to read or write so many times what it does now.
_MOST_GROWTH = 4
_SPREADING = lax.broadcast_in_dim_p, lax.reshape_p, lax.transpose_p
Group = tuple[tuple[Axis, int], ...]  # Classes with their sizes, the outermost first.


def merge_axes(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    machine = context.machine
    if machine.no_kernels or not any(_several(x) for x in jaxpr.eqns):
        return jaxpr
    classes = Classes(jaxpr.eqns)
    groups = sorted(dict.fromkeys(_groups(jaxpr, classes)), key=len, reverse=True)
    tiled = {
        equation: {
            (classes.along(equation, x), x.length(equation)): x for x in tilings_of(equation)
        }
        for equation in jaxpr.eqns
    }
    groups = [x for x in groups if not any(_cuts_table(x, *pair) for pair in tiled.items())]
    if machine.has_tapes:
        nodes = {classes.of(*axis) for equation in jaxpr.eqns for axis in table_axes(equation)}
        lists = (x for x in groups if (x[0][0] in nodes if len(x) == 2 else x[:-1] in groups))
        whole = {x for x in lists if _fits_a_row(x, tiled, classes)}
        groups = [x for x in groups if x not in whole]
    plans = {}
    for equation, along in tiled.items():
        group = next((x for x in groups if along.keys() >= {*x}), None)
        if group and _can_merge(equation, tilings := tuple(along[x] for x in group)):
            plans[equation.outvars[0]] = tilings
    merged = (x for x in jaxpr.eqns if x.outvars and x.outvars[0] in plans)
    if not machine.has_tapes and not all(map(_suits_kernel, merged)):
        return jaxpr
    return _Merger(plans).run(jaxpr)


def _suits_kernel(equation: JaxprEqn) -> bool:
    """A kernel only weighs rows and adds them. XLA's loop prefers the axes as they are."""
    rule = rule_of(equation)
    is_extreme = rule.kind is Kind.reduction and not rule.keeps_zeros
    return not is_extreme and (rule.kind is not Kind.elementwise or rule.cost <= 1)


def _fits_a_row(group: Group, tiled: dict[JaxprEqn, Any], classes: Classes) -> bool:
    """Whether a tape should take a node with all its neighbours, and so need no second pass."""
    nodes, (inner, neighbours) = math.prod(size for _, size in group[:-1]), group[-1]
    if nodes <= SHORT or neighbours > cost.MOST_IDS:
        return False
    members = [equation for equation, along in tiled.items() if along.keys() >= {*group}]
    products = (x for x in members if rule_of(x).kind is Kind.product)
    has_matrix = any(None in tiled[x][group[-1]].operands for x in products)
    if not has_matrix and all(map(_suits_kernel, members)):
        return False
    widest = max((x for equation in members for x in atoms_of(equation)), key=size_of)
    if sum(classes.of(widest, axis) == inner for axis in range(len(shape_of(widest)))) > 1:
        return size_of(widest) <= _WIDEST_PAIRS * nodes
    return nodes >= _FEWEST_LISTS and size_of(widest) <= _WIDEST_LIST * nodes


def _several(equation: JaxprEqn) -> bool:
    axes, indexing = list(id_axes(equation)), indexing_of(equation)
    if len(axes) < 2 or indexing is None or cost.is_small(indexing):
        return False
    outer = shape_of(axes[0][0])[axes[0][1]]
    return outer <= SHORT or size_of(indexing.rows) > _WIDEST_UNMERGED * outer


def _groups(jaxpr: Jaxpr, classes: Classes) -> Iterator[Group]:
    """Those of the edges, and of the nodes where a table is a reshaped batch."""
    readers, constants = jaxprs.readers_of(jaxpr), Constants(jaxpr.eqns)
    makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
    for equation in filter(_several, jaxpr.eqns):
        indexing = indexing_of(equation)
        assert indexing is not None
        if constants.has(indexing.ids) and indexing.of_rows.rows[0] > 0:
            continue  # It rearranges a row.
        candidates = [list(id_axes(equation))]
        table: Atom = indexing.table
        if indexing.op is not None:
            table = equation.outvars[0]
            while (reader := readers[table][0]) and reader.primitive is lax.reshape_p:
                table = reader.outvars[0]
        elif not constants.has(table):
            while (maker := makers.get(table)) and maker.primitive is lax.reshape_p:
                table = maker.invars[0]
        sizes = np.cumprod(shape_of(table)).tolist()
        if indexing.of_table.length in sizes:
            leading = range(sizes.index(indexing.of_table.length) + 1)
            candidates.append([(table, axis) for axis in leading if shape_of(table)[axis] > 1])
        for axes in candidates:
            group = tuple((classes.of(x, axis), shape_of(x)[axis]) for x, axis in axes)
            if len({name for name, _ in group}) == len(group) > 1:
                yield group


def _cuts_table(group: Group, equation: JaxprEqn, along: dict[Any, Tiling]) -> bool:
    """Whether ids run along only some of its axes, so that each row would need a whole table."""
    has_all = along.keys() >= {*group}
    return has_all and len({runs_along_ids(equation, along[x]) for x in group}) > 1


def _can_merge(equation: JaxprEqn, tilings: Sequence[Tiling]) -> bool:
    for tiling in tilings:
        sizes = {shape_of(x)[axis] for x, axis in tiling.axes(equation)}
        if len(sizes) > 1 or tiling.numbers_rows(equation):
            return False
    if rule_of(equation).kind is not Kind.product:
        return True
    widths, full = [], []
    for place, x in enumerate([*equation.invars, *equation.outvars]):
        axes = [
            y for tiling in tilings if (y := (*tiling.operands, tiling.result)[place]) is not None
        ]
        width = size_of(x) // math.prod(shape_of(x)[axis] for axis in axes)
        widths += [width] if axes else []
        full += [width] if len(axes) == len(tilings) else []
    return bool(full) and max(widths) <= _MOST_GROWTH * max(full)


def _only_reduces(equation: JaxprEqn, tilings: Sequence[Tiling]) -> bool:
    """Whether it reduces merged axes alone, which leaves nothing to do within a row."""
    rule = rule_of(equation)
    if rule.kind is not Kind.reduction or not rule.op:
        return False
    return {x.operands[0] for x in tilings} >= {*equation.params["axes"]}


class _Merger(Builder):
    """A merged value has one more axis, at the front, and size 1 along those that it stands for."""

    def __init__(self, plans: dict[Atom, tuple[Tiling, ...]]) -> None:
        super().__init__()
        self._plans = plans
        self._merged: dict[tuple[int, tuple[int | None, ...], Shape], Atom] = {}
        self._binders: dict[Any, Any] = {}

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        tilings = self._plans.get(equation.outvars[0]) if equation.outvars else None
        if tilings is None:
            return self._past_reshapes(equation)
        sizes = tuple(tiling.length(equation) for tiling in tilings)
        operands, is_merged = [], []
        for place, x in enumerate(equation.invars):
            axes = tuple(tiling.operands[place] for tiling in tilings)
            is_merged.append(any(axis is not None for axis in axes))
            operands.append(self._merge(equation, x, axes, sizes) if is_merged[-1] else x)

        one = equation
        for tiling in tilings:
            one = one.replace(params=params_for(one, tiling, 1))
        axes = tuple(tiling.result for tiling in tilings)
        key = one.primitive, key_of(tuple(one.params.items()))
        bind = self._binders.setdefault(key, lambda *x: one.primitive.bind(*x, **one.params))
        if all(axis is None for axis in axes):
            places = (tuple(x.operands[i] for x in tilings) for i in range(len(operands)))
            return self.emit(equation, _into_totals, *operands, bind=bind, places=tuple(places))
        if _only_reduces(equation, tilings):
            reduced = tuple(axis + 1 for axis in equation.params["axes"])
            made = self.emit(equation, lax.squeeze, *operands, dimensions=reduced)
        else:
            options: dict[str, Any] = {"is_merged": tuple(is_merged), "size": math.prod(sizes)}
            made = self.emit(equation, _row_by_row, *operands, bind=bind, **options)
        results = []
        for x, flat in zip(equation.outvars, made, strict=True):
            op = rule_of(equation).op
            (result,) = self.emit(
                equation,
                _unmerged,
                flat,
                axes=axes,
                sizes=sizes,
                op=op and op(equation),
                aval=x.aval,
            )
            if None not in axes:
                self._merged[id(result), axes, sizes] = flat
            results.append(result)
        return results

    def _merge(
        self, place: JaxprEqn, atom: Atom, axes: tuple[int | None, ...], sizes: Shape
    ) -> Atom:
        if (key := (id(atom), axes, sizes)) in self._merged:
            return self._merged[key]
        source = atom
        while (maker := self.maker(source)) and maker.primitive in _SPREADING:
            source = maker.invars[0]
        if None in axes and not shape_of(source):  # One number is not worth a gather.
            row = (1 if axis in axes else size for axis, size in enumerate(shape_of(atom)))
            made = self.emit(place, lax.broadcast, source, sizes=(math.prod(sizes), *row))
        else:
            made = self.emit(place, _merged, atom, rewrites=True, axes=axes, sizes=sizes)
        return self._merged.setdefault(key, made[0])

    def _past_reshapes(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        maker = self.maker(equation.invars[0]) if equation.primitive is lax.reshape_p else None
        if maker is None or maker.primitive is not lax.reshape_p:
            return None
        if any(x.params["dimensions"] is not None for x in (maker, equation)):
            return None
        return self.add(
            equation.replace([maker.invars[0], *equation.invars[1:]], [like(equation.outvars[0])])
        )


def _places(axes: tuple[int | None, ...], sizes: Shape) -> Array:
    """For each merged row, its row in an array that has only some of the axes."""
    numbers, places = lax.iota(np.int32, math.prod(sizes)), None
    for level, size in enumerate(sizes):
        if axes[level] is not None:
            inner = math.prod(sizes[level + 1 :])
            own = numbers if inner == 1 else lax.div(numbers, np.int32(inner))
            own = lax.rem(own, np.int32(size)) if level else own
            places = own if places is None else places * np.int32(size) + own
    assert places is not None
    return places


def _is_prefix(axes: tuple[int | None, ...]) -> bool:
    return None not in axes[: len(axes) - axes.count(None)]


def _merged(x: Array, *, axes: tuple[int | None, ...], sizes: Shape) -> Array:
    own = tuple(axis for axis in axes if axis is not None)
    flat = Layout(x.shape, (), own).flatten(x)
    flat = flat.reshape(-1, *(1 if axis in own else size for axis, size in enumerate(x.shape)))
    return rows.take(flat, _places(axes, sizes), ordered=_is_prefix(axes)) if None in axes else flat


def _unmerged(
    flat: Array, *, axes: tuple[int | None, ...], sizes: Shape, op: Op, aval: Any
) -> Array:
    layout = Layout(aval.shape, (), tuple(axis for axis in axes if axis is not None))
    if None in axes:
        wide = flat.astype(accumulator(flat.dtype))
        flat = rows.reduce(wide, _places(axes, sizes), layout.length, op, _is_prefix(axes))
    return rows.typed_like(layout.restore(flat), aval)


def _row_by_row(*operands: Array, bind: Any, is_merged: tuple[bool, ...], size: int) -> Any:
    return jax.vmap(bind, tuple(0 if x else None for x in is_merged), axis_size=size)(*operands)


def _into_totals(*operands: Array, bind: Any, places: tuple[tuple[int | None, ...], ...]) -> Any:
    """The merged axis takes the place of the first that it stands for."""
    return bind(
        *(
            x
            if axes[0] is None
            else Layout(x.shape[1:], (), (axes[0],)).with_length(len(x)).restore(x)
            for x, axes in zip(operands, places, strict=True)
        )
    )
