"""Lays the examples of a batch end to end, so that they sum into one result.

Otherwise the gradient of a table that all examples share would first be built once for each.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsegment._backends.spec import Factor, Operands, Slot, Spec
from jsegment._backends.xla import narrow
from jsegment._dtypes import INT32_MAX


def fold_examples(
    spec: Spec, operands: Operands[Array], axis: int
) -> tuple[Spec, Operands[Array]] | None:
    """The call whose result is this one's, summed over a batch axis; `None` if there is none."""
    if not spec.reduces(operands) or spec.clamped:
        return None
    if spec.slot is Slot.table:
        source, rows, order, stays = (
            "ids",
            spec.num_segments,
            operands.indices_order,
            operands.probe,
        )
    else:
        source, rows, order, stays = "indices", spec.table_rows, operands.ids_order, operands.center
    rank, edges = spec.batch_rank, spec.edges(operands)
    examples = spec.shape(operands)[axis]
    if (
        (stays is not None and (spec.slot is Slot.segments or stays.shape[axis] != 1))
        or any(map(jax.export.is_symbolic_dim, (examples, edges, rows)))
        or examples * max(edges, rows) > INT32_MAX
    ):
        return None

    def repeated(value: Array) -> Array:
        return jnp.broadcast_to(value, (*value.shape[:axis], examples, *value.shape[axis + 1 :]))

    def shifted(index: Array, size: int) -> Array:
        index = repeated(narrow(index))
        start = size * lax.broadcasted_iota(np.int32, index.shape, axis)
        return jnp.where((index >= 0) & (index < size), index + start, -1)

    def join(value: Array) -> Array:
        value = jnp.moveaxis(repeated(value), axis, rank - 1)
        return jnp.expand_dims(lax.collapse(value, rank - 1, rank + 1), axis)

    present = operands._replace(ids_order=None, indices_order=None).present()
    if source in present:
        present[source] = shifted(present[source], rows)
    if spec.factor is Factor.first:
        present["center"] = shifted(present["center"], edges)
    joined = {role: value if role == "probe" else join(value) for role, value in present.items()}
    spec = replace(spec, ids_sorted=False, repeatable=spec.repeatable or order is not None)
    if spec.slot is Slot.table:
        return replace(spec, num_segments=examples * rows), Operands(**joined)
    return replace(spec, table_rows=examples * rows), Operands(**joined)
