"""Lays examples that share their ids side by side, as the columns of one wide example.

A kernel has a fixed cost for each example, and cannot fill its vectors from a few narrow rows.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jsegment._backends.spec import BY_COLUMN, Operands, Spec
from jsegment._primitive.core import bind


def evaluate(spec: Spec, operands: Operands[Array]) -> Array:
    """The call's result, from one call with no batch axes."""
    rank = spec.batch_rank
    batch, front = spec.shape(operands)[:rank], range(rank)
    # Behind the axes that weights have, so that the rest of each row moves in one piece.
    per_edge = (operands.ids, operands.weights, operands.probe_weights)
    leading = max(value.ndim - rank for value in per_edge if value is not None)
    back = range(leading, leading + rank)

    def unbatched(role: str, value: Array) -> Array:
        if role not in BY_COLUMN:
            return value.reshape(value.shape[rank:])
        return jnp.moveaxis(jnp.broadcast_to(value, batch + value.shape[rank:]), front, back)

    wide = {role: unbatched(role, value) for role, value in operands.present().items()}
    result = bind(dataclasses.replace(spec, batch_rank=0), Operands(**wide))
    return jnp.moveaxis(result, back, front)
