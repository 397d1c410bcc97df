"""The canonical form of ids, and the ways to compute over them. Each is one call of `bind`."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jsegment._backends.spec import Factor, Op, Operands, Scale, Slot, Spec
from jsegment._backends.xla import narrow
from jsegment._backends.xla_scatter import align, scaled
from jsegment._dtypes import INT32, INT32_MAX, accumulator
from jsegment._primitive import collectives
from jsegment._primitive.core import bind
from jsegment._pytree import pytree, static


class Probe(NamedTuple):
    """A factor of each term, which compares `rows × weights` with its segment's `center`."""

    factor: Factor = Factor.none
    rows: Array | None = None
    center: Array | None = None
    offset: Array | None = None
    weights: Array | None = None
    tolerance: float = 0.0
    shrinks: bool = False


class Terms(NamedTuple):
    """What each edge contributes: the product of these, as `_backends/spec.py` defines it."""

    table: Array | None = None
    weights: Array | None = None
    segments: Array | None = None
    probe: Probe = Probe()


@pytree
class Edges:
    """A vector of ids, in which whatever is out of range is padding, and perhaps table indices."""

    ids: Array
    num_segments: int = static()
    ids_order: Array | None = None
    ids_sorted: bool = static(default=False)
    indices: Array | None = None
    indices_order: Array | None = None
    table_rows: int = static(default=0)
    implementation: str | None = static(default=None)
    axis_name: Hashable = static(default=None)  # Segments span it, and each device has its edges.
    clamped: tuple[str, ...] = static(default=())  # These two are as in `Spec`.
    verbatim: bool = static(default=False)
    mask: Array | None = None  # The elements of each edge's row that count. Not with indices.

    def local(self) -> "Edges":
        return replace(self, axis_name=None)

    def without_table(self) -> "Edges":
        """The same edges, each its own row. Those whose index is out of range become padding."""
        if self.indices is None:
            return self
        rows = narrow(self.indices)
        ids = jnp.where((rows >= 0) & (rows < self.table_rows), narrow(self.ids), -1)
        return replace(
            self, ids=ids, ids_sorted=False, indices=None, indices_order=None, table_rows=0
        )

    def reduce(
        self,
        dtype: np.dtype,
        terms: Terms,
        op: Op = Op.sum,
        scale: Scale = Scale.none,
        fill: ArrayLike | None = None,
    ) -> Array:
        """A row for each segment."""
        if self.axis_name is None and (self.mask is None or scale is Scale.none):
            return self.call(Spec(slot=Slot.segments, dtype=dtype, op=op, scale=scale), terms, fill)
        totals = self.local().reduce(accumulator(dtype), terms, op)
        if self.axis_name is not None:
            totals = collectives.join(op, totals, self.axis_name)
        if scale is not Scale.none:
            totals = scaled(totals, self.counts(), scale)
        return self.fill_empty(totals.astype(dtype), fill)

    def map(self, dtype: np.dtype, terms: Terms, fill: ArrayLike | None = None) -> Array:
        """A row for each edge."""
        return self.call(Spec(slot=Slot.table, dtype=dtype), terms, fill)

    def dot(self, dtype: np.dtype, table: Array, segments: Array, fill: ArrayLike | None) -> Array:
        """For each edge, the product of its two rows, summed over their last axis."""
        spec = Spec(slot=Slot.weights, dtype=dtype, head_rank=table.ndim - 2)
        return self.call(spec, Terms(table, segments=segments), fill)

    def scan(
        self,
        dtype: np.dtype,
        rows: Array,
        op: Op,
        fill: ArrayLike | None = None,
        reverse: bool = False,
        exclusive: bool = False,
    ) -> Array:
        """A row for each edge, which depends on the other rows of its segment."""
        spec = Spec(slot=Slot.table, dtype=dtype, op=op, reverse=reverse, exclusive=exclusive)
        return self.call(spec, Terms(rows), fill)

    def counts(self) -> Array:
        """For each segment, or under a mask for each of its columns."""
        return self.reduce(INT32, Terms())

    def first(self, positions: Terms) -> Array:
        """The least of each segment's positions, on the first device that has any; else -1."""
        own = self.local().reduce(INT32, positions, Op.min)
        own = jnp.where(own == INT32_MAX, -1, own)
        return own if self.axis_name is None else collectives.keep_first(own, self.axis_name)

    def fill_empty(self, result: Array, fill: ArrayLike | None) -> Array:
        if fill is None:
            return result
        return jnp.where(align(self.counts() > 0, result), result, jnp.asarray(fill, result.dtype))

    def call(self, spec: Spec, terms: Terms, fill: ArrayLike | None) -> Array:
        probe = terms.probe
        spec = replace(
            spec,
            factor=probe.factor,
            tolerance=probe.tolerance,
            shrinks=probe.shrinks,
            num_segments=self.num_segments,
            table_rows=self.table_rows,
            ids_sorted=self.ids_sorted,
            implementation=self.implementation,
            clamped=self.clamped,
            verbatim=self.verbatim,
        )
        operands = Operands(
            ids=self.ids,
            ids_order=self.ids_order,
            indices=self.indices,
            indices_order=self.indices_order,
            table=terms.table,
            weights=terms.weights,
            segments=terms.segments,
            probe=probe.rows,
            probe_weights=probe.weights,
            center=probe.center,
            offset=probe.offset,
            fill=None if fill is None else jnp.asarray(fill, spec.dtype),
            mask=self.mask,
        )
        return bind(spec, operands)
