"""Each segment's extreme with the first edge that has it, as one equation.

A loop over blocks can then find both in one pass. A second pass might round the rows differently,
and find no edge. It has no derivative.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jsegment._backends.spec import Factor, Op
from jsegment._dtypes import INT32
from jsegment._primitive.core import varying_alike
from jsegment._primitive.edges import Edges, Probe, Terms

primitive = Primitive("jsegment_winners")
primitive.multiple_results = True


def find(op: Op, edges: Edges, rows: Array) -> list[Array]:
    """This device's extremes, and their edges. An empty segment has the identity, and edge -1."""
    operands = varying_alike([edges.ids, lax.iota(INT32, len(rows)), lax.stop_gradient(rows)])
    options = {"num_segments": edges.num_segments, "implementation": edges.implementation}
    return primitive.bind(*operands, op=op, batch_rank=0, **options)


def better(op: Op, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
    """The winners of two runs of edges."""
    value = (jnp.maximum if op is Op.max else jnp.minimum)(earlier[0], later[0])
    wins = (later[1] >= 0) & ((earlier[1] < 0) | ~equal(value, earlier[0]))
    return [value, jnp.where(wins, later[1], earlier[1])]


def equal(a: Array, b: Array) -> Array:
    return (a == b) | (jnp.isnan(a) & jnp.isnan(b))


@primitive.def_impl
def _run(
    *operands: Array, op: Op, batch_rank: int, num_segments: int, implementation: str | None
) -> list[Array]:
    def one(ids: Array, numbers: Array, rows: Array) -> list[Array]:
        edges = Edges(ids, num_segments, implementation=implementation)
        value = edges.reduce(rows.dtype, Terms(rows), op)
        place = edges.first(Terms(probe=Probe(Factor.position, rows, value)))
        return [value, jnp.where(place < 0, -1, numbers[0] + place)]

    return functools.reduce(lambda f, _: jax.vmap(f), range(batch_rank), one)(*operands)


@primitive.def_abstract_eval
def _result_types(
    ids: Any, numbers: Any, rows: Any, *, batch_rank: int, num_segments: int, **_: Any
) -> list[Any]:
    shape = (*rows.shape[:batch_rank], num_segments, *rows.shape[batch_rank + 1 :])
    return [rows.update(shape=shape, dtype=x, weak_type=False) for x in (rows.dtype, INT32)]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, batch_rank: int, **params: Any
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = (batching.bdim_at_front(x, axis, size) for x, axis in pairs)
    return primitive.bind(*moved, batch_rank=batch_rank + 1, **params), [0, 0]


batching.primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, mlir.lower_fun(_run))
