"""Takes a masked call apart for the kernels.

The CPU's cannot tell which columns of a segment are empty, and CUDA's take no mask at all.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jsegment._backends.spec import Factor, Op, Operands, Slot, Spec
from jsegment._backends.xla import each_example
from jsegment._backends.xla_scatter import identity
from jsegment._dtypes import INT32, accumulator
from jsegment._primitive.core import bind


def evaluate(spec: Spec, operands: Operands[Array]) -> Array:
    if spec.batch_rank:
        return each_example(evaluate, spec, operands)
    mask, bare = operands.mask, operands._replace(mask=None)
    assert mask is not None
    if not spec.reduces(operands):
        fill = jnp.zeros((), spec.dtype) if operands.fill is None else operands.fill
        return jnp.where(mask, bind(spec, bare), fill)

    wide, graph = accumulator(spec.dtype), Operands(operands.ids, ids_order=operands.ids_order)
    if operands.fill is not None:
        counting = replace(spec, op=Op.sum, factor=Factor.none, dtype=INT32)
        counts = bind(counting, graph._replace(mask=mask))
        return jnp.where(counts > 0, bind(spec, operands._replace(fill=None)), operands.fill)
    if bare.present().keys() - graph.present().keys() - {"table"}:
        terms = bind(replace(spec, slot=Slot.table, op=Op.sum, dtype=wide), bare)
    else:
        terms = jnp.ones((), wide) if bare.table is None else bare.table.astype(wide)
    kept = jnp.where(mask, terms, identity(spec.op, wide))
    return bind(replace(spec, factor=Factor.none), graph._replace(table=kept))
