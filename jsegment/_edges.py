"""The canonical form of ids, and the two things that can be done over it: reduce and spread."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jsegment import _collectives
from jsegment._backends.spec import Op, Operands, Scale, Slot, Spec
from jsegment._backends.xla_scatter import align, scaled
from jsegment._dtypes import INT32, accumulator
from jsegment._primitive import bind


def _static(default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Edges:
    """A vector of ids, in which whatever is out of range is padding, and perhaps table indices.

    The keywords of the methods are the fields of `Operands` and of `Spec`.
    """

    ids: Any  # A NumPy array, until it has been through `jit`.
    ids_order: Array | None = None
    indices: Any = None
    indices_order: Array | None = None
    ids_sorted: bool = _static(False)
    num_segments: int = _static(0)
    table_rows: int = _static(0)
    implementation: str | None = _static()
    # Segments span this axis, and each device has its own edges.
    axis_name: Hashable = dataclasses.field(default=None, metadata={"static": True})

    def local(self) -> "Edges":
        return dataclasses.replace(self, axis_name=None)

    def reduce(self, dtype: DTypeLike, **call: Any) -> Array:
        """A row for each segment."""
        if self.axis_name is None:
            return self._bind(Slot.segments, dtype, call)
        op = call.get("op", Op.sum)
        scale, fill = call.pop("scale", Scale.none), call.pop("fill", None)
        partial = self.local().reduce(accumulator(dtype), **call)
        totals = _collectives.join(op, partial, self.axis_name)
        if scale is not Scale.none:
            totals = scaled(totals, self.counts(), scale)
        return self.fill_empty(totals.astype(dtype), fill)

    def spread(self, dtype: DTypeLike, **call: Any) -> Array:
        """A row for each edge."""
        return self._bind(Slot.table, dtype, call)

    def counts(self) -> Array:
        return self.reduce(INT32)

    def fill_empty(self, result: Array, fill: Array | None) -> Array:
        if fill is None:
            return result
        return jnp.where(align(self.counts() > 0, result), result, jnp.asarray(fill, result.dtype))

    def _bind(self, slot: Slot, dtype: DTypeLike, call: dict[str, Any]) -> Array:
        if call.get("fill") is not None:
            call["fill"] = jnp.asarray(call["fill"], dtype)
        operands = {role: call.pop(role) for role in Operands._fields if role in call}
        spec = Spec(
            slot=slot,
            dtype=np.dtype(dtype),
            ids_sorted=self.ids_sorted,
            num_segments=self.num_segments,
            table_rows=self.table_rows,
            implementation=self.implementation,
            **call,
        )
        indices = (self.ids, self.ids_order, self.indices, self.indices_order)
        return bind(spec, Operands(*indices, **operands))
