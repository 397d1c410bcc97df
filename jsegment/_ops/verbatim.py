"""Scatters with JAX's own rules for indices, fills and ties."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from jsegment._backends.spec import Op
from jsegment._backends.xla import narrow
from jsegment._ops.descriptions import Reduction
from jsegment._ops.extremes import Ties
from jsegment._primitive.edges import Edges
from jsegment._pytree import pytree, static


def reduction(op: Op) -> Reduction:
    return Reduction(op=op, ties=Ties("jax", 0.0) if op in (Op.max, Op.min) else None)


def bounded(index: Array, size: int, mode: GatherScatterMode) -> tuple[Array, bool]:
    """The index as the primitive takes it, and whether it is clamped where it is read.

    XLA clamps a gather and drops in a scatter, which is what JAX's `promise_in_bounds` leaves.
    """
    if mode is GatherScatterMode.CLIP:
        index = jnp.clip(narrow(index), 0, size - 1)
    return index, mode is not GatherScatterMode.FILL_OR_DROP


@pytree
class Scatter:
    op: Op = static()
    mode: GatherScatterMode = static()

    def __call__(self, edges: Edges, data: Array, fill: Array | None, dtype: np.dtype) -> Array:
        ids, clamps = bounded(edges.ids, edges.num_segments, self.mode)
        clamped = ("ids",) if clamps and self.op is Op.sum and edges.num_segments != 0 else ()
        edges = replace(edges, ids=ids, clamped=clamped, verbatim=True)
        return reduction(self.op)(edges, data, None, dtype)
