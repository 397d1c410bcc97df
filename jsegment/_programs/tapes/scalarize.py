"""Evaluates a region for one row, on arrays of scalar symbols."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jsegment._backends.spec import Op
from jsegment._backends.tape import MOST_ITEMS, OUTER_COLUMNS, OUTER_ROWS
from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32
from jsegment._programs import cost
from jsegment._programs.analysis.families import runs_along_ids
from jsegment._programs.ir import symbols
from jsegment._programs.ir.atoms import Atom, atoms_of, dtype_of, shape_of
from jsegment._programs.ir.symbols import NO_NODES, ZERO_NODE, Batch, Scalars, Symbols, of_nodes
from jsegment._programs.primitives import elementwise, indexing_of, params_for, products, rule_of
from jsegment._programs.primitives.regions import Region
from jsegment._programs.primitives.rule import COMBINED, Indexing, Kind, Layout, Site, Tiling
from jsegment._programs.tapes.ports import Lookup, Ports, one_row


def scalarize(region: Region) -> tuple[Scalars, Ports]:
    row = _Row(region)
    for place, (equation, tiling) in enumerate(zip(region.body.eqns, region.tilings, strict=True)):
        row.scalars.folds_zeros = place not in region.watched
        row.add(equation, tiling, is_pinned=place in region.pinned)
    row.store(region.body.outvars)
    row.ports.close()
    return row.scalars, row.ports


class _Row:
    def __init__(self, region: Region) -> None:
        atoms = (x for equation in region.body.eqns for x in atoms_of(equation))
        is_wide = any(dtype_of(x) == np.float64 for x in atoms)
        self.scalars = Scalars(np.dtype(np.float64 if is_wide else np.float32))
        self.ports = Ports(self.scalars, region.length)
        self._length = region.length
        self._masks = dict(zip(region.body.invars, region.masks, strict=True))
        self._values: dict[tuple[int, int | None], Symbols] = {}
        self._axes: dict[Atom, int] = {}  # Of the values that it makes.

    def add(self, equation: JaxprEqn, tiling: Tiling, is_pinned: bool) -> None:
        shape, rule = one_row(equation.outvars[0], tiling.result, self._length), rule_of(equation)
        site = Site(
            scalars=self.scalars,
            params=params_for(equation, tiling, shape[tiling.result or 0] if shape else 0),
            shape=shape,
            dtype=dtype_of(equation.outvars[0]),
            operand_dtypes=tuple(map(dtype_of, equation.invars)),
        )
        results: Any
        if runs_along_ids(equation, tiling):
            results = self._index(equation, tiling, indexing_of(equation))
        elif (
            rule.kind is Kind.product
            and (results := self._with_matrix(equation, tiling, site)) is not None
        ):
            pass
        else:
            assert rule.scalar is not None
            results = site.run(rule.scalar, map(self._read, equation.invars, tiling.operands))
            if tiling.numbers_rows(equation):
                results = [self._numbered(site, results[0], shape[tiling.result or 0])]
            elif tiling.result is None:
                assert rule.op is not None
                self._total(equation.outvars[0], rule.op(equation), results.pop())
        for value, result in zip(equation.outvars, results, strict=False):
            if is_pinned:
                result = self._pinned(site._replace(dtype=dtype_of(value)), result)
            self._values[id(value), tiling.result], self._axes[value] = result, tiling.result or 0

    def store(self, outputs: Collection[Atom]) -> None:
        for value in filter(self._axes.__contains__, outputs):
            axis = self._axes[value]
            self.ports.store(
                value, axis, self._plain(self._values[id(value), axis], dtype_of(value))
            )

    def _plain(self, values: Symbols, dtype: np.dtype) -> np.ndarray:
        return self.scalars.plain(values, integer=dtype.kind == "i")

    def _pinned(self, site: Site, values: Symbols) -> Symbols:
        """As if it were written to memory and read again, so that it is the same in every tape."""
        nodes = self._plain(elementwise.rounded(site, values), site.dtype)
        self.scalars.pinned.append(nodes.ravel())
        return of_nodes(nodes)

    def _read(self, atom: Atom, axis: int | None) -> Symbols:
        if (id(atom), axis) not in self._values:
            if axis is not None:
                is_ids = dtype_of(atom).kind in "iu"  # Of any other integers than int32.
                prepare, dtype = (narrow, INT32) if is_ids else (jnp.asarray, dtype_of(atom))
                values = of_nodes(self.ports.load(atom, axis, prepare, dtype))
            elif isinstance(atom, Literal):
                values = symbols.constants(np.asarray(atom.val, dtype_of(atom)))
            else:
                values = of_nodes(self.ports.share(atom))
                if (mask := self._mask(atom)) is not None and self.scalars.folds_zeros:
                    values[~mask] = symbols.ZERO
            self._values[id(atom), axis] = values
        return self._values[id(atom), axis]

    def _mask(self, atom: Atom) -> np.ndarray | None:
        return np.asarray(atom.val) != 0 if isinstance(atom, Literal) else self._masks.get(atom)

    def _numbered(self, site: Site, within: Symbols, count: int) -> Symbols:
        after, node = self.scalars.size, self.scalars.fresh(1)
        self.scalars.batches.append(Batch("row_number", after, node))
        on_integers = site._replace(dtype=INT32, operand_dtypes=(INT32,))
        numbers = of_nodes(node.reshape(()))
        if count > 1:
            numbers = elementwise.multiply(on_integers, numbers, symbols.constants(count))
            numbers = elementwise.add(on_integers, numbers, within)
        converted = elementwise.convert(site._replace(operand_dtypes=(INT32,)), numbers)
        return np.broadcast_to(converted, site.shape)

    def _index(self, equation: JaxprEqn, tiling: Tiling, indexing: Any) -> list[Symbols]:
        own: Indexing = indexing
        axes = {id(atom): axis for atom, axis in tiling.axes(equation)}
        ids, bound = self._read(own.ids, axes[id(own.ids)]).ravel(), own.of_table.length
        of_rows = own.of_rows._replace(shape=one_row(own.rows, axes[id(own.rows)], self._length))
        if own.op is None:
            fill = (
                NO_NODES
                if own.clamps
                else self._plain(symbols.constants([own.fill]), dtype_of(own.rows))
            )
            feed = lambda lookup: own.of_table.flatten(lookup(own.table))  # noqa: E731
            nodes = self.ports.gather(own.table, feed, bound, self._plain(ids, INT32), fill)
            return [of_rows.restore(of_nodes(nodes))]

        if own.clamps:
            site = Site(self.scalars, {}, ids.shape, INT32, (INT32,))
            ids = elementwise.maximum(site, ids, symbols.ZERO)
            ids = elementwise.minimum(site, ids, symbols.constants(bound - 1))

        def finish(totals: Array, lookup: Lookup) -> Array:
            totals = own.of_table.restore(totals)
            if own.table is None or own.op is None:
                return totals
            return COMBINED[own.op](lookup(own.table).astype(totals.dtype), totals)

        rows = of_rows.flatten(self._read(own.rows, axes[id(own.rows)])).reshape(len(ids), -1)
        self.ports.scatter(
            equation.outvars[0],
            finish,
            own.op,
            bound,
            self._plain(ids, INT32),
            self.scalars.plain(rows),
        )
        return []

    def _total(self, value: Atom, op: Op, terms: Symbols) -> None:
        """Of all the rows. The columns that are known to be 0 are left out."""
        terms = terms.ravel()
        live = np.flatnonzero(
            (terms["scale"] != 0) | (op is not Op.sum) | (np.arange(len(terms)) == 0)
        )

        def finish(totals: Array, _: Lookup) -> Array:
            if len(live) == len(terms):
                return totals
            return (
                jnp.zeros_like(totals, shape=len(terms))
                .at[live]
                .set(totals.ravel(), unique_indices=True)
            )

        ids = self._plain(symbols.constants([0]), INT32)
        self.ports.scatter(value, finish, op, 1, ids, self.scalars.plain(terms[live])[None])

    def _with_matrix(self, equation: JaxprEqn, tiling: Tiling, site: Site) -> list[Symbols] | None:
        """A product with a dense matrix that the rows share, or the gradient of one."""

        params = products.summed_in_order(site.params, side=int(tiling.operands[1] is None))

        def read(side: int) -> Symbols:
            values = self._read(equation.invars[side], tiling.operands[side])
            return products.as_matrices(params, side, values)

        if tiling.result is None:
            return self._gradient(equation.outvars[0], read(0), read(1))
        if None not in tiling.operands:
            return None
        side = tiling.operands.index(None)
        matrix, (_, *free, k) = equation.invars[side], products.sizes_of(equation)
        n, mask = free[side], self._mask(matrix)
        is_sparse = mask is not None and mask.mean() < cost.SPARSEST_MATRIX
        has_zeros = mask is not None and not mask.all() and min(n, k) < MOST_ITEMS
        if min(n, k) < cost.NARROWEST_MATRIX or (
            (is_sparse or has_zeros) and self.scalars.folds_zeros
        ):
            return None
        opcode, port = self._matrix(matrix, products.layout_of(site.params, side, shape_of(matrix)))
        inputs = read(1 - side)
        results = symbols.constants(np.zeros((*inputs.shape[:2], n)))
        is_zero = (inputs["scale"] == 0) & self.scalars.folds_zeros
        nodes = np.full(inputs.shape, ZERO_NODE)
        nodes[~is_zero] = self.scalars.plain(inputs[~is_zero])
        for example, row in np.argwhere(~is_zero.all(-1)).tolist():
            after, made = self.scalars.size, self.scalars.fresh(n)
            self.scalars.batches.append(
                Batch(opcode, after, made, NO_NODES, nodes[example, row], port, example * n * k)
            )
            results[example, row] = of_nodes(made)
        return [(results if side else results.transpose(0, 2, 1)).reshape(site.shape)]

    def _matrix(self, matrix: Atom, layout: Layout) -> tuple[str, int]:
        """An opcode and a port. It stays in place, unless its free and summed axes alternate."""
        free, summed = layout.rows, layout.column_axes
        is_transposed = free[-1] < summed[-1]
        outer, inner = (free, summed) if is_transposed else (summed, free)
        port = self.ports.matrix(matrix, (*layout.batch, *outer), inner)
        return "matmul_transposed" if is_transposed else "matmul", port

    def _gradient(self, value: Atom, left: Symbols, right: Symbols) -> list[Symbols] | None:
        def padded(m: int, n: int) -> int:
            return (m + -m % OUTER_ROWS + 4) * (n + -n % MOST_ITEMS)

        swaps = padded(right.shape[1], left.shape[1]) < padded(left.shape[1], right.shape[1])
        left, right = (right, left) if swaps else (left, right)
        (batch, m, _), n = left.shape, right.shape[1]
        is_live = (left["scale"] != 0).any(1) & (right["scale"] != 0).any(1) | (
            not self.scalars.folds_zeros
        )
        products_ = np.count_nonzero(left["scale"], 1) * np.count_nonzero(right["scale"], 1)
        if padded(m, n) * is_live.sum() > 3 * (products_.sum() + batch * m * n):
            return None
        rows, width = m + -m % OUTER_ROWS, n + -n % OUTER_COLUMNS

        def finish(totals: Array, _: Lookup) -> Array:
            totals = totals.reshape(batch, rows, width)[:, :m, :n]
            return totals.transpose(0, 2, 1) if swaps else totals

        port = self.ports.gradient(value, batch * rows, width, finish)
        a, b = self.scalars.plain(left), self.scalars.plain(right)
        a = np.pad(a, ((0, 0), (0, rows - m), (0, 0)), constant_values=ZERO_NODE)
        for example, term in np.argwhere(is_live).tolist():
            self.scalars.batches.append(
                Batch(
                    "outer",
                    self.scalars.size,
                    NO_NODES,
                    b[example, :, term],
                    a[example, :, term],
                    port,
                    example * rows * width,
                )
            )
        return []
