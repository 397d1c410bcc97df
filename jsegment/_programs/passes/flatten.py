"""Gives every gather and scatter one index into one axis. A batch of graphs becomes one graph."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jsegment._backends.choice import SHORT
from jsegment._programs import cost
from jsegment._programs.analysis.constants import Constants
from jsegment._programs.analysis.families import Axis, Classes, runs_along_ids
from jsegment._programs.ir.atoms import Atom
from jsegment._programs.ir.builder import Builder
from jsegment._programs.passes import rows
from jsegment._programs.passes.context import Context
from jsegment._programs.primitives import indexing_of, tilings_of
from jsegment._programs.primitives.rule import Indexing

# With fewer ids in each example, it picks from within a row, as `take_along_axis` does.
_FEWEST_EDGES = 8


def flatten_indexing(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """Only for tapes. The kernels take a batch as it is, and it may be split over devices."""
    indexings = {x: y for x in jaxpr.eqns if (y := indexing_of(x)) and not cost.is_small(y)}
    if not context.machine.has_tapes or not any(map(_has_several_axes, indexings.values())):
        return jaxpr
    constants, classes = Constants(jaxpr.eqns), Classes(jaxpr.eqns)
    edges = {
        frozenset(classes.of(x.rows, axis) for axis in _long_axes(x))
        for x in indexings.values()
        if not _rearranges_row(x, constants)
    }
    forms = {}
    for equation, indexing in indexings.items():
        indexing = _with_shared_ids(equation, indexing, classes, edges)
        if _is_compound(indexing) and not _rearranges_row(indexing, constants):
            forms[equation.outvars[0]] = indexing.form()
    return _Flattener(forms).run(jaxpr) if forms else jaxpr


def _long_axes(indexing: Indexing) -> list[int]:
    shape, batch, own = indexing.of_rows
    return [axis for axis in (*batch, *own) if shape[axis] > 1]


def _has_several_axes(indexing: Indexing) -> bool:
    return len(_long_axes(indexing)) > 1 or len(indexing.of_table.rows) > 1


def _is_compound(indexing: Indexing) -> bool:
    if indexing.of_rows.examples > 1:
        return indexing.of_rows.length >= _FEWEST_EDGES
    return len(indexing.of_table.rows) > 1


def _rearranges_row(indexing: Indexing, constants: Constants) -> bool:
    """Constant ids are edges only in a batch, or if they are many and index the first axis."""
    are_many = indexing.of_rows.length > SHORT and indexing.of_table.rows[0] == 0
    return constants.has(indexing.ids) and indexing.of_rows.examples == 1 and not are_many


def _with_shared_ids(
    equation: JaxprEqn, indexing: Indexing, classes: Classes, edges: set[frozenset[Axis]]
) -> Indexing:
    """Where graphs have senders of their own but share their receivers, `vmap` takes the graphs
    for columns of the receivers' rows. They become a batch there too."""
    own = {classes.of(indexing.rows, axis) for axis in _long_axes(indexing)}
    columns = {}  # The axes of the table and of the rows, for each class.
    for tiling in tilings_of(equation) if indexing.of_rows.examples == 1 else ():
        if not runs_along_ids(equation, tiling):
            axis = tiling.result if indexing.op is None else tiling.operands[-1]
            columns[classes.along(equation, tiling)] = tiling.operands[0], axis
    whole = max((x for x in edges if own < x <= own | columns.keys()), key=len, default=own)
    if not (shared := [axes for name, axes in columns.items() if name in whole]):
        return indexing
    of_table, of_rows = zip(*shared, strict=True)
    return indexing._replace(
        of_table=indexing.of_table._replace(batch=of_table),
        of_rows=indexing.of_rows._replace(batch=of_rows),
    )


class _Flattener(Builder):
    def __init__(self, forms: dict[Var, Indexing]) -> None:
        super().__init__()
        self._forms = forms

    def rewrite(self, equation: JaxprEqn) -> Sequence[Atom] | None:
        form = self._forms.get(equation.outvars[0]) if equation.outvars else None
        if form is None or (indexing := indexing_of(equation)) is None:
            return None
        given = [indexing.table] if form.op is None else [indexing.rows, indexing.table]
        operands = indexing.ids, *(x for x in given if x is not None)
        return self.emit(equation, _flattened, *operands, form=form, aval=equation.outvars[0].aval)


def _flattened(
    ids: Array, given: Array, start: Array | None = None, *, form: Indexing, aval: Any
) -> Array:
    of_rows, size = form.of_rows, form.of_table.length
    batch, shape = of_rows.batch, [of_rows.shape[axis] for axis in (*of_rows.batch, *of_rows.rows)]
    ids = rows.flat_ids(ids, form=form)
    ids = jnp.broadcast_to(ids, (of_rows.examples, of_rows.length)).reshape(shape)
    inside = jnp.clip(ids, 0, size - 1)
    starts = (lax.iota(np.int32, of_rows.examples) * size).reshape(shape[: len(batch)])
    flat = inside + lax.broadcast_in_dim(starts, shape, range(len(batch)))
    ids = flat if form.clamps else jnp.where(inside == ids, flat, -1)

    def as_one(table: Array) -> Array:
        return form.of_table.flatten(table).reshape(-1, *form.of_rows.columns)

    if form.op is None:
        taken = rows.take(as_one(given), ids, None if form.clamps else form.fill)
        return rows.typed_like(form.of_rows.restore(taken), aval)
    given = given.transpose(form.of_rows.order)
    totals = rows.reduce(
        given,
        ids,
        of_rows.examples * size,
        form.op,
        start=None if start is None else as_one(start),
    )
    return rows.typed_like(form.of_table.restore(totals), aval)
